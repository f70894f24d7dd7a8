"""What a model learns from boxes: the layer that holds it, and its fitting.

For each class, the layer has a linear score that tells the class's cells from all others, and a few
typical shapes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops
from sklearn.cluster import KMeans

from comp_keras.backbones.view import View
from comp_keras.compnet.amodal.foreground import ForegroundSegmenter
from comp_keras.compnet.amodal.grid import (
    BOX_CELLS,
    GRID,
    IN_BOX,
    MASK_SIDE,
    RADII,
    CellLayout,
    cells_of,
)
from comp_keras.compnet.base_layers import Addition, is_set
from comp_keras.compnet.examples import (
    HEAD_BATCH_SIZE,
    Example,
    TrainingSubset,
    some_of_each_class,
)
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.progress import Progress
from comp_keras.core.tensors import traced, unit_length

# The constants of this file were chosen with DINOv2-S on PASCAL VOC's training photos.
NUM_SHAPES = 6  # Typical shapes per class. Saved models depend on this number.
# A soft ellipse, which is the shape of an object of which nothing is known.
BLOB = np.clip(1.6 - 1.2 * RADII[IN_BOX > 0], 0.02, 0.98).reshape(BOX_CELLS, BOX_CELLS)
_OBJECTS_PER_SHAPE = 8  # A class gets at most one shape for this many masks.
_IMAGES_FOR_MEAN = 20  # Per class, to estimate the mean feature. This bounds the time.
_RIDGE_PENALTY = 0.1  # On the squared foreground weights, relative to a feature's mean variance.


class SegmentationHead(Addition):
    """Holds each class's foreground weights and typical shapes.

    A model of format 3 to 5 also has a classifier of its own for boxes, which is kept here.

    Args:
        num_classes: The model's number of classes.
        depths: The channels of each head's layer.
        view: The part of a crop that the feature maps span.
    """

    def __init__(self, num_classes: int, depths: Sequence[int], view: View) -> None:
        super().__init__(name="segmentation_head")
        self.view, self.num_layers, depth = view, len(depths), sum(depths)
        self.flag = self.add_table("knows_boxes")
        self.mean = self.add_table("mean", (depth,))
        self.foreground_weights = self.add_table("foreground_weights", (num_classes, depth))
        self.shapes = self.add_table("shapes", (num_classes, NUM_SHAPES, BOX_CELLS, BOX_CELLS))
        self.kernel = self.add_table("kernel", (depth, num_classes))
        self.bias = self.add_table("bias", (num_classes,))
        self.blend_weights = self.add_table("blend_weights", (3,))
        self.built = True

    @property
    def switch(self) -> int:
        return self.knows_boxes + self.has_classifier

    @property
    def knows_boxes(self) -> bool:
        return is_set(self.flag)

    @property
    def has_classifier(self) -> bool:
        return is_set(self.blend_weights)

    def cells(self, features: Sequence[Tensor]) -> Tensor:
        """Join each head's (B, h, w, D) maps into (B, cells, depth) centred unit features."""
        own = features[: self.num_layers]
        units = [self.view.place(unit_length(tf.cast(maps, "float32"))) for maps in own]
        joined = tf.concat([_on_grid(maps) for maps in units], axis=-1) / len(units) ** 0.5
        return unit_length(tf.reshape(joined, (-1, GRID * GRID, joined.shape[-1])) - self.mean)

    def class_scores(self, cells: Tensor, class_id: Tensor) -> Tensor:
        """Return (B, cells): how much each looks like its crop's class, or None if not learned."""
        if not self.knows_boxes:
            return None
        return ops.einsum("bpd,bd->bp", cells, ops.take(self.foreground_weights, class_id, axis=0))

    def shapes_of(self, class_id: Tensor) -> Tensor:
        """Return the classes' typical shapes, as (B, shapes, cells, cells) probabilities."""
        shapes = ops.take(self.shapes, class_id, axis=0)
        return shapes if self.knows_boxes else shapes + BLOB.astype("float32")

    def logits(self, head_logits: Tensor, own_mean: Tensor, occluded: Tensor) -> Tensor:
        """Blend the heads' logits with those for the (B, depth) mean of the objects' own cells.

        The more of a crop is `occluded`, the more weight the heads get.
        """
        linear = ops.matmul(own_mean, self.kernel) + self.bias
        occluded, weights = occluded[:, None], self.blend_weights
        of_heads = weights[0] + weights[1] * occluded
        return of_heads * head_logits + weights[2] * (1 - occluded) * linear


def weighted_mean(cells: Tensor, weights: Tensor) -> Tensor:
    """Average (B, cells, D) features with (B, cells) weights."""
    return ops.einsum("bp,bpd->bd", weights / ops.sum(weights, axis=1, keepdims=True), cells)


def fit_class_masks(
    layer: SegmentationHead, subset: TrainingSubset, rng: np.random.Generator, progress: Progress
) -> dict[int, Array]:
    """Learn each class's foreground weights and shapes, from crops of photos.

    An object's mask comes from its label file. If it has none, the mask is first guessed from the
    crop alone, and then again with the foreground weights that those guesses gave. Returns the
    (side, side) masks, by their object's row in the feature store.
    """
    store, examples = subset.store, subset.with_pixels
    layer.mean.assign(_mean_feature(layer, store, some_of_each_class(examples, _IMAGES_FOR_MEAN)))
    for _ in progress.track(range(2), 2):
        masks = _masks(layer, subset)
        layer.foreground_weights.assign(_fit_foreground_weights(layer, store, examples, masks))
        layer.flag.assign(1)
    cells = np.asarray(cells_of(masks.astype("float32")))[:, IN_BOX > 0]
    labels = np.array([example.label for example in examples])
    whole = np.array([bool(example.box and example.box.whole) for example in examples])
    shapes = []
    for label in range(layer.shapes.shape[0]):
        own = labels == label
        chosen = cells[own & whole] if (own & whole).sum() >= _OBJECTS_PER_SHAPE else cells[own]
        shapes.append(_cluster_shapes(chosen, rng))
    layer.shapes.assign(np.stack(shapes))
    return {example.row: mask for example, mask in zip(examples, masks, strict=True)}


