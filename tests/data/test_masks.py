import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pycocotools import mask as mask_tools

from comp_keras.data import Photo, Photos
from comp_keras.data.coco import mask_hidden_share
from comp_keras.data.folders import PhotoCrops
from comp_keras.data.masks import decode_window, encode_window
from comp_keras.data.resizing import MARGIN, crop


def encoded(mask):
    return mask_tools.encode(np.asfortranarray(mask, "uint8"))


def crops_of(run_lengths, box):
    size, masks = tuple(run_lengths["size"]), np.array([run_lengths])
    photo = Photo("a.png", size, np.float32([box]), np.array([0]), run_lengths=masks)
    return PhotoCrops(Photos([photo], ["car"]), MARGIN)


def test_windows_agree_with_pycocotools():
    rng = np.random.default_rng(0)
    for _ in range(500):
        size = tuple(rng.integers(1, 9, 2))
        mask = rng.random(size) < rng.choice([0, 0.1, 0.5, 0.9, 1])
        # A window may be empty, span the image, or reach past its edge.
        window = tuple(slice(*sorted(rng.integers(-3, side + 4, 2).clip(0))) for side in size)
        assert_array_equal(decode_window(encoded(mask), window), mask[window], strict=True)
        alone = np.zeros(size, bool)
        alone[window] = mask[window]
        assert encode_window(mask[window], window, size) == encoded(alone)


def test_runs_of_no_length_change_nothing():
    mask = mask_tools.frPyObjects({"size": [3, 2], "counts": [1, 0, 0, 1, 0, 2, 2]}, 3, 2)
    assert_array_equal(decode_window(mask, np.s_[:, :]), mask_tools.decode([mask])[..., 0])


@pytest.mark.parametrize("box", [[0, 0, 36, 36], [44, 4, 80, 40], [20.3, 9.6, 44.3, 21.6]])
def test_the_mask_of_a_crop_is_cut_out_of_the_whole_mask(box):
    mask = np.random.default_rng(0).random((40, 80)) < 0.5
    found = crops_of(encoded(mask), box).read_mask(0)
    whole = np.asarray(crop(np.pad(mask, 20)[..., None], np.float32(box) + 20, found.shape))[..., 0]
    clear = np.abs(whole - 0.5) > 1e-3
    assert_array_equal(found[clear], whole[clear] > 0.5)


def test_a_small_mask_in_a_large_photo_takes_little_memory():
    size, ring = (10_000, 10_000), np.pad(np.zeros((10, 10), bool), 10, constant_values=True)
    tracemalloc.start()
    own = encode_window(ring, np.s_[5000:5030, 5000:5030], size)
    other = encode_window(np.ones((10, 10)), np.s_[5010:5020, 5010:5020], size)
    share = mask_hidden_share(own, [other])
    area = crops_of(own, [5000, 5000, 5030, 5030]).read_mask(0).sum()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (share, area) == (1 / 9, 800)
    assert peak < 10_000_000
