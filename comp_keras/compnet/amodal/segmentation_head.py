"""What a model learns from boxes: the layer that holds it, and its fitting.

For each class, the layer has a linear score that tells the class's cells from all others, and a few
typical shapes. It also has a linear classifier on the mean feature of an object's own cells.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.optimize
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
from comp_keras.compnet.auto.calibration import run_heads
from comp_keras.compnet.auto.linear_models import logistic_regression
from comp_keras.compnet.auto.search import Split, cross_entropy
from comp_keras.compnet.base_layers import Addition, value_now
from comp_keras.compnet.examples import (
    CLEAN,
    DIFFICULT,
    HEAD_BATCH_SIZE,
    Example,
    FeatureDataset,
    TrainingSubset,
    some_of_each_class,
)
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.head import CompositionalHead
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
_AUGMENTED_WEIGHT = 0.15  # The weight of an augmented image in the classifier; a real one has 1.
# The weights of `blend_logits` start from these usual values, and a penalty keeps them near those.
_USUAL_BLEND, _PULL_TO_USUAL = np.array([0.1, 1.5, 1.0]), 0.01


class SegmentationHead(Addition):
    """Holds each class's foreground weights and typical shapes, and the classifier of boxes.

    Args:
        num_classes: The model's number of classes.
        depth: The channels of all feature layers together.
        view: The part of a crop that the feature maps span.
    """

    def __init__(self, num_classes: int, depth: int, view: View) -> None:
        super().__init__(name="segmentation_head")
        self.view = view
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
        return value_now(self.flag)

    @property
    def knows_boxes(self) -> bool:
        return bool(self.switch)

    def cells(self, features: Sequence[Tensor]) -> Tensor:
        """Join each layer's (B, h, w, D) maps into (B, cells, depth) centred unit features."""
        units = [self.view.place(unit_length(tf.cast(maps, "float32"))) for maps in features]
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
        """Blend the heads' logits with those for the (B, depth) mean of the objects' own cells."""
        linear = ops.matmul(own_mean, self.kernel) + self.bias
        return blend_logits(head_logits, linear, occluded, self.blend_weights)


def blend_logits(heads: Tensor, linear: Tensor, occluded: Tensor, weights: Tensor) -> Tensor:
    """Mix (B, classes) logits. The more of a crop is `occluded`, the more weight the heads get."""
    occluded = occluded[:, None]
    return (weights[0] + weights[1] * occluded) * heads + weights[2] * (1 - occluded) * linear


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
    layer.blend_weights.assign([1, 0, 0])  # The heads alone decide, until a classifier is fitted.
    return {example.row: mask for example, mask in zip(examples, masks, strict=True)}


def fit_box_classifier(
    layer: SegmentationHead,
    validation_heads: Sequence[CompositionalHead],
    dataset: FeatureDataset,
    split: Split,
) -> None:
    """Fit the classifier without the held-out images, the blend on those, and then refit on all."""
    examples = [example for example in dataset.examples if example.box]
    means = _own_means(layer, dataset.store, examples)
    labels = np.array([example.label for example in examples])
    held_out = np.array([example.held_out for example in examples])
    is_real = [example.kind in (CLEAN, DIFFICULT) for example in examples]
    weights = np.where(is_real, 1.0, _AUGMENTED_WEIGHT)

    kernel, bias = logistic_regression([means[~held_out]], labels[~held_out], weights[~held_out])
    outputs = run_heads(validation_heads, dataset.store, [e for e in examples if e.held_out])
    linear = means[held_out] @ kernel + bias

    def loss(blend: Array) -> float:
        logits = blend_logits(outputs.logits, linear, outputs.stats.occluded, blend)
        error = cross_entropy(logits, labels[held_out], split.held_out_images, weights[held_out])
        return error + _PULL_TO_USUAL * np.sum(np.square(blend - _USUAL_BLEND))

    blend = scipy.optimize.minimize(loss, _USUAL_BLEND, bounds=[(0, 4)] * 3).x
    layer.blend_weights.assign(blend)
    kernel, bias = logistic_regression([means], labels, weights)
    layer.kernel.assign(kernel)
    layer.bias.assign(bias)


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


def _own_means(layer: SegmentationHead, store: FeatureStore, examples: Sequence[Example]) -> Array:
    """Return (N, depth): the mean feature of each object's own cells."""

    @traced(input_signature=stored_specs(store))
    def own_mean(features: list[Tensor], layout: CellLayout) -> Tensor:
        cells = layer.cells(features)
        return weighted_mean(cells, ForegroundSegmenter(cells, layout).pooling_weights())

    return np.concatenate([own_mean(*batch) for _, *batch in stored_crops(store, examples)])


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
