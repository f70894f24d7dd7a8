"""Reasoning about overlapping objects: who owns a point, who is in front, and what is hidden.

Each of N objects has maps of (S, S) points, which span its own box.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from comp_keras.compnet.amodal.grid import FINE, GRID, MASK_SIDE, cells_of
from comp_keras.core.aliases import Array, Tensor
from comp_keras.data.resizing import MARGIN

# The constants of this file were chosen with DINOv2-S on PASCAL VOC's training photos.

# The visible masks.
_COMPETITION = 0.6  # How strongly a neighbour's odds at a point count against an object's own.
_MASK_SHARPNESS = 3.0  # Multiplies a mask's log odds, since edge snapping leaves it too unsure.

# The depth order. The weights turn each piece of evidence into log odds.
_OWNERSHIP_WEIGHT = 8.0  # For an object's ownership score where the two shapes overlap.
_TAKEN_WEIGHT = 1.2  # For the fraction of that overlap which shows the other object.
_PERSPECTIVE_WEIGHT = 3.0  # For being both lower and taller, if the photo shows a ground plane.
_PERSPECTIVE_STEP = 0.1  # The fraction of two boxes' height at which a difference is clear.
_DOUBT_OF_GROUND = 2.3  # The log odds against a ground plane, before any pair of boxes is seen.
_LEAST_OVERLAP = 0.002  # Shapes that share a smaller fraction of a box say little about order.
LIKELY = 0.75  # From this probability up, an object is reported as being in front.
_UNSURE, _APART = 0.7, 0.55  # These and the next two were set by hand.
_LEAST_CONTACT = 0.25  # Masks touch if this much of a cell of one lies beside the other.
_BOX_TOLERANCE = 0.02  # Boxes meet if their gap is under this fraction of a side.

# The amodal masks.
_UNBOXED_OCCLUDER = 0.15  # The prior probability that something without a box hides a point.
_SHAPE_EVIDENCE = 20.0  # When shapes are compared, a mask counts as this many independent points.
_SHAPE_SHARPNESS = 1.5  # Multiplies the log odds of the averaged shapes.


class Neighbours:
    """The other boxes that meet the box in one `row` of (N, 4) boxes, widened by a `margin`."""

    def __init__(self, boxes: Tensor, row: Tensor, margin: float = 0) -> None:
        self.row, self._count = row, tf.shape(boxes)[0]
        sides = boxes[row, 2:] - boxes[row, :2]
        start, end = boxes[row, :2] - margin * sides, boxes[row, 2:] + margin * sides
        meet = tf.reduce_all((boxes[:, :2] < end) & (boxes[:, 2:] > start), axis=1)
        self.rows = tf.cast(tf.where(meet & (tf.range(self._count) != row))[:, 0], "int32")
        self.boxes = tf.gather(boxes, self.rows)
        their_sides = self.boxes[:, 2:] - self.boxes[:, :2]
        # This box's corners in each neighbour's box, as (K, 2) fractions of its width and height.
        self._start, self._end = ((x - self.boxes[:, :2]) / their_sides for x in (start, end))

    def view(self, maps: Tensor, side: int | None = None) -> Tensor:
        """Take the K neighbours' maps from all (N, S, S), and resample them onto this box.

        The result is (K, side, side). It is 0 outside each neighbour's box.
        """
        theirs = maps.shape[1]
        steps = (tf.range(side or theirs, dtype="float32") + 0.5) / (side or theirs)
        points = (self._start[..., None] + (self._end - self._start)[..., None] * steps)[..., None]
        offsets = tf.clip_by_value(points * theirs - 0.5, 0, theirs - 1) - tf.range(float(theirs))
        weights = tf.nn.relu(1 - tf.abs(offsets)) * tf.cast(tf.abs(points - 0.5) < 0.5, "float32")
        return tf.matmul(
            weights[:, 1] @ tf.gather(maps, self.rows), weights[:, 0], transpose_b=True
        )

    def scatter(self, values: Tensor) -> Tensor:
        """Put the neighbours' (K, ...) values in their rows among all N. The other rows get 0."""
        return tf.scatter_nd(self.rows[:, None], values, [self._count, *values.shape[1:]])


