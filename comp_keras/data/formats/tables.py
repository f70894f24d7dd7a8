"""Reading boxes from CSV files.

A file has either a header, as TensorFlow's tutorial and Roboflow write it, or keras-retinanet's
fixed columns without a header.
"""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

from comp_keras.data.formats.annotations import (
    MAX_DATASET_BYTES,
    Annotation,
    ImageAnnotations,
    ParsedLabels,
    Request,
    as_flag,
    as_number,
    read_text,
)
from comp_keras.data.formats.finding import child, existing

_EDGES = ("xmin", "ymin", "xmax", "ymax")
# The headings under which each column is recognised, in lower case and without punctuation.
_HEADINGS = {
    "file": ("filename", "file", "imagepath", "filepath", "path", "imagename", "image"),
    "class": ("class", "classname", "label", "labelname", "category", "name"),
    "xmin": ("xmin", "x1", "left"),
    "ymin": ("ymin", "y1", "top"),
    "xmax": ("xmax", "x2", "right"),
    "ymax": ("ymax", "y2", "bottom"),
    "width": ("width", "imagewidth"),
    "height": ("height", "imageheight"),
    "score": ("score", "confidence"),
    "truncated": ("truncated",),
    "difficult": ("difficult",),
}
_RETINANET = ("file", *_EDGES, "class")
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20  # How many rows are searched for the header. Set by hand.
# Where semicolons separate the cells, "1.234" could mean 1234 or 1.234.
_DOTTED_THOUSANDS = re.compile(r"[1-9]\.\d{3}")

Row = tuple[int, list[str]]  # The line number and the cells.


def read_table(request: Request) -> ParsedLabels:
    path, folder = request.path, request.path.parent
    text = read_text(path, MAX_DATASET_BYTES)
    if not (layout := find_columns(text, path)):
        raise ValueError(
            f"{path} has neither a header with filename, class, xmin, ymin, xmax and ymax, nor "
            "rows of path,x1,y1,x2,y2,class. Name its columns so."
        )
    delimiter, first_line, columns = layout
    roots = [child(folder, path.stem.lower().removesuffix("_labels")), folder]
    if folder.absolute().name.lower() in ("annotations", "labels", "data"):
        roots.append(child(folder.absolute().parent, "images"))
    parsed = ParsedLabels([root for root in existing(roots) if root.is_dir()], [path])
    images: dict[str, ImageAnnotations] = {}
    for line, cells in _rows(text, delimiter, path):
        if line < first_line or _header(cells):
            continue
        row = {
            key: cells[position] if position < len(cells) else ""
            for key, position in columns.items()
        }
        where = f"{path} line {line}"
        if not row["file"]:
            parsed.skipped.add("rows without a file name", where)
            continue
        image = images.setdefault(
            row["file"], ImageAnnotations([row["file"]], f"{row['file']} in {where}")
        )
        height, width = (as_number(row.get(side)) for side in ("height", "width"))
        if 1 < height < math.inf and 1 < width < math.inf:
            image.size = (int(height), int(width))
        if delimiter == ";" and any(_DOTTED_THOUSANDS.fullmatch(row[edge]) for edge in _EDGES):
            parsed.skipped.add("boxes with a dot that may mark thousands or decimals", where)
        elif any(row[key] for key in ("class", *_EDGES)):
            image.annotations.append(_annotation(row, where))
    parsed.images = list(images.values())
    return parsed


def find_columns(text: str, path: Path) -> tuple[str, int, dict[str, int]] | None:
    """Return the delimiter, the first line of data and the column numbers, or None if unknown."""
    for delimiter in _DELIMITERS:
        for line, cells in itertools.islice(_rows(text, delimiter, path), _MAX_TITLE_ROWS):
            if columns := _header(cells):
                return delimiter, line + 1, columns
    for delimiter in _DELIMITERS:
        start = list(itertools.islice(_rows(text, delimiter, path), 50 * _MAX_TITLE_ROWS))
        lines = [line for line, cells in start if len(cells) >= 6 and not any(cells[6:])]
        if any(_is_retinanet_row(cells) for _, cells in start):
            return delimiter, lines[0], {key: position for position, key in enumerate(_RETINANET)}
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


def _header(cells: list[str]) -> dict[str, int] | None:
    """Return the number of each known column, or None if the row is not a complete header."""
    if any(cell[:1].isdigit() for cell in cells[1:]):
        return None
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    positions = {key: [names.index(h) for h in _HEADINGS[key] if h in names] for key in _HEADINGS}
    columns = {key: found[0] for key, found in positions.items() if found}
    return columns if columns.keys() >= set(_RETINANET) else None


def _is_retinanet_row(cells: list[str]) -> bool:
    if len(cells) < 6 or any(cells[6:]) or not cells[5]:
        return False
    return math.isnan(as_number(cells[0])) and all(math.isfinite(as_number(c)) for c in cells[1:5])


def _annotation(row: dict[str, str], where: str) -> Annotation:
    annotation = Annotation(row["class"], [as_number(row[edge]) for edge in _EDGES], where)
    annotation.scores = as_number(row["score"]) if "score" in row else None
    annotation.truncated = as_flag(row["truncated"]) if "truncated" in row else None
    annotation.difficult = as_flag(row["difficult"]) if "difficult" in row else None
    return annotation
