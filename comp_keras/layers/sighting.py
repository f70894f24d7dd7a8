"""What the heads see of one class in an image, summed up over the positions."""

from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from comp_keras.core.aliases import Tensor
from comp_keras.layers.numerics import unit_length

_LEAST_WEIGHT = 0.05  # Of a hidden position, so that a wholly hidden image still has a mean.


class Sighting(NamedTuple):
    """One class per image, as the linear term and the gauges read it."""

    class_id: Tensor  # (B,)
    occluded: Tensor  # (B,): the mean probability of an occluder, in the finest layer.
    evidence: Tensor  # (B,): the class's mean lead over the occluders, summed over the layers.
    pooled: Tensor  # (B, D): the mean unit feature of the visible positions, in the coarsest layer.


def sight(class_id: Tensor, occlusions: Sequence[Tensor], features: Tensor) -> Sighting:
    """Sum up a class's (B, h, w) occlusion maps, finest first, and the last one's features."""
    evidence = sum(ops.mean(ops.relu(-occlusion), axis=(1, 2)) for occlusion in occlusions)
    weights = ops.stop_gradient(ops.sigmoid(-occlusions[-1])) + _LEAST_WEIGHT
    weights = weights / ops.sum(weights, axis=(1, 2), keepdims=True)
    pooled = ops.sum(weights[..., None] * unit_length(ops.cast(features, "float32")), axis=(1, 2))
    return Sighting(class_id, ops.mean(ops.sigmoid(occlusions[0]), axis=(1, 2)), evidence, pooled)
