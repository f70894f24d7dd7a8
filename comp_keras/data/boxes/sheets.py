"""What a format's reader hands on: labels as the files state them, not yet checked."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from comp_keras.core.aliases import Size
from comp_keras.core.photos import Tally


@dataclasses.dataclass(slots=True)
class Mark:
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
class Sheet:
    """The labels of one image."""

    names: list[str]  # What its file may be called, likeliest first. The suffix may be missing.
    where: str
    marks: list[Mark] = dataclasses.field(default_factory=list)
    size: Size | None = None  # As stated.
    image_id: int | str | None = None


@dataclasses.dataclass
class Reading:
    """All that a reader found."""

    roots: list[Path]  # Where the images are likely to be, unless the user says.
    files: list[Path]  # The label files.
    sheets: list[Sheet] = dataclasses.field(default_factory=list)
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
