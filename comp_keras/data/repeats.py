"""Finding near-duplicate images, such as a video's frames, to keep them on one side of a split."""

from collections.abc import Callable, Iterable

import numpy as np
import scipy.sparse
import tensorflow as tf
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import euclidean_distances

from comp_keras.core.aliases import Array
from comp_keras.core.sequences import at_most, batched

_SIDE = 16  # Of a thumbnail.
# Features repeat others if they are nearer to them than this fraction of their mean distance within
# the class. It was chosen with ResNet-18 on vehicle crops, where few are so near.
_FEATURE_DISTANCE = 0.5
# These were set by hand.
_RIVAL_DISTANCE = 0.6  # A repeat is at most this fraction as far as the nearest of another class.
_MOST_OTHERS, _ROWS_AT_ONCE = 500, 256  # They bound the time and the memory.

Links = Iterable[tuple[int, int]]  # Pairs of rows that belong together.


def thumbnails(images: Array) -> Array:
    """Shrink (B, H, W, channels) images to (B, D) rows."""
    small = tf.image.resize(images, (_SIDE, _SIDE), "area")
    return np.reshape(small, (len(images), -1))


def similar_pictures(rows: Array, labels: Array, tolerance: float) -> Links:
    """Link `thumbnails` of one class that differ by under a `tolerance` times their contrast."""
    limits = tolerance * rows.std(axis=1) * np.sqrt(rows.shape[1])
    return _near_pairs(rows, labels, lambda own, distances: limits[own])


def similar_features(rows: Array, labels: Array) -> Links:
    """Link the (N, D) mean features of one class that are far nearer than is usual there."""

    def limits(own: Array, distances: Array) -> Array:
        return _FEATURE_DISTANCE * distances.sum(axis=1) / max(distances.shape[1] - 1, 1)

    return _near_pairs(rows, labels, limits)


def groups_of(count: int, links: Links) -> Array:
    """Number the rows' groups. Rows share a group if a chain of links joins them."""
    first, second = np.array([(0, 0), *links]).T
    graph = scipy.sparse.coo_array((np.ones(len(first)), (first, second)), (count, count))
    return connected_components(graph, directed=False)[1]


def hold_out_groups(groups: Array, labels: Array, wanted: Array, order: Array) -> Array:
    """Return which rows to hold out: whole groups, with about the `wanted` number of each class.

    The groups get their turn as their rows come in `order`. Each class keeps half for training.
    """
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    total = np.bincount(labels, minlength=len(wanted))
    held, chosen = np.zeros(len(wanted)), np.zeros(len(groups), bool)
    for group in dict.fromkeys(groups[order].tolist()):
        own, counts = np.unique(labels[members[group]], return_counts=True)
        comes_nearer = counts @ (wanted[own] - held[own] - counts / 2) > 0
        if comes_nearer and np.all(held[own] + counts <= total[own] / 2):
            chosen[members[group]] = True
            held[own] += counts
    return chosen


def _near_pairs(rows: Array, labels: Array, limits: Callable[[Array, Array], Array]) -> Links:
    """Link rows of one class. `limits` gets some rows' numbers, and their distances to the class.

    Under a fixed camera all images are alike, so a pair must also be nearer than other classes.
    """
    sample = np.array(at_most(_MOST_OTHERS, range(len(rows))))
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        every, others = rows[members], rows[sample[labels[sample] != label]]
        for own in map(np.array, batched(members, _ROWS_AT_ONCE)):
            limit = limits(own, distances := euclidean_distances(rows[own], every))
            if len(others):
                rival = euclidean_distances(rows[own], others).min(axis=1)
                limit = np.minimum(limit, _RIVAL_DISTANCE * rival)
            yield from _links(own, members, distances <= limit[:, None])


def _links(own: Array, members: Array, is_near: Array) -> Links:
    """Return as few links as join the same rows, so that a long video costs no more than others."""
    first, second = np.nonzero(is_near)
    places, count = np.searchsorted(members, own), len(members)
    graph = scipy.sparse.coo_array(
        (np.ones(len(first), bool), (places[first], second)), (count,) * 2
    )
    _, leaders, groups = np.unique(
        connected_components(graph, directed=False)[1], return_index=True, return_inverse=True
    )
    follows = leaders[groups] != np.arange(count)
    return zip(members[follows].tolist(), members[leaders[groups]][follows].tolist(), strict=True)
