"""Reading KITTI: a text file per image or per sequence, with a row for each object."""

import math
from pathlib import Path

from comp_keras.data.formats.annotations import (
    Annotation,
    ImageAnnotations,
    ParsedLabels,
    Request,
    as_number,
    read_rows,
)
from comp_keras.data.formats.fields import UNKNOWN_OCCLUSION
from comp_keras.data.formats.finding import ANY_SUFFIX
from comp_keras.data.formats.layouts import (
    child,
    existing,
    files_of_split,
    image_names,
    label_files,
)

_KITTI_LABEL_FOLDERS = ("label_2", "label_02", "labels")
_KITTI_COLUMNS = 15  # A detector's results have the score as one more column.


def read_kitti(request: Request) -> ParsedLabels:
    """Read `label_2/` beside `image_2/`, or the tracking set, which has a file per sequence."""
    base = child(request.path, "training") or request.path
    source = child(base, *_KITTI_LABEL_FOLDERS) or base
    folder = source if source.is_dir() else source.parent
    above = folder.absolute().parent if source == base else base
    images = child(above, "image_2", "image_02", "images")
    parsed = ParsedLabels(existing([images, folder]), label_files(source, ".txt"))
    parsed.files = files_of_split(parsed.files, folder, above, request, parsed)
    # Only `training` has labels, so lists in `ImageSets` usually divide it further.
    if base != request.path and not request.splits.is_divided:
        request.splits.choose([base.name], request.path)
    for path, name in image_names(parsed.files, folder).items():
        with parsed.skipping("unreadable label files"):
            parsed.images += _kitti_images(path, name, parsed)
    return parsed


def is_kitti_row(words: list[str]) -> bool:
    own = words[2:] if _is_tracking(words) else words
    if len(own) < _KITTI_COLUMNS:
        return False
    return math.isnan(as_number(own[0])) and math.isfinite(as_number(own[4]))


def _is_tracking(words: list[str]) -> bool:
    """Tell whether a row starts with a frame number and a track id, as in the tracking set."""
    is_long = len(words) >= _KITTI_COLUMNS + 2
    return is_long and words[0].isdecimal() and math.isnan(as_number(words[2]))


def _kitti_images(path: Path, own_name: str, parsed: ParsedLabels) -> list[ImageAnnotations]:
    images: dict[str, ImageAnnotations] = {}
    for where, words in read_rows(path):
        name = own_name
        if _is_tracking(words):
            name = f"{own_name.removesuffix(ANY_SUFFIX)}/{words[0].zfill(6)}{ANY_SUFFIX}"
            words = words[2:]
        if len(words) not in (_KITTI_COLUMNS, _KITTI_COLUMNS + 1):
            parsed.skipped.add(f"rows without KITTI's {_KITTI_COLUMNS} columns", where)
            continue
        truncated, occlusion, _, *box = map(as_number, words[1:8])
        annotation = Annotation(words[0], box, where, ignored=words[0].lower() == "dontcare")
        annotation.truncated = min(truncated, 1.0) if truncated > 0 else 0.0
        annotation.occluded = int(occlusion) if occlusion in (0, 1, 2) else UNKNOWN_OCCLUSION
        annotation.scores = as_number(words[-1]) if len(words) > _KITTI_COLUMNS else None
        images.setdefault(name, ImageAnnotations([name], str(path))).annotations.append(annotation)
    return list(images.values()) or [ImageAnnotations([own_name], str(path))]
