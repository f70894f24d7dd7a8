"""The head's weighted sums of likelihoods, computed quickly and without overflow.

Only operations that LiteRT and ONNX have built in are used, which rules out `ops.einsum`.
"""

import math

from keras import ops

from comp_keras.core.aliases import Shape, Tensor
from comp_keras.core.tensors import matmul_transposed

EPSILON = 1e-10  # Added to every likelihood before its logarithm, as in the authors' code.
LOG_FLOOR = -1e4  # Stands for log 0.
_TINY = 1e-30  # Keeps a logarithm finite where EPSILON has been scaled down to nothing.
_LARGEST_EXPONENT = 60.0  # float32 overflows at exp(88), and sums and gradients need some room.
_FEW_MODELS = 64  # Up to this many, reading the coefficients twice is quicker than copying L.


def log_weighted_sum(log_likelihoods: Tensor, coefficients: Tensor, prior: Tensor) -> Tensor:
    """Return log(prior x sum_k w[k] L[k] + EPSILON) for N models, as (B, h, w, N).

    The sum is a matrix product, so no tensor spans images, positions, models and kernels at once.

    Args:
        log_likelihoods: log L, as (B, h, w, K).
        coefficients: (N, K) if all positions share them, or else (h x w, N, K). Each row is
            divided by its sum to give w.
        prior: One number.
    """
    log_likelihoods = ops.cast(log_likelihoods, "float32")
    largest = ops.max(log_likelihoods, axis=-1, keepdims=True)
    shift = ops.stop_gradient(ops.relu(largest - _LARGEST_EXPONENT))
    scaled = ops.exp(log_likelihoods - shift)
    images, height, width, kernels = ops.shape(scaled)
    models = coefficients.shape[-2]
    if len(coefficients.shape) == 2:
        means = _weighted_means(ops.reshape(scaled, (-1, kernels)), coefficients, prior)
        means = ops.reshape(means, (images, height, width, models))
    else:
        rows = ops.transpose(ops.reshape(scaled, (images, height * width, kernels)), (1, 0, 2))
        means = ops.transpose(_weighted_means(rows, coefficients, prior), (1, 0, 2))
        means = ops.reshape(means, (images, height, width, models))
    floor = ops.maximum(ops.exp(math.log(EPSILON) - shift), _TINY)
    return shift + ops.log(means + floor)


def _weighted_means(rows: Tensor, coefficients: Tensor, prior: Tensor) -> Tensor:
    """Multiply (..., B, K) rows by (..., N, K) normalised coefficients, and by the prior."""
    if len(rows.shape) == 2 or coefficients.shape[-2] <= _FEW_MODELS:
        sums = matmul_transposed(rows, coefficients)
        totals = ops.sum(coefficients, axis=-1)[..., None, :]
    else:  # An extra row of ones makes the same product sum the coefficients too.
        positions, _, kernels = ops.shape(rows)
        rows = ops.concatenate([rows, ops.ones((positions, 1, kernels), "float32")], axis=1)
        both = matmul_transposed(rows, coefficients)
        sums, totals = both[:, :-1], both[:, -1:]
    return ops.relu(sums) * (prior / ops.maximum(totals, 1e-12))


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
