"""KITTI's labels: `label_2/` beside `image_2/`, or the tracking set's file per sequence."""

import math
from pathlib import Path

from comp_keras.data.formats.annotations import (
    Annotation,
    ImageAnnotations,
    LimitError,
    ParsedLabels,
    Request,
    number,
    read_rows,
)
from comp_keras.data.formats.finding import child, existing, label_files

LABEL_FOLDERS = ("label_2", "label_02", "labels")
_COLUMNS = 15
_UNKNOWN_LEVEL = 3


def read_kitti(request: Request) -> ParsedLabels:
    base = child(request.path, "training") or request.path
    source = child(base, *LABEL_FOLDERS) or base
    folder = source if source.is_dir() else source.parent
    above = folder.absolute().parent if source == base else base
    images = child(above, "image_2", "image_02", "images")
    reading = ParsedLabels(existing([images, folder]), label_files(source, ".txt"))
    for path in reading.files:
        try:
            reading.sheets += _sheets(path, str(path.relative_to(folder).with_suffix("")), reading)
        except LimitError:
            raise
        except ValueError as error:
            reading.skipped.add("unreadable label files", error)
    return reading


def is_kitti_row(words: list[str]) -> bool:
    own = words[2:] if _is_tracking(words) else words
    return len(own) >= _COLUMNS and math.isnan(number(own[0])) and math.isfinite(number(own[4]))


def _is_tracking(words: list[str]) -> bool:
    """Tell a row that starts with its frame and its track."""
    return len(words) >= _COLUMNS + 2 and words[0].isdecimal() and math.isnan(number(words[2]))


def _sheets(path: Path, stem: str, reading: ParsedLabels) -> list[ImageAnnotations]:
    sheets: dict[str, ImageAnnotations] = {}
    for where, words in read_rows(path):
        name = stem
        if _is_tracking(words):
            name, words = f"{stem}/{words[0].zfill(6)}", words[2:]
        if len(words) not in (_COLUMNS, _COLUMNS + 1):
            reading.skipped.add(f"rows without KITTI's {_COLUMNS} columns", where)
            continue
        truncated, level, _, *box = map(number, words[1:8])
        mark = Annotation(words[0], box, where, ignored=words[0].lower() == "dontcare")
        mark.truncated = min(truncated, 1.0) if truncated > 0 else 0.0
        mark.occluded = int(level) if level in (0, 1, 2) else _UNKNOWN_LEVEL
        mark.scores = number(words[-1]) if len(words) > _COLUMNS else None
        sheets.setdefault(name, ImageAnnotations([name], str(path))).marks.append(mark)
    return list(sheets.values()) or [ImageAnnotations([stem], str(path))]
