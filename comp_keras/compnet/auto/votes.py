"""Votes: each visible position names the class whose training images have the most similar feature.

The heads share a few hundred kernels among all classes, and read deep layers, whose cells an
occluder reaches from afar. The votes read an earlier layer, and keep up to 256 prototypes for each
class. So they can tell similar classes apart by a small visible piece.
"""

import math
from collections.abc import Sequence

import numpy as np
import scipy.linalg
from keras import ops

from comp_keras.compnet.base_layers import Addition, is_set
from comp_keras.compnet.clustering import directions, fit_vmf_mixture
from comp_keras.compnet.examples import HEAD_BATCH_SIZE, Example, by_class
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.core.aliases import Array, Size, Tensor
from comp_keras.core.sequences import at_most
from comp_keras.core.tensors import never_zero, shrink_mask, unit_length

# These bound the size and the time of the layer. Saved models depend on them and on the next one.
_MOST_PROTOTYPES, _MOST_PER_CLASS, _MOST_DIMENSIONS, _MOST_SIDE = 12_288, 256, 64, 16
# The next four were chosen on held-out images of five data sets, with ResNet-18.
_SHARPNESS = 20.0  # Multiplies a position's cosines before the softmax over the classes.
_IMAGE_SPREAD_WEIGHT = 5.0  # How much the projection shuns what differs within a class.
_SHRINKAGE = 0.1  # Keeps it from enlarging directions that hardly vary.
_LEAST_SEPARATION = 0.02  # Directions in which the classes' means agree keep about this variance.
# These bound the time of fitting.
_MOST_IMAGES, _FEWEST_PER_CLASS, _CELLS_PER_PROTOTYPE, _EM_STEPS = 4000, 10, 10, 6
_CONCENTRATION = 100.0  # So high that EM works much like k-means.


class Votes(Addition):
    """Holds a projection of one layer's features, and each class's prototypes in that space.

    Args:
        num_classes: The model's number of classes.
        grid: The largest height and width of the layer's maps.
        depth: Their channels.
    """

    def __init__(self, num_classes: int, grid: Size, depth: int) -> None:
        super().__init__(name="votes")
        self.num_classes, self.pool_size = num_classes, math.ceil(max(grid) / _MOST_SIDE)
        self.per_class = int(np.clip(_MOST_PROTOTYPES // num_classes, 1, _MOST_PER_CLASS))
        width = min(depth, _MOST_DIMENSIONS)
        self.center = self.add_table("center", (depth,))
        self.projection = self.add_table("projection", (depth, width))
        self.prototypes = self.add_table("prototypes", (width, num_classes * self.per_class))
        # The votes' weight in the logits of a clear image, and in those of an occluded one.
        self.blend_weights = self.add_table("blend_weights", (2,))
        self.built = True

    @property
    def switch(self) -> int:
        return is_set(self.blend_weights)

    def cells(self, features: Tensor) -> Tensor:
        """Return (B, h, w, D) maps as unit vectors, on a grid that is not too large."""
        units = unit_length(ops.cast(features, "float32"))
        if self.pool_size == 1:
            return units
        return unit_length(ops.average_pool(units, self.pool_size, padding="same"))

    def call(self, features: Tensor, weights: Tensor) -> Tensor:
        """Return the (B, classes) shares of the votes, under (B, h, w) weights on any grid."""
        cells = self.cells(features)
        rows = ops.reshape(cells, (-1, cells.shape[-1])) - self.center
        cosines = ops.matmul(unit_length(ops.matmul(rows, self.projection)), self.prototypes)
        nearest = ops.max(ops.reshape(cosines, (-1, self.num_classes, self.per_class)), axis=-1)
        votes = ops.reshape(ops.softmax(_SHARPNESS * nearest), (*ops.shape(cells)[:3], -1))
        weights = shrink_mask(weights, cells)
        shares = ops.sum(weights * votes, axis=(1, 2)) / ops.sum(weights, axis=(1, 2))
        return ops.reshape(shares, (-1, self.num_classes))

    def logits(self, shares: Tensor, clear: Tensor) -> Tensor:
        """Return what the votes add to the logits, given the gate's (B, 1) share of `clear`."""
        weights = never_zero(self.blend_weights)
        return (clear * weights[0] + (1 - clear) * weights[1]) * shares


def fit_prototypes(
    layer: Votes,
    store: FeatureStore,
    examples: Sequence[Example],
    frame: Tensor,
    rng: np.random.Generator,
) -> None:
    """Set all but the blend's weights, from clean examples. The store's last column is read.

    `frame` is as from `Pooling`. The positions to which it gives little weight are left out.
    """
    count, groups = max(_FEWEST_PER_CLASS, _MOST_IMAGES // layer.num_classes), by_class(examples)
    rows = ([e.row for e in at_most(count, groups[label])] for label in range(layer.num_classes))
    samples, means = zip(
        *(_sample_cells(layer, store, own, frame, rng) for own in rows), strict=True
    )
    center, projection = _discriminant_projection(samples, means)
    projection = projection[:, : layer.projection.shape[1]].astype("float32")
    prototypes = []
    for cells in samples:
        points = directions((cells - center) @ projection, np.zeros((), "float32"))
        seeds = points[np.resize(rng.permutation(len(points)), layer.per_class)]
        if len(points) > layer.per_class:
            seeds = fit_vmf_mixture(points, seeds, _CONCENTRATION, max_steps=_EM_STEPS).centers
        prototypes.append(seeds)
    layer.center.assign(center)
    layer.projection.assign(projection)
    layer.prototypes.assign(np.concatenate(prototypes).T)


def _sample_cells(
    layer: Votes, store: FeatureStore, rows: Sequence[int], frame: Tensor, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return (N, D) cells that are drawn evenly from some images, and each image's mean cell."""
    count, drawn, means = math.ceil(_CELLS_PER_PROTOTYPE * layer.per_class / len(rows)), [], []
    for batch in store.batches(rows, HEAD_BATCH_SIZE):
        maps = np.asarray(layer.cells(store.stack(batch, store.columns - 1)))
        weights = np.asarray(shrink_mask(frame, maps))[0, ..., 0]
        for cells in maps[:, weights >= weights.max() / 2]:
            drawn.append(cells[rng.permutation(len(cells))[:count]])
            means.append(cells.mean(axis=0))
    return np.concatenate(drawn), np.stack(means)


def _discriminant_projection(
    samples: Sequence[Array], image_means: Sequence[Array]
) -> tuple[Array, Array]:
    """Return the cells' mean, and (D, D) directions, from the most telling to the least.

    This is Fisher's discriminant, with each direction scaled by how far it separates the classes.
    Both arguments have one entry per class.
    """
    class_means = np.stack([means.mean(axis=0) for means in image_means])
    center = class_means.mean(axis=0)

    def spread(groups: Sequence[Array], origins: Sequence[Array]) -> Array:
        offsets = (group - origin for group, origin in zip(groups, origins, strict=True))
        total = sum((x.T @ x for x in offsets), np.zeros((len(center),) * 2))
        return total / sum(map(len, groups))

    of_cells = spread(samples, [center] * len(samples))
    between = spread([class_means], [center]) + _LEAST_SEPARATION * of_cells
    within = of_cells + _IMAGE_SPREAD_WEIGHT * spread(image_means, list(class_means))
    within += (_SHRINKAGE * np.diagonal(of_cells).mean() + 1e-12) * np.eye(len(center))
    separations, axes = scipy.linalg.eigh(between, within)
    return center, (axes * np.sqrt(separations.clip(0)))[:, ::-1]
