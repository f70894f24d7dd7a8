"""The steps of `explain_photo` that need no model, against plain oracles and planted scenes."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from comp_keras.compnet.amodal.foreground import ForegroundSegmenter, snap_to_edges
from comp_keras.compnet.amodal.grid import (
    GRID,
    IN_BOX,
    MASK_SIDE,
    CellLayout,
    cells_of,
    layout_of,
    paste_mask,
)
from comp_keras.compnet.amodal.overlaps import Neighbours, amodal_mask, depth_order, hidden_share
from comp_keras.data.resizing import crop

FULL = np.ones((MASK_SIDE, MASK_SIDE), "float32")


@pytest.mark.parametrize("seed", range(5))
def test_a_crop_is_what_pillow_cuts_out(seed):
    rng = np.random.default_rng(seed)
    image = rng.uniform(0, 255, (200, 300)).astype("float32")
    corner, sides = rng.uniform(40, 60, 2), rng.uniform(5, 100, 2)
    window = (*(corner - sides / 6), *(corner + 7 * sides / 6))
    expected = Image.fromarray(image).resize((32, 24), Image.Resampling.BILINEAR, window)
    found = crop(image[..., None], np.float32([*corner, *(corner + sides)]), (24, 32))
    assert_allclose(found[..., 0], expected, atol=0.05)


def test_a_crop_past_the_edge_is_filled_with_the_mean():
    image = np.repeat([[0, 100]], 12, axis=1).repeat(24, axis=0)[..., None].astype("uint8")
    found = crop(image, np.float32([0, 0, 24, 24]), (16, 16)).numpy()[..., 0]
    assert_allclose(found[8], [50, 50, *[0] * 5, 12.5, 87.5, *[100] * 5, 50, 50], atol=0.01)


def test_the_layout_marks_the_cells_outside_the_photo_and_in_other_boxes():
    others = np.float32([[90, 0, 200, 60], [500, 500, 600, 600]])
    layout = layout_of(np.float32([0, 20, 120, 140]), others, (150, 400))
    in_photo, shared = np.zeros((2, GRID, GRID))
    in_photo[:15, 2:], shared[:6, 11:] = 1, 1
    assert_array_equal(layout, [in_photo.ravel(), shared.ravel()])


@pytest.mark.parametrize("seed", range(5))
def test_a_neighbours_mask_is_seen_where_it_lies_in_the_photo(seed):
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 100, (2, 2))
    boxes = np.float32(
        [*np.hstack([corners, corners + rng.integers(150, 300, (2, 2))]), [500] * 2 + [600] * 2]
    )
    maps = np.kron(rng.random((3, 4, 4)) > 0.5, np.ones((12, 12))).astype("float32")
    near = Neighbours(tf.constant(boxes), 0)
    assert near.rows.numpy().tolist() == [1]
    pasted = Image.fromarray(paste_mask(maps[1], boxes[1], (400, 400)).astype("float32"))
    expected = pasted.resize((MASK_SIDE,) * 2, Image.Resampling.BOX, tuple(boxes[0].tolist()))
    assert np.abs(near.view(tf.constant(maps))[0] - np.asarray(expected)).mean() < 0.02


def test_what_reaches_in_from_the_margin_is_not_the_object():
    kinds = np.zeros((GRID, GRID), int)
    kinds[3:13, 2:14], kinds[7:, 9:] = 1, 2
    noise = np.random.default_rng(0).normal(0, 0.1, (GRID * GRID, 8))
    cells = tf.math.l2_normalize(np.float32(np.eye(8)[kinds.ravel()] + noise), axis=-1)[None]
    segmenter = ForegroundSegmenter(
        cells, CellLayout(tf.ones((1, GRID**2)), tf.zeros((1, GRID**2)))
    )
    assert_array_equal(segmenter.foreground[0] > 0.5, kinds.ravel() == 1)
    colours = np.kron(np.eye(3)[kinds], np.full((4, 4, 1), 200)).astype("float32")
    assert_array_equal(
        cells_of(segmenter.mask(colours[None]))[0] > 0.5, IN_BOX * kinds.ravel() == 1
    )


def test_a_mask_moves_to_the_nearest_edge_of_colour():
    image, mask = np.zeros((1, 64, 64, 3), "float32"), np.zeros((1, 48, 48), "float32")
    image[:, :, : 8 + 24], mask[:, :, :22] = 200, 1
    assert_array_equal(snap_to_edges(mask, image)[0, 20] > 0.5, np.arange(48) < 24)


@pytest.mark.parametrize("shift", [(50, 0), (0, 50), (0, -50), (-40, 30)])
@pytest.mark.parametrize("front_side", [70, 100, 130])
def test_clear_pixels_decide_the_order_wherever_the_front_one_lies(shift, front_side):
    centres = np.array([[200, 200], np.add(200, shift), [900, 900]])
    halves = np.array([[50], [front_side / 2], [50]])
    boxes = np.hstack([centres - halves, centres + halves]).astype("float32")
    shapes = np.stack([FULL] * 3)
    visible = shapes.copy()
    visible[0] -= Neighbours(tf.constant(boxes), 0).view(tf.constant(shapes))[0].numpy()
    arguments = map(tf.constant, (visible, visible, shapes, boxes, [0, 0, 0]))
    in_front = depth_order(*arguments).numpy()
    assert in_front[1, 0] > 0.9
    assert_allclose(in_front + in_front.T, 1, atol=1e-6)
    assert_array_equal(in_front[2], 0.5)


def test_perspective_decides_only_where_the_boxes_of_a_class_show_a_ground_plane():
    def second_in_front(bottoms, heights, classes=(0, 0, 0, 0, 0)):
        lefts = np.array([0, 30, 300, 500, 700])
        boxes = np.float32([lefts, np.subtract(bottoms, heights), lefts + 100, bottoms]).T
        maps = tf.constant(np.stack([FULL] * 5))
        return float(depth_order(maps, 0 * maps, maps, boxes, tf.constant(list(classes)))[1, 0])

    bottoms, street = [200, 220, 180, 260, 300], [60, 80, 40, 120, 160]
    assert second_in_front(bottoms, street) > 0.9
    for heights in ([80] * 5, [60, 80, 90, 50, 70]):  # From above, and on shelves.
        assert second_in_front(bottoms, heights) == pytest.approx(0.5, abs=0.1)
    assert second_in_front(bottoms, street, range(5)) == pytest.approx(0.5)


def test_an_unseen_place_is_hidden_only_where_the_shape_that_fits_would_be():
    shapes = np.full((1, 2, 12, 12), 0.02, "float32")
    shapes[0, 0, 6:], shapes[0, 1, :6] = 0.98, 0.98
    visible, covered = np.zeros((2, 1, MASK_SIDE, MASK_SIDE), "float32")
    visible[:, 24:, :24], covered[:, :, 24:] = 1, 1
    shape = amodal_mask(visible, covered, shapes).numpy()
    assert_array_equal(shape[0] > 0.5, np.indices(FULL.shape)[0] >= 24)
    assert float(hidden_share(visible, shape)[0]) == pytest.approx(0.5, abs=0.03)
