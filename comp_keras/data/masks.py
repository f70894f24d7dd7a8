"""Masks in COCO's run-length encoding (RLE), decoded and encoded within a window of their image.

pycocotools converts only whole images, so a small object in a large photo would cost as much as the
photo. Here time and memory follow the size of the window. The runs go down each column in turn, and
they alternate between background and object, starting with background.
"""

from typing import Any

import numpy as np
from pycocotools import mask as mask_tools

from comp_keras.core.aliases import Array, Size

RunLengths = dict[str, Any]  # A mask, as pycocotools encodes it.
Window = tuple[slice, slice]  # The rows and the columns of a part of an image.

_MAX_GROUPS = 7  # A compressed count has groups of five bits, and seven hold any 32-bit number.


def box_window(box: Array) -> Window:
    """Return the rows and columns of pixels that a box touches."""
    left, top = np.floor(box[:2]).clip(0).astype(int)
    right, bottom = np.ceil(box[2:]).astype(int)
    return slice(top, bottom), slice(left, right)


def mask_box(run_lengths: RunLengths) -> Array:
    """Return the left, top, right and bottom of the smallest box that holds a mask."""
    left, top, width, height = mask_tools.toBbox(run_lengths)
    return np.array([left, top, left + width, top + height])


def decode_window(run_lengths: RunLengths, window: Window) -> Array:
    """Return `mask[window]` as booleans, without decoding the rest of the mask."""
    height = run_lengths["size"][0]
    rows, columns = _ranges(window, run_lengths["size"])
    ends = np.cumsum(decompress(run_lengths["counts"]))
    # A pixel differs from the one above it wherever a run ends. The window's first row instead
    # holds its own values, which follow from the number of runs that have ended by then.
    changes = np.zeros((len(rows), len(columns)), bool)
    changes[:1] = np.searchsorted(ends, np.array(columns) * height + rows.start, "right") % 2
    x, y = ends // height - columns.start, ends % height - rows.start
    inside = (x >= 0) & (x < len(columns)) & (y > 0) & (y < len(rows))
    np.logical_xor.at(changes, (y[inside], x[inside]), True)
    return np.logical_xor.accumulate(changes, axis=0)


def encode_window(mask: Array, window: Window, size: Size) -> RunLengths:
    """Encode the mask of an image of the given size that is `mask` in the window and 0 elsewhere.

    Whatever lies past the image's right or bottom edge is cut off.
    """
    height, width = map(int, size)
    rows, columns = _ranges(window, size)
    inside = np.asarray(mask, bool)[: len(rows), : len(columns)]
    x, y = np.nonzero(np.diff(inside.T, prepend=False, append=False))
    # A run that goes on in the next column would end and start at one place, which is no change.
    places, times = np.unique((x + columns.start) * height + y + rows.start, return_counts=True)
    ends = places[(times == 1) & (places < height * width)]
    counts = np.diff(ends, prepend=0, append=height * width).tolist()
    return mask_tools.frPyObjects({"size": [height, width], "counts": counts}, height, width)


def decompress(counts: str | bytes) -> Array:
    """Decode COCO's compressed counts to the length of each run.

    Each character holds five bits of a signed number, and a sixth bit that says whether more
    characters follow. From the fourth on, each number is the difference to the count two before it.
    """
    text = counts.encode("ascii") if isinstance(counts, str) else counts
    codes = np.frombuffer(text, "uint8").astype("int64") - 48
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise ValueError("not COCO's alphabet")
    ends = np.flatnonzero(codes & 32 == 0)
    starts = np.append(0, ends[:-1] + 1)
    groups = ends - starts + 1
    if groups.max() > _MAX_GROUPS:
        raise ValueError("a count is too long")
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, groups))
    runs = np.add.reduceat((codes & 31) << shifts, starts) - ((codes[ends] >> 4 & 1) << 5 * groups)
    runs[1::2], runs[2::2] = np.cumsum(runs[1::2]), np.cumsum(runs[2::2])
    return runs


def _ranges(window: Window, size: Size) -> tuple[range, range]:
    """Return the rows and the columns of a window that lie within an image."""
    return range(size[0])[window[0]], range(size[1])[window[1]]
