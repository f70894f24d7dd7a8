"""The three clustering algorithms of the paper's initialisation, in NumPy.

`fit_vmf_mixture` gives the kernels mu. `find_viewpoints` splits a class's images by the parts that
they show. `fit_mixtures` gives the coefficients alpha of each viewpoint.
"""

import bisect
import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.ndimage
from sklearn.cluster import kmeans_plusplus, spectral_clustering
from sklearn.preprocessing import normalize

from comp_keras.core.aliases import Array, Shape, Size

_CHUNK = 2048  # The E step takes this many vectors at a time, which bounds its memory.
_LOG_NEGLIGIBLE = -50.0  # Smaller responsibilities would be denormal floats, which are slow.
_TINY = 1e-30  # Keeps divisions and logarithms finite.
# These three follow the authors' code, as do the stopping rules of `fit_vmf_mixture`.
_SETTLED = 0.01  # EM for alpha stops when a smaller fraction of the images changes its group.
_THRESHOLDS = [step / 20 for step in range(19, 0, -1)]  # Cosines above which a part may be active.
_LEAST_ACTIVE = 2  # The threshold must leave this many active parts per position, on average.


class VMFMixture(NamedTuple):
    """A mixture of von Mises-Fisher distributions that share one concentration."""

    centers: Array  # (K, D), unit length
    weights: Array  # (K,)
    log_likelihood: float  # Mean over the features in the last E step, without the normaliser.
    steps: int
    converged: bool


def directions(features: Array, center: Array) -> Array:
    """Centre and normalise unit features as `VMFActivation` does, and return them as (N, D)."""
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
        responsibilities = chunk @ scaled + log_weights
        peaks = responsibilities.max(axis=1, keepdims=True)
        responsibilities -= peaks
        np.exp(
            np.maximum(responsibilities, _LOG_NEGLIGIBLE, out=responsibilities),
            out=responsibilities,
        )
        norms = responsibilities.sum(axis=1, keepdims=True)
        responsibilities /= norms
        counts += responsibilities.sum(axis=0)
        sums += responsibilities.T @ chunk
        total += float(np.sum(peaks + np.log(norms), dtype="float64"))
    return counts, sums, total / len(features)


