"""The arithmetic of the compositional head, shared by its layers. All of it is float32."""

import math

from keras import ops

from comp_keras.core.aliases import Shape, Tensor

EPSILON = 1e-10  # Added to every likelihood before its logarithm, as in the authors' code.
LOG_FLOOR = -1e4  # Stands for log 0.
_TINY = 1e-30
_LARGEST_EXPONENT = 60.0  # Leaves float32, which ends at exp(88), room for sums and gradients.


def unit_length(vectors: Tensor) -> Tensor:
    """Scale the last axis to length 1. A zero vector stays zero, and gets a zero gradient."""
    squares = ops.einsum("...d,...d->...", vectors, vectors)[..., None]
    return vectors * ops.where(squares > 1e-24, ops.rsqrt(ops.maximum(squares, 1e-24)), 0.0)


def safe_shift(largest: Tensor) -> Tensor:
    """Return what to subtract from exponents of up to `largest`, so that none overflows."""
    return ops.stop_gradient(ops.relu(largest - _LARGEST_EXPONENT))


class Likelihoods:
    """L, laid out for one matrix product per position.

    Args:
        scaled: (B, h, w, K), L divided by exp(shift).
        shift: One number, or (B, h, w, 1).
    """

    def __init__(self, scaled: Tensor, shift: Tensor) -> None:
        batch, height, width, count = ops.shape(scaled)
        self.grid, self.shift = (height, width), shift
        rows = ops.transpose(ops.reshape(scaled, (batch, height * width, count)), (1, 0, 2))
        # A last row of ones makes the same product sum the coefficients, to normalise them.
        self.rows = ops.concatenate([rows, ops.ones((height * width, 1, count), "float32")], axis=1)

    @classmethod
    def from_logarithms(cls, log_likelihoods: Tensor) -> "Likelihoods":
        log_likelihoods = ops.cast(log_likelihoods, "float32")
        shift = safe_shift(ops.max(log_likelihoods, axis=-1, keepdims=True))
        return cls(ops.exp(log_likelihoods - shift), shift)

    def log_mixture(self, coefficients: Tensor, prior: Tensor) -> Tensor:
        """Return log(prior x sum_k w L + EPSILON) as (B, h, w, N), without forming exp(shift).

        The w are the `coefficients`, (N, K) or (positions, N, K), divided by their sum.
        """
        positions, images, _ = ops.shape(self.rows)
        if len(coefficients.shape) == 2:  # Then XLA makes the rows once, for both their uses.
            coefficients = ops.broadcast_to(coefficients, (positions, *coefficients.shape))
        sums = ops.einsum("pbk,pnk->pbn", self.rows, coefficients)
        sums = ops.reshape(sums, (*self.grid, images, coefficients.shape[1]))
        means = ops.relu(sums[:, :, :-1]) * (prior / ops.maximum(sums[:, :, -1:], 1e-12))
        floor = ops.maximum(ops.exp(math.log(EPSILON) - self.shift), _TINY)
        return self.shift + ops.log(ops.transpose(means, (2, 0, 1, 3)) + floor)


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
