"""What a CompositionalNet's `adapt` and `fit` do: read the user's data, and adapt or cache it."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from comp_keras.compnet.adaptation.algorithm import adapt_parts
from comp_keras.compnet.adaptation.paint import Canvas
from comp_keras.compnet.adaptation.sample import TrainingSubset, sample_images
from comp_keras.compnet.batches import Batch, read_backgrounds
from comp_keras.compnet.feature_store import CachedData, FeatureStore, unit_feature_store
from comp_keras.compnet.fit_call import FitCall
from comp_keras.compnet.parts import blank_head, make_parts
from comp_keras.compnet.photos.source import PhotoSource
from comp_keras.core import distribution
from comp_keras.core.aliases import Array, PathLike
from comp_keras.core.labels import check_labels
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import read_ahead

if TYPE_CHECKING:
    from comp_keras.compnet.model import CompositionalNet


def adapt(
    model: "CompositionalNet", batches: Iterator[Batch], backgrounds: Any, progress: Progress
) -> None:
    """Adapt a model to labelled batches."""
    backgrounds = _backgrounds(model, backgrounds)
    with progress.timed("features"):
        sample = _sample(model, _checked(model, batches, progress), _feature_store(model))
    _adapt_to(model, sample, backgrounds, progress)


def prepare_fit(
    model: "CompositionalNet",
    call: FitCall,
    backgrounds: Any,
    cache: bool | PathLike,
    photos: PhotoSource | None,
    *,
    adapts: bool,
) -> None:
    """Do what precedes Keras's `fit`: adapt, and replace the call's images with their features.

    Args:
        model: The model to train.
        call: The arguments for Keras, which are changed in place.
        backgrounds: As for `CompositionalNet.adapt`.
        cache: The `cache_features` argument.
        photos: What the call's crops come from, if it was given photos.
        adapts: Whether to adapt on the training rows. With a cache, one pass serves both ends.
    """
    progress = Progress(bool(call.arguments.get("verbose", "auto")))
    training_batches = photos.batches if photos else call.training_batches
    if photos and adapts:
        backgrounds = photos.backgrounds(backgrounds)
    if not cache:
        if adapts:
            adapt(model, training_batches(), backgrounds, progress)
        return
    if model.backbone.trainable_weights:
        raise ValueError("`cache_features` needs a frozen backbone. Leave it out to train that.")
    batches = _checked(model, training_batches(), progress)
    training = CachedData(_feature_store(model, None if cache is True else Path(cache)))
    if adapts:
        backgrounds = _backgrounds(model, backgrounds)
        with progress.timed("features"):
            sample = _sample(model, training.note_labels(batches), training.store, store_all=True)
        _adapt_to(model, sample, backgrounds, progress)
    else:
        training.add(batches)
    if cache_hits := training.store.cache_hits:
        progress.note(f"Took the features of {cache_hits:,} pictures from the cache.")
    training.store.drop_unused()
    call.train_on(training, np.random.default_rng(model.seed))
    if validation_batches := call.validation_batches():
        validation = CachedData(unit_feature_store(model.features, model.layer_names, (), None))
        validation.add(_checked(model, validation_batches, progress))
        call.validate_on(validation)


def _backgrounds(model: "CompositionalNet", given: Any) -> list[Array]:
    images = read_backgrounds(given, model.image_shape[2])
    model.check_scale(np.array([image.max(initial=0) for image in images]))
    return images


def _checked(
    model: "CompositionalNet", batches: Iterator[Batch], progress: Progress
) -> Iterator[Batch]:
    """Yield the batches, read ahead of the backbone, and refuse any that cannot be trained on."""
    for batch in progress(read_ahead(batches), "Features", unit=" batches"):
        model.check_images(batch.images)
        model.adopt_image_size(batch.images.shape[1:3])
        if batch.labels is None:
            raise ValueError("Labels are missing: pass `y`, or yield `(images, labels)` batches.")
        check_labels(batch.labels, model.num_classes)
        if not np.isfinite(batch.images).all():
            raise ValueError("Some images hold NaN or infinity. Check how they are scaled.")
        yield batch


def _feature_store(model: "CompositionalNet", path: Path | None = None) -> FeatureStore:
    """Return a store for training images. They skip the thin filter, which learns from them."""
    if not distribution.is_chief(model.distribute_strategy):
        path = None  # Workers may share a file system, so only one keeps its features.
    sources = [layer for layer in (model.preprocess, model.backbone) if layer is not None]
    return unit_feature_store(model.backbone_features, model.layer_names, sources, path)


def _sample(
    model: "CompositionalNet",
    batches: Iterator[Batch],
    store: FeatureStore,
    store_all: bool = False,
) -> TrainingSubset:
    sample = sample_images(
        batches, store, model.num_classes, model.recipe.occluded_copies, store_all=store_all
    )
    if sample.left_out:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in sample.left_out.items())
        warnings.warn(f"Adapting leaves out {causes}.", stacklevel=1)
    found = {example.label for example in sample.examples}
    if missing := [name for label, name in enumerate(model.class_names) if label not in found]:
        raise ValueError(
            f"There is no training image of the classes {missing}. Give every class some, and "
            "shuffle data of which `steps` or `validation_split` takes only a part."
        )
    return sample


def _adapt_to(
    model: "CompositionalNet",
    sample: TrainingSubset,
    backgrounds: Sequence[Array],
    progress: Progress,
) -> None:
    """Adapt copies of the parts on one device, and hand their weights to the model.

    So the model's own parts may be distributed, and an interruption harms none of them.
    """
    rows, layers = [example.row for example in sample.examples], range(len(model.heads))
    grids = [
        head.mixture.grid if head.built else sample.store.grid(rows, layer)
        for layer, head in enumerate(model.heads)
    ]
    depths = [sample.store.shape(rows[0], layer)[-1] for layer in layers]
    assert model.image_size is not None  # The first batch has set it, if nothing else had.
    value_range = (0, 255) if model.preprocess is not None else sample.black_and_white
    canvas = Canvas((*model.image_size, sample.channels), value_range)
    rng = np.random.default_rng(model.seed)

    def work() -> tuple[list[list[Array]], list[dict[str, Any]]]:
        heads = list(map(blank_head, model.heads, grids, depths))
        parts = make_parts(heads, model.recipe, canvas.shape[:2], sample.channels)
        chosen = adapt_parts(parts, sample, backgrounds, canvas, model.recipe, rng, progress)
        return [layer.get_weights() for layer in parts.layers], chosen

    weights, chosen = distribution.on_one_device(work)
    if not model.heads[0].built:
        model.build_parts(grids)
    model.take_adapted(weights, chosen)
    progress.show_seconds("Adapting")
