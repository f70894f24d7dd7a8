"""Seeing the masks of a photo's other objects from one object's box."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from comp_keras.core.aliases import Tensor
from comp_keras.layers.box_grid import MARGIN


class Neighbours:
    """The other boxes that meet one of (N, 4) boxes, or with a `margin` its crop."""

    def __init__(self, boxes: Tensor, row: Tensor, margin: float = 0) -> None:
        self.row, self._count = row, tf.shape(boxes)[0]
        sides = boxes[row, 2:] - boxes[row, :2]
        start, end = boxes[row, :2] - margin * sides, boxes[row, 2:] + margin * sides
        meet = tf.reduce_all((boxes[:, :2] < end) & (boxes[:, 2:] > start), axis=1)
        self.rows = tf.cast(tf.where(meet & (tf.range(self._count) != row))[:, 0], "int32")
        self.boxes = tf.gather(boxes, self.rows)
        their_sides = self.boxes[:, 2:] - self.boxes[:, :2]
        # Our corners in each one's box, as (K, 2) shares of its width and height.
        self._start, self._end = ((x - self.boxes[:, :2]) / their_sides for x in (start, end))

    def view(self, maps: Tensor, side: int | None = None) -> Tensor:
        """Resample the neighbours' among (N, S, S) maps to our (K, side, side); 0 outside them."""
        theirs = maps.shape[1]
        steps = (tf.range(side or theirs, dtype="float32") + 0.5) / (side or theirs)
        places = (self._start[..., None] + (self._end - self._start)[..., None] * steps)[..., None]
        offsets = tf.clip_by_value(places * theirs - 0.5, 0, theirs - 1) - tf.range(float(theirs))
        weights = tf.nn.relu(1 - tf.abs(offsets)) * tf.cast(tf.abs(places - 0.5) < 0.5, "float32")
        return tf.matmul(
            weights[:, 1] @ tf.gather(maps, self.rows), weights[:, 0], transpose_b=True
        )

    def spread(self, values: Tensor) -> Tensor:
        """Put (K,) values in their rows among all N. The others get 0."""
        return tf.scatter_nd(self.rows[:, None], values, [self._count])


def for_each(
    boxes: Tensor, look: Callable[[Neighbours], Any], specs: Any, *, in_crop: bool = False
) -> Any:
    """Stack what `look` returns for each box. Memory grows with the boxes, and not their pairs."""
    margin, rows = MARGIN if in_crop else 0, tf.range(tf.shape(boxes)[0])
    return tf.map_fn(
        lambda row: look(Neighbours(boxes, row, margin)), rows, fn_output_signature=specs
    )


def greatest(maps: Tensor) -> Tensor:
    """Return the maximum of (K, S, S) maps that are not negative. For none, it is 0."""
    return tf.nn.relu(tf.reduce_max(maps, axis=0))
