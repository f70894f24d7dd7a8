"""Reading boxes from CSV files.

A file has either a header, or keras-retinanet's fixed columns without one. A box may be given by
its edges, by its size with its top left corner or its centre, or by four corners.
"""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from comp_keras.core.aliases import Size
from comp_keras.data.formats.annotations import (
    DOTTED,
    MAX_DATASET_BYTES,
    Annotation,
    ImageAnnotations,
    ParsedLabels,
    Request,
    as_number,
    is_fractional_box,
    may_mark_thousands,
    read_text,
)
from comp_keras.data.formats.fields import as_size, set_attributes
from comp_keras.data.formats.layouts import image_folders
from comp_keras.data.formats.shapes import bounds, turned_box

# All headings are in lower case and without punctuation, and the likeliest comes first.
_FILE_HEADINGS = (
    *("filename", "file", "imagepath", "filepath", "path", "imagename", "image", "imagefilename"),
    *("imagefile", "imgpath", "imgname", "img", "fname", "imageid", "frame"),
)
_CLASS_HEADINGS = (
    *("class", "classname", "label", "labelname", "category", "categoryname", "name", "labels"),
    *("classid", "categoryid", "labelid", "cls"),
)
_WIDTHS = ("bboxwidth", "boxwidth", "bboxw", "w", "width")
_HEIGHTS = ("bboxheight", "boxheight", "bboxh", "h", "height")
_LEFTS = ("xmin", "x0", "x1", "left", "xtl", "bboxxmin", "bboxleft", "bboxx", "x")
_TOPS = ("ymin", "y0", "y1", "top", "ytl", "bboxymin", "bboxtop", "bboxy", "y")
# The ways to state a box, each with the possible headings of its columns.
_BOX_FORMS: dict[str, list[tuple[str, ...]]] = {
    "corners": [(f"{axis}{corner}",) for corner in "1234" for axis in "xy"],
    "edges": [
        *(_LEFTS, _TOPS),
        ("xmax", "x2", "x1", "right", "xbr", "bboxxmax"),
        ("ymax", "y2", "y1", "bottom", "ybr", "bboxymax"),
    ],
    "centre": [
        ("xcenter", "xcentre", "centerx", "centrex", "cx", "xc"),
        ("ycenter", "ycentre", "centery", "centrey", "cy", "yc"),
        *(_WIDTHS, _HEIGHTS),
    ],
    "corner": [_LEFTS, _TOPS, _WIDTHS, _HEIGHTS],
}
_RETINANET = ("file", "xmin", "ymin", "xmax", "ymax", "class")
_ANGLES = ("angle", "rotation", "theta")
_UNITS = {  # The headings of angles that name their unit, with the degrees in one unit.
    **dict.fromkeys(("degrees", "angledeg", "angledegrees", "rotationdeg"), 1.0),
    **dict.fromkeys(("radians", "anglerad", "angleradians", "rotationrad"), math.degrees(1)),
}
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20  # How many rows are searched for the header. Set by hand.

Row = tuple[int, list[str]]  # The line number and the cells.


class Columns(NamedTuple):
    """What the columns of a table mean. Each is named by its heading."""

    headings: Sequence[str]
    file: str
    classes: list[str]  # A table may have both the number and the name of a class.
    box_form: str
    box: list[str]


class Record(NamedTuple):
    where: str
    row: dict[str, str]  # The cells by heading.
    columns: Columns


def read_table(request: Request) -> ParsedLabels:
    path = request.path
    text = read_text(path, MAX_DATASET_BYTES)
    if not (layout := find_columns(text, path)):
        raise ValueError(
            f"{path} has neither a header with filename, class, xmin, ymin, xmax and ymax (or x, "
            "y, width and height), nor rows of path,x1,y1,x2,y2,class. Name its columns so."
        )
    delimiter, first_line, first_columns = layout

    def records() -> Iterator[Record]:
        """Yield the rows. Where tables were joined, each row follows the last header."""
        columns = first_columns
        for line, cells in _rows(text, delimiter, path):
            if line < first_line:
                continue
            _check_quotes(cells, delimiter, line, path)
            if header := _header(cells):
                columns = header
            else:
                pairs = itertools.zip_longest(columns.headings, cells, fillvalue="")
                yield Record(f"{path} line {line}", dict(reversed(list(pairs))), columns)

    parsed = ParsedLabels(image_folders(path), [path])
    named: set[str] = set()  # The columns of classes that hold words, and not only numbers.
    are_degrees = False
    for _, row, columns in records():
        named.update(key for key in columns.classes if _is_text(row[key]))
        are_degrees |= abs(as_number(_first(row, *_ANGLES))) > 2 * math.pi + 0.01
    names = _class_names(request, parsed)
    images: dict[tuple[str, str | None], ImageAnnotations] = {}
    for where, row, columns in records():
        if not (file := row[columns.file]):
            parsed.skipped.add("rows without a file name", where)
            continue
        split = _first(row, "split", "subset", "set", "partition")
        image = ImageAnnotations([file], f"{file} in {where}", split=split)
        image = images.setdefault((file, split), image)
        image.size = _image_size(row, columns) or image.size
        name = row[next((key for key in columns.classes if key in named), columns.classes[0])]
        cells = [row[key] for key in columns.box]
        if may_mark_thousands(cells, row.values(), delimiter):
            parsed.skipped.add(DOTTED, where)
        elif name or any(cells):
            box = _box(columns.box_form, list(map(as_number, cells)))
            box = _turned(box, Record(where, row, columns), are_degrees)
            image.annotations.append(Annotation(names.get(name, name), box, where))
            set_attributes(image.annotations[-1], row)
            parsed.may_be_centres |= columns.box_form == "corner" and columns.box[0] == "x"
    parsed.images = list(images.values())
    return parsed