def for_each(
    boxes: Tensor, function: Callable[[Neighbours], Any], specs: Any, *, in_crop: bool = False
) -> Any:
    """Call a function on the neighbours of each box, or of its crop, and stack the results.

    This is a loop, so that memory grows with the number of boxes and not with their pairs.
    """
    margin, rows = MARGIN if in_crop else 0, tf.range(tf.shape(boxes)[0])
    return tf.map_fn(
        lambda row: function(Neighbours(boxes, row, margin)), rows, fn_output_signature=specs
    )


def greatest(maps: Tensor) -> Tensor:
    """Return the maximum of (K, S, S) maps that are not negative. If K is 0, it is 0."""
    return tf.nn.relu(tf.reduce_max(maps, axis=0))


def compete(masks: Tensor, boxes: Tensor) -> Tensor:
    """Weaken each of (N, S, S) masks where a neighbour's mask is strong."""
    odds, spec = _odds(masks), tf.TensorSpec(masks.shape[1:])
    strongest = for_each(boxes, lambda near: greatest(near.view(masks)), spec)
    return tf.sigmoid(tf.math.log(odds) - _COMPETITION * tf.math.log1p(_odds(strongest)))


def sharpened(probabilities: Tensor, power: float = _MASK_SHARPNESS) -> Tensor:
    """Multiply the log odds of probabilities by `power`."""
    probabilities = tf.clip_by_value(probabilities, 0, 1)
    return probabilities**power / (probabilities**power + (1 - probabilities) ** power)


def depth_order(
    visible: Tensor, ownership: Tensor, shapes: Tensor, boxes: Tensor, class_id: Tensor
) -> Tensor:
    """Return the (N, N) probabilities that object i is in front of object j.

    This serves models that have no fitted probes (`probes.py`). Where the usual `shapes` of two
    objects overlap, the one in front has the higher `ownership` scores, and is the one that is
    `visible`. All three are (N, S, S).
    """

    def evidence_of_being_behind(near: Neighbours) -> Tensor:
        shape, not_visible = shapes[near.row], 1 - visible[near.row]
        overlap = shape * near.view(shapes)
        taken = _weighted_mean(shape**2 * not_visible * near.view(visible), overlap)
        owned = _weighted_mean(overlap**2 * ownership[near.row], overlap**2)
        log_odds = _TAKEN_WEIGHT * taken - _OWNERSHIP_WEIGHT * owned
        return near.scatter(log_odds), near.scatter(tf.ones_like(owned))

    behind, meet = for_each(boxes, evidence_of_being_behind, (tf.TensorSpec((None,)),) * 2)
    return tf.sigmoid(tf.transpose(behind) - behind + meet * perspective(boxes, class_id))


def where_touching(in_front: Tensor, visible: Tensor, boxes: Tensor) -> Tensor:
    """Make the (N, N) order too unsure to be reported, unless both boxes and masks touch.

    More of it is kept if only the masks lie apart, since that may be their error.
    """

    def contact(near: Neighbours) -> tuple[Tensor, Tensor]:
        theirs = tf.nn.max_pool2d(near.view(visible, GRID)[..., None], 3, 1, "SAME")
        cells = tf.linalg.matvec(
            tf.reshape(theirs, (-1, GRID**2)), cells_of(visible[near.row][None])[0]
        )
        box = boxes[near.row]
        gaps = tf.maximum(near.boxes[:, :2] - box[2:], box[:2] - near.boxes[:, 2:])
        meets = tf.reduce_all(gaps <= _BOX_TOLERANCE * (box[2:] - box[:2]), axis=1)
        return near.scatter(cells), near.scatter(tf.cast(meets, "float32"))

    pairs = for_each(boxes, contact, (tf.TensorSpec((None,)),) * 2, in_crop=True)
    cells, meets = (tf.maximum(x, tf.transpose(x)) for x in pairs)
    reach = tf.where(meets > 0, tf.where(cells >= _LEAST_CONTACT, 1.0, _UNSURE), _APART) - 0.5
    return tf.clip_by_value(in_front, 0.5 - reach, 0.5 + reach)


