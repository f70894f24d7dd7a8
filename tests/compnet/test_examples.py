"""The data that `adapt` learns from. A whole run on easy images would forgive most slips in it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from comp_keras.compnet import clustering, examples
from comp_keras.compnet.auto import augment
from comp_keras.compnet.auto.search import split_examples
from comp_keras.compnet.batches import read_backgrounds, read_batches
from comp_keras.compnet.examples import (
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


def selected(images=IMAGES, weights=None, copies=100):
    store = FeatureStore(lambda x: [x[:, ::4, ::4]], 1)
    return select_training_subset(
        read_batches(images, LABELS, weights, batch_size=7), store, "ab", copies
    )


def augmented(subset, backgrounds=(), **settings):
    recipe, rng = make_recipe("auto", **settings), np.random.default_rng(0)
    return list(augment.augmented_images(subset, backgrounds, FORMAT, {}, recipe, rng, Progress()))


def test_the_subset_skips_weightless_images_and_holds_out_each_fifth_of_a_class():
    subset = selected(weights=np.arange(20) != 0, copies=6)
    number_of = {e: int(subset.store.read(e.row, 0).max()) for e in subset.clean}
    assert list(number_of.values()) == list(range(2, 21))
    assert [number for e, number in number_of.items() if e.held_out] == [6, 7, 16, 17]
    assert [number_of[example] for example in subset.with_pixels] == [2, 3, 4, 5, 6, 7]
    assert subset.pixels.stack(range(6), 0).max(axis=(1, 2, 3)).tolist() == [2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("images", "expected"), [(IMAGES, (0, 255)), (IMAGES / 40, (0, 1)), (IMAGES - 3, (-2, 17))]
)
def test_black_and_white_are_told_from_the_images(images, expected):
    assert selected(images).value_range == expected


def test_held_out_images_get_occluders_and_other_classes_that_training_never_sees():
    textures = [np.full((4, 4, 3), 100 + number, "uint8") for number in range(5)]
    copies = augmented(selected(), textures, occluded_copies=600)
    assert {copy.kind for copy in copies} == set(augment.KIND_PROBABILITIES)
    for copy in copies:
        values = set(np.round(copy.image[copy.mask == 1]).ravel().tolist())
        if copy.kind == augment.FROM_SIDE:
            assert values <= ({104} if copy.source.held_out else {100, 101, 102, 103})
        elif copy.kind == augment.OTHER_CLASS:
            (number,) = values
            assert LABELS[int(number) - 1] != copy.source.label
            assert (number in (5, 6, 15, 16)) == copy.source.held_out


@pytest.mark.parametrize(("varied", "per_image"), [(False, 16), (True, 32)])
def test_few_images_get_a_limited_number_of_copies_each(varied, per_image):
    copies = augmented(selected(), varied_copies=varied)
    assert np.bincount([copy.source.row for copy in copies]).tolist() == [per_image] * 20
    assert varied or {copy.kind for copy in copies} == {augment.PASTED}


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
    assert validation == [-16, -15, -6, -5, 5, 6, 15, 16]
    assert len(training) == 32 and not set(training) & set(validation)
    assert clean == training[16:]
    assert split.held_out_images == 4


def test_images_per_class_are_counted_when_left_out(monkeypatch):
    monkeypatch.setattr(examples, "MAX_IMAGES_PER_CLASS", 3)
    with pytest.warns(UserWarning, match="leaves out 6 images past the first"):
        small_net().adapt(*stripes(5), verbose=0)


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
