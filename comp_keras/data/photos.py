"""Whole photos with boxes: the one record that every label format is read into."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
from pycocotools import mask as mask_tools

from comp_keras.core.aliases import Array, Size
from comp_keras.core.class_names import match_classes
from comp_keras.data.images import read_image

MAX_BOXES = 5000  # Per photo.
RunLengths = dict[str, Any]  # A mask, as pycocotools encodes it.
_PER_OBJECT = ("boxes", "labels", "truncated", "difficult", "occluded", "scores", "run_lengths")


@dataclasses.dataclass(frozen=True, eq=False)
class Photo:
    """An image file and its N objects. What its label file does not say is None.

    Attributes:
        path: The image.
        size: Its upright height and width.
        boxes: (N, 4) left, top, right and bottom, in pixels of the upright image. They count from
            0, and the right and bottom edges lie outside.
        labels: (N,) numbers in the `class_names` of the photos.
        truncated: (N,) VOC's mark, or KITTI's share of the object that is outside the image.
        difficult: (N,) VOC's mark for objects that are hard to recognise.
        occluded: (N,) 0 if fully visible, 1 if partly or 2 if largely hidden, 3 if unknown.
        scores: (N,) a detector's confidence.
        run_lengths: (N,) each object's mask as COCO's RLE, or None; see `masks`.
        ignored: (K, 4) boxes of what is neither object nor background: crowds, `DontCare` regions
            and the classes that were left out.
        image_id: As in a COCO file.
    """

    path: Path
    size: Size
    boxes: Array
    labels: Array
    truncated: Array | None = None
    difficult: Array | None = None
    occluded: Array | None = None
    scores: Array | None = None
    run_lengths: Array | None = None
    ignored: Array = dataclasses.field(default_factory=lambda: np.zeros((0, 4), "float32"))
    image_id: int | str | None = None

    def read(self) -> Array:
        """Decode the image, as upright (height, width, 3) RGB uint8."""
        pixels = read_image(self.path)
        if pixels.shape[:2] != self.size:
            raise ValueError(
                f"{self.path} is {pixels.shape[1]} x {pixels.shape[0]}, but its boxes were read "
                f"for {self.size[1]} x {self.size[0]}. Save it again, and read the labels anew."
            )
        return pixels

    @property
    def masks(self) -> Array | None:
        """(N, height, width) booleans, decoded on each call. An object without a mask is blank."""
        if self.run_lengths is None:
            return None
        masks, blank = map(self.mask, range(len(self.boxes))), np.zeros(self.size, bool)
        return np.reshape([blank if mask is None else mask for mask in masks], (-1, *self.size))

    @property
    def areas(self) -> Array:
        """(N,) pixels: of each object's mask, or else of its box."""
        areas = np.prod(self.boxes[:, 2:] - self.boxes[:, :2], axis=1)
        for row, mask in enumerate(() if self.run_lengths is None else self.run_lengths):
            areas[row] = areas[row] if mask is None else mask_tools.area(mask)
        return areas

    def mask(self, row: int) -> Array | None:
        """Return one object's (height, width) booleans, if it has a mask."""
        if self.run_lengths is None or self.run_lengths[row] is None:
            return None
        return mask_tools.decode([self.run_lengths[row]])[..., 0].astype(bool)


