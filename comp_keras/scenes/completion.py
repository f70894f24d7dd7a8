"""From what is seen of an object to its whole shape."""

import tensorflow as tf

from comp_keras.core.aliases import Tensor
from comp_keras.layers.box_grid import FINE, MASK_SIDE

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
