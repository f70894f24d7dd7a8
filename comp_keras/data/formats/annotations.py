"""What a format's reader hands on: labels as the files state them, not yet checked.

Opening label files within limits. Nothing in them is run, and no entity is expanded.
"""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, ParseError

import defusedxml
import defusedxml.ElementTree
import yaml

from comp_keras.core.aliases import Size
from comp_keras.data.photos import Tally


@dataclasses.dataclass(slots=True)
class Annotation:
    """One labelled region. The further fields are those of `Photo`."""

    name: str
    box: Sequence[float] | None  # Left, top, right and bottom. None takes the outline's bounds.
    where: str  # The file and line.
    fractions: bool = False  # Whether box and outline are shares of the image's sides.
    ignored: bool = False
    outline: Any = None  # As COCO's `segmentation`.
    truncated: float | None = None
    difficult: bool | None = None
    occluded: int | None = None
    scores: float | None = None


@dataclasses.dataclass(slots=True)
class ImageAnnotations:
    """The labels of one image."""

    names: list[str]  # What its file may be called, likeliest first. The suffix may be missing.
    where: str
    marks: list[Annotation] = dataclasses.field(default_factory=list)
    size: Size | None = None  # As stated.
    image_id: int | str | None = None


@dataclasses.dataclass
class ParsedLabels:
    """All that a reader found."""

    roots: list[Path]  # Where the images are likely to be, unless the user says.
    files: list[Path]  # The label files.
    sheets: list[ImageAnnotations] = dataclasses.field(default_factory=list)
    class_names: list[str] | None = None  # If the files list them.
    category_ids: dict[str, Any] = dataclasses.field(default_factory=dict)
    file_per_image: bool = False  # Then an image without a file has no objects.
    skipped: Tally = dataclasses.field(default_factory=Tally)
    assumed: Tally = dataclasses.field(default_factory=Tally)


class Request(NamedTuple):
    """The arguments of `read_boxes`, as a reader needs them."""

    path: Path
    images: list[Path]
    classes: Sequence[str] | Mapping[Any, str] | None
    split: str | None


MAX_SET_BYTES = 2_000_000_000  # A JSON or CSV file. That of MS-COCO's training set has 470 MB.
MAX_PHOTO_BYTES = 20_000_000  # The file of one photo, or a list of names or paths.
MAX_YAML_BYTES = 2_000_000
MAX_XML_DEPTH = 100
_TOO_DEEP = "is nested far more deeply than labels are. Export it again."
_THOUSANDS = re.compile(r"[1-9],\d{3}")


class LimitError(ValueError):
    """A file is past a limit. That ends the reading, where another fault costs only the file."""


def read_text(path: Path, limit: int = MAX_PHOTO_BYTES) -> str:
    try:
        text = _within(path, limit).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text. Save it again as UTF-8.")
    return text


def read_rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the place and the words of each line that is neither empty nor a comment."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if (words := line.split()) and not words[0].startswith("#"):
            yield f"{path} line {number}", words


def read_json(path: Path) -> Any:
    content = _within(path, MAX_SET_BYTES).read_bytes()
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
        raise ValueError(f"{path} is not valid YAML ({cause}). Mend that place.") from error


def read_xml(path: Path) -> Element:
    """Return the root. All tags come in lower case, and without a namespace."""
    depth = 0
    try:
        with _within(path, MAX_PHOTO_BYTES).open("rb") as file:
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


def number(value: Any) -> float:
    """Read a number, with a decimal point or comma. What is none, or ambiguous, gives NaN."""
    if isinstance(value, str):
        value = None if _THOUSANDS.fullmatch(value.strip()) else value.replace(",", ".")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return float("nan")


def flag(value: Any) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


def _within(path: Path, limit: int) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    if path.stat().st_size > limit:
        raise LimitError(f"{path} has over {limit // 10**6:,} MB, which is the limit. Split it.")
    return path
