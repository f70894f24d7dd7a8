import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from comp_keras.compnet.auto.painting import (
    Piece,
    coarsen,
    paint_from_side,
    paint_other_object,
    paint_thin,
    paste,
    truncate,
)
from comp_keras.data.occluders import Occluders

CUTOUT = np.full((9, 5, 4), 200, "uint8")
CUTOUT[0, 0] = 0
PAINTERS = {
    "thin": lambda image, rng: paint_thin(image, Occluders(), rng),
    "blob": lambda image, rng: paint_from_side(image, Occluders(), rng),
    "cut-out": lambda image, rng: paint_from_side(image, Occluders([CUTOUT]), rng),
    "other object": lambda image, rng: paint_other_object(image, np.ones_like(image), None, rng),
}


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [("thin", 0.05, 0.85), ("blob", 0.2, 0.8), ("cut-out", 0.2, 0.8), ("other object", 0.1, 0.6)],
)
def test_the_mask_marks_exactly_what_was_painted(name, least, most):
    rng = np.random.default_rng(0)
    for _ in range(40):
        image = np.full((*rng.integers(40, 90, 2), rng.choice([1, 3])), -1000, "float32")
        painted, mask = PAINTERS[name](image, rng)
        assert painted.shape == image.shape and painted.dtype == "float32"
        assert (image == -1000).all()
        assert (painted[mask == 0] == -1000).all()
        assert (painted[mask > 0.99] > -20).all()
        assert least < mask.mean() < most


def test_pasting_matches_a_loop_over_pixels_wherever_the_piece_lies():
    rng = np.random.default_rng(0)
    piece = Piece(1 + rng.random((7, 3, 1)), rng.random((7, 3)) < 0.7)
    for top, left in rng.integers(-9, 9, (60, 2)):
        expected = np.zeros((5, 6, 1))
        for row, column in np.argwhere(piece.shape):
            if 0 <= top + row < 5 and 0 <= left + column < 6:
                expected[top + row, left + column] = piece.pixels[row, column]
        painted, mask = paste(np.zeros((5, 6, 1)), piece, (top, left))
        assert_array_equal(painted, expected)
        assert_array_equal(mask, expected[..., 0] > 0)


def test_truncating_keeps_one_end_and_coarsening_loses_detail():
    rng, ramps = np.random.default_rng(0), np.dstack(np.mgrid[:100, :100]).astype("float32")
    for _ in range(20):
        cut = truncate(ramps, rng)
        assert 38 <= np.ptp(cut, axis=(0, 1)).min() <= 80
        assert all(ramp.min() < 1 or ramp.max() > 98 for ramp in cut.T)
    blurred = coarsen(ramps % 2, rng)
    assert blurred.shape == ramps.shape
    assert_allclose(blurred, 0.5, atol=0.05)
