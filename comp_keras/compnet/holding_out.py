"""Which of the training images `adapt` holds out, to fit settings and to measure on."""

from typing import NamedTuple

import numpy as np

from comp_keras.core.aliases import Array
from comp_keras.data import repeats

HELD_OUT_EVERY = 5  # One image in five of each class is held out.
_PIXEL_TOLERANCE = 0.07  # For `similar_pictures`. The features find looser repeats. Set by hand.


class HeldOut(NamedTuple):
    """Each field has one entry per image, and means the same as in `Example`."""

    held_out: Array
    repeats: Array
    scene: Array


def a_fifth(labels: Array, order: Array) -> Array:
    """Mark the first images in `order`: the whole number nearest to a fifth of each class."""
    wanted, chosen = np.round(np.bincount(labels) / HELD_OUT_EVERY), np.zeros(len(labels), bool)
    for index in order:
        chosen[index] = wanted[labels[index]] > 0
        wanted[labels[index]] -= 1
    return chosen


def with_repeats_together(
    first: Array, labels: Array, photos: Array, order: Array, thumbnails: Array, means: Array
) -> HeldOut:
    """Change a choice of N images so that near-duplicates stay together, as do a photo's crops.

    If that leaves a class under half of its part, it holds out its first choice too. Those that
    repeat a training image then serve to fit settings, but not to measure.

    Args:
        first: (N,) booleans, the choice without regard to repeats.
        labels: (N,) class numbers.
        photos: For each image, the index of one image that stands for its photo.
        order: The images' indices in a random order.
        thumbnails: As from `repeats.thumbnails`.
        means: (N, D) mean features.
    """
    links = [
        *repeats.similar_features(means, labels),
        *repeats.similar_pictures(thumbnails, labels, _PIXEL_TOLERANCE),
    ]
    scenes, held_out = repeats.groups_of(len(labels), links), first
    if np.intersect1d(scenes[first], scenes[~first]).size:
        groups = repeats.groups_of(len(labels), [*links, *enumerate(photos.tolist())])
        wanted, turns = np.bincount(labels, first), order[np.argsort(~first[order], kind="stable")]
        held_out = repeats.hold_out_groups(groups, labels, wanted, turns)
        is_short = (np.bincount(labels, held_out) < wanted / 2)[labels]
        held_out |= np.isin(photos, photos[first & is_short])
        lacks_training = np.bincount(labels, ~held_out) < np.minimum(np.bincount(labels), 2)
        held_out &= ~np.isin(photos, photos[lacks_training[labels] & ~first])
    return HeldOut(held_out, held_out & np.isin(scenes, scenes[~held_out]), scenes)
