"""`compositional_net`, and how its model learns from a user's data: `adapt` and `fit`."""

import contextlib
import dataclasses
import functools
import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from comp_keras.backbones.copying import copy_layer, tap
from comp_keras.backbones.graph import Graph, image_shape
from comp_keras.backbones.outputs import head_width
from comp_keras.backbones.preprocessing import output_shape, preprocessing_for, scales_its_input
from comp_keras.backbones.view import WHOLE, find_view
from comp_keras.compnet.adapt import Adaptation
from comp_keras.compnet.amodal.training_crops import CropStream, background_patches
from comp_keras.compnet.auto.validation import Validation
from comp_keras.compnet.batches import (
    Batch,
    expected_batches,
    read_backgrounds,
    read_batches,
    read_epoch,
)
from comp_keras.compnet.examples import ImageFormat, select_training_subset
from comp_keras.compnet.feature_store import (
    CachedData,
    FeatureStore,
    claimed_file,
    unit_feature_store,
)
from comp_keras.compnet.head import blank_head
from comp_keras.compnet.inference import Sublayers
from comp_keras.compnet.network import NO_LABELS, CompositionalNetwork
from comp_keras.compnet.packing import round_mixtures
from comp_keras.compnet.recipe import (
    OPTIMIZER_NAME,
    Recipe,
    make_recipe,
    settings_for_classes,
    starting_settings,
)
from comp_keras.compnet.steps import READING, planned_steps
from comp_keras.core import distribution
from comp_keras.core.aliases import PathLike, Shape, Size
from comp_keras.core.checks import check_count, checked_size
from comp_keras.core.class_names import listed_names
from comp_keras.core.labels import check_labels
from comp_keras.core.pixels import RAW_PIXELS, check_scale
from comp_keras.core.progress import Progress, Step
from comp_keras.core.sequences import read_ahead
from comp_keras.core.tensors import BATCH_SIZE, computation_digest
from comp_keras.data.datasets import is_stream
from comp_keras.data.folders import LabelledImages
from comp_keras.data.photos import Photos
from comp_keras.data.resizing import MARGIN
from comp_keras.migrations import ReadsEarlierFiles
from comp_keras.models.base import check_base
from comp_keras.models.fit_data import (
    Files,
    FitCall,
    LabelledData,
    class_names_for,
    read_labelled,
    refuse_beside_files,
)
from comp_keras.models.gate import Gate

_COPIES_TO_ADAPT = 10  # Adapting takes about this many times the memory of the heads.


