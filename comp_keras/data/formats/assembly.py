"""From labels as stated to photos: finding the images, and checking boxes and masks on them."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pycocotools import mask as mask_tools

from comp_keras.core.aliases import Size
from comp_keras.core.class_names import canonical_name, folded_name
from comp_keras.data.formats.annotations import (
    Annotation,
    ImageAnnotations,
    LimitError,
    ParsedLabels,
)
from comp_keras.data.formats.finding import ImageFinder
from comp_keras.data.formats.run_lengths import polygons_of, to_run_lengths
from comp_keras.data.images import Header, read_header, turn_upright
from comp_keras.data.photos import MAX_BOXES, Photo, RunLengths, Tally

IGNORED = "crowds and DontCare regions"
OTHER_SIZE = "photos of another size than their boxes were drawn on"
_COLUMNS = {"truncated": False, "difficult": False, "occluded": 0, "scores": math.nan}  # Defaults.
_MOST_FRACTION = 1.01

Box = tuple[float, float, float, float]


def assemble(reading: ParsedLabels, roots: Sequence[Path]) -> tuple[list[Photo], list[str]]:
    """Return the photos and their class names. What is left out is counted in `reading`."""
    notice_fractions(reading)
    located = _locate(reading, ImageFinder(roots))
    # One photo with its sides swapped shows that the labelling tool ignored every rotation.
    unturned = any(_states_stored_size(sheet, header) for _, sheet, header in located)
    usable = []
    for path, sheet, header in located:
        check_box_count(sheet)
        if frame := _frame(sheet, header, unturned, reading):
            usable.append((path, sheet, header, _checked_marks(sheet, frame, reading.skipped)))
    found = {mark.name for *_, marks in usable for mark in marks if not mark.ignored}
    names = list(dict.fromkeys(map(canonical_name, reading.class_names or sorted(found))))
    number_of = {name: number for number, name in enumerate(names)}
    _notice_twins(names, reading.assumed)
    return [_photo(*entry, number_of) for entry in usable], names


def check_box_count(sheet: ImageAnnotations) -> None:
    if len(sheet.marks) > MAX_BOXES:
        raise LimitError(f"{sheet.where} has over {MAX_BOXES:,} boxes, which is the limit.")


def notice_fractions(reading: ParsedLabels) -> None:
    """Take a file whose every coordinate is at most 1 for one in shares of the image's sides."""
    marks = [mark for sheet in reading.sheets for mark in sheet.marks if not mark.fractions]
    if marks and all(map(_is_within_one, marks)):
        cause = "annotations with values from 0 to 1 were scaled to their image"
        reading.assumed.add(cause, marks[0].where, len(marks))
        for mark in marks:
            mark.fractions = True


def _notice_twins(names: list[str], assumed: Tally) -> None:
    first_of: dict[str, str] = {}
    for name in names:
        if (twin := first_of.setdefault(folded_name(name).rstrip("."), name)) != name:
            assumed.add("classes that are spelled almost alike stay apart", f"{twin!r}, {name!r}")


def _is_within_one(mark: Annotation) -> bool:
    if mark.box is not None:
        return not any(value > _MOST_FRACTION for value in mark.box)
    try:
        return all(points.max() <= _MOST_FRACTION for points in polygons_of(mark.outline))
    except ValueError:
        return False


def _locate(
    reading: ParsedLabels, finder: ImageFinder
) -> list[tuple[Path, ImageAnnotations, Header]]:
    sheets: dict[Path, ImageAnnotations] = {}
    for sheet, found in zip(
        reading.sheets, finder.find_all([sheet.names for sheet in reading.sheets]), strict=True
    ):
        if found.path is None:
            reading.skipped.add(found.cause, sheet.where)
            continue
        if found.moved and not Path(sheet.names[0]).is_absolute():
            reading.assumed.add("images were found by name in another folder", found.path)
        if sheets.setdefault(found.path, sheet) is not sheet:
            sheets[found.path].marks += sheet.marks
    labelled = {file.stem for file in reading.files}  # Though the file may be unreadable.
    for path in finder.files if reading.file_per_image else ():
        if path not in sheets and path.stem not in labelled:
            sheets[path] = ImageAnnotations([path.name], str(path))
    located = []
    for path, sheet in sheets.items():
        try:
            located.append((path, sheet, read_header(path)))
        except (ValueError, OSError) as error:
            reading.skipped.add("unreadable images", error)
    return located


def _states_stored_size(sheet: ImageAnnotations, header: Header) -> bool:
    return sheet.size == header.stored_size != header.size


