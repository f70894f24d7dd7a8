"""Learning from boxes what each class looks like against its surroundings, and its shapes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from sklearn.cluster import KMeans

from comp_keras.compnet.adaptation.corpus import Example, first_of_each_class
from comp_keras.compnet.adaptation.sample import TrainingSubset
from comp_keras.compnet.amodal.foreground import ForegroundSegmenter
from comp_keras.compnet.amodal.grid import BOX_CELLS, GRID, IN_BOX, MASK_SIDE, CellLayout, cells_of
from comp_keras.compnet.amodal.segmentation_head import BLOB, NUM_SHAPES, SegmentationHead
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.progress import Progress
from comp_keras.core.tensors import traced

_PENALTY = 0.1  # On the squared looks, against the mean variance of a feature.
_OBJECTS_PER_SHAPE = 8
_BATCH_SIZE = 32


def learn_outlines(
    outliner: SegmentationHead | None,
    sample: TrainingSubset,
    rng: np.random.Generator,
    progress: Progress,
) -> dict[int, Array]:
    """Set the looks and shapes, if the sample was cut from photos.

    An object's mask is that of its label file. Without one it is first guessed from the crop
    alone, and then again with the looks. Returns the (side, side) mask of each paintable row.
    """
    if outliner is None or not sample.has_boxes:
        return {}
    store, examples = sample.store, sample.paintable
    outliner.mean.assign(_mean_feature(outliner, store, first_of_each_class(examples, 20)))
    for _ in progress(range(2), "Outlines"):
        masks = _masks(outliner, sample)
        outliner.looks.assign(_fit_looks(outliner, store, examples, masks))
        outliner.flag.assign(1)
    cells = np.asarray(cells_of(masks.astype("float32")))[:, IN_BOX > 0]
    labels = np.array([example.label for example in examples])
    whole = np.array([bool(example.framing and example.framing.whole) for example in examples])
    shapes = []
    for label in range(outliner.shapes.shape[0]):
        own = labels == label
        chosen = cells[own & whole] if (own & whole).sum() >= _OBJECTS_PER_SHAPE else cells[own]
        shapes.append(_cluster_shapes(chosen, rng))
    outliner.shapes.assign(np.stack(shapes))
    return {example.row: mask for example, mask in zip(examples, masks, strict=True)}


def stored_crops(
    store: FeatureStore, examples: Sequence[Example]
) -> Iterator[tuple[slice, list[Array], CellLayout]]:
    """Yield the place of each batch among examples from photos, its features and its layout."""
    for start in range(0, len(examples), _BATCH_SIZE):
        batch = examples[(place := slice(start, start + _BATCH_SIZE))]
        rows = [example.row for example in batch]
        layouts = [example.framing.layout for example in batch if example.framing]
        features = [store.stack(rows, layer) for layer in range(store.columns)]
        yield place, features, CellLayout(*np.stack(layouts, axis=1).astype("float32"))


def stored_specs(store: FeatureStore) -> list[Any]:
    """Describe the features and the layout from `stored_crops`."""
    cells = tf.TensorSpec((None, GRID * GRID))
    return [[store.spec(layer) for layer in range(store.columns)], CellLayout(cells, cells)]


def _mean_feature(
    outliner: SegmentationHead, store: FeatureStore, examples: Sequence[Example]
) -> Array:
    batches = stored_crops(store, examples)
    sums = [np.mean(outliner.cells(features), axis=1).sum(axis=0) for _, features, _ in batches]
    return np.sum(sums, axis=0) / len(examples)


def _masks(outliner: SegmentationHead, sample: TrainingSubset) -> Array:
    """Return the (N, side, side) booleans of the paintable examples."""

    pixels, numbers = tf.TensorSpec(sample.pixels.spec(0).shape), tf.TensorSpec((None,), "int64")

    @traced(input_signature=[*stored_specs(sample.store), pixels, numbers])
    def outline(
        features: list[Tensor], layout: CellLayout, crops: Tensor, labels: Tensor
    ) -> Tensor:
        cells = outliner.cells(features)
        return (
            ForegroundSegmenter(cells, layout).mask(crops, outliner.class_scores(cells, labels))
            > 0.5
        )

    examples = sample.paintable
    masks = np.zeros((len(examples), MASK_SIDE, MASK_SIDE), bool)
    labels, rows = np.array([example.label for example in examples]), np.arange(len(examples))
    for place, features, layout in stored_crops(sample.store, examples):
        crops = sample.pixels.stack(rows[place], 0).astype("float32")
        masks[place] = outline(features, layout, crops, labels[place])
    for row, example in enumerate(examples):
        if example.framing and example.framing.mask is not None:
            masks[row] = example.framing.mask
    return masks


def _fit_looks(
    outliner: SegmentationHead, store: FeatureStore, examples: Sequence[Example], masks: Array
) -> Array:
    """Regress each class's masks on the cells of all crops, and return (classes, depth) weights.

    The other classes' boxes are its negatives too, so it cannot just learn where a box lies. What
    another box or an ignored region covers may be of any class, and is left out.
    """
    depth = outliner.mean.shape[0]
    squares, products = np.zeros((depth, depth)), np.zeros(outliner.looks.shape)
    for place, features, layout in stored_crops(store, examples):
        shares = np.asarray(cells_of(masks[place].astype("float32")))
        known = layout.in_photo * (1 - layout.shared * (shares < 0.5))
        cells = np.asarray(outliner.cells(features)) * known[..., None]
        flat = cells.reshape(len(cells) * GRID * GRID, depth)
        squares += flat.T @ flat
        labels = [example.label for example in examples[place]]
        np.add.at(products, labels, np.einsum("bp,bpd->bd", shares, cells))
    penalty = _PENALTY * np.trace(squares) / depth + 1e-6
    return np.linalg.solve(squares + penalty * np.eye(depth), products.T).T


def _cluster_shapes(cells: Array, rng: np.random.Generator) -> Array:
    """Group (N, box cells) masks and their mirror images. A class of few repeats its shapes."""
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