def centered_window(grid: Size, image: Array) -> tuple[slice, slice]:
    """Return the cells of the grid that an (h, w, K) map covers when it is centred there."""
    top, left = ((whole - own) // 2 for whole, own in zip(grid, image.shape, strict=False))
    return slice(top, top + image.shape[0]), slice(left, left + image.shape[1])


def posteriors(cosines: Array, concentration: float) -> Array:
    """Return the kernel posteriors: L divided by its sum over the kernels."""
    values = cosines - cosines.max(axis=-1, keepdims=True)
    values *= concentration
    np.exp(np.maximum(values, -40, out=values), out=values)
    values *= cosines > 0
    return normalized(values)


def normalized(values: Array) -> Array:
    return values / np.maximum(values.sum(axis=-1, keepdims=True), _TINY)


def fit_mixtures(
    images: Sequence[Array], groups: Array, grid: Size, rounds: int, further: Iterable[Array] = ()
) -> tuple[Array, Array]:
    """Return (groups, h, w, K) coefficients and each image's group after some rounds of EM.

    Args:
        images: Each image's (h, w, K) posteriors. Smaller maps are centred on the grid.
        groups: Each image's first group, numbered from 0.
        grid: The size of the result.
        rounds: The most rounds. With 0, each group gets the mean of its images.
        further: More images, which are read once. Each joins its best group in a last estimate.
    """
    shape = (groups.max() + 1, *grid, images[0].shape[-1])
    mixtures, _ = _average(zip(images, groups, strict=True), shape, None)
    for _ in range(rounds):
        moved_to = np.array([_best_group(mixtures, image) for image in images])
        moved, groups = np.mean(moved_to != groups), moved_to
        mixtures, _ = _average(zip(images, groups, strict=True), shape, mixtures)
        if moved < _SETTLED:
            break
    joining = ((image, _best_group(mixtures, image)) for image in further)
    if (first := next(joining, None)) is None:
        return mixtures, groups
    members = itertools.chain(zip(images, groups, strict=True), [first], joining)
    return _average(members, shape, mixtures if rounds else None)


def smooth_mixtures(mixtures: Array, sizes: Array, spatial: float, toward_class: float) -> Array:
    """Move coefficients toward their 3 x 3 neighbourhood, then toward the class's mean.

    The mean runs over all positions and viewpoints, weighted by `sizes`, the images in each.
    """
    nearby = normalized(scipy.ndimage.uniform_filter(mixtures, (1, 3, 3, 1), mode="constant"))
    class_mean = normalized(np.average(mixtures.sum(axis=(1, 2)), axis=0, weights=sizes))
    mixtures = (1 - spatial) * mixtures + spatial * np.maximum(nearby, 0)
    return ((1 - toward_class) * mixtures + toward_class * class_mean).astype("float32")


def _average(
    members: Iterable[tuple[Array, int]], shape: Shape, previous: Array | None
) -> tuple[Array, Array]:
    """Estimate each group's alpha from its images, and return it with the images' groups.

    With a `previous` alpha this is an M step of EM. Without, it is a plain mean.
    """
    sums, groups = np.zeros(shape, "float32"), []
    for image, group in members:
        window = (group, *centered_window(shape[1:3], image))
        sums[window] += image if previous is None else normalized(previous[window] * image)
        groups.append(group)
    sums[sums < 1e-15] = 0  # Products of such numbers would be denormal, and so slow.
    unreached = 0 if previous is None else previous
    return np.where(sums.any(axis=-1, keepdims=True), normalized(sums), unreached), np.array(groups)


def _best_group(mixtures: Array, image: Array) -> int:
    rows, columns = centered_window((mixtures.shape[1], mixtures.shape[2]), image)
    likelihoods = np.einsum("mhwk,hwk->mhw", mixtures[:, rows, columns], image)
    return int(np.log(likelihoods + _TINY).sum(axis=(1, 2)).argmax())


def find_viewpoints(
    cosines: Sequence[Array], grid: Size, count: int, rng: np.random.Generator
) -> Array:
    """Return each image's viewpoint, from its (h, w, K) cosines to the kernels."""
    if count == 1:
        return np.zeros(len(cosines), int)
    threshold = part_threshold(cosines)
    distances = code_distances((image > threshold for image in cosines), grid)
    return split_viewpoints(distances, count, rng)


def part_threshold(cosines: Sequence[Array]) -> float:
    """Return the tightest threshold that leaves a mean of two active kernels per position."""
    positions = sum(image[..., 0].size for image in cosines)

    def loose_enough(threshold: float) -> bool:
        active = sum(np.count_nonzero(image > threshold) for image in cosines)
        return bool(active >= _LEAST_ACTIVE * positions)

    first = bisect.bisect_left(_THRESHOLDS, True, hi=len(_THRESHOLDS) - 1, key=loose_enough)
    return _THRESHOLDS[first]


def code_distances(codes: Iterable[Array], grid: Size) -> Array:
    """Return the pairwise distances of (h, w, K) binary part codes, centred on one grid.

    The distance from image a to image b is the fraction of a's active parts that b lacks within
    one cell. The two directions are averaged.
    """
    active, nearby = [], []
    for code in codes:
        placed = np.zeros((*grid, code.shape[-1]), bool)
        placed[centered_window(grid, code)] = code
        padded = np.pad(placed, [(1, 1), (1, 1), (0, 0)])
        rows = padded[:-2] | padded[1:-1] | padded[2:]
        active.append(placed)
        nearby.append(rows[:, :-2] | rows[:, 1:-1] | rows[:, 2:])
    # One product per row of the grid, which bounds the memory that floats take.
    found = sum(_flat(active, row) @ _flat(nearby, row).T for row in range(grid[0]))
    totals = np.diagonal(found)[:, None].astype("float64")
    missed = (totals - found) / np.maximum(totals, 1)
    return (missed + missed.T) / 2


def split_viewpoints(distances: Array, count: int, rng: np.random.Generator) -> Array:
    """Halve the images by spectral clustering, then the halves, until there are `count` groups.

    Returns each image's group. A class of few images may give fewer groups.
    """
    waiting = [np.arange(len(distances))]
    finished: list[Array] = []
    while waiting and len(waiting) + len(finished) < count:
        rows = waiting.pop(0)
        side = _halve(distances[np.ix_(rows, rows)], rng)
        if side.any() and not side.all():
            waiting += sorted((rows[side], rows[~side]), key=len, reverse=True)
        else:
            finished.append(rows)
    groups = np.zeros(len(distances), int)
    for number, rows in enumerate(finished + waiting):
        groups[rows] = number
    return groups


def _halve(distances: Array, rng: np.random.Generator) -> Array:
    if len(distances) < 3:
        return np.arange(len(distances)) > 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Duplicate images are expected, and harmless.
        affinity = 1 - distances + 1e-6
        state = int(rng.integers(2**31))
        return spectral_clustering(affinity, n_clusters=2, random_state=state) > 0


def _flat(codes: list[Array], row: int) -> Array:
    return np.array([code[row].ravel() for code in codes], "float32")
