"""`compositional_net`, and the Keras model that it returns."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.backbones.copying import copy_layer, copy_weights, restore_frozen_layers, tap
from comp_keras.backbones.graph import image_shape
from comp_keras.backbones.preprocessing import preprocessing_layer
from comp_keras.compnet import inference, losses
from comp_keras.compnet.adapt import Adaptation
from comp_keras.compnet.amodal.segmentation_head import SegmentationHead
from comp_keras.compnet.amodal.training_crops import CropStream, background_patches
from comp_keras.compnet.auto.calibration import Calibrator
from comp_keras.compnet.auto.linear_term import LinearTerm
from comp_keras.compnet.auto.thin_filter import ThinFilter
from comp_keras.compnet.batches import (
    Batch,
    read_backgrounds,
    read_batches,
    read_epoch,
    with_class_ids,
)
from comp_keras.compnet.examples import ImageFormat, select_training_subset
from comp_keras.compnet.feature_store import (
    CachedData,
    FeatureStore,
    claimed_file,
    unit_feature_store,
)
from comp_keras.compnet.head import CompositionalHead, blank_head, check_head_size
from comp_keras.compnet.inference import CALIBRATED_OUTPUTS, Prediction, Sublayers
from comp_keras.compnet.packing import round_mixtures
from comp_keras.compnet.recipe import OPTIMIZER_NAME, Recipe, Settings, make_recipe
from comp_keras.core import distribution
from comp_keras.core.aliases import Array, PathLike, Shape, Size, Tensor
from comp_keras.core.checks import check_count, checked_size
from comp_keras.core.labels import Crossentropy, check_labels, label_columns, single_class
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import read_ahead
from comp_keras.core.tensors import BATCH_SIZE, computation_digest
from comp_keras.data.photos import Photos
from comp_keras.data.resizing import MARGIN
from comp_keras.models.base import Wrapper, check_base, policy_of
from comp_keras.models.fit_data import (
    DEFAULT_SIZE,
    FitCall,
    LabelledData,
    class_names_for,
    is_stream,
    read_labelled,
    refuse_beside_photos,
    stacked,
)
from comp_keras.models.image_runner import run_batches

_NO_LABELS = "Labels are missing: pass `y`, or yield `(images, labels)` batches."


def compositional_net(
    base: keras.Model,
    num_classes: int,
    *,
    layers: str | Sequence[str] | None = None,
    recipe: str | Recipe = "auto",
    preprocess: str | keras.Layer | None = None,
    image_size: int | Size | None = None,
    class_names: Sequence[str] | None = None,
    seed: int | None = None,
    token_grid: int | Size | None = None,
    **settings: Any,
) -> "CompositionalNet":
    """Put a compositional head on a copy of a model's feature layers, and compile the result.

    Args:
        base: A CNN or a vision transformer, with or without its top. It is not changed.
        num_classes: The number of classes.
        layers: The name of one layer, or of several for CompNet-Multi; see `feature_layers`.
            Defaults to the last pooling or block outputs at strides 16 and 32, or to a
            transformer's last tokens.
        recipe: `"auto"`, `"quick"`, `"paper"`, `"reference"` for the authors' code, or a `Recipe`.
        preprocess: The name of a `keras.applications` family, a layer or `"raw"`. If it is given,
            the model takes RGB pixels from 0 to 255. Otherwise it takes whatever `base` takes.
        image_size: Only for a base without a fixed size. Defaults to that of the first images.
        class_names: Saved and exported with the model.
        seed: Makes adapting repeatable.
        token_grid: A transformer's rows and columns of patches, if they cannot be told from the
            model. The patches are then its last tokens, in row order.
        **settings: Replace fields of the `Recipe`.

    >>> base = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Conv2D(8, 3, 4)])
    >>> model = compositional_net(base, 2, recipe="paper", num_kernels=4)
    >>> images = keras.random.uniform((6, 16, 16, 3))
    >>> model.adapt(images, [0, 1] * 3, verbose=0)
    >>> model.explain(images)["occlusion"].shape
    (6, 4, 4)
    """
    check_base(base)
    chosen = make_recipe(recipe, **settings)
    shape = image_shape(base)
    size = checked_size(image_size, shape)
    backbone, names = tap(base, layers, size, token_grid)
    backbone.trainable = chosen.backbone_learning_rate > 0
    model = CompositionalNet(
        backbone,
        check_count("num_classes", num_classes, least=2),
        layer_names=names,
        recipe=chosen,
        image_size=size,
        preprocess=_own_preprocessing(preprocess, shape),
        class_names=class_names,
        seed=seed,
    )
    model.compile()
    return model


@keras.saving.register_keras_serializable("comp_keras")
class CompositionalNet(Wrapper):
    """What `compositional_net` returns: a `backbone`, and one of the `heads` per feature layer.

    The probabilities are the softmax of the heads' summed scores, each times its own temperature.
    The default recipe also inpaints thin occluders before the backbone, and blends in a linear
    classifier.
    """

    def __init__(
        self,
        backbone: keras.Model,
        num_classes: int,
        *,
        layer_names: Sequence[str],
        recipe: Recipe | dict[str, Any],
        image_size: Sequence[int] | None,
        seed: int | None,
        grids: Sequence[Sequence[int]] | None = None,
        chosen: Sequence[dict[str, Any]] = (),
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("dtype", policy_of(backbone.layers))
        super().__init__(num_classes, loss_names=losses.LOSS_NAMES, autocast=False, **kwargs)
        self.backbone, self.layer_names, self.seed = backbone, list(layer_names), seed
        restore_frozen_layers(backbone)
        self.recipe = recipe if isinstance(recipe, Recipe) else Recipe(**recipe)
        self.image_shape = tuple(backbone.input_shape[1:])
        self.keep_aspect_ratio = self.recipe.keep_aspect_ratio and None in self.image_shape[:2]
        self._chosen = [dict(settings) for settings in chosen]
        self._awaits_backup = False
        self._adapted = self.add_weight(
            (), "zeros", trainable=False, dtype="float32", name="adapted"
        )
        self.heads = [
            CompositionalHead(num_classes, name=f"head_{number}", **self.recipe.head_arguments())
            for number in range(len(self.layer_names))
        ]
        for head in self.heads:
            head.mixture.trainable = self.recipe.train_mixtures
        if image_size is not None:
            self._set_image_size(image_size)
        if grids or (image_size is not None and not self.keep_aspect_ratio):
            self._build_sublayers(grids)
        elif image_size is not None:
            # The grids will be at least this large, so a head that is too large is refused now.
            sizes = self.recipe.head_arguments()
            for shape in self._map_shapes((*image_size, self.image_shape[2])):
                check_head_size(
                    (*shape[1:3], num_classes, sizes["num_mixtures"], sizes["num_kernels"])
                )

    @property
    def adapted(self) -> bool:
        """Whether the model was adapted, or got the weights of one that was."""
        with tf.init_scope():
            return bool(self._adapted.numpy())

    @property
    def calibrated(self) -> bool:
        """Whether the model gives `hidden_share` and `familiarity`."""
        calibrator = self.sublayers.calibrator
        return calibrator is not None and calibrator.calibrated

    @property
    def knows_boxes(self) -> bool:
        """Whether the model was adapted on photos with boxes, and so on crops with a margin."""
        return self.heads[0].built and self.sublayers.segmentation_head.knows_boxes

    @property
    def sublayers(self) -> Sublayers:
        """The heads and our additions. The additions exist only once the heads are built."""
        kinds = (ThinFilter, LinearTerm, Calibrator, SegmentationHead)
        additions: list[Any] = [getattr(self, kind.saved_as, None) for kind in kinds]
        return Sublayers(list(self.heads), *additions)

    @property
    def fitted_settings(self) -> dict[str, dict[str, Any]]:
        """For each layer, the values that `adapt` chose or was given."""
        self.check_ready()
        chosen = self._chosen or [{}] * len(self.heads)  # A weights file does not hold these.
        return {
            name: {
                **settings,
                "concentration": float(head.vmf.concentration),
                "occlusion_prior": float(head.mixture.occlusion_prior),
                "temperature": float(head.temperature),
            }
            for name, head, settings in zip(self.layer_names, self.heads, chosen, strict=True)
        }

    def check_ready(self) -> None:
        if not self.adapted and not self._awaits_backup:
            raise ValueError(
                "The model has not been adapted to any classes yet. Call `model.fit(images, "
                "labels)` or `model.adapt(images, labels)` first."
            )

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """As in Keras, with the recipe's optimizer and cross-entropy as defaults."""
        if optimizer is None:
            with self.distribute_strategy.scope():
                optimizer = self.recipe.make_optimizer()
        kwargs.setdefault("metrics", ["accuracy"])
        super().compile(optimizer, loss or Crossentropy(), **kwargs)

    def adapt(
        self,
        x: Any,
        y: Any = None,
        *,
        backgrounds: Any = None,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: Any = "auto",
        cache_features: bool | PathLike = False,
    ) -> None:
        """Learn the classes by clustering, and fit the recipe's open settings.

        The backbone is not changed. Afterwards the model can predict.

        Args:
            x: Photos from `read_boxes`, whose classes are matched by name. Or images, or a
                `tf.data.Dataset`, `PyDataset` or iterator of `(images, labels)`.
            y: Integer or one-hot labels, if `x` is an array.
            backgrounds: Images without the classes, in the form of `x` or as a list of any sizes.
                RGBA images are cut-outs, and are used as occluders. Photos add patches of their
                own. If there are no backgrounds, generated clutter is used.
            batch_size: How many images of an array go through the backbone at once.
            steps: How many batches to read. It is needed if `x` never ends.
            verbose: 0 hides the progress on standard error.
            cache_features: A file in which to keep the features. A later call with the same
                backbone reuses those of the same images. Any other existing file is refused.
        """
        names, progress = class_names_for(self, x), Progress(bool(verbose))
        if batch_size and (is_stream(x) or isinstance(x, Photos)):
            warnings.warn("`batch_size` has no effect: it is for arrays.", stacklevel=2)
        data = read_labelled(self, names, x, y, needs_all=True)
        if isinstance(x, Photos):
            refuse_beside_photos(steps=steps)
            batches = self._crops(data.x, with_margin=True).batches(self._rng())
        else:
            batches = read_batches(data.x, data.y, batch_size=batch_size, steps=steps)
        with claimed_file(path := self._cache_path(cache_features)):
            store = self._feature_store(path)
            self._adapt(self._checked(batches, progress), backgrounds, data.x, store, progress)
            store.finish(progress)
        self.class_names = names
        self.record_training_photos(data.x)

    def fit(
        self,
        *args: Any,
        backgrounds: Any = None,
        cache_features: bool | PathLike = False,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """As in Keras. A model that has not been adapted yet is first adapted on the training data.

        `x` and `validation_data` may also be photos from `read_boxes`.

        Args:
            backgrounds: As in `adapt`.
            cache_features: Whether each image goes through the frozen backbone only once, however
                many epochs follow. Random augmentation in the data then acts only once too. If it
                is a path, the features are kept in that file, as in `adapt`.
        """
        is_new, size = not self.adapted, self.recipe.batch_size
        call = FitCall(self, args, kwargs, batch_size=size, takes_names=is_new, needs_all=is_new)
        if isinstance(call.training.x, dict):
            raise ValueError("`x` must be images. Masks are for `teach_compositionality`.")
        if cache_features and self.backbone.trainable_weights:
            raise ValueError(
                "`cache_features` needs a frozen backbone. Leave it out to train that."
            )
        if backgrounds is not None and self.adapted:
            warnings.warn(
                "`backgrounds` has no effect, since the model is adapted already. Pass them to "
                "`adapt`.",
                stacklevel=2,
            )
        call.split_off_validation()
        restores = self.built and distribution.has_backup(self.distribute_strategy, call.callbacks)
        call.options["callbacks"] = [*self._decay_callbacks(), *call.callbacks]
        with claimed_file(self._cache_path(cache_features)):
            source = call.training.x
            self._prepare_data(call, backgrounds, cache_features, adapts=is_new and not restores)
            self.class_names = call.class_names
            self.record_training_photos(source)
            self._awaits_backup = restores  # Under a strategy, Keras traces before it restores.
            try:
                history = self.run_fit(call)
            finally:
                self._awaits_backup = False
        if self.recipe.rounded and self.recipe.train_mixtures:
            round_mixtures([head.mixture.mixtures for head in self.heads])
        return history

    def explain(
        self, images: Any, class_id: Any = None, *, batch_size: int = 32
    ) -> dict[str, Array]:
        """Classify images, and show where the winning class, or the given one, is occluded.

        Args:
            images: As for `predict`.
            class_id: One class number, or one per image.
            batch_size: How many images of an array go through the model at once.

        Returns:
            `probabilities` (N, classes), and the explained `class_id` (N,). The other outputs are
            about that class. `occlusion` (N, h, w) is positive where a position is occluded, and
            `mixture` (N,) is the best viewpoint; both come from the finest layer. `hidden_share`
            (N,) is the fraction of the image that is occluded. `familiarity` (N,) is the fraction
            of known images that are less typical of their class, so it is low for an image that is
            out of distribution. The last two are NaN unless the model is `calibrated`, which the
            default recipe makes it.
        """
        self.check_ready()
        images, class_ids = stacked(images), None if class_id is None else np.reshape(class_id, -1)
        if class_ids is not None:
            check_labels(class_ids, self.num_classes, "`class_id`")
        if isinstance(images, np.ndarray):
            self.check_image_shape(images.shape)  # Do this before it is cut along a wrong axis.

        def run(pair: tuple[Array, Array | None]) -> dict[str, Tensor]:
            self.check_images(pair[0])
            return self.explain_batch(*pair)

        batches = read_batches(images, batch_size=batch_size)
        outputs = run_batches(run, with_class_ids(batches, class_ids))
        unknown = np.full(len(outputs["class_id"]), np.nan, "float32")
        return outputs | {key: unknown.copy() for key in CALIBRATED_OUTPUTS if key not in outputs}

    def serve(self, images: Tensor) -> dict[str, Tensor]:
        outputs = self.explain_batch(images)
        # The exports add `class_id` themselves, in the same way for every kind of model.
        return {key: value for key, value in outputs.items() if key not in ("class_id", "mixture")}

    def forward(self, inputs: Any, training: bool | None) -> Any:
        self.check_ready()
        if not isinstance(inputs, dict):
            return self.classify(self.features(inputs)).probabilities
        return self.classify(inputs.get("features") or self.features(inputs["images"]))

    def features(self, images: Tensor) -> list[Tensor]:
        """Map a batch of images to one batch of (B, h, w, D) maps per feature layer."""
        return self.backbone_features(self.inpaint(images)[0])

    def inpaint(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Run the thin filter. Returns the images, and (B, H, W) where it acted, or else None."""
        thin_filter = self.sublayers.thin_filter
        return (images, None) if thin_filter is None else thin_filter(self.checked(images))

    def backbone_features(self, images: Tensor) -> list[Tensor]:
        """As `features`, without the thin filter."""
        return self._run_backbone(self.checked(images))

    def classify(self, features: Sequence[Tensor]) -> Prediction:
        return inference.classify(self.sublayers, features)

    def explain_batch(self, images: Tensor, class_id: Tensor = None) -> dict[str, Tensor]:
        """Return all outputs for one batch, for the winning classes or for those given as (B,)."""
        images, inpainted = self.inpaint(ops.convert_to_tensor(images))
        features = self.backbone_features(images)
        prediction = self.classify(features)
        return inference.describe(self.sublayers, features, prediction, inpainted, class_id)

    def photo_data(self, data: LabelledData, with_margin: bool = False) -> LabelledData:
        crops = self._crops(data.x, with_margin or self.knows_boxes)
        rng = self._rng() if data.shuffles else None
        return data.served_as(crops.dataset(data.batch_size or BATCH_SIZE, rng))

    def photo_images(self, photos: Photos, batch_size: int) -> tf.data.Dataset:
        if not any(photos.counts().values()):
            raise ValueError(f"{photos.source} has no box to classify. Pass photos with boxes.")
        crops = self._crops(photos, self.knows_boxes).dataset(batch_size, None)
        return crops.map(lambda images, labels: images)

    def build(self, input_shape: Shape | None = None) -> None:
        if not self.heads[0].built:
            self.check_ready()

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.num_classes)

    def get_build_config(self) -> None:
        return None  # `__init__` builds whatever the config describes.

    def train_step(self, data: Any) -> dict[str, Tensor]:
        rate, weights = self.recipe.backbone_learning_rate, self.backbone.trainable_weights
        if not rate or not weights:
            return super().train_step(_with_details(data))
        # Every optimizer's step is linear in its rate. So scaling the backbone's step afterwards
        # gives the backbone a rate of its own.
        before = [tf.identity(weight.value) for weight in weights]
        factor = ops.divide_no_nan(rate, ops.convert_to_tensor(self.optimizer.learning_rate))
        logs = super().train_step(_with_details(data))
        for weight, old in zip(weights, before, strict=True):
            weight.assign(old + factor * (weight.value - old))
        return logs

    def test_step(self, data: Any) -> dict[str, Tensor]:
        return super().test_step(_with_details(data))

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if not isinstance(y_pred, Prediction):
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        labels, recipe = single_class(label_columns(y, self.num_classes)), self.recipe
        labels, has_class = ops.maximum(labels, 0), ops.cast(labels >= 0, "float32")
        weights = (
            1.0 if sample_weight is None else ops.reshape(ops.cast(sample_weight, "float32"), (-1,))
        )
        vmf = sum(map(losses.vmf_loss, y_pred.head_scores))
        mixture = sum(
            losses.mixture_loss(head, head_scores, labels, recipe.mixture_loss)
            for head, head_scores in zip(self.heads, y_pred.head_scores, strict=True)
        )
        terms = (
            self.compiled_loss_mean(y, y_pred.probabilities, sample_weight),
            losses.weight_loss(self.backbone.trainable_weights),
            distribution.replica_mean(weights * vmf),
            distribution.replica_mean(weights * has_class * mixture),
        )
        self.track_losses(dict(zip(losses.LOSS_NAMES, terms, strict=True)), ops.shape(labels)[0])
        return distribution.replica_loss(losses.total_loss(terms, recipe), ops.shape(labels)[0])

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        y_pred = y_pred.probabilities if isinstance(y_pred, Prediction) else y_pred
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def get_config(self) -> dict[str, Any]:
        built = self.heads[0].built
        return {
            **super().get_config(),
            "backbone": keras.saving.serialize_keras_object(self.backbone),
            "num_classes": self.num_classes,
            "layer_names": list(self.layer_names),
            "recipe": dataclasses.asdict(self.recipe),
            "image_size": self.image_size and list(self.image_size),
            "seed": self.seed,
            "grids": [list(head.mixture.grid) for head in self.heads] if built else None,
            "chosen": [dict(settings) for settings in self._chosen],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        model = super().from_config(config, custom_objects)
        for layer in model.sublayers.additions:
            layer.required_in_file = config["format_version"] >= layer.since_format
        return model

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        """As in Keras. Any of our added layers that the file lacks is switched off."""
        for layer in self.sublayers.additions:
            layer.required_in_file = False
        super().load_weights(*args, **kwargs)

    def _adapt(
        self,
        batches: Iterable[Batch],
        backgrounds: Any,
        source: Any,
        store: FeatureStore,
        progress: Progress,
    ) -> None:
        """Adapt the model to checked batches, which were read from `source`.

        The steps work on copies of the sublayers, on one device, and the model takes their weights
        at the end. So the result is the same under any strategy, and an interruption does no harm.
        """
        backgrounds = read_backgrounds(backgrounds, self.image_shape[2])
        if isinstance(source, Photos):
            backgrounds += background_patches(source, self._rng())
        self.check_scale(np.array([image.max(initial=0) for image in backgrounds]))
        with self._tentative_image_size():
            with progress.timed("features"):
                augmented = self.recipe.occluded_copies
                subset = select_training_subset(batches, store, self.class_names, augmented)
            rows, layers = [example.row for example in subset.clean], range(len(self.heads))
            grids = [
                head.mixture.grid if head.built else store.grid(rows, layer)
                for layer, head in enumerate(self.heads)
            ]
            depths = [store.shape(rows[0], layer)[-1] for layer in layers]
            assert self.image_size is not None  # The first batch has set it, if nothing else had.
            size, channels = self.image_size, subset.channels
            value_range = (0, 255) if self.preprocess is not None else subset.value_range
            inputs = (subset, backgrounds, ImageFormat((*size, channels), value_range), self.recipe)

            def adapt_copies() -> tuple[Sublayers, list[Settings]]:
                heads = list(map(blank_head, self.heads, grids, depths))
                copies = Sublayers.around(heads, self.recipe, size, channels)
                return copies, Adaptation(copies, *inputs, self._rng(), progress).run()

            copies, chosen = distribution.on_one_device(adapt_copies)
            if not self.heads[0].built:
                self._build_sublayers(grids)
        for layer, copy in zip(self.sublayers.layers, copies.layers, strict=True):
            layer.set_weights(copy.get_weights())
            distribution.copy_from_chief(self.distribute_strategy, layer.weights)
        self._chosen = chosen
        self._adapted.assign(1)
        progress.show_seconds("Adapting")

    def _prepare_data(
        self, call: FitCall, backgrounds: Any, cache: bool | PathLike, *, adapts: bool
    ) -> None:
        """Adapt if asked to, and replace photos with crops, or all images with cached features."""
        training, validation = call.training, call.validation
        progress = Progress(bool(call.options.get("verbose", "auto")))
        with_margin = self.knows_boxes or (isinstance(training.x, Photos) and not self.adapted)

        def one_pass(data: LabelledData, rng: np.random.Generator | None) -> Iterator[Batch]:
            if isinstance(data.x, Photos):
                return self._checked(self._crops(data.x, with_margin).batches(rng), progress)
            return self._checked(read_epoch(data, is_training=data is training), progress)

        # Only epochs need the features of all images. Adapting takes at most 1,000 of each class.
        caches = cache and call.options.get("epochs", 1) > call.options.get("initial_epoch", 0)
        if adapts or caches:
            store = self._feature_store(self._cache_path(cache))
            cached, batches = CachedData(store), one_pass(training, self._rng())
            if adapts:  # With a cache, this one pass over the data also fills it.
                batches = map(cached.add, batches) if caches else batches
                self._adapt(batches, backgrounds, training.x, store, progress)
            else:
                cached.add_all(batches)
            store.finish(progress)
        if not caches:
            call.replace_photos(functools.partial(self.photo_data, with_margin=with_margin))
            return
        cached.weigh_classes(call.options.pop("class_weight", None) or {})
        rng = self._rng() if training.shuffles else None
        call.training = training.served_as(cached.dataset(training.batch_size, rng))
        if validation is not None:
            cached = CachedData(unit_feature_store(self.features, len(self.heads)))
            cached.add_all(one_pass(validation, None))
            call.validation = LabelledData(cached.dataset(validation.batch_size))

    def _checked(self, batches: Iterator[Batch], progress: Progress) -> Iterator[Batch]:
        """Yield batches that are read ahead of the backbone, and refuse any unfit for training."""
        for batch in progress(read_ahead(batches), "Features", unit=" batches"):
            self.check_images(batch.images)
            if self.image_size is None:  # A model without a size takes that of its first images.
                sides = batch.images.shape[1:3]
                self._set_image_size((min(sides),) * 2 if self.keep_aspect_ratio else sides)
            if batch.labels is None:
                raise ValueError(_NO_LABELS)
            check_labels(batch.labels, self.num_classes)
            if not np.isfinite(batch.images).all():
                raise ValueError("Some images hold NaN or infinity. Check how they are scaled.")
            yield batch

    def _crops(self, photos: Photos, with_margin: bool) -> CropStream:
        size, margin = self.image_size or DEFAULT_SIZE, MARGIN if with_margin else 0
        return CropStream(photos, size, self.image_shape[2], margin)

    def _cache_path(self, cache: bool | PathLike) -> Path | None:
        """Return the user's cache file. Workers may share a disk, so only the chief uses it."""
        is_used = cache and distribution.is_chief(self.distribute_strategy)
        return Path(cache) if is_used and not isinstance(cache, bool) else None

    def _feature_store(self, path: Path | None) -> FeatureStore:
        """Return a store for training images. They skip the thin filter, which learns from them."""
        weights = [*(self.preprocess.weights if self.preprocess else ()), *self.backbone.weights]
        shape = self.backbone.input_shape
        salt = computation_digest(self._run_backbone, shape, weights) if path else ""
        return unit_feature_store(self.backbone_features, len(self.heads), path, salt)

    def _run_backbone(self, images: Tensor) -> list[Tensor]:
        images = images if self.preprocess is None else self.preprocess(images, training=False)
        # BatchNormalization keeps its statistics, and dropout is off, even if the backbone trains.
        return keras.tree.flatten(self.backbone(images, training=False))

    def _decay_callbacks(self) -> list[keras.callbacks.Callback]:
        """Return the recipe's decay of the learning rate, unless the optimizer is the user's."""
        optimizer: Any = getattr(self.optimizer, "inner_optimizer", self.optimizer)

        def decay(epoch: int, logs: Any) -> None:
            optimizer.learning_rate = optimizer.learning_rate * self.recipe.learning_rate_decay

        decays = self.recipe.learning_rate_decay != 1 and optimizer.name == OPTIMIZER_NAME
        return [keras.callbacks.LambdaCallback(on_epoch_end=decay)] if decays else []

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def _build_sublayers(self, grids: Sequence[Sequence[int]] | None) -> None:
        """Make the sublayers' weights, for one (height, width) per layer or for the image size."""
        assert self.image_size is not None
        shapes, channels = self._map_shapes(self.image_shape), self.image_shape[2]
        with self.distribute_strategy.scope():
            for number, (head, shape) in enumerate(zip(self.heads, shapes, strict=True)):
                head.build((None, *(grids[number] if grids else shape[1:3]), shape[-1]))
            sublayers = Sublayers.around(list(self.heads), self.recipe, self.image_size, channels)
        for layer in sublayers.additions:
            setattr(self, layer.saved_as, layer)  # The attribute's name is part of the format too.
        self.build()

    @contextlib.contextmanager
    def _tentative_image_size(self) -> Iterator[None]:
        """Give up a size that was taken from the data, if adapting on that data fails."""
        before = self.image_size, self.image_shape
        try:
            yield
        finally:
            if not self.heads[0].built:
                self.image_size, self.image_shape = before

    def _set_image_size(self, size: Sequence[int]) -> None:
        self.image_size = (int(size[0]), int(size[1]))
        if not self.keep_aspect_ratio:
            self.image_shape = (*self.image_size, self.image_shape[2])

    def _map_shapes(self, image_shape: Shape) -> list[Shape]:
        return [maps.shape for maps in self._run_backbone(keras.Input(image_shape))]


def _with_details(data: Any) -> Any:
    """Put a step's images in a dict, which makes `call` return a whole `Prediction`."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    if y is None:
        raise ValueError(_NO_LABELS)
    return x if isinstance(x, dict) else {"images": x}, y, sample_weight


def _own_preprocessing(preprocess: str | keras.Layer | None, shape: Shape) -> keras.Layer | None:
    """Return a frozen copy of the preprocessing, so that the user's layer is not changed."""
    original = preprocessing_layer(preprocess)
    if original is None:
        return None
    layer = copy_layer(original, original.name)
    layer(keras.Input(shape))
    if original.built:
        copy_weights(original, layer)
    layer.trainable = False
    return layer
