"""Splitting one class's images into viewpoints by the parts that they show."""

import bisect
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
from sklearn.cluster import spectral_clustering

from comp_keras.compnet.clustering.mixtures import centered_window
from comp_keras.core.aliases import Array, Size

_THRESHOLDS = [step / 20 for step in range(19, 0, -1)]
_LEAST_ACTIVE = 2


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

    From a to b it is the share of a's active parts that b lacks within one cell. The two
    directions are averaged.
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
