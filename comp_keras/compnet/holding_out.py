"""Which of the training images `adapt` holds out, to fit settings and to measure on."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.core.aliases import Array
from comp_keras.core.sequences import stable_order
from comp_keras.data import repeats

if TYPE_CHECKING:
    from comp_keras.compnet.examples import Example

HELD_OUT_EVERY = 5  # One image in five of each class is held out.
_PIXEL_TOLERANCE = 0.07  # For `similar_pictures`. The features find looser repeats. Set by hand.


def with_held_out_marks(
    examples: Sequence["Example"], thumbnails: Array, store: FeatureStore
) -> list["Example"]:
    """Hold out about a fifth of each class. Near-duplicates stay together, as do a photo's crops.

    If that gives a class under half of its fifth, it holds out near-duplicates of training images
    too. Those are marked as `repeats`: they serve to fit settings, but not to measure.
    """
    labels, count = np.array([example.label for example in examples]), len(examples)
    order = stable_order([example.key for example in examples], np.random.default_rng(0))
    first = _first_choice(examples, order)
    layer = min(range(store.columns), key=lambda n: np.prod(store.shape(examples[0].row, n)[:2]))
    means = np.stack([store.read(e.row, layer).mean((0, 1), dtype="float32") for e in examples])
    links = [
        *repeats.similar_features(means, labels),
        *repeats.similar_pictures(thumbnails, labels, _PIXEL_TOLERANCE),
    ]
    alike, held_out = repeats.groups_of(count, links), first
    if np.intersect1d(alike[first], alike[~first]).size:
        photos = {e.box.photo.path: row for row, e in enumerate(examples) if e.box}
        leaders = np.array(
            [photos[e.box.photo.path] if e.box else n for n, e in enumerate(examples)]
        )
        groups = repeats.groups_of(count, [*links, *enumerate(leaders.tolist())])
        wanted = np.bincount(labels, first)
        turns = order[np.argsort(~first[order], kind="stable")]
        held_out = repeats.hold_out_groups(groups, labels, wanted, turns)
        is_short = (np.bincount(labels, held_out) < wanted / 2)[labels]
        held_out |= np.isin(leaders, leaders[first & is_short])
        overdrawn = (np.bincount(labels, ~held_out) < np.minimum(np.bincount(labels), 2))[labels]
        held_out &= ~np.isin(leaders, leaders[overdrawn & ~first])
    is_repeat = held_out & np.isin(alike, alike[~held_out])
    marks = zip(examples, held_out.tolist(), is_repeat.tolist(), alike.tolist(), strict=True)
    return [
        dataclasses.replace(example, held_out=held, repeats=repeat, scene=scene)
        for example, held, repeat, scene in marks
    ]


def _first_choice(examples: Sequence["Example"], order: Array) -> Array:
    """Choose without regard to repeats. Crops have their photo's mark. A pair gives none."""
    if examples[0].box:
        return np.array([example.held_out for example in examples])
    sizes = Counter(example.label for example in examples)
    wanted = {label: round(size / HELD_OUT_EVERY) for label, size in sizes.items()}
    chosen = np.zeros(len(examples), bool)
    for index in order:
        if wanted[label := examples[index].label]:
            wanted[label] -= 1
            chosen[index] = True
    return chosen
