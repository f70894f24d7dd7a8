"""Rounding a large alpha to 8 or 4 bits per coefficient, so that files and exports are small.

A code c from 0 to 255 stands for (c / 255)^4 times the largest coefficient of its row. The fourth
power keeps small coefficients apart. No scale is stored, because each row is normalised when it is
used. The codes are part of the saved format.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from comp_keras.core.aliases import Array, Shape, Tensor

_VALUES = np.square(np.square(np.arange(256, dtype="float32") / 255))
_COARSE_STEP = 17  # With 4 bits, only every 17th code is used.
# These limits on the number of coefficients were set by hand, to keep a file near 50 MB or less.
MOST_EXACT = 8_000_000  # A model with no more, which is 32 MB, is not rounded.
# Use 8 bits for up to 48 million coefficients, or 240,000 per class if that is more. Else use 4.
MOST_FINE, MOST_FINE_PER_CLASS = 48_000_000, 240_000


class Packed(NamedTuple):
    """The codes of an alpha of shape (h, w, classes, used mixtures, K)."""

    codes: Array  # Flat uint8. With 4 bits, the high halves of all bytes are decoded first.
    shape: Shape

    @property
    def bits(self) -> int:
        return 8 if self.codes.size == math.prod(self.shape) else 4

    @property
    def table(self) -> Array:
        """The coefficients that each byte holds, as (1 or 2, 256)."""
        halves = np.divmod(np.arange(256), 16)
        return _VALUES[None] if self.bits == 8 else _VALUES[_COARSE_STEP * np.stack(halves)]

    def array(self) -> Array:
        """Decode alpha."""
        values = np.concatenate([row[self.codes] for row in self.table])
        return values[: math.prod(self.shape)].reshape(self.shape)

    def tensor(self, codes: Tensor) -> Tensor:
        """As `array`, within a graph that holds the codes."""
        values = tf.cast(codes, "float32")
        if self.bits == 4:
            high = tf.floor(values / 16)
            values = tf.concat([high, values - 16 * high], axis=0)[: math.prod(self.shape)]
        return tf.reshape(tf.square(tf.square(values * (1 / (2**self.bits - 1)))), self.shape)


def round_mixtures(weights: Sequence[keras.Variable]) -> None:
    """Round the alpha of each of a model's heads in place, if they are large together."""
    if sum(math.prod(weight.shape) for weight in weights) <= MOST_EXACT:
        return
    arrays = [weight.numpy() for weight in weights]
    used, num_classes = sum(used_mixtures(alpha).size for alpha in arrays), arrays[0].shape[2]
    bits = 8 if used <= max(MOST_FINE, MOST_FINE_PER_CLASS * num_classes) else 4
    for weight, alpha in zip(weights, arrays, strict=True):
        round_to_codes(alpha, bits)
        weight.assign(alpha)


def used_mixtures(alpha: Array) -> Array:
    """Return a view of alpha without those of its last mixtures that no class uses."""
    return alpha[:, :, :, : 1 + np.flatnonzero(alpha.any(axis=(0, 1, 2, 4))).max(initial=0)]


def round_to_codes(alpha: Array, bits: int) -> None:
    """Change coefficients in place to the nearest that can be packed."""
    step = 1 if bits == 8 else _COARSE_STEP
    for row in used_mixtures(alpha):
        fractions = np.maximum(row, 0) / np.maximum(row.max(axis=-1, keepdims=True), 1e-30)
        row[...] = _VALUES[_codes(fractions, step)]


def pack(alpha: Array) -> Packed | None:
    """Return the codes that give exactly these coefficients, if there are any."""
    used, rows = used_mixtures(alpha), []
    for row in used:
        rows.append(_codes(np.clip(np.nan_to_num(row), 0, 1), 1))
        if not np.array_equal(_VALUES[rows[-1]], row):
            return None
    codes = np.ravel(rows)
    if codes.size > 1 and not np.any(codes % _COARSE_STEP):
        high, low = np.pad(codes // _COARSE_STEP, (0, codes.size % 2)).reshape(2, -1)
        codes = 16 * high + low
    return Packed(codes, used.shape)


def _codes(fractions: Array, step: int) -> Array:
    return np.rint(np.sqrt(np.sqrt(fractions)) * (255 // step)).astype("uint8") * np.uint8(step)
