"""Seeing the masks of a photo's other objects from one object's box.

Who gets the places that several objects claim, and who is in front.

From what is seen of an object to its whole shape.

Reading a scene for people.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from comp_keras.compnet.amodal.grid import FINE, MASK_SIDE
from comp_keras.core.aliases import Array, Tensor
from comp_keras.data.resizing import MARGIN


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


_RIVALRY = 0.6  # How fully a neighbour's odds count against an object's own.
_CLAIM_WEIGHT, _TAKEN_WEIGHT = 8.0, 1.2
_PERSPECTIVE_WEIGHT, _PERSPECTIVE_STEP = 3.0, 0.1
_DOUBT_OF_GROUND = 2.3  # Log odds against a ground plane, before any pair of boxes is seen.
_LEAST_OVERLAP = 0.002  # Of a box. Shapes that share less say little about their order.


def compete(masks: Tensor, boxes: Tensor) -> Tensor:
    """Weaken each of (N, S, S) masks where a neighbour's is strong."""
    odds = _odds(masks)
    rivals = for_each(
        boxes, lambda near: greatest(near.view(masks)), tf.TensorSpec(masks.shape[1:])
    )
    return tf.sigmoid(tf.math.log(odds) - _RIVALRY * tf.math.log1p(_odds(rivals)))


def depth_order(
    visible: Tensor, claims: Tensor, shapes: Tensor, boxes: Tensor, class_id: Tensor
) -> Tensor:
    """Return the (N, N) probabilities that i is in front of j, from (N, S, S) maps.

    Where the usual `shapes` of two objects overlap, the one in front has the stronger `claims`,
    and is the one that is `visible`.
    """

    def behind(near: Neighbours) -> Tensor:
        shape, unseen = shapes[near.row], 1 - visible[near.row]
        both = shape * near.view(shapes)
        taken = _ratio(shape**2 * unseen * near.view(visible), both)
        claim = _ratio(both**2 * claims[near.row], both**2)
        return near.spread(_TAKEN_WEIGHT * taken - _CLAIM_WEIGHT * claim), near.spread(
            tf.ones_like(claim)
        )

    evidence, meet = for_each(boxes, behind, (tf.TensorSpec((None,)),) * 2)
    return tf.sigmoid(tf.transpose(evidence) - evidence + meet * _perspective(boxes, class_id))


def _perspective(boxes: Tensor, class_id: Tensor) -> Tensor:
    """Return the (N, N) log odds, from boxes alone, that i is nearer than j.

    On a road or a floor, the nearer of two objects of a class is both lower and taller. The prior
    counts only as far as the photo's pairs bear that out, which on a shelf or from above they
    do not.
    """
    bottoms, heights = boxes[:, 3, None], boxes[:, 3, None] - boxes[:, 1, None]
    step = _PERSPECTIVE_STEP * (heights + tf.transpose(heights)) / 2
    lower, taller = (tf.tanh((x - tf.transpose(x)) / step) for x in (bottoms, heights))
    agreement = lower * taller * tf.cast(class_id[:, None] == class_id, "float32")
    ground = tf.sigmoid(tf.reduce_sum(tf.math.log1p(0.9 * agreement)) / 2 - _DOUBT_OF_GROUND)
    return _PERSPECTIVE_WEIGHT * ground * tf.sign(lower) * tf.sqrt(tf.nn.relu(agreement))


def _ratio(maps: Tensor, weights: Tensor) -> Tensor:
    totals = (tf.reduce_mean(x, axis=(1, 2)) for x in (maps, weights + _LEAST_OVERLAP))
    return tf.divide(*totals)


def _odds(probabilities: Tensor) -> Tensor:
    return (probabilities + 1e-3) / (1 - probabilities + 1e-3)


_UNSEEN_OCCLUDER = 0.15  # The chance that something without a box hides a place.
_SHAPE_EVIDENCE = 20.0  # How many independent places a mask counts as.
_SHAPE_SHARPNESS = 1.5
_MASK_SHARPNESS = 3.0


def sharpened(probabilities: Tensor, power: float = _MASK_SHARPNESS) -> Tensor:
    """Multiply the log odds. Averaging has left a mask unsure even of the object's middle."""
    probabilities = tf.clip_by_value(probabilities, 0, 1)
    return probabilities**power / (probabilities**power + (1 - probabilities) ** power)


def usual_shape(shapes: Tensor) -> Tensor:
    """Map the (N, shapes, cells, cells) of the objects' classes to their (N, S, S) mean."""
    return _enlarged(tf.reduce_mean(shapes, axis=1))


def complete(visible: Tensor, covered: Tensor, shapes: Tensor) -> Tensor:
    """Return the (N, S, S) probabilities that an object is there, seen or not.

    A place where it is not seen is either background, or hidden. Its class's shapes, weighed by
    how well they fit what is seen, say which.

    Args:
        visible: (N, S, S).
        covered: (N, S, S), the probability that something is known to be in front there.
        shapes: (N, shapes, cells, cells) of each one's class.
    """
    occluder = _UNSEEN_OCCLUDER + (1 - _UNSEEN_OCCLUDER) * covered
    seen, blocked = (
        tf.nn.avg_pool2d(maps[..., None], FINE, FINE, "VALID")[:, None, :, :, 0]
        for maps in (visible, occluder)
    )
    fits = seen * tf.math.log(shapes) + (1 - seen) * tf.math.log1p(-shapes * (1 - blocked))
    weights = tf.nn.softmax(_SHAPE_EVIDENCE * tf.reduce_mean(fits, axis=(2, 3)))
    there = sharpened(_enlarged(tf.einsum("nm,nmhw->nhw", weights, shapes)), _SHAPE_SHARPNESS)
    hidden = there * occluder / (there * occluder + 1 - there)
    return visible + (1 - visible) * hidden


def hidden_share(visible: Tensor, shape: Tensor) -> Tensor:
    return 1 - tf.reduce_sum(visible, axis=(1, 2)) / tf.reduce_sum(shape, axis=(1, 2))


def _enlarged(cells: Tensor) -> Tensor:
    return tf.image.resize(cells[..., None], (MASK_SIDE, MASK_SIDE))[..., 0]


_LIKELY = 0.75


def hidden_by(scene: Mapping[str, Array], row: int) -> list[int]:
    """List the objects that are likely in front of one, likeliest first."""
    ahead = scene["in_front"][:, row]
    return [int(other) for other in np.argsort(-ahead, kind="stable") if ahead[other] > _LIKELY]