def _frame(
    sheet: ImageAnnotations, header: Header, unturned: bool, reading: ParsedLabels
) -> Header | None:
    """Describe the pixels that the boxes were drawn on, with the turn that makes them upright."""
    if _states_stored_size(sheet, header):
        return header
    says_upright = sheet.size == header.size != header.stored_size
    if header.orientation != 1 and sheet.marks and not says_upright:
        how = "stored" if unturned else "upright"
        cause = f"photos with an EXIF rotation are taken to be labelled as {how}"
        reading.assumed.add(cause, sheet.where)
        if unturned:
            return header
    if sheet.size not in (None, header.size) and not all(m.fractions for m in sheet.marks):
        corners = [mark.box[2:] for mark in sheet.marks if mark.box is not None]
        # Box tools often state a wrong size. Masks are made for theirs.
        outside = any(x > header.size[1] + 1 or y > header.size[0] + 1 for x, y in corners)
        if outside or any(mark.outline for mark in sheet.marks):
            reading.skipped.add(OTHER_SIZE, sheet.where)
            return None
        reading.assumed.add("photos differ from their stated size; boxes were kept", sheet.where)
    return Header(header.size, 1)


def _checked_marks(sheet: ImageAnnotations, frame: Header, skipped: Tally) -> list[Annotation]:
    """Return the usable marks: upright, in pixels, and with run lengths as their outline."""
    marks, seen = [], set()
    for mark in sheet.marks:
        try:
            checked = _checked(mark, frame, skipped)
        except ValueError as error:
            skipped.add(str(error), mark.where)
            continue
        key = (checked.name, checked.box, checked.outline and checked.outline["counts"])
        if key in seen:
            skipped.add("repeated boxes", mark.where)
            continue
        seen.add(key)
        marks.append(checked)
        if mark.ignored:
            skipped.add(IGNORED, mark.where)
    return marks


def _checked(mark: Annotation, frame: Header, skipped: Tally) -> Annotation:
    if not mark.name.strip():
        raise ValueError("boxes without a class")
    size, outline, box = frame.stored_size, None, mark.box
    if box is not None and mark.fractions:
        box = [value * side for value, side in zip(box, size[::-1] * 2, strict=True)]
    if mark.outline is not None and not (mark.ignored and box is not None):
        try:
            outline = to_run_lengths(mark.outline, size, fractions=mark.fractions)
        except ValueError as error:
            if box is None:
                raise
            skipped.add(f"{error} (their boxes are kept)", mark.where)
    if box is None:
        if outline is None:
            raise ValueError("annotations without a box")
        left, top, width, height = mask_tools.toBbox(outline)
        box = (left, top, left + width, top + height)
    return dataclasses.replace(
        mark,
        name=canonical_name(mark.name.strip()),
        box=_turned(_clipped(box, size), frame),
        outline=outline and _turned_mask(outline, frame.orientation),
    )


def _clipped(box: Sequence[float], size: Size) -> Box:
    if not all(map(math.isfinite, box)):
        raise ValueError("boxes with a value that is not a clear number")
    if box[2] <= box[0] or box[3] <= box[1]:
        raise ValueError("boxes that are empty or inverted")
    left, top, right, bottom = (
        max(box[0], 0),
        max(box[1], 0),
        min(box[2], size[1]),
        min(box[3], size[0]),
    )
    if right <= left or bottom <= top:
        raise ValueError("boxes outside their image")
    if min(right - left, bottom - top) < 0.5:
        raise ValueError("boxes of under half a pixel")
    return left, top, right, bottom


def _turned(box: Box, frame: Header) -> Box:
    """Move a box as EXIF orientation moves the pixels: swap the axes, then mirror."""
    left, top, right, bottom = box
    if frame.orientation > 4:
        left, top, right, bottom = top, left, bottom, right
    height, width = frame.size
    if frame.orientation in (2, 3, 6, 7):
        left, right = width - right, width - left
    if frame.orientation in (3, 4, 7, 8):
        top, bottom = height - bottom, height - top
    return left, top, right, bottom


def _turned_mask(outline: RunLengths, orientation: int) -> RunLengths:
    if orientation == 1:
        return outline
    upright = turn_upright(mask_tools.decode([outline]), orientation)
    return mask_tools.encode(np.asfortranarray(upright))[0]


def _photo(
    path: Path,
    sheet: ImageAnnotations,
    header: Header,
    marks: list[Annotation],
    number_of: dict[str, int],
) -> Photo:
    objects = [mark for mark in marks if not mark.ignored]
    columns = {}
    for key, default in _COLUMNS.items():
        values = [getattr(mark, key) for mark in objects]
        if any(value is not None for value in values) or not objects:
            filled = [default if value is None else value for value in values]
            columns[key] = np.array(
                filled, None if key == "truncated" and objects else type(default)
            )
    if any(mark.outline for mark in objects):
        columns["run_lengths"] = np.array([mark.outline for mark in objects], object)
    return Photo(
        path,
        header.size,
        np.array([mark.box for mark in objects], "float32").reshape(-1, 4),
        np.array([number_of[mark.name] for mark in objects], "int32"),
        **columns,
        ignored=np.array([mark.box for mark in marks if mark.ignored], "float32").reshape(-1, 4),
        image_id=sheet.image_id,
    )
