"""Who gets the places that several objects claim, and who is in front."""

import tensorflow as tf

from comp_keras.core.aliases import Tensor
from comp_keras.scenes.neighbours import Neighbours, for_each, greatest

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
