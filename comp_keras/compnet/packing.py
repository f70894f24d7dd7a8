"""Alpha in 8 or 4 bits a coefficient.

A code c from 0 to 255 stands for (c / 255)^4, as a share of its row's largest. That keeps the small
coefficients apart, and needs no scale, since a row is normalised where it is used.
"""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from comp_keras.core.aliases import Array, Shape, Tensor

_VALUES = np.square(np.square(np.arange(256, dtype="float32") / 255))
_COARSE_STEP = 17  # Four bits name every 17th code.


class Packed(NamedTuple):
    """The used mixtures of (h, w, classes, mixtures, K) coefficients."""

    codes: Array  # Flat uint8. With 4 bits, the high halves come first and then the low ones.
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
        values = np.concatenate([row[self.codes] for row in self.table])
        return values[: math.prod(self.shape)].reshape(self.shape)

    def tensor(self, codes: Tensor) -> Tensor:
        """As `array`, within a graph that holds the codes."""
        values = tf.cast(codes, "float32")
        if self.bits == 4:
            high = tf.floor(values / 16)
            values = tf.concat([high, values - 16 * high], axis=0)[: math.prod(self.shape)]
        return tf.reshape(tf.square(tf.square(values * (1 / (2**self.bits - 1)))), self.shape)


def used_mixtures(alpha: Array) -> Array:
    """Return a view without the last mixtures, as far as no class uses them."""
    return alpha[:, :, :, : 1 + np.flatnonzero(alpha.any(axis=(0, 1, 2, 4))).max(initial=0)]


def round_to_codes(alpha: Array, bits: int) -> None:
    """Change coefficients in place to the nearest that can be packed."""
    step = 1 if bits == 8 else _COARSE_STEP
    for row in used_mixtures(alpha):
        shares = np.maximum(row, 0) / np.maximum(row.max(axis=-1, keepdims=True), 1e-30)
        row[...] = _VALUES[_codes(shares, step)]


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


def _codes(shares: Array, step: int) -> Array:
    return np.rint(np.sqrt(np.sqrt(shares)) * (255 // step)).astype("uint8") * np.uint8(step)
