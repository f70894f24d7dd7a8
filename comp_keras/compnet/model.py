"""The CompositionalNet model, after Kortylewski et al. (2020).

`compositional_net`: from a user's model to a CompositionalNet.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from comp_keras.backbones.copying import copy_layer, copy_weights, restore_frozen_layers, tap
from comp_keras.backbones.graph import image_shape
from comp_keras.backbones.preprocessing import preprocessing_layer
from comp_keras.compnet import inference, losses, training
from comp_keras.compnet.amodal.segmentation_head import SegmentationHead
from comp_keras.compnet.auto.calibration import Calibrator
from comp_keras.compnet.auto.linear_term import LinearTerm
from comp_keras.compnet.auto.thin_filter import ThinFilter
from comp_keras.compnet.batches import is_stream, read_batches
from comp_keras.compnet.explanation import explain_images
from comp_keras.compnet.fit_call import FitCall
from comp_keras.compnet.head import CompositionalHead, check_head_size
from comp_keras.compnet.inference import Prediction
from comp_keras.compnet.parts import Sublayers, make_parts
from comp_keras.compnet.photos.source import PhotoSource, replace_photos
from comp_keras.compnet.recipe import Recipe, Settings, make_recipe
from comp_keras.compnet.rounding import round_mixtures
from comp_keras.core import distribution
from comp_keras.core.aliases import Array, PathLike, Shape, Size, Tensor
from comp_keras.core.checks import check_count, checked_size
from comp_keras.core.labels import Crossentropy, label_columns
from comp_keras.core.progress import Progress
from comp_keras.data.photos import Photos
from comp_keras.models.base import Wrapper, check_base, policy_of
from comp_keras.models.fit_data import stacked

LOSS_NAMES = ("classification_loss", "weight_loss", "vmf_loss", "mixture_loss")


@keras.saving.register_keras_serializable("comp_keras")
class CompositionalNet(Wrapper):
    """What `compositional_net` returns: a `backbone`, and one of the `heads` per tapped layer.

    The probabilities are the softmax of the heads' scores, each times its own temperature. The
    default recipe blends a linear term in, and paints thin occluders out before the backbone.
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
        super().__init__(num_classes, loss_names=LOSS_NAMES, autocast=False, **kwargs)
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
        self.thin_filter: ThinFilter | None = None
        self.linear_term: LinearTerm | None = None
        self.gauges: Calibrator | None = None
        self.outliner: SegmentationHead | None = None
        for head in self.heads:
            head.mixture.trainable = self.recipe.train_mixtures
        if image_size is not None:
            self._set_image_size(image_size)
        if grids or (image_size is not None and not self.keep_aspect_ratio):
            self.build_parts(grids)
        elif image_size is not None:  # The grids will be at least this large, so refuse now.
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
        return self.gauges is not None and self.gauges.calibrated

    @property
    def knows_boxes(self) -> bool:
        """Whether the model was adapted on photos with boxes, and so on crops with a margin."""
        return self.outliner is not None and self.outliner.knows_boxes

    @property
    def sublayers(self) -> Sublayers:
        others = (self.thin_filter, self.linear_term, self.gauges, self.outliner)
        return Sublayers(list(self.heads), *others)

    @property
    def fitted_settings(self) -> dict[str, dict[str, Any]]:
        """For each layer, the values that adapting chose or was given."""
        self.check_ready()
        chosen = self._chosen or [{}] * len(self.heads)  # `load_weights` brings only the numbers.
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
    ) -> None:
        """Learn the classes by clustering, and fit the recipe's open settings. Then it predicts.

        Args:
            x: Photos from `read_boxes`, whose classes are matched by name. Or images, or a
                `tf.data.Dataset`, `PyDataset` or iterator of `(images, labels)`.
            y: Integer or one-hot labels, if `x` is an array.
            backgrounds: Images without the classes, in the form of `x` or as a list of any sizes.
                RGBA ones are cut-outs, used as occluders. Photos add patches of their own; else
                it defaults to generated clutter.
            batch_size: For arrays.
            steps: How many batches to read; needed if `x` never ends.
            verbose: 0 hides the progress on standard error.
        """
        if batch_size and (is_stream(x) or isinstance(x, Photos)):
            warnings.warn("`batch_size` has no effect: it is for arrays.", stacklevel=2)
        names = self.class_names
        if isinstance(x, Photos):
            source = PhotoSource(self, x, adapts=True, y=y, steps=steps)
            batches, names = source.batches(), source.class_names
            backgrounds = source.backgrounds(backgrounds)
        else:
            batches = read_batches(*self.matched(x, y), batch_size=batch_size, steps=steps)
        with self._size_on_trial():
            training.adapt(self, batches, backgrounds, Progress(bool(verbose)))
        self.class_names = names

    def fit(
        self,
        *args: Any,
        backgrounds: Any = None,
        cache_features: bool | PathLike = False,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """As in Keras, after adapting on the training rows if that has not happened yet.

        `x` and `validation_data` may also be photos from `read_boxes`.

        Args:
            backgrounds: As in `adapt`.
            cache_features: Whether each image goes through the frozen backbone only once, however
                many epochs follow. Random augmentation in the data then acts only once too. With
                a path, the features are kept there, and a later call takes over those of the same
                images.
        """
        arguments = self.matched_arguments(args, kwargs)
        source = replace_photos(self, arguments)
        call = FitCall(arguments, self.recipe.batch_size)
        restores = self.built and call.restores_backup(self.distribute_strategy)
        adapts = not self.adapted and not restores
        if backgrounds is not None and self.adapted:
            warnings.warn(
                "`backgrounds` has no effect, since the model is adapted already. Pass them to "
                "`adapt`.",
                stacklevel=2,
            )
        with self._size_on_trial():
            training.prepare_fit(self, call, backgrounds, cache_features, source, adapts=adapts)
        self.class_names = source.class_names if source else self.class_names
        call.decay_rate(self.optimizer, self.recipe.learning_rate_decay)
        self._awaits_backup = restores  # Under a strategy, Keras traces before it restores.
        try:
            history = super().fit(**call.arguments)
        finally:
            self._awaits_backup = False
        if self.recipe.rounded and self.recipe.train_mixtures:
            round_mixtures(self.heads)
        return history

    def explain(
        self, images: Any, class_id: Any = None, *, batch_size: int = 32
    ) -> dict[str, Array]:
        """Classify images, and show where the winning class, or the given one, is occluded.

        Args:
            images: As for `predict`.
            class_id: One class number, or one per image.
            batch_size: For arrays.

        Returns:
            `probabilities` (N, classes), the explained `class_id` (N,), and for that class:
            `occlusion` (N, h, w), positive where occluded, and the winning `mixture` (N,), both
            from the finest layer; `hidden_share` (N,), the share of the object that is hidden; and
            `familiarity` (N,), the share of known images that are less typical of their class. The
            last two are NaN unless the model is `calibrated`, as `adapt` leaves a new model of the
            default recipe.
        """
        self.check_ready()
        return explain_images(self, stacked(images), class_id, batch_size)

    def serve(self, images: Tensor) -> dict[str, Tensor]:
        outputs = self.explain_batch(images)
        return {key: value for key, value in outputs.items() if key not in inference.NOT_SERVED}

    def forward(self, inputs: Any, training: bool | None) -> Any:
        self.check_ready()
        if not isinstance(inputs, dict):
            return self.classify(self.features(inputs)).probabilities
        return self.classify(inputs.get("features") or self.features(inputs["images"]))

    def features(self, images: Tensor) -> list[Tensor]:
        """Map a batch of images to one batch of (B, h, w, D) maps per tapped layer."""
        return self.backbone_features(self.inpaint(images)[0])

    def inpaint(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Paint thin occluders out. Returns the images, and (B, H, W) where that was, or None."""
        if self.thin_filter is None:
            return images, None
        return self.thin_filter(self.checked(images))

    def backbone_features(self, images: Tensor) -> list[Tensor]:
        """As `features`, for the images as they are."""
        # BatchNormalization keeps its statistics, and dropout is off, even if the backbone trains.
        return keras.tree.flatten(self.backbone(self.prepare(images), training=False))

    def classify(self, features: Sequence[Tensor]) -> Prediction:
        return inference.classify(self.sublayers, features)

    def explain_batch(self, images: Tensor, class_id: Tensor = None) -> dict[str, Tensor]:
        """Return all outputs for one batch, for the winning classes or for those given as (B,)."""
        images, thin = self.inpaint(ops.convert_to_tensor(images))
        return inference.explain_batch(
            self.sublayers, self.backbone_features(images), thin, class_id
        )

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
        # Any optimizer's step is linear in its rate, so scaling the step sets the backbone's own.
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
        labels, recipe = ops.argmax(label_columns(y, self.num_classes), axis=-1), self.recipe
        weights = (
            1.0 if sample_weight is None else ops.reshape(ops.cast(sample_weight, "float32"), (-1,))
        )
        vmf = sum(losses.vmf_loss(contest) for contest in y_pred.contests)
        mixture = sum(
            losses.score_loss(contest, labels)
            if recipe.mixture_loss == "score"
            else losses.visible_loss(contest, labels, head.mixture.occlusion_prior)
            for head, contest in zip(self.heads, y_pred.contests, strict=True)
        )
        terms = (
            self.compiled_loss_mean(y, y_pred.probabilities, sample_weight),
            sum((ops.sum(ops.square(w)) for w in self.backbone.trainable_weights), ops.zeros(())),
            distribution.replica_mean(weights * vmf),
            distribution.replica_mean(weights * mixture),
        )
        self.track_losses(dict(zip(LOSS_NAMES, terms, strict=True)), ops.shape(labels)[0])
        factors = (1, recipe.weight_decay, recipe.vmf_weight, recipe.mixture_weight)
        total = sum(factor * term for factor, term in zip(factors, terms, strict=True) if factor)
        return distribution.replica_loss(total, ops.shape(labels)[0])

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
        for layer in model.sublayers.optional:
            layer.required_in_file = config["format_version"] >= layer.since_format
        return model

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        """As in Keras. Any of our added layers that the file lacks is switched off."""
        for layer in self.sublayers.optional:
            layer.required_in_file = False
        super().load_weights(*args, **kwargs)

    def adopt_image_size(self, sides: Sequence[int]) -> None:
        """Give a model that has no size yet that of its first images."""
        if self.image_size is None:
            self._set_image_size((min(sides),) * 2 if self.keep_aspect_ratio else sides)

    def build_parts(self, grids: Sequence[Sequence[int]] | None) -> None:
        """Make the parts' weights, for one (height, width) per layer or else for the image size."""
        for number, shape in enumerate(self._map_shapes(self.image_shape)):
            grid = grids[number] if grids else shape[1:3]
            with self.distribute_strategy.scope():
                self.heads[number].build((None, *grid, shape[-1]))
        assert self.image_size is not None
        with self.distribute_strategy.scope():
            parts = make_parts(list(self.heads), self.recipe, self.image_size, self.image_shape[2])
        _, self.thin_filter, self.linear_term, self.gauges, self.outliner = parts
        self.build()

    def take_adapted(self, weights: Sequence[list[Array]], chosen: list[Settings]) -> None:
        """Take each part's weights, and the settings, from adapting. Workers get the chief's."""
        for layer, values in zip(self.sublayers.layers, weights, strict=True):
            layer.set_weights(values)
            distribution.copy_from_chief(self.distribute_strategy, layer.weights)
        self._chosen = chosen
        self._adapted.assign(1)

    @contextlib.contextmanager
    def _size_on_trial(self) -> Iterator[None]:
        """Give up a size that was adopted from data, if adapting on that data fails."""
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
        images = keras.Input(image_shape)
        images = images if self.preprocess is None else self.preprocess(images)
        return [maps.shape for maps in keras.tree.flatten(self.backbone(images))]


def _with_details(data: Any) -> Any:
    """Put a step's images in a dict, which makes `call` return a whole `Prediction`."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    if y is None:
        raise ValueError("Labels are missing: pass `y`, or yield `(images, labels)` batches.")
    return x if isinstance(x, dict) else {"images": x}, y, sample_weight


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
) -> CompositionalNet:
    """Put a compositional head on a copy of a model's feature layers, and compile the result.

    Args:
        base: A CNN or a vision transformer, with or without its top. It is not changed.
        num_classes: Number of classes.
        layers: One name or several (CompNet-Multi); see `feature_layers`. Defaults to the last
            pooling or block outputs at strides 16 and 32, or to a transformer's last tokens.
        recipe: `"auto"`, `"quick"`, `"paper"`, `"reference"` for the authors' code, or a `Recipe`.
        preprocess: A `keras.applications` family, a layer or `"raw"`. With it the model takes RGB
            pixels from 0 to 255, and without it whatever `base` takes.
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


def _own_preprocessing(preprocess: str | keras.Layer | None, shape: Shape) -> keras.Layer | None:
    original = preprocessing_layer(preprocess)
    if original is None:
        return None
    layer = copy_layer(original, original.name)
    layer(keras.Input(shape))
    if original.built:
        copy_weights(original, layer)
    layer.trainable = False
    return layer
