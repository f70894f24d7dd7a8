"""The data that `adapt` learns from. A whole run on easy images would forgive most slips in it."""

import math
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from comp_keras.compnet import clustering, examples
from comp_keras.compnet.amodal.probe_training import heap_count
from comp_keras.compnet.auto import augment
from comp_keras.compnet.auto.tuning import split_examples
from comp_keras.compnet.batches import read_backgrounds, read_batches
from comp_keras.compnet.examples import (
    Example,
    FeatureDataset,
    ImageFormat,
    example_batches,
    select_training_subset,
)
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.recipe import make_recipe
from comp_keras.core.progress import Progress
from tests.helpers import small_net, stripes

LABELS = np.arange(20) % 2
IMAGES = np.ones((20, 16, 16, 3), "float32") * np.arange(1, 21)[:, None, None, None]
FORMAT = ImageFormat((16, 16, 3), (0, 255))


def selected(images=IMAGES, weights=None, copies=100, labels=LABELS, seed=0):
    store = FeatureStore(lambda x: [x[:, ::4, ::4]], 1)
    batches = read_batches(images, labels, weights, batch_size=7)
    return select_training_subset(batches, store, "abc"[: labels.max() + 1], copies, seed)


def numbers(subset, examples):
    return [int(subset.store.read(example.row, 0).max()) for example in examples]


def held_out_numbers(subset):
    return sorted(numbers(subset, [example for example in subset.clean if example.held_out]))


def augmented(subset, backgrounds=(), **settings):
    recipe = make_recipe("auto", **settings)
    return list(augment.augmented_images(subset, backgrounds, FORMAT, {}, recipe, Progress()))


def test_the_subset_skips_weightless_images_and_holds_out_a_fifth_of_each_class():
    subset = selected(weights=np.arange(20) != 0, copies=6)
    assert numbers(subset, subset.clean) == list(range(2, 21))
    assert sorted(e.label for e in subset.clean if e.held_out) == [0, 0, 1, 1]
    by_key = sorted(subset.clean, key=lambda example: (example.label, example.key))
    assert {e.row for e in subset.with_pixels} == {e.row for e in by_key[:3] + by_key[9:12]}
    kept = subset.pixels.stack(range(len(subset.pixels)), 0).max(axis=(1, 2, 3))
    assert kept.tolist() == numbers(subset, subset.with_pixels)


def test_the_seed_decides_what_is_held_out_and_the_order_does_not():
    first, turned = selected(), selected(IMAGES[::-1], labels=LABELS[::-1])
    assert held_out_numbers(first) == held_out_numbers(turned) != held_out_numbers(selected(seed=1))


@pytest.mark.parametrize("copies", [120, 500])
@pytest.mark.parametrize("new_labels", [np.arange(20) % 2, np.full(20, 2)])
def test_more_images_or_another_class_leave_most_copies_as_they_were(new_labels, copies):
    rng = np.random.default_rng(0)
    images = rng.uniform(0, 255, (220, 16, 16, 3)).astype("float32")
    labels, order = np.append(np.arange(200) % 2, new_labels), rng.permutation(220)
    before, after = (
        {
            copy.image.tobytes()
            for copy in augmented(
                selected(images[rows], None, copies, labels[rows]), occluded_copies=copies
            )
        }
        for rows in (np.arange(200), order)
    )
    # The new images take their part of the copies: a tenth, or as a class up to a sixth.
    assert len(before) > 0.95 * copies and len(before & after) >= 0.6 * len(after)


@pytest.mark.parametrize(
    ("images", "expected"), [(IMAGES, (0, 255)), (IMAGES / 40, (0, 1)), (IMAGES - 3, (-2, 17))]
)
def test_black_and_white_are_told_from_the_images(images, expected):
    assert selected(images).value_range == expected


def test_held_out_images_get_occluders_and_other_classes_that_training_never_sees():
    textures = [np.full((4, 4, 3), 100 + number, "uint8") for number in range(5)]
    copies = augmented(subset := selected(), textures, occluded_copies=600)
    assert {copy.kind for copy in copies} == set(augment.KIND_PROBABILITIES)
    for copy in copies:
        values = set(np.round(copy.image[copy.mask == 1]).ravel().tolist())
        if copy.kind == augment.FROM_SIDE:
            assert values <= ({104} if copy.source.held_out else {100, 101, 102, 103})
        elif copy.kind == augment.OTHER_CLASS:
            (number,) = values
            assert LABELS[int(number) - 1] != copy.source.label
            assert (number in held_out_numbers(subset)) == copy.source.held_out


def test_few_images_get_a_limited_number_of_copies_each():
    assert np.bincount([copy.source.row for copy in augmented(selected())]).tolist() == [30] * 20


