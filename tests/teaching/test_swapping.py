import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

import comp_keras as ck
from comp_keras.teaching.swapping import swap_backgrounds
from tests.helpers import small_classifier, two_object_scenes


def plain_scenes(count, side=32, seed=0):
    """Objects of 255 on backgrounds whose value is their row."""
    x, y = two_object_scenes(count, side, seed)
    grounds = np.arange(count, dtype="float32")[:, None, None]
    x["images"][:] = np.where(x["masks"] > 0, 255, grounds)[..., None]
    return x, y


def swap(x, y, share, outputs=3):
    x, y = keras.tree.map_structure(tf.constant, (x, y))
    return swap_backgrounds(x, y, outputs, share, keras.random.SeedGenerator(0)).numpy()


@pytest.mark.parametrize("side", [17, 32, 70])
def test_objects_stay_and_nothing_is_left_of_the_other_scenes(side):
    x, y = plain_scenes(6, side, seed=side)
    expected = np.where(x["masks"] > 0, 255, np.roll(np.arange(6), -1)[:, None, None])
    assert_array_equal(swap(x, y, 1)[..., 0], expected)


def test_the_share_is_kept():
    x, y = plain_scenes(250, 16)
    assert np.mean(np.any(swap(x, y, 0.3) != x["images"], (1, 2, 3))) == pytest.approx(
        0.3, abs=0.08
    )


def test_an_image_with_an_unmasked_class_or_without_room_gives_no_background():
    x, y = plain_scenes(6)
    x["object_labels"][1, 0], x["masks"][4, :, :] = -1, np.maximum(x["masks"][4], 1)
    changed = np.any(swap(x, y, 1) != x["images"], axis=(1, 2, 3))
    assert changed.tolist() == [False, False, True, False, False, True]


def test_one_output_has_two_classes():
    x, _ = plain_scenes(3)
    x = {"images": x["images"], "masks": x["masks"] > 0}
    assert np.any(swap(x, np.array([0, 1, 0]), 1, outputs=1) != x["images"], (1, 2, 3)).all()


def test_both_streams_see_the_swapped_scenes_in_training_alone():
    x, y = two_object_scenes()
    base = small_classifier()
    swapping, exact = (ck.teach_compositionality(base, swap_share=s, objects="all") for s in (1, 0))
    swapping.compile(keras.optimizers.SGD(0.0))
    expected = exact.evaluate({**x, "images": swap(x, y, 1)}, y, return_dict=True, verbose=0)
    assert swapping.train_on_batch(x, y, return_dict=True) == pytest.approx(expected, rel=1e-4)
    assert swapping.evaluate(x, y, verbose=0) == pytest.approx(exact.evaluate(x, y, verbose=0))


@pytest.mark.parametrize("option", [{"swap_share": 1.5}, {"mask_shrink": "max"}])
def test_wrong_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        ck.teach_compositionality(small_classifier(), **option)
