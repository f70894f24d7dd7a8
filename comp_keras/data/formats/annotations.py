"""What all readers share: the records that they return, and safe ways to open label files.

The records hold labels as the files state them. They are checked later, in `assembly.py`.
Opening a file never runs code from it, and never expands an XML entity.
"""

import contextlib
import dataclasses
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, ParseError

import defusedxml
import defusedxml.ElementTree
import yaml

from comp_keras.core.aliases import Size
from comp_keras.data.formats.splits import SplitResolver
from comp_keras.data.photos import Tally

# These limits are set by hand, well above the sizes of real files.
MAX_DATASET_BYTES = 2_000_000_000  # A JSON or CSV file. MS-COCO's training file has 470 MB.
# A CVAT or MOT file, or one of labelme, which holds a copy of its image.
MAX_EXPORT_BYTES = 200_000_000
MAX_TEXT_BYTES = 20_000_000  # The label file of one photo, or a list of names or paths.
MAX_YAML_BYTES = 2_000_000
MAX_XML_DEPTH = 100
# Coordinates from 0 to 1 exceed 1 where a corner lies past the image's edge. Set by hand.
MAX_NORMALIZED = 1.5

_TOO_DEEP = "is nested far more deeply than labels are. Export it again."
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]{1,50}encoding\s*=\s*["']([\w.-]+)""")
_THOUSANDS = re.compile(r"[1-9],\d{3}")  # "1,234" could mean 1234 or 1.234.
_DOTTED_THOUSANDS = re.compile(r"[1-9]\.\d{3}")
DOTTED = "boxes with a dot that may mark thousands or decimals"


@dataclasses.dataclass(slots=True)
class Annotation:
    """One labelled region. The fields from `truncated` on mean the same as in `Photo`."""

    name: str
    box: Sequence[float] | None  # Left, top, right and bottom, or None to use the mask's bounds.
    where: str  # The file and line, for messages.
    normalized: bool = False  # Whether coordinates run from 0 to 1 instead of in pixels.
    ignored: bool = False  # Whether it is a crowd or a `DontCare` region, and not one object.
    segmentation: Any = None  # The mask as `Pieces`, or as COCO's polygons or run lengths.
    truncated: float | None = None
    difficult: bool | None = None
    occluded: int | None = None
    scores: float | None = None
    visibility: float | None = None


@dataclasses.dataclass(slots=True)
class ImageAnnotations:
    """The labels of one image."""

    names: list[str]  # Possible file names, likeliest first. The suffix may be `ANY_SUFFIX`.
    where: str
    annotations: list[Annotation] = dataclasses.field(default_factory=list)
    size: Size | None = None  # The height and width that the label file states.
    image_id: int | str | None = None
    split: str | None = None  # The subset that the label file puts it in.
    embedded_in: Path | None = None  # A label file that holds a copy of the image.


@dataclasses.dataclass
class ParsedLabels:
    """Everything that a reader found in the label files."""

    roots: list[Path]  # The folders to search for images, unless the user names others.
    files: list[Path]  # The label files.
    images: list[ImageAnnotations] = dataclasses.field(default_factory=list)
    class_names: list[str] | None = None  # None if the format has no list of classes.
    category_ids: dict[str, Any] = dataclasses.field(default_factory=dict)
    keeps_unlabelled: bool = False  # Whether images without a label file count as empty photos.
    may_be_centres: bool = False  # Whether the file does not say that x and y are a box's corner.
    skipped: Tally = dataclasses.field(default_factory=Tally)
    assumed: Tally = dataclasses.field(default_factory=Tally)

    @contextlib.contextmanager
    def skipping(self, cause: str) -> Iterator[None]:
        """Count an invalid file as skipped, so that the others are still read."""
        try:
            yield
        except LimitError:
            raise
        except ValueError as error:
            self.skipped.add(cause, error)


class Request(NamedTuple):
    """The arguments of `read_boxes`, as a reader needs them."""

    path: Path
    images: list[Path]
    classes: Sequence[str] | Mapping[Any, str] | None
    splits: SplitResolver


class LimitError(ValueError):
    """A file exceeds a limit. This stops `read_boxes`, while other errors only skip the file."""


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        text = _check_file_size(path, limit).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text. Save it again as UTF-8.")
    return text


def read_lines(path: Path, limit: int = MAX_TEXT_BYTES) -> Iterator[tuple[str, str]]:
    """Yield the location and the text of each line that is neither empty nor a comment."""
    for number, line in enumerate(read_text(path, limit).split("\n"), start=1):
        if (line := line.strip()) and not line.startswith("#"):
            yield f"{path} line {number}", line


def read_rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and the words of each line, as `read_lines` chooses them."""
    return ((where, line.split()) for where, line in read_lines(path))


def read_json(path: Path, limit: int = MAX_DATASET_BYTES) -> Any:
    content = _check_file_size(path, limit).read_bytes()
    try:
        return json.loads(content)
    except RecursionError as error:
        raise LimitError(f"{path} {_TOO_DEEP}") from error
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Export it again.") from error


def read_yaml(path: Path) -> Any:
    """Read every value as text, so that a class called `no` or `007` keeps its name."""
    try:
        return yaml.load(read_text(path, MAX_YAML_BYTES), yaml.BaseLoader)
    except RecursionError as error:
        raise LimitError(f"{path} {_TOO_DEEP}") from error
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} is not valid YAML ({cause}). Correct that place.") from error


def read_xml(path: Path, limit: int = MAX_TEXT_BYTES) -> Element:
    """Return the root element. All tags are in lower case and without their namespace."""
    content, depth = _check_file_size(path, limit).read_bytes(), 0
    try:
        # The parser cannot decode by itself the encodings of Chinese, Japanese and Korean systems.
        declared = _DECLARED_ENCODING.match(content)
        file = (
            io.StringIO(content.decode(declared[1].decode())) if declared else io.BytesIO(content)
        )
        for event, element in defusedxml.ElementTree.iterparse(file, ("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > MAX_XML_DEPTH:
                raise LimitError(f"{path} {_TOO_DEEP}")
            element.tag = element.tag.rpartition("}")[2].lower()
    except defusedxml.DefusedXmlException as error:
        raise ValueError(f"{path} declares entities, which are not read. Remove them.") from error
    except LimitError:
        raise
    except (ParseError, ValueError, LookupError) as error:
        raise ValueError(f"{path} is not valid XML ({error}). Save it again as UTF-8.") from error
    return element


def as_number(value: Any) -> float:
    """Parse a number with a decimal point or comma. Return NaN if it is invalid or ambiguous."""
    if isinstance(value, str):
        value = None if _THOUSANDS.fullmatch(value.strip()) else value.replace(",", ".")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return float("nan")


def may_mark_thousands(cells: Sequence[str], row: Iterable[str], separator: str | None) -> bool:
    """Tell whether a cell such as "1.234" stands in a row whose decimals may have commas."""
    has_commas = separator == ";" or any("," in x and math.isfinite(as_number(x)) for x in row)
    return has_commas and any(map(_DOTTED_THOUSANDS.fullmatch, cells))


def is_fractional_box(box: Sequence[float]) -> bool:
    """Tell whether a box has fractions from about 0 to 1, which make no sense as pixels."""
    return max(box) <= MAX_NORMALIZED and any(value % 1 > 0 for value in box)


def _check_file_size(path: Path, limit: int) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    if path.stat().st_size > limit:
        raise LimitError(f"{path} has over {limit // 10**6:,} MB, which is the limit. Split it.")
    return path
