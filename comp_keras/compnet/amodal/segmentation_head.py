"""What a model learns from boxes about each class: its look against its surroundings, and shape."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.compnet.amodal.foreground import ForegroundSegmenter
from comp_keras.compnet.amodal.grid import BOX_CELLS, GRID, IN_BOX, RADII
from comp_keras.compnet.base_layers import OptionalLayer
from comp_keras.core.aliases import Tensor
from comp_keras.core.tensors import unit_length

NUM_SHAPES = 6  # Per class.
_LEAST_WEIGHT, _SHARED_WEIGHT = 0.02, 0.3  # Of a cell in the mean feature.
# The shape of an object of which nothing is known.
BLOB = np.clip(1.6 - 1.2 * RADII[IN_BOX > 0], 0.02, 0.98).reshape(BOX_CELLS, BOX_CELLS)


class SegmentationHead(OptionalLayer, saved_as="outliner", since_format=3):
    """Holds, per class, a linear score of a cell against all surroundings, and a few shapes.

    It also has a linear classifier on the mean feature of an object's own cells.

    Args:
        num_classes: Of the model.
        depth: The channels of all tapped layers together.
    """

    def __init__(self, num_classes: int, depth: int) -> None:
        super().__init__()
        self.flag = self.add_table("knows_boxes")
        self.mean = self.add_table("mean", (depth,))
        self.looks = self.add_table("looks", (num_classes, depth))
        self.shapes = self.add_table("shapes", (num_classes, NUM_SHAPES, BOX_CELLS, BOX_CELLS))
        self.kernel = self.add_table("kernel", (depth, num_classes))
        self.bias = self.add_table("bias", (num_classes,))
        self.shares = self.add_table("shares", (3,))  # As for `mix_logits`.
        self.built = True

    @property
    def knows_boxes(self) -> bool:
        with tf.init_scope():
            return bool(self.flag.numpy())

    def cells(self, features: Sequence[Tensor]) -> Tensor:
        """Join each layer's (B, h, w, D) maps into (B, cells, depth) centred unit features."""
        units = [unit_length(tf.cast(maps, "float32")) for maps in features]
        joined = tf.concat([_on_grid(maps) for maps in units], axis=-1) / len(units) ** 0.5
        return unit_length(tf.reshape(joined, (-1, GRID * GRID, joined.shape[-1])) - self.mean)

    def class_scores(self, cells: Tensor, class_id: Tensor) -> Tensor:
        """Return (B, cells): how much each looks like its crop's class. None without boxes."""
        if not self.knows_boxes:
            return None
        return ops.einsum("bpd,bd->bp", cells, ops.take(self.looks, class_id, axis=0))

    def shapes_of(self, class_id: Tensor) -> Tensor:
        """Return (B, shapes, cells along, cells along) probabilities."""
        shapes = ops.take(self.shapes, class_id, axis=0)
        return shapes if self.knows_boxes else shapes + BLOB.astype("float32")

    def logits(self, head_logits: Tensor, pooled: Tensor, occluded: Tensor) -> Tensor:
        linear = ops.matmul(pooled, self.kernel) + self.bias
        return mix_logits(head_logits, linear, occluded, self.shares)


def mix_logits(heads: Tensor, linear: Tensor, occluded: Tensor, shares: Tensor) -> Tensor:
    """Mix (B, classes) logits. The more of a crop the heads find `occluded`, the more they say."""
    occluded = occluded[:, None]
    return (shares[0] + shares[1] * occluded) * heads + shares[2] * (1 - occluded) * linear


def own_weights(parted: ForegroundSegmenter) -> Tensor:
    """Return how much each of (B, cells) counts for its object, whatever the class."""
    doubt = 1 - (1 - _SHARED_WEIGHT) * parted.layout.shared
    return parted.figure * doubt + _LEAST_WEIGHT * IN_BOX


def pool(cells: Tensor, weights: Tensor) -> Tensor:
    return ops.einsum("bp,bpd->bd", weights / ops.sum(weights, axis=1, keepdims=True), cells)


def _on_grid(maps: Tensor) -> Tensor:
    if tuple(maps.shape[1:3]) == (GRID, GRID):
        return maps
    shrinks = max(side or 0 for side in maps.shape[1:3]) > GRID
    return tf.image.resize(maps, (GRID, GRID), antialias=shrinks)