def _mean_feature(
    layer: SegmentationHead, store: FeatureStore, examples: Sequence[Example]
) -> Array:
    batches = stored_crops(store, examples)
    sums = [np.mean(layer.cells(features), axis=1).sum(axis=0) for _, features, _ in batches]
    return np.sum(sums, axis=0) / len(examples)


def _masks(layer: SegmentationHead, subset: TrainingSubset) -> Array:
    """Return the (N, side, side) boolean masks of the examples that kept their pixels."""
    pixels, numbers = tf.TensorSpec(subset.pixels.spec(0).shape), tf.TensorSpec((None,), "int64")

    @traced(input_signature=[*stored_specs(subset.store), pixels, numbers])
    def segment(features: Tensor, layout: CellLayout, crops: Tensor, labels: Tensor) -> Tensor:
        cells = layer.cells(features)
        class_scores = layer.class_scores(cells, labels)
        return ForegroundSegmenter(cells, layout).mask(crops, class_scores) > 0.5

    examples = subset.with_pixels
    masks = np.zeros((len(examples), MASK_SIDE, MASK_SIDE), bool)
    labels, indices = np.array([example.label for example in examples]), np.arange(len(examples))
    for span, features, layout in stored_crops(subset.store, examples):
        crops = subset.pixels.stack(indices[span], 0).astype("float32")
        masks[span] = segment(features, layout, crops, labels[span])
    for index, example in enumerate(examples):
        if example.box and example.box.mask is not None:
            masks[index] = example.box.mask
    return masks


def _fit_foreground_weights(
    layer: SegmentationHead, store: FeatureStore, examples: Sequence[Example], masks: Array
) -> Array:
    """Regress each class's masks on the cells of all crops, and return (classes, depth) weights.

    The boxes of the other classes serve as negatives too, so a class cannot simply learn where a
    box lies. Cells under another box or an ignored region may show any class, and are left out.
    """
    depth = layer.mean.shape[0]
    squares, products = np.zeros((depth, depth)), np.zeros(layer.foreground_weights.shape)
    for span, features, layout in stored_crops(store, examples):
        targets = np.asarray(cells_of(masks[span].astype("float32")))
        known = layout.in_photo * (1 - layout.in_other_box * (targets < 0.5))
        cells = np.asarray(layer.cells(features)) * known[..., None]
        flat = cells.reshape(len(cells) * GRID * GRID, depth)
        squares += flat.T @ flat
        labels = [example.label for example in examples[span]]
        np.add.at(products, labels, np.einsum("bp,bpd->bd", targets, cells))
    penalty = _RIDGE_PENALTY * np.trace(squares) / depth + 1e-6
    return np.linalg.solve(squares + penalty * np.eye(depth), products.T).T


def _cluster_shapes(cells: Array, rng: np.random.Generator) -> Array:
    """Run k-means on (N, box cells) masks and their mirror images. A small class repeats shapes."""
    mirrored = cells.reshape(-1, BOX_CELLS, BOX_CELLS)[..., ::-1]
    masks = np.concatenate([cells, mirrored.reshape(cells.shape)])
    count = min(NUM_SHAPES, len(masks) // _OBJECTS_PER_SHAPE, len(np.unique(masks, axis=0)))
    groups = np.zeros(len(masks), int)
    if count > 1:
        groups = KMeans(count, n_init=3, random_state=rng.integers(2**31)).fit_predict(masks)
    shapes = [
        (masks[groups == group].sum(axis=0) + BLOB.ravel()) / (np.sum(groups == group) + 1)
        for group in range(max(count, 1))
    ]
    return np.resize(shapes, (NUM_SHAPES, BOX_CELLS, BOX_CELLS))


def stored_crops(
    store: FeatureStore, examples: Sequence[Example]
) -> Iterator[tuple[slice, list[Array], CellLayout]]:
    """Yield batches of crops: their span among the examples, their features and their layout."""
    for start in range(0, len(examples), HEAD_BATCH_SIZE):
        batch = examples[(span := slice(start, start + HEAD_BATCH_SIZE))]
        rows = [example.row for example in batch]
        layouts = [example.box.layout for example in batch if example.box]
        features = [store.stack(rows, layer) for layer in range(store.columns)]
        yield span, features, CellLayout(*np.stack(layouts, axis=1).astype("float32"))


def stored_specs(store: FeatureStore) -> list[Any]:
    """Return the shapes and types of the features and the layout that `stored_crops` yields."""
    cells = tf.TensorSpec((None, GRID * GRID))
    return [[store.spec(layer) for layer in range(store.columns)], CellLayout(cells, cells)]


def _on_grid(maps: Tensor) -> Tensor:
    if tuple(maps.shape[1:3]) == (GRID, GRID):
        return maps
    shrinks = max(side or 0 for side in maps.shape[1:3]) > GRID
    return tf.image.resize(maps, (GRID, GRID), antialias=shrinks)
