"""The grid on which a box and its margin are judged.

From a mask on a box's grid to the pixels of its photo.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image

from comp_keras.core.aliases import Array, Size, Tensor

GRID, BORDER = 16, 2  # Cells along a crop, and along its margin.
BOX_CELLS = GRID - 2 * BORDER
FINE = 4  # Places of a mask along one cell.
MASK_SIDE = FINE * BOX_CELLS

_CENTRES = ((np.arange(GRID) + 0.5 - BORDER) / BOX_CELLS).astype("float32")  # 0 to 1 in the box.
_WITHIN = (_CENTRES > 0) & (_CENTRES < 1)
IN_BOX = np.outer(_WITHIN, _WITHIN).astype("float32").ravel()
RADII = 2 * np.hypot(*np.meshgrid(_CENTRES - 0.5, _CENTRES - 0.5)).ravel()  # 1 on the ellipse.


class CellLayout(NamedTuple):
    """What the boxes alone say of a crop's cells. Each is (B, cells), with values 0 or 1."""

    in_photo: Tensor
    shared: Tensor  # Inside another box.


def layout_of(box: Tensor, others: Tensor, size: Tensor) -> CellLayout:
    """Describe one box's (cells,), among (K, 4) other boxes in a photo of a height and width."""
    photo = tf.concat([[0.0, 0.0], tf.cast(size, "float32")[::-1]], axis=0)
    return CellLayout(_covered(box, photo[None]), _covered(box, others))


def box_part(cells: Tensor) -> Tensor:
    """Enlarge (B, cells) values to a mask's (B, side, side), which spans the box."""
    fine = tf.image.resize(tf.reshape(cells, (-1, GRID, GRID, 1)), (FINE * GRID,) * 2)
    return without_margin(fine)[..., 0]


def without_margin(fine: Tensor) -> Tensor:
    return fine[:, FINE * BORDER : -FINE * BORDER, FINE * BORDER : -FINE * BORDER]


def cells_of(masks: Tensor) -> Tensor:
    """Shrink (B, side, side) masks of boxes to the (B, cells) of their crops."""
    cells = tf.nn.avg_pool2d(masks[..., None], FINE, FINE, "VALID")[..., 0]
    return tf.reshape(tf.pad(cells, [[0, 0], [BORDER] * 2, [BORDER] * 2]), (-1, GRID * GRID))


def _covered(box: Tensor, boxes: Tensor) -> Tensor:
    centres = box[:2, None] + _CENTRES * (box[2:, None] - box[:2, None])
    within = tf.cast((centres >= boxes[:, :2, None]) & (centres < boxes[:, 2:, None]), "float32")
    return tf.reshape(tf.minimum(tf.matmul(within[:, 1], within[:, 0], transpose_a=True), 1), [-1])


def paste_mask(grid: Array, box: Array, size: Size) -> Array:
    """Return (height, width) booleans: where the (S, S) probabilities of a box exceed a half."""
    window, values = enlarge_mask(grid, box)
    mask = np.zeros(size, bool, order="F")
    mask[window] = values > 0.5
    return mask


def enlarge_mask(grid: Array, box: Array) -> tuple[tuple[slice, slice], Array]:
    """Return the rows and columns of a box within its photo, and its probabilities there."""
    left, top = np.minimum(np.round(box[:2]), np.ceil(box[2:]) - 1).astype(int)
    right, bottom = np.maximum(np.round(box[2:]), (left + 1, top + 1)).astype(int)
    image = Image.fromarray(np.asarray(grid, "float32"))
    values = image.resize((right - left, bottom - top), Image.Resampling.BILINEAR)
    return np.s_[top:bottom, left:right], np.asarray(values)