def hidden_by(explanation: Mapping[str, Array], row: int) -> list[int]:
    """List the objects that are likely in front of the one in a row, the likeliest first."""
    ahead = explanation["in_front"][:, row]
    return [int(other) for other in np.argsort(-ahead, kind="stable") if ahead[other] > LIKELY]


def usual_shape(shapes: Tensor) -> Tensor:
    """Average the (N, shapes, cells, cells) typical shapes of each object's class to (N, S, S)."""
    return _enlarged(tf.reduce_mean(shapes, axis=1))


def amodal_mask(
    visible: Tensor, covered: Tensor, shapes: Tensor, unboxed: float = _UNBOXED_OCCLUDER
) -> Tensor:
    """Return the (N, S, S) probabilities that an object is there, visible or not.

    A point where the object is not visible is either background or hidden. The typical shapes of
    its class decide which, each weighted by how well it fits the visible mask.

    Args:
        visible: (N, S, S) visible masks.
        covered: (N, S, S) probabilities that something is known to be in front.
        shapes: (N, shapes, cells, cells) typical shapes of each object's class.
        unboxed: The prior probability that something without a box hides a point.
    """
    occluder = unboxed + (1 - unboxed) * covered
    seen, blocked = (
        tf.nn.avg_pool2d(maps[..., None], FINE, FINE, "VALID")[:, None, :, :, 0]
        for maps in (visible, occluder)
    )
    fits = seen * tf.math.log(shapes) + (1 - seen) * tf.math.log1p(-shapes * (1 - blocked))
    weights = tf.nn.softmax(_SHAPE_EVIDENCE * tf.reduce_mean(fits, axis=(2, 3)))
    there = sharpened(_enlarged(tf.einsum("nm,nmhw->nhw", weights, shapes)), _SHAPE_SHARPNESS)
    hidden = there * occluder / (there * occluder + 1 - there)
    return visible + (1 - visible) * hidden


def limited(visible: Tensor, amodal: Tensor, share: Tensor) -> Tensor:
    """Fade the hidden part of each amodal mask, until it is at most the (N,) `share` of it."""
    seen, hidden = (tf.reduce_sum(x, axis=(1, 2)) for x in (visible, amodal - visible))
    factor = tf.minimum(share * seen / ((1 - share) * hidden + 1e-6), 1)
    return visible + factor[:, None, None] * (amodal - visible)


def hidden_share(visible: Tensor, amodal: Tensor) -> Tensor:
    """Return the (N,) fraction of each amodal mask that is not visible."""
    return 1 - tf.reduce_sum(visible, axis=(1, 2)) / tf.reduce_sum(amodal, axis=(1, 2))


def perspective(boxes: Tensor, class_id: Tensor) -> Tensor:
    """Return the (N, N) log odds, from the boxes alone, that object i is nearer than object j.

    On a road or a floor, the nearer of two objects of one class is both lower and taller. This
    prior counts only as far as the photo's pairs of boxes agree with it. On a shelf, or seen from
    above, they do not.
    """
    bottoms, heights = boxes[:, 3, None], boxes[:, 3, None] - boxes[:, 1, None]
    step = _PERSPECTIVE_STEP * (heights + tf.transpose(heights)) / 2
    lower, taller = (tf.tanh((x - tf.transpose(x)) / step) for x in (bottoms, heights))
    agreement = lower * taller * tf.cast(class_id[:, None] == class_id, "float32")
    ground = tf.sigmoid(tf.reduce_sum(tf.math.log1p(0.9 * agreement)) / 2 - _DOUBT_OF_GROUND)
    return _PERSPECTIVE_WEIGHT * ground * tf.sign(lower) * tf.sqrt(tf.nn.relu(agreement))


def _weighted_mean(weighted: Tensor, weights: Tensor) -> Tensor:
    """Divide the sum of each of (K, S, S) maps by that of its weights. Tiny weights give near 0."""
    totals = (tf.reduce_mean(x, axis=(1, 2)) for x in (weighted, weights + _LEAST_OVERLAP))
    return tf.divide(*totals)


def _odds(probabilities: Tensor) -> Tensor:
    return (probabilities + 1e-3) / (1 - probabilities + 1e-3)


def _enlarged(cells: Tensor) -> Tensor:
    return tf.image.resize(cells[..., None], (MASK_SIDE, MASK_SIDE))[..., 0]
