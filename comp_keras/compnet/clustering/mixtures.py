"""Estimating one class's mixture coefficients from its images' kernel posteriors."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import scipy.ndimage

from comp_keras.core.aliases import Array, Shape, Size

_TINY = 1e-30
_SETTLED = 0.01  # EM stops when a smaller share of the images moves.


def centered_window(grid: Size, image: Array) -> tuple[slice, slice]:
    """Return the cells of the grid that an (h, w, K) map covers when it is centred there."""
    top, left = ((whole - own) // 2 for whole, own in zip(grid, image.shape, strict=False))
    return slice(top, top + image.shape[0]), slice(left, left + image.shape[1])


def posteriors(cosines: Array, concentration: float) -> Array:
    """Return L normalised over the kernels, which is zero where the cosine is not positive."""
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
    """Return the coefficients of images that come with their groups, and those groups."""
    sums, groups = np.zeros(shape, "float32"), []
    for image, group in members:
        window = (group, *centered_window(shape[1:3], image))
        sums[window] += image if previous is None else normalized(previous[window] * image)
        groups.append(group)
    sums[sums < 1e-15] = 0  # Products of such numbers would be denormal.
    unreached = 0 if previous is None else previous
    return np.where(sums.any(axis=-1, keepdims=True), normalized(sums), unreached), np.array(groups)


def _best_group(mixtures: Array, image: Array) -> int:
    rows, columns = centered_window((mixtures.shape[1], mixtures.shape[2]), image)
    likelihoods = np.einsum("mhwk,hwk->mhw", mixtures[:, rows, columns], image)
    return int(np.log(likelihoods + _TINY).sum(axis=(1, 2)).argmax())
