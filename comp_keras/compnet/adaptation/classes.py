"""Estimating alpha: where each class shows which parts, from each viewpoint."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from comp_keras.compnet.clustering import (
    code_distances,
    fit_mixtures,
    part_threshold,
    posteriors,
    split_viewpoints,
)
from comp_keras.core.aliases import Array, Size
from comp_keras.core.sequences import at_most

MIXTURE_ROUNDS = 10
CLUSTERED_IMAGES = 250  # Per class. The rest join the viewpoints that these have formed.

ReadCosines = Callable[[int], Array]  # From a row to its (h, w, K) cosines to the kernels.


class ClassModel(NamedTuple):
    """One class's mixtures, before any smoothing."""

    alpha: Array  # (mixtures, h, w, K)
    sizes: Array  # (mixtures,): how many images each has.
    viewpoints: Array  # The mixture that each of the clustered images started in.


def fit_class(
    cosines_of: ReadCosines,
    rows: Sequence[int],
    grid: Size,
    num_mixtures: int,
    concentration: float,
    rounds: int,
    rng: np.random.Generator,
    known_viewpoints: Array | None = None,
) -> ClassModel:
    """Split a class's images into viewpoints, and fit one mixture to each.

    Args:
        cosines_of: Reads an image.
        rows: The class's clean images.
        grid: The size of the mixtures.
        num_mixtures: The most viewpoints.
        concentration: Kappa.
        rounds: Of EM. With 0, a mixture is the mean of its images.
        rng: Seeds the split.
        known_viewpoints: Those of an earlier fit with the same rows, kernels and `num_mixtures`.
    """
    clustered = at_most(CLUSTERED_IMAGES, rows)
    maps = [cosines_of(row) for row in clustered]
    first = known_viewpoints
    if first is None:
        first = _find_viewpoints(maps, grid, num_mixtures, rng)
    for index, cosines in enumerate(maps):  # In place, so that only one list is in memory.
        maps[index] = posteriors(cosines, concentration)
    further = (
        posteriors(cosines_of(row), concentration) for row in sorted(set(rows) - set(clustered))
    )
    alpha, groups = fit_mixtures(maps, first, grid, rounds, further)
    return ClassModel(alpha, np.bincount(groups, minlength=len(alpha)), first)


def _find_viewpoints(maps: list[Array], grid: Size, count: int, rng: np.random.Generator) -> Array:
    if count == 1:
        return np.zeros(len(maps), int)
    threshold = part_threshold(maps)
    distances = code_distances((cosines > threshold for cosines in maps), grid)
    return split_viewpoints(distances, count, rng)
