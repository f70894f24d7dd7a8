"""The geometry of a box's crop: its grid of cells, its mask, and the way back to the photo.

A crop holds the box and a margin of a sixth on each side. It has 16 x 16 cells, of which the box
fills the middle 12 x 12. A mask spans only the box, with 4 x 4 points per cell. Saved models
depend on all of these numbers.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image

from comp_keras.core.aliases import Array, Size, Tensor
from comp_keras.data.photos import Photo

GRID, BORDER = 16, 2  # The cells along a crop, and along its margin.
BOX_CELLS = GRID - 2 * BORDER
FINE = 4  # The points of a mask along one cell.
MASK_SIDE = FINE * BOX_CELLS

_CENTRES = ((np.arange(GRID) + 0.5 - BORDER) / BOX_CELLS).astype("float32")  # 0 to 1 in the box.
_WITHIN = (_CENTRES > 0) & (_CENTRES < 1)
IN_BOX = np.outer(_WITHIN, _WITHIN).astype("float32").ravel()  # (cells,): 1 in the box, else 0.
# (cells,): the distance from the box's centre, which is 1 on the ellipse that fits the box.
RADII = 2 * np.hypot(*np.meshgrid(_CENTRES - 0.5, _CENTRES - 0.5)).ravel()


class CellLayout(NamedTuple):
    """Where a crop's cells lie. Each field is (cells,) or (B, cells), with values of 0 or 1."""

    in_photo: Tensor
    in_other_box: Tensor


class BoxInfo(NamedTuple):
    """What a photo's labels say about one training crop."""

    photo: Photo
    row: int  # The object's number in the photo.
    layout: CellLayout
    mask: Array | None  # The object's mask within its box, if the label file has one.
    whole: bool  # It is not truncated, difficult or occluded, so it shows its class's shape.
    marked: bool  # It is marked difficult or occluded, so it may not be fully visible.
    difficult: bool  # It is marked and its class can spare it, so it is not clustered or augmented.
    held_out: bool  # This is the same for all crops of a photo, because they may overlap.


def layout_of(box: Tensor, others: Tensor, size: Tensor) -> CellLayout:
    """Return the layout of one box, among (K, 4) other boxes in a photo of a height and width."""
    photo = tf.concat([[0.0, 0.0], tf.cast(size, "float32")[::-1]], axis=0)
    return CellLayout(_covered(box, photo[None]), _covered(box, others))


def mask_of_cells(cells: Tensor) -> Tensor:
    """Enlarge the (B, cells) values of crops to (B, side, side) masks of their boxes."""
    fine = tf.image.resize(tf.reshape(cells, (-1, GRID, GRID, 1)), (FINE * GRID,) * 2)
    return without_margin(fine)[..., 0]


def cells_of(masks: Tensor) -> Tensor:
    """Shrink (B, side, side) masks of boxes to the (B, cells) of their crops."""
    cells = tf.nn.avg_pool2d(masks[..., None], FINE, FINE, "VALID")[..., 0]
    return tf.reshape(tf.pad(cells, [[0, 0], [BORDER] * 2, [BORDER] * 2]), (-1, GRID * GRID))


def without_margin(fine: Tensor) -> Tensor:
    """Cut the boxes out of a batch of maps that span whole crops at a mask's resolution."""
    return fine[:, FINE * BORDER : -FINE * BORDER, FINE * BORDER : -FINE * BORDER]


def paste_mask(mask: Array, box: Array, size: Size) -> Array:
    """Return booleans of a photo's size: where the (S, S) probabilities of a box exceed a half."""
    window, values = enlarge_mask(mask, box)
    pasted = np.zeros(size, bool, order="F")
    pasted[window] = values > 0.5
    return pasted


def enlarge_mask(mask: Array, box: Array) -> tuple[tuple[slice, slice], Array]:
    """Return the rows and columns of a box within its photo, and its probabilities there."""
    left, top = np.minimum(np.round(box[:2]), np.ceil(box[2:]) - 1).astype(int)
    right, bottom = np.maximum(np.round(box[2:]), (left + 1, top + 1)).astype(int)
    image = Image.fromarray(np.asarray(mask, "float32"))
    values = image.resize((right - left, bottom - top), Image.Resampling.BILINEAR)
    return np.s_[top:bottom, left:right], np.asarray(values)


def _covered(box: Tensor, boxes: Tensor) -> Tensor:
    """Return (cells,): 1 where the centre of a cell of `box`'s crop lies in any of `boxes`."""
    centres = box[:2, None] + _CENTRES * (box[2:, None] - box[:2, None])
    within = tf.cast((centres >= boxes[:, :2, None]) & (centres < boxes[:, 2:, None]), "float32")
    return tf.reshape(tf.minimum(tf.matmul(within[:, 1], within[:, 0], transpose_a=True), 1), [-1])
