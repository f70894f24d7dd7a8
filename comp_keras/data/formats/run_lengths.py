"""Converting polygons, patches and COCO's run-length encodings (RLE) to the RLE that `Photo` holds.

pycocotools does the work, but its C code crashes or reads stray memory on invalid input. So
everything is checked here first.
"""

from typing import Any

import numpy as np
from pycocotools import mask as mask_tools

from comp_keras.core.aliases import Array, Size
from comp_keras.data.formats.annotations import as_number
from comp_keras.data.formats.shapes import Patch, Pieces
from comp_keras.data.masks import RunLengths, box_window, decompress, encode_window

# The limit on the length of one mask's polygons, in pixels. pycocotools allocates memory for every
# pixel along them. It is set by hand, far above any real outline.
MAX_OUTLINE = 5_000_000


def to_run_lengths(segmentation: Any, size: Size, *, normalized: bool = False) -> RunLengths:
    """Encode `Pieces` or a COCO `segmentation` for an image of the given size.

    Polygons are in pixels, or from 0 to 1 if `normalized`. The message of a ValueError is the cause
    under which the mask is counted as skipped, such as "masks that cover no pixel".
    """
    try:
        if isinstance(segmentation, Pieces):
            encoded = _from_pieces(segmentation, size, normalized)
        elif isinstance(segmentation, dict):
            encoded = _from_counts(segmentation, size)
        else:
            encoded = _from_polygons(polygons_of(segmentation), size, normalized)
    except (TypeError, KeyError, IndexError, OverflowError) as error:
        raise ValueError("masks that are neither polygons nor RLE") from error
    if not mask_tools.area(encoded):
        raise ValueError("masks that cover no pixel")
    return encoded


def polygons_of(segmentation: Any) -> list[Array]:
    """Return each polygon that has at least three points, as an array of shape (points, 2)."""
    try:
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        flat = [np.array(points, "float64").ravel() for points in polygons]
    except (TypeError, ValueError, KeyError, IndexError, OverflowError) as error:
        raise ValueError("masks that are neither polygons nor RLE") from error
    if not all(np.isfinite(values).all() for values in flat):
        raise ValueError("masks with a coordinate that is not a number")
    if not (kept := [v[: len(v) // 2 * 2].reshape(-1, 2) for v in flat if len(v) >= 6]):
        raise ValueError("masks of under three points")
    return kept


def _from_polygons(polygons: list[Array], size: Size, normalized: bool) -> RunLengths:
    sides = np.array(size[::-1])
    polygons = [np.clip(p, -1e9, 1e9) * (sides if normalized else 1) for p in polygons]
    if any(np.abs(points).max() > 10 * sides.max() for points in polygons):
        raise ValueError("masks that reach far outside their image")
    if sum(np.abs(p - np.roll(p, 1, axis=0)).sum() for p in polygons) > MAX_OUTLINE:
        raise ValueError(f"masks with an outline of over {MAX_OUTLINE:,} pixels")
    return mask_tools.merge(mask_tools.frPyObjects([p.ravel().tolist() for p in polygons], *size))


def _from_pieces(pieces: Pieces, size: Size, normalized: bool) -> RunLengths:
    masks = [_from_patch(patch, size) for patch in pieces.patches]
    if pieces.polygons:
        masks.append(_from_polygons(polygons_of(pieces.polygons), size, normalized))
    return mask_tools.merge(masks)


def _from_patch(patch: Patch, size: Size) -> RunLengths:
    box = np.array(patch.box)
    if not np.abs(box).max() <= 2 * max(size):
        raise ValueError("masks that reach far outside their image")
    try:
        mask = patch.decode()
    except ValueError as error:
        raise ValueError("masks that cannot be decoded") from error
    corner = np.floor(box[:2])
    left, top = (-corner).clip(0).astype(int)
    window = box_window(np.concatenate([corner, corner + mask.shape[::-1]]).clip(0))
    return encode_window(mask[top:, left:], window, size)


def _from_counts(segmentation: dict[str, Any], size: Size) -> RunLengths:
    counts = segmentation["counts"]
    try:
        runs = decompress(counts) if isinstance(counts, str) else np.array(counts, "int64")
    except ValueError as error:
        raise ValueError("masks with broken run lengths") from error
    pixels = size[0] * size[1]
    in_range = runs.ndim == 1 and ((runs >= 0) & (runs <= pixels)).all()
    if tuple(map(as_number, segmentation["size"])) != size or not in_range or runs.sum() != pixels:
        raise ValueError("masks whose run lengths do not fill their image")
    return mask_tools.frPyObjects({"size": list(size), "counts": runs.tolist()}, *size)
