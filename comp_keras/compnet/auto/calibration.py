"""What the heads see of one class in an image, summed up over the positions.

How much of an object is hidden, and how familiar it is, by tables that `adapt` calibrates.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.compnet.base_layers import OptionalLayer
from comp_keras.core.aliases import Tensor
from comp_keras.core.tensors import never_zero, unit_length

_LEAST_WEIGHT = 0.05  # Of a hidden position, so that a wholly hidden image still has a mean.


class OcclusionStats(NamedTuple):
    """One class per image, as the linear term and the gauges read it."""

    class_id: Tensor  # (B,)
    occluded: Tensor  # (B,): the mean probability of an occluder, in the finest layer.
    evidence: Tensor  # (B,): the class's mean lead over the occluders, summed over the layers.
    pooled: Tensor  # (B, D): the mean unit feature of the visible positions, in the coarsest layer.


def occlusion_stats(
    class_id: Tensor, occlusions: Sequence[Tensor], features: Tensor
) -> OcclusionStats:
    """Sum up a class's (B, h, w) occlusion maps, finest first, and the last one's features."""
    evidence = sum(ops.mean(ops.relu(-occlusion), axis=(1, 2)) for occlusion in occlusions)
    weights = ops.stop_gradient(ops.sigmoid(-occlusions[-1])) + _LEAST_WEIGHT
    weights = weights / ops.sum(weights, axis=(1, 2), keepdims=True)
    pooled = ops.sum(weights[..., None] * unit_length(ops.cast(features, "float32")), axis=(1, 2))
    return OcclusionStats(
        class_id, ops.mean(ops.sigmoid(occlusions[0]), axis=(1, 2)), evidence, pooled
    )


OCCLUDED_STEPS = np.linspace(0, 1, 21, dtype="float32")
QUANTILE_STEPS = np.array([0, 0.005, 0.02, 0.05, *np.arange(1, 10) / 10, 0.95, 0.995, 1], "float32")
_LEAST_EVIDENCE = 0.05  # Keeps its logarithm finite.
_MOST_THIN = 0.25  # A thin occluder of this share has touched every cell.


class Calibrator(OptionalLayer, saved_as="gauges", since_format=2):
    """Reads `hidden_share` and `familiarity` from a `OcclusionStats`.

    Two cues tell how typical an image is: the evidence for its class, and how like the class's
    mean its visible features are. Both fall as more is hidden, so each is measured against its
    trend over what is hidden. The familiarity is the quantile of their sum.
    """

    def __init__(self, num_classes: int, depth: int) -> None:
        super().__init__()
        self.flag = self.add_table("calibrated")
        self.hidden_shares = self.add_table("hidden_shares", OCCLUDED_STEPS.shape)
        self.class_directions = self.add_table("class_directions", (num_classes, depth))
        self.most_hidden = self.add_table("most_hidden")  # Beyond it, the trend excuses no more.
        self.trends = self.add_table("trends", (3, 2))  # The weights of `excuses`, by cue.
        self.cue_weights = self.add_table("cue_weights", (2,))
        self.quantiles = self.add_table("quantiles", QUANTILE_STEPS.shape)
        self.built = True

    @property
    def calibrated(self) -> bool:
        with tf.init_scope():
            return bool(self.flag.numpy())

    def hidden_share(self, sighting: OcclusionStats, thin_share: Tensor = 0.0) -> Tensor:
        """Return (B,) shares. The heads notice a `thin_share` that was painted out only in part."""
        seen = interpolate(sighting.occluded, OCCLUDED_STEPS, self.hidden_shares)
        return ops.maximum(seen, thin_share)

    def familiarity(self, sighting: OcclusionStats, thin_share: Tensor) -> Tensor:
        """Return (B,) quantiles."""
        return interpolate(self.typicality(sighting, thin_share), self.quantiles, QUANTILE_STEPS)

    def typicality(self, sighting: OcclusionStats, thin_share: Tensor) -> Tensor:
        expected = ops.matmul(self.excuses(sighting, thin_share), self.trends)
        return ops.sum((self.cues(sighting) - expected) * never_zero(self.cue_weights), axis=-1)

    def excuses(self, sighting: OcclusionStats, thin_share: Tensor) -> Tensor:
        """Return what the trends rest on, as (B, 3): 1, the hidden share and the thin share."""
        hidden = ops.minimum(self.hidden_share(sighting), self.most_hidden)
        thin = ops.reshape(ops.minimum(thin_share, _MOST_THIN), (-1, 1))
        first, second, third = np.eye(3, dtype="float32")
        return first + hidden[:, None] * second + thin * third

    def cues(self, sighting: OcclusionStats) -> Tensor:
        """Return both cues as (B, 2)."""
        direction = ops.take(self.class_directions, sighting.class_id, axis=0)
        likeness = ops.sum(unit_length(sighting.pooled) * direction, axis=-1)
        return ops.stack([ops.log(sighting.evidence + _LEAST_EVIDENCE), likeness], axis=-1)


def interpolate(x: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    """As `numpy.interp` for (B,) values, where the `ys` rise within 0 to 1."""
    passed = ops.clip((x[:, None] - xs[:-1]) / ops.maximum(xs[1:] - xs[:-1], 1e-6), 0, 1)
    return ops.clip(ys[0] + ops.sum(passed * never_zero(ys[1:] - ys[:-1]), axis=-1), 0, 1)