def _check_quotes(cells: list[str], delimiter: str, line: int, path: Path) -> None:
    """Refuse a row in which a quoted cell has swallowed further rows with boxes."""
    lines = [part for cell in cells if "\n" in cell for part in cell.split("\n")[1:]]
    for part in lines:
        if sum(math.isfinite(as_number(cell)) for cell in part.split(delimiter)) >= 4:
            raise ValueError(
                f"{path} has a stray quote near line {line - len(lines)}, which joins the rows up "
                f"to line {line}. Remove or close it."
            )


def _turned(box: Sequence[float], record: Record, are_degrees: bool) -> Sequence[float]:
    """Apply a row's angle, or refuse it if its unit or its pivot is not clear."""
    where, row, columns = record
    heading = next((key for key in (*_UNITS, *_ANGLES) if key in row), None)
    if heading is None or columns.box_form == "corners" or not abs(as_number(row[heading])) > 0:
        return box
    if columns.box_form != "centre" or is_fractional_box(box):
        raise ValueError(
            f"{where} has an angle, which is clear only for boxes given as cx, cy, width and "
            f"height in pixels. Give those, or remove the column {heading!r} if nothing is turned."
        )
    if heading not in _UNITS and not are_degrees:
        raise ValueError(
            f"{where} has an angle of unknown unit. Name its column degrees or radians."
        )
    return turned_box(box, as_number(row[heading]) * _UNITS.get(heading, 1))


def find_columns(text: str, path: Path) -> tuple[str, int, Columns] | None:
    """Return the delimiter, the first line of data and the columns, or None if they are unknown."""
    for delimiter in _DELIMITERS:
        for line, cells in itertools.islice(_rows(text, delimiter, path), _MAX_TITLE_ROWS):
            if columns := _header(cells):
                return delimiter, line + 1, columns
    for delimiter in _DELIMITERS:
        start = list(itertools.islice(_rows(text, delimiter, path), 50 * _MAX_TITLE_ROWS))
        lines = [line for line, cells in start if len(cells) >= 6 and not any(cells[6:])]
        if any(_is_retinanet_row(cells) for _, cells in start):
            columns = Columns(_RETINANET, "file", ["class"], "edges", list(_RETINANET[1:5]))
            return delimiter, lines[0], columns
    return None


def _rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    """Yield the rows that are not empty."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(
            f"{path} line {reader.line_num} is not CSV ({error}). Look for a stray quote."
        ) from error


def _header(cells: list[str]) -> Columns | None:
    """Return the meaning of the columns, or None if the row is not a complete header."""
    if any(cell[:1].isdigit() for cell in cells[1:]):
        return None
    headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    # `name` is the file's name if no other column is, and else that of the class.
    file = next((key for key in (*_FILE_HEADINGS, "name") if key in headings), None)
    classes = [key for key in _CLASS_HEADINGS if key in headings and key != file]
    for form, choices in _BOX_FORMS.items():
        box: list[str] = []
        for keys in choices:
            box += [key for key in keys if key in headings and key not in box][:1]
        if file and classes and len(box) == len(choices):
            return Columns(headings, file, classes, form, box)
    return None


def _is_retinanet_row(cells: list[str]) -> bool:
    if len(cells) < 6 or any(cells[6:]) or not cells[5]:
        return False
    return math.isnan(as_number(cells[0])) and all(math.isfinite(as_number(c)) for c in cells[1:5])


def _is_text(cell: str) -> bool:
    return bool(cell) and math.isnan(as_number(cell))


def _first(row: Mapping[str, str], *headings: str) -> str | None:
    return next((row[heading] for heading in headings if heading in row), None)


def _image_size(row: Mapping[str, str], columns: Columns) -> Size | None:
    """Return the image's stated size. `width` and `height` may be those of the box instead."""
    own = {key: cell for key, cell in row.items() if key not in columns.box}
    size = as_size(*(_first(own, f"image{s}", f"img{s}", s) for s in ("height", "width")))
    return None if size is None or 1 in size else size


def _box(form: str, values: list[float]) -> Sequence[float]:
    if form == "edges":
        return values
    if form == "corners":
        return bounds(list(zip(values[::2], values[1::2], strict=True)))
    x, y, width, height = values
    left, top = (x - width / 2, y - height / 2) if form == "centre" else (x, y)
    return left, top, left + width, top + height


def _class_names(request: Request, parsed: ParsedLabels) -> dict[str, str]:
    """Return the names of class ids: from `classes`, or from Open Images' file of descriptions."""
    if isinstance(request.classes, Mapping):
        return {str(key): name for key, name in request.classes.items()}
    names: dict[str, str] = {}
    for path in sorted(request.path.parent.glob("[!.]*descriptions*.csv")):
        with parsed.skipping("unreadable lists of classes"):
            rows = _rows(read_text(path), ",", path)
            names |= {cells[0]: cells[1] for _, cells in rows if len(cells) == 2}
            parsed.files.append(path)
    return names