class Tally(Counter[str]):
    """Counts by cause, with the place of each cause's first case."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.examples: dict[str, str] = {}

    def add(self, cause: str, where: object, count: int = 1) -> None:
        self[cause] += count
        self.examples.setdefault(cause, str(where))

    def lines(self, prefix: str = "") -> list[str]:
        return [
            f"{prefix}{count} {cause}"
            + (f", such as {at}" if (at := self.examples.get(cause)) else "")
            for cause, count in self.items()
        ]


class Photos(Sequence[Photo]):
    """What `read_boxes` returns: a sequence of `Photo`, with their `class_names`.

    A slice is a `Photos` too. `skipped` counts by cause what could not be used, and `assumed` what
    the files left open; `summary` gives both with examples. `category_ids` holds a COCO file's id
    for each class name.
    """

    def __init__(
        self,
        photos: Iterable[Photo],
        class_names: Sequence[str],
        *,
        source: str = "The photos",
        category_ids: Mapping[str, Any] | None = None,
    ) -> None:
        self._photos, self.class_names = list(photos), list(class_names)
        self.source, self.category_ids = source, dict(category_ids or {})
        self.skipped, self.assumed = Tally(), Tally()
        self.label_files: list[Path] = []

    def __len__(self) -> int:
        return len(self._photos)

    @overload
    def __getitem__(self, index: int) -> Photo: ...
    @overload
    def __getitem__(self, index: slice) -> "Photos": ...
    def __getitem__(self, index: int | slice) -> "Photo | Photos":
        if isinstance(index, slice):
            return self.replace(self._photos[index])
        return self._photos[index]

    def replace(
        self, photos: Iterable[Photo], class_names: Sequence[str] | None = None
    ) -> "Photos":
        """Return other photos from the same source, such as some of these."""
        names = self.class_names if class_names is None else class_names
        others = Photos(photos, names, source=self.source, category_ids=self.category_ids)
        others.skipped, others.assumed = self.skipped, self.assumed
        others.label_files = self.label_files
        return others

    def counts(self) -> dict[str, int]:
        """Count the objects of each class."""
        found = Counter(label for photo in self for label in photo.labels.tolist())
        return {name: found[number] for number, name in enumerate(self.class_names)}

    def with_classes(self, class_names: Sequence[str]) -> "Photos":
        """Number the objects by other class names. Those of any further class become `ignored`."""
        numbers = match_classes(self.class_names, class_names)
        renumbered = (dataclasses.replace(photo, labels=numbers[photo.labels]) for photo in self)
        return self.replace((keep_objects(p, p.labels >= 0) for p in renumbered), class_names)

    def summary(self) -> str:
        """Say what was read, skipped and assumed."""
        boxes = sum(len(photo.boxes) for photo in self)
        first = f"{self.source}: {len(self)} photos, {boxes} boxes, {len(self.class_names)} classes"
        return "\n".join([first, *self.skipped.lines("  skipped "), *self.assumed.lines("  ")])

    def __repr__(self) -> str:
        return f"<{self.summary()}>"


def marked_hidden(photo: Photo) -> Array | None:
    """Tell the objects that the label file marks as partly or largely hidden, if it has marks."""
    return None if photo.occluded is None else np.isin(photo.occluded, (1, 2))


def box_window(box: Array) -> tuple[slice, slice]:
    """Return the rows and columns of pixels that a box touches."""
    left, top = np.floor(box[:2]).clip(0).astype(int)
    right, bottom = np.ceil(box[2:]).astype(int)
    return slice(top, bottom), slice(left, right)


def keep_objects(photo: Photo, chosen: Array) -> Photo:
    """Keep the objects that (N,) booleans mark. The boxes of the others become `ignored`."""
    columns = {name: getattr(photo, name) for name in _PER_OBJECT}
    kept = {name: None if rows is None else rows[chosen] for name, rows in columns.items()}
    ignored = np.concatenate([photo.ignored, photo.boxes[~chosen]])
    return dataclasses.replace(photo, **kept, ignored=ignored)  # type: ignore[arg-type]


def largest_areas(photos: Photos) -> Array:
    """Return (photos, classes): the pixels of each class's largest object, or 0."""
    areas = np.zeros((len(photos), len(photos.class_names)))
    for row, photo in zip(areas, photos, strict=True):
        np.maximum.at(row, photo.labels, photo.areas)
    return areas


def count_without_mask(photos: Photos) -> int:
    """Count the objects that have a box only."""
    return sum(
        len(p.boxes) if p.run_lengths is None else sum(mask is None for mask in p.run_lengths)
        for p in photos
    )
