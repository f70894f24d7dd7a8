"""What users would try first with boxes: an ellipse, GrabCut and the boxes' geometry."""

import importlib.util

import numpy as np
from PIL import Image

from comp_keras.compnet.amodal.grid import BORDER, GRID
from comp_keras.core.aliases import Array, Size
from comp_keras.data.resizing import crops

HAS_GRABCUT = importlib.util.find_spec("cv2") is not None  # From opencv-python-headless.
_GRABCUT_SIDE = 128


def ellipse(size: Size) -> Array:
    """Return scores for a box's pixels, which exceed a half within its ellipse."""
    y, x = (2 * (np.arange(side) + 0.5) / side - 1 for side in size)
    return 1 - np.hypot(y[:, None], x) / 2


def grabcut(image: Array, box: Array, size: Size) -> Array:
    """Run GrabCut on the box with its margin. Where it finds nothing, the ellipse stands in."""
    import cv2

    pixels = crops(image, box[None], (_GRABCUT_SIDE,) * 2)[0].numpy().round().astype("uint8")
    border, labels = _GRABCUT_SIDE * BORDER // GRID, np.zeros(pixels.shape[:2], "uint8")
    rectangle = (border, border, *[_GRABCUT_SIDE - 2 * border] * 2)
    cv2.setRNGSeed(0)
    cv2.grabCut(pixels, labels, rectangle, None, None, 5, cv2.GC_INIT_WITH_RECT)
    found = (labels[border:-border, border:-border] % 2).astype("float32")
    if found.mean() < 0.05:
        return ellipse(size)
    return np.asarray(Image.fromarray(found).resize(size[::-1], Image.Resampling.BILINEAR))


def covered_by_lower_boxes(boxes: Array) -> Array:
    """Return the share of each of (N, 4) boxes under those whose lower edge is lower."""
    steps, shares = (np.arange(64) + 0.5) / 64, []
    for box in boxes:
        centres = box[:2, None] + steps * (box[2:] - box[:2])[:, None]
        lower = boxes[boxes[:, 3] > box[3]]
        within = (centres >= lower[:, :2, None]) & (centres < lower[:, 2:, None])
        shares.append((within[:, 1, :, None] & within[:, 0, None]).any(axis=0).mean())
    return np.array(shares)
