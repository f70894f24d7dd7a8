"""EM for a mixture of von Mises-Fisher distributions with one fixed concentration."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.cluster import kmeans_plusplus
from sklearn.preprocessing import normalize

from comp_keras.core.aliases import Array

_CHUNK = 2048
_LOG_NEGLIGIBLE = -50.0  # Smaller responsibilities would be denormal floats, which are slow.


class VMFMixture(NamedTuple):
    centers: Array  # (K, D), unit length
    weights: Array  # (K,)
    log_likelihood: float  # Mean over the features in the last E step, without the normaliser.
    steps: int
    converged: bool


def directions(features: Array, center: Array) -> Array:
    """Do to unit features what `VMFActivation` does before its product, and return them as rows."""
    rows = features.reshape(-1, features.shape[-1]).astype("float32") - center
    lengths = np.sqrt(np.einsum("nd,nd->n", rows, rows))
    return np.divide(rows, np.maximum(lengths, 1e-12)[:, None], out=rows)


def kernel_cosines(features: Array, center: Array, kernels: Array) -> Array:
    return (directions(features, center) @ kernels.T).reshape(*features.shape[:-1], -1)


def seed_centers(features: Array, count: int, rng: np.random.Generator) -> Array:
    """Pick centres by k-means++. With fewer features than centres, some repeat."""
    state = int(rng.integers(2**31))
    distinct = min(count, len(features))
    centers, _ = kmeans_plusplus(features, distinct, random_state=state, n_local_trials=1)
    return centers[np.arange(count) % distinct]


def fit_vmf_mixture(
    features: Array,
    centers: Array,
    concentration: float,
    *,
    max_steps: int = 150,
    tolerance: float = 5e-5,
    on_step: Callable[[], object] = lambda: None,
) -> VMFMixture:
    """Run soft EM on (N, D) unit vectors, from the given centres and equal weights."""
    weights = np.full(len(centers), 1 / len(centers), features.dtype)
    mixture = VMFMixture(centers, weights, -np.inf, 0, False)
    while mixture.steps < max_steps and not mixture.converged:
        counts, sums, log_likelihood = _expect(features, mixture, concentration)
        alive = np.linalg.norm(sums, axis=1, keepdims=True) > 1e-10
        mixture = VMFMixture(
            centers=np.where(alive, normalize(sums), mixture.centers),
            weights=counts / len(features),
            log_likelihood=log_likelihood,
            steps=mixture.steps + 1,
            converged=log_likelihood - mixture.log_likelihood < tolerance,
        )
        on_step()
    return mixture


def _expect(
    features: Array, mixture: VMFMixture, concentration: float
) -> tuple[Array, Array, float]:
    """Return each kernel's soft count and weighted sum of features, and the log likelihood."""
    counts, sums, total = np.zeros_like(mixture.weights), np.zeros_like(mixture.centers), 0.0
    scaled, log_weights = concentration * mixture.centers.T, np.log(mixture.weights)
    for start in range(0, len(features), _CHUNK):
        chunk = features[start : start + _CHUNK]
        shares = chunk @ scaled + log_weights
        peaks = shares.max(axis=1, keepdims=True)
        shares -= peaks
        np.exp(np.maximum(shares, _LOG_NEGLIGIBLE, out=shares), out=shares)
        norms = shares.sum(axis=1, keepdims=True)
        shares /= norms
        counts += shares.sum(axis=0)
        sums += shares.T @ chunk
        total += float(np.sum(peaks + np.log(norms), dtype="float64"))
    return counts, sums, total / len(features)
