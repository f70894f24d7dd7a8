"""The arithmetic of the compositional head, shared by its layers. All of it is float32.

It keeps to operations that LiteRT and ONNX have built in, which rules out `ops.einsum`.
"""

import math

import tensorflow as tf
from keras import ops

from comp_keras.core.aliases import Shape, Tensor

EPSILON = 1e-10  # Added to every likelihood before its logarithm, as in the authors' code.
LOG_FLOOR = -1e4  # Stands for log 0.
_TINY = 1e-30
_FEW_MODELS = 64  # Up to here, reading the coefficients twice costs less than copying L.
_LARGEST_EXPONENT = 60.0  # Leaves float32, which ends at exp(88), room for sums and gradients.


def unit_length(vectors: Tensor) -> Tensor:
    """Scale the last axis to length 1. A zero vector stays zero, and gets a zero gradient."""
    squares = ops.sum(ops.square(vectors), axis=-1, keepdims=True)
    return vectors * ops.where(squares > 1e-24, ops.rsqrt(ops.maximum(squares, 1e-24)), 0.0)


def argmax(values: Tensor) -> Tensor:
    """As int32, over the last axis. Keras's own uses bitwise operations that LiteRT lacks."""
    return tf.argmax(values, axis=len(values.shape) - 1, output_type="int32")


def never_zero(factors: Tensor) -> Tensor:
    """Nudge fitted factors. LiteRT's converter folds a product with 0 to a batch of no rows."""
    return ops.convert_to_tensor(factors) + 1e-20


def safe_shift(largest: Tensor) -> Tensor:
    """Return what to subtract from exponents of up to `largest`, so that none overflows."""
    return ops.stop_gradient(ops.relu(largest - _LARGEST_EXPONENT))


def by_position(maps: Tensor) -> Tensor:
    """Lay (B, h, w, D) out as (h, w, B, D), for one matrix product per position."""
    return ops.transpose(maps, (1, 2, 0, 3))


class Likelihoods:
    """L, as the mixtures weigh it.

    Args:
        scaled: (h, w, B, K), L divided by exp(shift).
        shift: One number, or (B, h, w, 1).
    """

    def __init__(self, scaled: Tensor, shift: Tensor) -> None:
        height, width, batch, count = ops.shape(scaled)
        self.grid, self.shift = (height, width), shift
        self.rows = ops.reshape(scaled, (height * width, batch, count))

    @classmethod
    def from_logarithms(cls, log_likelihoods: Tensor) -> "Likelihoods":
        log_likelihoods = ops.cast(log_likelihoods, "float32")
        shift = safe_shift(ops.max(log_likelihoods, axis=-1, keepdims=True))
        return cls(by_position(ops.exp(log_likelihoods - shift)), shift)

    def log_mixture(self, coefficients: Tensor, prior: Tensor) -> Tensor:
        """Return log(prior x sum_k w L + EPSILON) as (B, h, w, N), without forming exp(shift).

        The w are the `coefficients`, (N, K) or (positions, N, K), divided by their sum.
        """
        positions, images, count = ops.shape(self.rows)
        models, shared = coefficients.shape[-2], len(coefficients.shape) == 2
        if shared or models <= _FEW_MODELS:
            rows = ops.reshape(self.rows, (-1, count)) if shared else self.rows
            sums = tf.matmul(rows, coefficients, transpose_b=True)
            totals = ops.sum(coefficients, axis=-1)[..., None, :]
        else:  # A last row of ones makes the product sum the coefficients, so they are read once.
            rows = ops.concatenate([self.rows, ops.ones((positions, 1, count), "float32")], axis=1)
            both = tf.matmul(rows, coefficients, transpose_b=True)
            sums, totals = both[:, :-1], both[:, -1:]
        means = ops.relu(sums) * (prior / ops.maximum(totals, 1e-12))
        means = ops.transpose(ops.reshape(means, (*self.grid, images, models)), (2, 0, 1, 3))
        floor = ops.maximum(ops.exp(math.log(EPSILON) - self.shift), _TINY)
        return self.shift + ops.log(means + floor)


def fit_to_grid(tensor: Tensor, grid: Shape, first_axis: int = 0) -> Tensor:
    """Centre-crop or zero-pad two neighbouring axes. The leading side gets the smaller half."""
    for axis, size in enumerate(grid, start=first_axis):
        own = tensor.shape[axis]
        if isinstance(size, int) and size == own:
            continue
        start = ops.maximum(own - size, 0) // 2 - ops.maximum(size - own, 0) // 2
        source = ops.arange(size, dtype="int32") + start
        inside = ops.cast((source >= 0) & (source < own), tensor.dtype)
        inside = ops.reshape(inside, (-1, *[1] * (len(tensor.shape) - axis - 1)))
        tensor = ops.take(tensor, ops.clip(source, 0, own - 1), axis=axis) * inside
    return tensor
