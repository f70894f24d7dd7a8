"""Boxes as users and detectors give them: checking them, and pasting their masks into a photo."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from comp_keras.compnet.amodal.grid import MASK_SIDE, paste_mask
from comp_keras.compnet.amodal.pipeline import LEAST_SIDE, clipped
from comp_keras.core.aliases import Array, Size
from comp_keras.core.checks import as_size
from comp_keras.data.masks import box_window
from comp_keras.data.photos import MAX_BOXES

MIN_SCORE = 0.25  # The default of most detectors' own tools.
_DUPLICATE_IOU = 0.8  # Two different objects' boxes seldom overlap more. Set by hand.


class Detections(NamedTuple):
    boxes: Array  # (N, 4) float32, within the photo and not empty.
    scores: Array  # (N,). NaN marks a label, and minus infinity a detection without any area.

    def ignored(self, min_score: float) -> Array:
        """Return which boxes score too low, or repeat a better box that is not ignored itself."""
        ignored, kept = self.scores < min_score, np.zeros(len(self.boxes), bool)
        areas = np.prod(self.boxes[:, 2:] - self.boxes[:, :2], axis=1)
        ranked = np.argsort(-self.scores, kind="stable")
        for row in ranked[self.scores[ranked] >= min_score]:
            box, others = self.boxes[row], self.boxes[kept]
            sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
            shared = np.prod(sides.clip(0), axis=1)
            ignored[row] = (shared > _DUPLICATE_IOU * (areas[row] + areas[kept] - shared)).any()
            kept[row] = not ignored[row]
        return ignored


def read_detections(boxes: Any, size: Size) -> Detections:
    """Check the `boxes` of `explain_photo`, and clip them to a photo of that height and width."""
    given, scores = _rows_and_scores(boxes)
    inside = clipped(given.clip(-1e9, 1e9).astype("float32"), size).numpy()
    has_pixels = (inside[:, 2:] - inside[:, :2] >= LEAST_SIDE).all(axis=1)
    is_label = np.isnan(scores)
    for fault, unsound in (
        ("is not finite", ~np.isfinite(given).all(axis=1)),
        ("is empty or inverted", is_label & (given[:, 2:] <= given[:, :2]).any(axis=1)),
        ("is inverted", (given[:, 2:] < given[:, :2]).any(axis=1)),
        (
            f"has no whole pixel of the {size[1]} x {size[0]} image",
            (is_label & ~has_pixels) | (given.max(initial=0) <= 1),
        ),
    ):
        for row in np.flatnonzero(unsound):
            raise ValueError(
                f"Row {row} of `boxes`, {given[row].tolist()}, {fault}. A box is left, top, right "
                "and bottom, in pixels."
            )
    # A detector may squeeze a box against the photo's edge. It keeps its row, and one pixel.
    corners = np.minimum(inside[~has_pixels, :2], np.subtract(size[::-1], 1))
    inside[~has_pixels] = np.hstack([corners, corners + 1])
    return Detections(inside, np.where(has_pixels, scores, -np.inf))


def read_masks(masks: Any, boxes: Array, size: Size) -> Array:
    """Turn a photo's (N, H, W) masks into the (N, S, S) masks of its checked boxes."""
    masks = np.asarray(masks.cpu() if hasattr(masks, "cpu") else masks)
    if masks.shape != (len(boxes), *size) and (masks.size or len(boxes)):
        raise ValueError(
            f"`masks` must have shape {(len(boxes), *size)}, one for each box at the image's size, "
            f"but has {masks.shape}. Resize them, or leave them out."
        )
    shrunk = np.zeros((len(boxes), MASK_SIDE, MASK_SIDE), "float32")
    for row, (mask, box) in enumerate(zip(masks, boxes, strict=True)):
        rows, columns = window = box_window(box)
        inside = tuple((box - [columns.start, rows.start] * 2).tolist())
        image = Image.fromarray((mask[window] > 0.5).astype("float32"))
        shrunk[row] = image.resize((MASK_SIDE,) * 2, Image.Resampling.BOX, inside)
    return shrunk


def paste_masks(masks: Any, boxes: Any, size: Size) -> Array:
    """Turn the masks of `explain_photo` into (N, height, width) booleans of the whole photo.

    Args:
        masks: Its `visible` or its `shape`, as (N, S, S) probabilities.
        boxes: The boxes that it was given.
        size: The photo's height and width, as in `image.shape[:2]`.

    Returns:
        One mask per box, which is true where its probability exceeds a half.

    Examples:
        >>> ck.paste_masks(np.ones((1, 48, 48)), [[2, 2, 6, 8]], (10, 10)).sum()
        np.int64(24)
    """
    size, masks = as_size(size), np.asarray(masks)
    inside = read_detections(boxes, size).boxes
    if masks.ndim != 3 or len(masks) != len(inside):
        raise ValueError(
            f"`masks` must be one (S, S) mask for each of the {len(inside)} boxes, but has shape "
            f"{masks.shape}. Pass the boxes that `explain_photo` got."
        )
    pasted = np.zeros((len(masks), *size), bool)
    for row, (mask, box) in enumerate(zip(masks, inside, strict=True)):
        pasted[row] = paste_mask(mask, box, size)
    return pasted


def _rows_and_scores(boxes: Any) -> tuple[Array, Array]:
    """Return the (N, 4) boxes and their (N,) scores, which are NaN if there are none."""
    rows = _numbers(getattr(boxes, "xyxy", boxes))
    rows = rows.reshape(0, 4) if not rows.size else rows
    if rows.ndim != 2 or rows.shape[1] not in (4, 5, 6):
        raise ValueError(
            "`boxes` must have shape (N, 4), or (N, 5) or (N, 6) with scores in the fifth column, "
            f"but has {rows.shape}. Give one box as `[box]`."
        )
    if len(rows) > MAX_BOXES:
        raise ValueError(f"`boxes` has over {MAX_BOXES:,} rows. Keep the most confident ones.")
    scores = rows[:, 4] if rows.shape[1] > 4 else np.full(len(rows), np.nan)
    for name in ("conf", "confidence") if hasattr(boxes, "xyxy") else ():
        if (stated := getattr(boxes, name, None)) is not None:
            scores = _numbers(stated).reshape(-1)
    if len(scores) != len(rows):
        raise ValueError(f"`boxes` has {len(rows)} boxes but {len(scores)} scores. Give each one.")
    return rows[:, :4], scores


def _numbers(values: Any) -> Array:
    try:  # A PyTorch tensor on a GPU can be a list, but not an array.
        return np.asarray(values.tolist() if hasattr(values, "tolist") else values, "float64")
    except (TypeError, ValueError) as error:
        raise ValueError(f"`boxes` must be rows of numbers ({error}).") from error
