"""Augmented images: training images with an occluder painted on, or framed less well.

Their occluders' masks are known, so they can teach the heads and calibrate the hidden share.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from comp_keras.backbones.view import WHOLE, View
from comp_keras.compnet.auto import painting
from comp_keras.compnet.auto.thin_filter import ThinFilter
from comp_keras.compnet.examples import (
    Example,
    FeatureDataset,
    ImageFormat,
    TrainingSubset,
    batches_of_one_shape,
)
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.recipe import Recipe
from comp_keras.core.aliases import Array
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import stable_order
from comp_keras.core.tensors import traced
from comp_keras.data.resizing import box_of_crop, resize_array, shrink_array

PASTED = "pasted"  # White, noise, textures or cut-outs are pasted over the image.
FROM_SIDE = "from side"  # One large object reaches in from a side.
OTHER_CLASS = "other class"  # An object of another known class is in front.
THIN = "thin"  # Slats, a mesh, leaves or twigs are in front.
TRUNCATED = "truncated"  # Only a piece of the object is in the frame.
DISTANT = "distant"  # The object has a low resolution.
# How often each kind is drawn. The mix was chosen on held-out vehicle crops from PASCAL VOC.
KIND_PROBABILITIES = {
    PASTED: 0.4,
    FROM_SIDE: 0.12,
    OTHER_CLASS: 0.15,
    THIN: 0.11,
    TRUNCATED: 0.12,
    DISTANT: 0.1,
}
# These bound the time on a small data set. A tiny one gets more per image, up to `_ENOUGH`.
_USUAL_PER_IMAGE, _MOST_PER_IMAGE, _ENOUGH = 8, 32, 600


class AugmentedImage(NamedTuple):
    source: Example
    kind: str
    image: Array  # (H, W, channels)
    mask: Array  # (H, W): 1 on the occluder.


def augmented_count(recipe: Recipe, num_images: int) -> int:
    """Return how many augmented images are made from that many training images."""
    usual = max(_USUAL_PER_IMAGE * num_images, _ENOUGH)
    return min(recipe.occluded_copies, usual, _MOST_PER_IMAGE * num_images)


def augmented_images(
    subset: TrainingSubset,
    backgrounds: Sequence[Array],
    image_format: ImageFormat,
    object_masks: Mapping[int, Array],
    recipe: Recipe,
    progress: Progress,
) -> Iterator[AugmentedImage]:
    """Yield the recipe's number of augmented images. The originals take turns, by their keys.

    An original's key and the number of the turn seed each image. Adding other originals therefore
    leaves most of the images as they were, and a cache has their features.

    `object_masks` holds the masks of boxes, by their row in the feature store. An object that has
    one is cut out along it when it serves as an occluder.
    """
    kinds = list(KIND_PROBABILITIES)
    training_painter, held_out_painter = painting.split_occluders(backgrounds, image_format)
    order = np.argsort(np.array([e.key for e in subset.with_pixels], "uint64"), kind="stable")
    draw_other_class = _other_class_sampler(subset, object_masks)
    is_one_class = len({example.label for example in subset.with_pixels}) == 1
    count = augmented_count(recipe, len(order))
    for number in progress.track(range(count), count):
        index = order[number % len(order)]
        source, image = subset.with_pixels[index], subset.pixels.read(index, 0).astype("float32")
        rng = np.random.default_rng([source.key, number // len(order)])
        painter = held_out_painter if source.held_out else training_painter
        kind = str(rng.choice(kinds, p=list(KIND_PROBABILITIES.values())))
        mask = np.zeros(image.shape[:2], bool)
        if kind == OTHER_CLASS and is_one_class:  # No position could tell the two objects apart.
            kind = FROM_SIDE
        if kind == PASTED:
            image, mask = painter.cut_paste(image, rng)
        elif kind == FROM_SIDE:
            image, mask = painting.paint_from_side(image, painter, rng)
        elif kind == OTHER_CLASS:
            image, mask = painting.paint_other_object(image, *draw_other_class(source, rng), rng)
        elif kind == THIN:
            image, mask = painting.paint_thin(image, painter, rng)
        elif kind == DISTANT:
            image = painting.coarsen(image, rng)
        else:
            truncated = painting.truncate(image, rng)
            # A model of boxes may be given tight crops too, so most of these only lose the margin.
            is_tight = source.box and rng.integers(4)
            image = (
                resize_array(box_of_crop(image), image_format.shape[:2]) if is_tight else truncated
            )
        yield AugmentedImage(source, kind, image, mask)


def add_augmented_images(
    dataset: FeatureDataset,
    augmented: Iterable[AugmentedImage],
    thin_filter: ThinFilter | None,
    view: View = WHOLE,
) -> FeatureDataset:
    """Run the backbone on augmented images. The thin filter runs first, as it will in use."""
    store, examples = dataset.store, list(dataset.augmented)
    inpaint = thin_filter and traced(thin_filter.__call__, reduce_retracing=True)
    for batch in batches_of_one_shape(augmented, lambda entry: entry.image.shape):
        images = np.stack([entry.image for entry in batch])
        inpainted = np.zeros(images.shape[:3], "float32")
        if inpaint:
            images, inpainted = map(np.asarray, inpaint(images))
        for row, entry, found in zip(store.extend(images), batch, inpainted, strict=True):
            examples.append(_as_example(store, row, entry, found, view))
    return dataclasses.replace(dataset, augmented=examples)


def _as_example(
    store: FeatureStore, row: int, entry: AugmentedImage, inpainted: Array, view: View
) -> Example:
    """Describe a stored image. What the thin filter has inpainted no longer counts as covered."""
    mask, inpainted = (np.asarray(view.cut(x[None]))[0] for x in (entry.mask, inpainted))
    covered = mask * (1 - inpainted)
    return dataclasses.replace(
        entry.source,
        row=row,
        original=entry.source.row,
        kind=entry.kind,
        box=None if entry.kind == TRUNCATED else entry.source.box,
        occluded_fraction=float(mask.mean()),
        inpainted_fraction=float(inpainted.mean()),
        masks=[shrink_array(covered, store.grid([row], layer)) for layer in range(store.columns)],
    )


def _other_class_sampler(
    subset: TrainingSubset, object_masks: Mapping[int, Array]
) -> Callable[[Example, np.random.Generator], tuple[Array, Array | None]]:
    """Return a function that draws an image of another class than an example's, and its mask.

    A held-out example gets a held-out image, if there is one. An image that has a mask comes
    without its margin.
    """
    labels = np.array([example.label for example in subset.with_pixels])
    held_out = np.array([example.held_out for example in subset.with_pixels])
    keys = np.array([example.key for example in subset.with_pixels], "uint64")

    def draw(source: Example, rng: np.random.Generator) -> tuple[Array, Array | None]:
        others = labels != source.label
        same_side = others & (held_out == source.held_out)
        candidates = np.flatnonzero(same_side if same_side.any() else others)
        index = candidates[stable_order(keys[candidates], rng)[0]]
        image, mask = subset.pixels.read(index, 0), object_masks.get(subset.with_pixels[index].row)
        return image if mask is None else box_of_crop(image), mask

    return draw