def compositional_net(
    base: keras.Model,
    num_classes: int | None = None,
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
        num_classes: The number of classes. It defaults to that of `class_names`, or else to that of
            the head of `base`. One is enough for masks, order and hidden shares.
        layers: The name of one layer, or of several for CompNet-Multi; see `feature_layers`.
            Defaults to the last pooling or block outputs at strides 16 and 32, or to a
            transformer's last tokens.
        recipe: `"auto"`, `"quick"`, `"paper"`, `"reference"` for the authors' code, or a `Recipe`.
        preprocess: The name of a `keras.applications` family, a layer or `"raw"`. If it is given,
            the model takes RGB pixels from 0 to 255. Otherwise it takes whatever `base` takes.
        image_size: Only for a base without a fixed size. Defaults to that of the first images.
        class_names: Saved and exported with the model. They default to the training data's.
        seed: Makes adapting repeatable.
        token_grid: A transformer's rows and columns of patches, if they cannot be told from the
            model. The patches are then its last tokens, in row order.
        **settings: Replace fields of the `Recipe`.

    Returns:
        A compiled `CompositionalNet`, which must be adapted before it can predict.

    Examples:
        >>> base = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Conv2D(8, 3, 4)])
        >>> model = compositional_net(base, 2, recipe="paper", num_kernels=4)
        >>> images = keras.random.uniform((6, 16, 16, 3))
        >>> model.adapt(images, [0, 1] * 3, verbose=0)
        >>> model.explain(images)["occlusion"].shape
        (6, 4, 4)
    """
    check_base(base)
    layer = preprocessing_for(base, preprocess)
    shape = image_shape(base, layer)
    size, layer = checked_size(image_size, shape), _frozen_copy(layer, shape)
    inner_size = checked_size(None, output_shape(layer, (*(size or shape[:2]), shape[2])))
    graph = Graph(base, inner_size)
    num_classes = _count_classes(graph, num_classes, class_names)
    if not {"num_kernels", "num_mixtures"} & set(settings):
        settings |= settings_for_classes(recipe, num_classes)
    chosen = make_recipe(recipe, **settings)
    votes = chosen.votes and chosen.is_blended and num_classes > 1
    backbone, names = tap(graph, layers, inner_size, token_grid, votes)
    backbone.trainable = chosen.backbone_learning_rate > 0
    if chosen.keep_aspect_ratio and find_view(backbone, layer, None) != WHOLE:
        # What such a backbone sees depends on the image's proportions, so they must be fixed.
        chosen = dataclasses.replace(chosen, keep_aspect_ratio=False)
    model = CompositionalNet(
        backbone,
        num_classes,
        layer_names=names,
        recipe=chosen,
        image_size=size,
        preprocess=layer,
        class_names=class_names,
        seed=seed,
    )
    # These run the model on a test image, so a size that is too large must have been refused.
    if size is not None:
        model.take_image_size(size)
    if layer is None and scales_its_input(graph):
        model.record_range(RAW_PIXELS)
    model.compile()
    return model


@keras.saving.register_keras_serializable("comp_keras")
class CompositionalNet(ReadsEarlierFiles, CompositionalNetwork):
    """What `compositional_net` returns. The class is public for type checks and for loading.

    The probabilities are the softmax of the heads' summed scores, each times its own temperature.
    The default recipe also inpaints thin occluders before the backbone, and blends in a linear
    classifier and the votes of an earlier layer.

    Attributes:
        backbone: The copy of the base's layers.
        heads: One `CompositionalHead` per feature layer.
        layer_names: The names of those layers.
        recipe: The model's `Recipe`.
        class_names: The name of each class.

    Examples:
        >>> model.class_names[model.explain(images)["class_id"][0]]
        'blue'
    """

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
            x: Images, an `ImageFolder`, photos from `read_boxes`, or a `tf.data.Dataset`,
                `PyDataset` or iterator of `(images, labels)`. Classes are matched by name.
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
        names = class_names_for(self, x)
        if batch_size and (is_stream(x) or isinstance(x, Photos)):
            warnings.warn("`batch_size` has no effect: it is for arrays.", stacklevel=2)
        data = read_labelled(self, names, x, y, needs_all=True)
        if isinstance(x, Files):
            refuse_beside_files(steps=steps)
        with self.learning_from(data.x, names):
            if isinstance(x, LabelledImages):
                data = self.folder_data(dataclasses.replace(data, batch_size=batch_size))
            gate = Gate(self, labelled=True)
            data.x = gate.admit(data.x, data.y, look_ahead=False)
            if isinstance(x, Photos):
                batches = self._crops(data.x, with_margin=True).batches(self._rng())
            else:
                batches = read_batches(data.x, data.y, batch_size=batch_size, steps=steps)
            count = expected_batches(data.x, batch_size, steps)
            with (
                claimed_file(path := self._cache_path(cache_features)),
                Progress(bool(verbose)) as progress,
            ):
                store = self._feature_store(path)
                batches = self._checked(self._judged(batches, gate), count, progress, adapts=True)
                self._adapt(batches, backgrounds, data.x, store, progress)
                store.finish(progress)

    def fit(
        self,
        *args: Any,
        backgrounds: Any = None,
        cache_features: bool | PathLike = False,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """As in Keras. A model that has not been adapted yet is first adapted on the training data.

        `x` and `validation_data` may also be an `ImageFolder`, or photos from `read_boxes`.

        Args:
            backgrounds: As in `adapt`.
            cache_features: Whether each image goes through the frozen backbone only once, however
                many epochs follow. Random augmentation in the data then acts only once too. If it
                is a path, the features are kept in that file, as in `adapt`.
            *args: As in Keras.
            **kwargs: As in Keras.

        Returns:
            Keras's `History`.
        """
        is_new, size = not self.adapted, self.recipe.batch_size
        call = FitCall(self, args, kwargs, batch_size=size, needs_all=is_new)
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
            adapts, verbose = is_new and not restores, bool(call.options.get("verbose", "auto"))
            with (
                self.learning_from(call.training.x, call.class_names),
                Progress(verbose) as progress,
            ):
                call.replace(LabelledImages, self.folder_data)
                self.record_range(call.admit(self).pixels.range)
                with call.reporting():
                    self._prepare_data(call, backgrounds, cache_features, progress, adapts=adapts)
            self._awaits_backup = restores  # Under a strategy, Keras traces before it restores.
            try:
                history = self.run_fit(call)
            finally:
                self._awaits_backup = False
        if self.recipe.rounded and self.recipe.train_mixtures:
            round_mixtures([head.mixture.mixtures for head in self.heads])
        return history

    def photo_data(self, data: LabelledData, with_margin: bool = False) -> LabelledData:
        crops = self._crops(data.x, with_margin or self.knows_boxes)
        rng = self._rng() if data.shuffles else None
        return data.served_as(crops.dataset(data.batch_size or BATCH_SIZE, rng))

    def photo_images(self, photos: Photos, batch_size: int) -> tf.data.Dataset:
        if not any(photos.counts().values()):
            raise ValueError(f"{photos.source} has no box to classify. Pass photos with boxes.")
        crops = self._crops(photos, self.knows_boxes).dataset(batch_size, None)
        return crops.map(lambda images, labels: images)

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
        check_scale(backgrounds, RAW_PIXELS if self.preprocess else None, "`backgrounds`")
        with self._tentative_image_size():
            augmented, seed = self.recipe.occluded_copies, self.seed or 0
            subset = select_training_subset(batches, store, self.class_names, augmented, seed)
            progress.plan(self._planned_steps(len(subset.clean), subset.has_boxes))
            rows, layers = [example.row for example in subset.clean], range(len(self.heads))
            grids = [
                head.mixture.grid if head.built else store.grid(rows, layer)
                for layer, head in enumerate(self.heads)
            ]
            depths = [store.shape(rows[0], layer)[-1] for layer in layers]
            assert self.image_size is not None  # The first batch has set it, if nothing else had.
            value_range = (0, 255) if self.preprocess is not None else subset.value_range
            image_format = ImageFormat((*self.image_size, subset.channels), value_range)
            inputs = (subset, backgrounds, image_format, self.recipe)

            def adapt_copies() -> tuple[Sublayers, Validation | None]:
                heads = list(map(blank_head, self.heads, grids, depths))
                copies = self.sublayers_around(heads)
                return copies, Adaptation(copies, *inputs, seed, self._rng(), progress).run()

            copies, validation = distribution.on_one_device(adapt_copies)
            if not self.heads[0].built:
                self.build_sublayers(grids)
        with self.retracing_if_switched():
            for layer, copy in zip(self.sublayers.layers, copies.layers, strict=True):
                layer.set_weights(copy.get_weights())
                distribution.copy_from_chief(self.distribute_strategy, layer.weights)
        self._chosen = [starting_settings(self.recipe)] * len(self.heads)
        self._validation = json.dumps(validation)
        self._adapted.assign(1)
        progress.show_seconds("Adapting")

    def _prepare_data(
        self,
        call: FitCall,
        backgrounds: Any,
        cache: bool | PathLike,
        progress: Progress,
        *,
        adapts: bool,
    ) -> None:
        """Adapt if asked to, and replace photos with crops, or all images with cached features."""
        training, validation = call.training, call.validation
        with_margin = self.knows_boxes or (isinstance(training.x, Photos) and not self.adapted)

        def one_pass(data: LabelledData, rng: np.random.Generator | None) -> Iterator[Batch]:
            if isinstance(data.x, Photos):
                batches = self._crops(data.x, with_margin).batches(rng)
            else:
                batches = read_epoch(data, is_training=data is training)
            count = expected_batches(data.x, None if data is training else data.batch_size)
            return self._checked(batches, count, progress, adapts=adapts and data is training)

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
            call.replace(Photos, functools.partial(self.photo_data, with_margin=with_margin))
            return
        cached.weigh_classes(call.options.pop("class_weight", None) or {})
        rng = self._rng() if training.shuffles else None
        call.training = training.served_as(cached.dataset(training.batch_size, rng))
        if validation is not None:
            cached = CachedData(unit_feature_store(self.features, len(self.backbone.outputs)))
            cached.add_all(one_pass(validation, None))
            call.validation = LabelledData(cached.dataset(validation.batch_size))

    def _judged(self, batches: Iterator[Batch], gate: Gate) -> Iterator[Batch]:
        """Yield the batches behind a gate, and have its verdict before anything is learned."""
        with gate.reporting():
            yield from batches
        self.record_range(gate.pixels.range)

    def _checked(
        self, batches: Iterator[Batch], count: int | None, progress: Progress, *, adapts: bool
    ) -> Iterator[Batch]:
        """Check and yield about `count` batches, which are read ahead of the backbone."""
        with progress.step(READING):
            for number, batch in enumerate(progress.track(read_ahead(batches), count)):
                self._check_batch(batch)
                if adapts and not number:
                    self.check_memory(_COPIES_TO_ADAPT)
                if count and not number:
                    steps = self._planned_steps(count * len(batch.images), bool(batch.boxes))
                    progress.plan(steps if adapts else steps[:1])
                yield batch

    def _check_batch(self, batch: Batch) -> None:
        self.check_image_shape(batch.images.shape)
        if self.image_size is None:  # A model without a size takes that of its first images.
            sides = batch.images.shape[1:3]
            self.take_image_size((min(sides),) * 2 if self.keep_aspect_ratio else sides)
        if batch.labels is None:
            raise ValueError(NO_LABELS)
        check_labels(batch.labels, self.num_classes, binary=False)

    def _planned_steps(self, images: int, has_boxes: bool) -> list[Step]:
        grids = [head.mixture.grid if head.built else None for head in self.heads]
        return planned_steps(self.recipe, images, self.num_classes, grids, has_boxes)

    def _crops(self, photos: Photos, with_margin: bool) -> CropStream:
        margin, channels = MARGIN if with_margin else 0, self.image_shape[2]
        return CropStream(photos, self.file_size, channels, margin, self.seed or 0, self.resizing)

    def _cache_path(self, cache: bool | PathLike) -> Path | None:
        """Return the user's cache file. Workers may share a disk, so only the chief uses it."""
        is_used = cache and distribution.is_chief(self.distribute_strategy)
        return Path(cache) if is_used and not isinstance(cache, bool) else None

    def _feature_store(self, path: Path | None) -> FeatureStore:
        """Return a store for training images. They skip the thin filter, which learns from them."""
        weights = [*(self.preprocess.weights if self.preprocess else ()), *self.backbone.weights]
        shape = (None, *image_shape(self.backbone, self.preprocess))
        salt = computation_digest(self._run_backbone, shape, weights) if path else ""
        return unit_feature_store(self.backbone_features, len(self.backbone.outputs), path, salt)

    def _decay_callbacks(self) -> list[keras.callbacks.Callback]:
        """Return the recipe's decay of the learning rate, unless the optimizer is the user's."""
        optimizer: Any = getattr(self.optimizer, "inner_optimizer", self.optimizer)

        def decay(epoch: int, logs: Any) -> None:
            optimizer.learning_rate = optimizer.learning_rate * self.recipe.learning_rate_decay

        decays = self.recipe.learning_rate_decay != 1 and optimizer.name == OPTIMIZER_NAME
        return [keras.callbacks.LambdaCallback(on_epoch_end=decay)] if decays else []

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    @contextlib.contextmanager
    def _tentative_image_size(self) -> Iterator[None]:
        """Give up a size that was taken from the data, if adapting on that data fails."""
        before = self.image_size, self.image_shape
        try:
            yield
        finally:
            if not self.heads[0].built:
                self.image_size, self.image_shape = before


def _count_classes(graph: Graph, num_classes: int | None, class_names: Any) -> int:
    if num_classes is not None:
        return check_count("num_classes", num_classes)
    if class_names is not None:
        return check_count("The number of `class_names`", len(listed_names(class_names)))
    if (width := head_width(graph)) is None:
        raise ValueError(
            f"Model {graph.model.name!r} has no head that tells the number of classes. Pass "
            "`num_classes`."
        )
    return max(width, 2)  # A head of one unit tells two classes apart.


def _frozen_copy(preprocess: keras.Layer | None, shape: Shape) -> keras.Layer | None:
    """Copy the preprocessing, so that the user's layer is not changed."""
    if preprocess is None:
        return None
    layer = copy_layer(preprocess, shape)
    layer.trainable = False
    return layer
