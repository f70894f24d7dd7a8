"""How much of an object is hidden, and how familiar it is, by tables that `adapt` calibrates."""

import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.core.aliases import Tensor
from comp_keras.layers.numerics import never_zero, unit_length
from comp_keras.layers.optional import OptionalLayer
from comp_keras.layers.sighting import Sighting

OCCLUDED_STEPS = np.linspace(0, 1, 21, dtype="float32")
QUANTILE_STEPS = np.array([0, 0.005, 0.02, 0.05, *np.arange(1, 10) / 10, 0.95, 0.995, 1], "float32")
_LEAST_EVIDENCE = 0.05  # Keeps its logarithm finite.
_MOST_THIN = 0.25  # A thin occluder of this share has touched every cell.


class Gauges(OptionalLayer, saved_as="gauges", since_format=2):
    """Reads `hidden_share` and `familiarity` from a `Sighting`.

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

    def hidden_share(self, sighting: Sighting, thin_share: Tensor = 0.0) -> Tensor:
        """Return (B,) shares. The heads notice a `thin_share` that was painted out only in part."""
        seen = interpolate(sighting.occluded, OCCLUDED_STEPS, self.hidden_shares)
        return ops.maximum(seen, thin_share)

    def familiarity(self, sighting: Sighting, thin_share: Tensor) -> Tensor:
        """Return (B,) quantiles."""
        return interpolate(self.typicality(sighting, thin_share), self.quantiles, QUANTILE_STEPS)

    def typicality(self, sighting: Sighting, thin_share: Tensor) -> Tensor:
        expected = ops.matmul(self.excuses(sighting, thin_share), self.trends)
        return ops.sum((self.cues(sighting) - expected) * never_zero(self.cue_weights), axis=-1)

    def excuses(self, sighting: Sighting, thin_share: Tensor) -> Tensor:
        """Return what the trends rest on, as (B, 3): 1, the hidden share and the thin share."""
        hidden = ops.minimum(self.hidden_share(sighting), self.most_hidden)
        thin = ops.reshape(ops.minimum(thin_share, _MOST_THIN), (-1, 1))
        first, second, third = np.eye(3, dtype="float32")
        return first + hidden[:, None] * second + thin * third

    def cues(self, sighting: Sighting) -> Tensor:
        """Return both cues as (B, 2)."""
        direction = ops.take(self.class_directions, sighting.class_id, axis=0)
        likeness = ops.sum(unit_length(sighting.pooled) * direction, axis=-1)
        return ops.stack([ops.log(sighting.evidence + _LEAST_EVIDENCE), likeness], axis=-1)


def interpolate(x: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    """As `numpy.interp` for (B,) values, where the `ys` rise within 0 to 1."""
    passed = ops.clip((x[:, None] - xs[:-1]) / ops.maximum(xs[1:] - xs[:-1], 1e-6), 0, 1)
    return ops.clip(ys[0] + ops.sum(passed * never_zero(ys[1:] - ys[:-1]), axis=-1), 0, 1)
