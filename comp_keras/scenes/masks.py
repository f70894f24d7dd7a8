"""From a mask on a box's grid to the pixels of its photo."""

import numpy as np
from PIL import Image

from comp_keras.core.aliases import Array, Size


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