def test_copies_keep_their_masks_and_their_side_of_the_split():
    subset, mask = selected(), np.zeros((16, 16), bool)
    mask[:6] = True
    copies = [augment.AugmentedImage(e, augment.PASTED, -IMAGES[e.row], mask) for e in subset.clean]
    dataset = augment.add_augmented_images(
        FeatureDataset(subset.store, subset.clean, [], []), copies, None
    )
    (batch,) = example_batches(dataset.store, [dataset.clean[3], dataset.augmented[4]], 0)
    assert batch.features[:, 0, 0, 0].tolist() == [4, -5]
    assert batch.labels.tolist() == [1, 0]
    assert_array_equal(batch.covered[:, :, 0], [[0, 0, 0, 0], [1, 0.5, 0, 0]])
    assert dataset.augmented[4].occluded_fraction == 6 / 16
    split = split_examples(dataset, make_recipe("auto"), np.random.default_rng(0))
    training, clean, validation = (
        sorted(int(dataset.store.read(e.row, 0).max()) for e in part) for part in split[:3]
    )
    held_out = held_out_numbers(subset)
    assert validation == [-number for number in held_out[::-1]] + held_out
    assert len(training) == 32 and not set(training) & set(validation)
    assert clean == training[16:]
    assert split.held_out_images == 4


def test_a_large_class_is_sampled_alike_in_any_order(monkeypatch):
    monkeypatch.setattr(examples, "MAX_IMAGES_PER_CLASS", 4)
    first, turned = selected(), selected(IMAGES[::-1], labels=LABELS[::-1])
    drawn = sorted(numbers(first, first.clean))
    assert drawn == sorted(numbers(turned, turned.clean)) and len(drawn) == 8 < drawn[-1]
    assert sorted(first.pixels.stack(range(8), 0).max(axis=(1, 2, 3))) == drawn


def test_augmented_images_keep_their_share_among_many_others():
    rng, clean = np.random.default_rng(0), [Example(n, n // 300, n % 5 == 0) for n in range(30_000)]
    copies = [Example(-n, n % 100, n % 5 == 0, augment.PASTED, original=n) for n in range(2000)]
    split = split_examples(FeatureDataset(None, clean, [], [], copies), make_recipe("auto"), rng)
    assert Counter(e.kind for e in split.validation) == {"clean": 600, augment.PASTED: 400}
    drawn = examples.with_augmented_share(clean + copies, rng)
    assert Counter(e.kind for e in drawn) == {"clean": 24_000, augment.PASTED: 6000}
    assert np.ptp(np.bincount([e.label for e in drawn])) == 0
    assert max(e.row % 300 for e in drawn) > 250
    drawn = examples.with_augmented_share(clean[::3] + copies, rng)
    assert list(Counter(e.kind for e in drawn).values()) == [10_000, 4000]
    pooled = Counter((e.kind, e.held_out) for e in examples.enough_to_pool(clean + copies, 100))
    assert list(pooled.values()) == [400, 1600, 20_000, 4000]


def test_refinement_draws_each_class_equally_often():
    given = [Example(n, int(n >= 10), False) for n in range(100)]
    drawn = Counter(e.row for e in examples.class_balanced(given, np.random.default_rng(0)))
    assert [drawn[row] for row in range(10)] == [5] * 10
    assert Counter(drawn[row] for row in range(10, 100)) == {1: 50, 0: 40}


def test_a_small_set_gets_fewer_augmented_images_and_heaps():
    sizes, auto = (10, 30, 120, 250, 10_000), make_recipe("auto")
    assert [augment.augmented_count(auto, n) for n in sizes] == [320, 600, 960, 2000, 2000]
    assert [heap_count(2000, n) for n in sizes] == [120, 120, 120, 250, 350]


def test_a_head_that_cannot_be_adapted_in_memory_is_refused_at_once(monkeypatch):
    model = small_net()
    size = 4 * sum(math.prod(head.mixture.mixtures.shape) for head in model.heads)
    monkeypatch.setattr("comp_keras.compnet.head.memory_limit", lambda: 4 * size)
    monkeypatch.setattr(FeatureStore, "extend", None)  # No feature is computed.
    with pytest.raises(ValueError, match=r"GB of memory.*num_mixtures"):
        model.adapt(*stripes(5), verbose=0)


def test_only_the_backgrounds_that_are_used_are_read():
    class Backgrounds:
        def __len__(self):
            return 10**6

        def __getitem__(self, row):
            read.append(row)
            return np.zeros((8, 8, 3), "uint8")

    read = []
    read_backgrounds(Backgrounds(), 3)
    assert read == list(range(0, 10**6, 1000))


@pytest.mark.parametrize(("recipe", "share"), [("reference", 100 / 256), ("auto", 1)])
def test_the_authors_white_and_noise_are_boxes_on_backgrounds(recipe, share):
    subset = select_training_subset(
        read_batches(IMAGES, LABELS), FeatureStore(lambda x: [x], 1), "ab", 0
    )
    backgrounds, rng = [np.full((9, 9, 3), 77, "uint8")], np.random.default_rng(0)
    data = examples.add_backgrounds(
        subset, backgrounds, FORMAT, make_recipe(recipe), rng, Progress()
    )
    white, noise = (data.store.stack(rows, 0) for rows in data.white_and_noise)
    assert (white == 255).mean() == share and set(np.unique(white)) <= {77, 255}
    assert (noise != 77).any(axis=-1).mean() == share


def test_the_published_recipes_find_viewpoints_once_on_the_finest_layer(monkeypatch):
    grids, find = [], clustering.find_viewpoints

    def watched(cosines, grid, *rest):
        grids.append(grid)
        return find(cosines, grid, *rest)

    monkeypatch.setattr(clustering, "find_viewpoints", watched)
    small_net(layers=["pool2", "pool1"]).adapt(*stripes(4), verbose=0)
    assert grids == [(8, 8)] * 3
