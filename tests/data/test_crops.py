import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from comp_keras.data import Photo, Photos
from comp_keras.data.folders import PhotoCrops
from comp_keras.data.resizing import MARGIN, crop

PIXELS = np.random.default_rng(0).integers(256, size=(40, 80, 3), dtype="uint8")


def crops_of(folder, box, margin):
    Image.fromarray(PIXELS).save(folder / "a.png")
    photo = Photo(folder / "a.png", (40, 80), np.array([box], "float32"), np.array([0]))
    return PhotoCrops(Photos([photo], ["car"]), margin)


@pytest.mark.parametrize("box", [[0, 0, 36, 36], [44, 4, 80, 40]])
def test_an_object_at_the_edge_is_framed_as_in_training(box, tmp_path):
    crops = crops_of(tmp_path, box, MARGIN)
    trained_on = crop(PIXELS, np.float32(box), (48, 48))
    assert_allclose(crops.read(0), trained_on, atol=0.51)
    assert_array_equal(crops.read_mask(0), np.pad(np.ones((36, 36), bool), 6))
    ((streamed, _),) = crops.dataset(48)
    assert_allclose(streamed[0], trained_on, atol=0.51)


def test_a_crop_without_a_margin_has_the_pixels_of_its_box(tmp_path):
    crops = crops_of(tmp_path, [3, 0, 80, 21], 0)
    assert_array_equal(crops.read(0), PIXELS[:21, 3:])
    assert crops.read_mask(0).all()


def test_a_box_of_under_a_pixel_still_gives_a_crop_and_a_mask(tmp_path):
    crops = crops_of(tmp_path, [79.5, 0, 80, 0.5], MARGIN)
    assert crops.read(0).shape == (1, 1, 3)
    assert crops.read_mask(0).all()
