"""Reading MOTChallenge's `gt.txt`, which has the boxes of all frames of one sequence.

A row holds the frame, the track, left, top, width, height, a flag or score, the class and the
visibility. The files of 2015, and those of detectors and trackers, lack the last two.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from comp_keras.core.class_names import folded_name
from comp_keras.data.formats.annotations import (
    DOTTED,
    MAX_EXPORT_BYTES,
    Annotation,
    ImageAnnotations,
    ParsedLabels,
    Request,
    as_number,
    may_mark_thousands,
    read_lines,
)
from comp_keras.data.formats.fields import as_fraction
from comp_keras.data.formats.finding import ANY_SUFFIX
from comp_keras.data.formats.frames import frame_files, sequence_images
from comp_keras.data.formats.layouts import child, existing, label_files

GROUND_TRUTH = "gt.txt"
# The classes of MOT16, MOT17 and MOT20, which count from 1.
_CLASSES = (
    *("pedestrian", "person on vehicle", "car", "bicycle", "motorbike", "non motorized vehicle"),
    *("static person", "distractor", "occluder", "occluder on the ground", "occluder full"),
    *("reflection", "crowd"),
)


def read_mot(request: Request) -> ParsedLabels:
    """Read one file, or the `gt.txt` of every sequence in a folder."""
    files = label_files(request.path, ".txt")
    if request.path.is_dir():
        files = [file for file in files if file.name.lower() == GROUND_TRUTH] or files
        files = request.splits.choose_files(files, request.path)
    parsed = ParsedLabels([_sequence_folder(file) for file in files], list(files))
    for file in files:
        with parsed.skipping("unreadable label files"):
            # Given images show the frames of a sequence only if there is no other.
            parsed.images += _sequence(file, request, parsed, is_alone=len(files) == 1)
    if parsed.class_names:
        used = {a.name for image in parsed.images for a in image.annotations if not a.ignored}
        parsed.class_names += sorted(used)
    return parsed


def is_mot_row(line: str, file: Path) -> bool:
    """Tell MOT's rows from YOLO's. They have commas, or their file has MOT's name."""
    values = list(map(as_number, _cells(line)[0]))
    if len(values) < 6 or not all(map(math.isfinite, values)):
        return False
    has_form = line.count(",") >= 5 or file.name.lower() == GROUND_TRUTH
    return has_form and values[0].is_integer() and values[1].is_integer() and max(values[4:6]) > 1


def _cells(line: str) -> tuple[list[str], str | None]:
    """Split a row at semicolons or tabs if it has any, or else at commas, or else at spaces."""
    separator = next((mark for mark in ";\t," if mark in line), None)
    return [cell.strip(' "') for cell in line.strip(",; \t").split(separator)], separator


def _sequence_folder(file: Path) -> Path:
    folder = file.absolute().parent
    return folder.parent if folder.name.lower() in ("gt", "det") else folder


def _sequence(
    file: Path, request: Request, parsed: ParsedLabels, is_alone: bool
) -> list[ImageAnnotations]:
    # CVAT adds a list of its classes. It counts pixels from 0, while MOTChallenge counts from 1.
    listing = child(file.parent, "labels.txt")
    names = _class_names(listing, request.classes, parsed)
    is_truth = file.stem.lower().startswith("gt") or file.absolute().parent.name.lower() == "gt"
    frames: dict[int, list[Annotation]] = {}
    for where, line in read_lines(file, MAX_EXPORT_BYTES):
        cells, separator = _cells(line)
        values = list(map(as_number, cells))
        if may_mark_thousands([*cells[:1], *cells[2:6]], cells, separator):
            parsed.skipped.add(DOTTED, where)
        elif len(values) < 6 or not values[0].is_integer() or values[0] < 0:
            parsed.skipped.add("rows that are not a frame, a track and a box", where)
        elif annotation := _annotation(values, where, names, is_truth, int(not listing), parsed):
            frames.setdefault(int(values[0]), []).append(annotation)
    folder = _sequence_folder(file)
    own = existing([child(folder, "img1", "images")])
    images = sequence_images(own, request.images if is_alone else [], [folder])
    files = frame_files(images, frames, parsed.assumed, first=1, by_cvat=bool(listing))
    # Other files may cover only some frames, but in `gt.txt` a frame without rows is empty.
    numbers = frames.keys() | (files.keys() if file.name.lower() == GROUND_TRUTH else set())
    return [
        ImageAnnotations(
            [str(files.get(frame, folder / "img1" / f"{frame:06d}{ANY_SUFFIX}").absolute())],
            f"{file} frame {frame}",
            frames.get(frame, []),
        )
        for frame in sorted(numbers)
    ]


def _class_names(
    listing: Path | None, classes: Sequence[str] | Mapping[int, str] | None, parsed: ParsedLabels
) -> Mapping[int, str]:
    """Name the class numbers from `labels.txt`, or else from `classes`, or else as MOT16 does."""
    if listing:
        names = [line for _, line in read_lines(listing)]
        parsed.files.append(listing)
        parsed.class_names = [*(parsed.class_names or ()), *names]
        return dict(enumerate(names, start=1))
    if isinstance(classes, Mapping):
        return classes
    # A list of MOT's own names chooses among them, and does not rename them.
    is_choice = not classes or set(map(folded_name, classes)) <= set(_CLASSES)
    return dict(enumerate(_CLASSES if is_choice else classes or (), start=1))


def _annotation(
    values: list[float],
    where: str,
    names: Mapping[int, str],
    is_truth: bool,
    origin: int,
    parsed: ParsedLabels,
) -> Annotation | None:
    left, top, width, height, flag, number, visibility = (values + [math.nan] * 3)[2:9]
    # The files of 2015 have a place in the world where later ones have the class and visibility.
    has_class = number.is_integer() and number >= 0
    name = names.get(int(number) if has_class else 1)
    is_ignored = is_truth and flag == 0  # The benchmark leaves such objects out of its scores.
    if name is None and not is_ignored:
        parsed.skipped.add("rows whose class number has no name; `classes` gives names", where)
        return None
    if not has_class:
        parsed.assumed.add(f"rows have no class, and are taken for {name!r}", where)
    left, top = left - origin, top - origin
    box = (left, top, left + width, top + height)
    annotation = Annotation(name or "ignored", box, where, ignored=is_ignored)
    if (has_class or len(values) == 9) and math.isfinite(as_fraction(visibility)):
        annotation.visibility = visibility
    if not is_truth and math.isfinite(flag) and flag != -1:
        annotation.scores = flag
    return annotation
