import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

import comp_keras as ck
from comp_keras.data import Occluders
from comp_keras.data.occluders import DIFFUSE, KINDS, LEVELS
from comp_keras.data.resizing import resize, resize_array

IMAGE = np.full((48, 64, 3), 7.5, "float32")
DISC = np.hypot(*np.mgrid[-12:36, -40:24]) < 11
RED_BAR = np.tile(np.array([200, 0, 0, 255], "uint8"), (30, 6, 1))
GREEN = np.tile(np.array([0, 200, 0], "uint8"), (9, 9, 1))


@pytest.mark.parametrize("kind", [*KINDS, DIFFUSE])
@pytest.mark.parametrize("target", [None, DISC])
@pytest.mark.parametrize("sources", [[], [RED_BAR, GREEN]])
def test_the_level_is_met_and_the_mask_is_true(kind, target, sources):
    for seed, (level, (low, high)) in enumerate([*LEVELS.items()] * 3):
        (image, mask), (again, _) = (
            Occluders(sources).paint(IMAGE, kind, level, np.random.default_rng(seed), target)
            for _ in range(2)
        )
        assert low <= (mask if target is None else mask[target]).mean() <= high
        assert_array_equal((image != IMAGE).any(axis=-1), mask)
        assert_array_equal(image, again)


@pytest.mark.parametrize(("kind", "colour"), [("object", [200, 0, 0]), ("texture", [0, 200, 0])])
def test_given_textures_and_cut_outs_are_used(kind, colour):
    image, mask = Occluders([RED_BAR, GREEN]).paint(IMAGE, kind, "L2", np.random.default_rng(0))
    assert np.abs(image[mask] - colour).max() < 0.01


def test_grey_images_and_other_value_ranges():
    for kind in KINDS:
        painter = Occluders(value_range=(-1, 1))
        image, mask = painter.paint(np.zeros((20, 20, 1)), kind, "L3", np.random.default_rng(0))
        assert 0 < np.abs(image[mask]).max() <= 1.001


@pytest.mark.parametrize(
    "augment",
    [lambda d: ck.data.with_cut_out(d, 9, seed=1), lambda d: ck.data.with_cut_paste(d, seed=1)],
)
def test_augmentations_are_seeded_and_new_in_each_epoch(augment):
    batches = tf.data.Dataset.from_tensors((np.stack([IMAGE] * 4), np.arange(4)))
    augmented = augment(batches)
    (first, labels), (second, _) = (next(iter(augmented)) for _ in range(2))
    assert_array_equal(labels, np.arange(4))
    assert not np.array_equal(first, second)
    assert_array_equal(first, next(iter(augment(batches)))[0])


@pytest.mark.parametrize(("shape", "expected"), [((20, 30), (8, 12)), ((500, 10), (24, 8))])
def test_keeping_the_aspect_ratio(shape, expected):
    assert resize(np.zeros((*shape, 3)), (8, 8), keep_aspect_ratio=True).shape[:2] == expected


@pytest.mark.parametrize("size", [(7, 90), (40, 31), (64, 64)])
def test_arrays_are_resized_as_tensors_are(size):
    image = np.random.default_rng(0).integers(256, size=(40, 50, 4), dtype="uint8")
    assert np.abs(resize_array(image, size) - resize(image, size)).max() < 0.01
