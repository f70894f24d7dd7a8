"""`Photo` and `Photos`: whole images with boxes. Every label format is read into these."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
from pycocotools import mask as mask_tools

from comp_keras.core.aliases import Array, Size
from comp_keras.core.class_names import join_classes, match_classes
from comp_keras.data.images import read_image
from comp_keras.data.reframing import Reframing

MAX_BOXES = 5000  # The limit on boxes per photo. It is set by hand, to bound time and memory.
# The fields of `Photo` that have one entry per object.
_PER_OBJECT = (
    *("boxes", "labels", "truncated", "difficult", "occluded", "scores", "run_lengths"),
    "visibility",
)
# An object counts as hidden below this visibility, where the papers' occlusion level L1 starts.
_CLEAR_VISIBILITY = 0.8


@dataclasses.dataclass(frozen=True, eq=False)
class Photo:
    """An image file and its N objects. A field is None if the label file does not give it.

    Attributes:
        path: The image file.
        size: Its height and width after the EXIF rotation, which we call upright.
        boxes: (N, 4) left, top, right and bottom, in pixels of the upright image. They count from
            0, and the right and bottom edges lie outside.
        labels: (N,) positions in the `class_names` of the photos. In the records of
            `CocoInstances`, -1 stands for an object that has none of the classes.
        truncated: (N,) VOC's flag, or KITTI's fraction of the object that is outside the image.
        difficult: (N,) VOC's flag for objects that are hard to recognise.
        occluded: (N,) 0 if fully visible, 1 if partly or 2 if largely hidden, 3 if unknown.
        scores: (N,) a detector's confidence.
        run_lengths: (N,) each object's mask in COCO's run-length encoding, or None if it has none.
        ignored: (K, 4) boxes of regions that count as neither object nor background: crowds,
            `DontCare` regions and objects of classes that were left out.
        image_id: The image's id exactly as a COCO file states it, if it comes from one.
        visibility: (N,) the fraction of each object that can be seen, or NaN where it is unknown.
        crowds: The masks of those `ignored` crowds that have one, in run-length encoding.
        reframing: How the file's labels were moved onto the upright image, if they had to be.

    Examples:
        >>> photo.read().shape, photo.boxes.shape
        ((70, 130, 3), (3, 4))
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
    visibility: Array | None = None
    crowds: Sequence[Any] = ()
    reframing: Reframing | None = None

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
        """The masks as (N, height, width) booleans, decoded anew. A missing mask is all False."""
        if self.run_lengths is None:
            return None
        masks, blank = map(self.mask, range(len(self.boxes))), np.zeros(self.size, bool)
        return np.reshape([blank if mask is None else mask for mask in masks], (-1, *self.size))

    @property
    def areas(self) -> Array:
        """The (N,) areas in pixels: of each object's mask if it has one, or else of its box."""
        areas = np.prod(self.boxes[:, 2:] - self.boxes[:, :2], axis=1)
        for row, mask in enumerate(() if self.run_lengths is None else self.run_lengths):
            areas[row] = areas[row] if mask is None else mask_tools.area(mask)
        return areas

    def mask(self, row: int) -> Array | None:
        """Return one object's mask as (height, width) booleans, or None if it has none."""
        if self.run_lengths is None or self.run_lengths[row] is None:
            return None
        return mask_tools.decode([self.run_lengths[row]])[..., 0].astype(bool)


class Photos(Sequence[Photo]):
    """A sequence of `Photo`, as `read_boxes` returns it. A slice of it is a `Photos` too.

    `a + b` has the photos of both. Classes are joined by name, and those of `a` keep their numbers.

    Attributes:
        class_names: The name of each label.
        skipped: How many images and annotations could not be used, by cause.
        assumed: How often the files were ambiguous, by the assumption that was made.
        category_ids: The id of each class name, if the source is a COCO file.
        label_files: The files that the labels were read from.
        format: The format of the labels, such as "coco", or None if they come from no file.
        split: The name of the split that was read, or None if the source was read whole.

    Args:
        photos: The `Photo` records.
        class_names: The name of each label.
        source: What messages call them.
        category_ids: The COCO id of each class name.

    Examples:
        >>> len(photos[:1] + photos[1:]) == len(photos)
        True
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
        self.format: str | None = None
        self.split: str | None = None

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

    def __add__(self, other: "Photos") -> "Photos":
        if not isinstance(other, Photos):
            return NotImplemented
        names, numbers = join_classes(self.class_names, other.class_names)
        numbers = np.append(numbers, np.int32(-1))  # The label -1 stays -1.
        added = (dataclasses.replace(photo, labels=numbers[photo.labels]) for photo in other)
        # Two files may use one id for different classes, so only ids that both share are safe.
        ids = self.category_ids if self.category_ids == other.category_ids else None
        source = " + ".join(dict.fromkeys((self.source, other.source)))
        both = Photos([*self, *added], names, source=source, category_ids=ids)
        both.skipped, both.assumed = (
            self.skipped.joined(other.skipped),
            self.assumed.joined(other.assumed),
        )
        both.label_files = [*self.label_files, *other.label_files]
        if (self.format, self.split) == (other.format, other.split):
            both.format, both.split = self.format, self.split
        return both

    def replace(
        self, photos: Iterable[Photo], class_names: Sequence[str] | None = None
    ) -> "Photos":
        """Return a copy that holds other photos, such as a subset, and keeps the other details."""
        names = self.class_names if class_names is None else class_names
        others = Photos(photos, names, source=self.source, category_ids=self.category_ids)
        others.skipped, others.assumed = self.skipped, self.assumed
        others.label_files, others.format, others.split = self.label_files, self.format, self.split
        return others

    def counts(self) -> dict[str, int]:
        """Count the objects of each class."""
        found = Counter(label for photo in self for label in photo.labels.tolist())
        return {name: found[number] for number, name in enumerate(self.class_names)}

    def with_classes(self, class_names: Sequence[str]) -> "Photos":
        """Renumber the labels to follow `class_names`, which are matched by name.

        Objects of all other classes become `ignored` regions.

        Args:
            class_names: The classes to keep, in their new order.

        Returns:
            New photos.
        """
        numbers = match_classes(self.class_names, class_names)
        renumbered = (dataclasses.replace(photo, labels=numbers[photo.labels]) for photo in self)
        return self.replace((keep_objects(p, p.labels >= 0) for p in renumbered), class_names)

    def summary(self) -> str:
        """Describe what was read, and what was skipped or assumed, with an example of each."""
        boxes = sum(len(photo.boxes) for photo in self)
        first = f"{self.source}: {len(self)} photos, {boxes} boxes, {len(self.class_names)} classes"
        if self.format:
            first += f", {self.format} format {describe_split(self.split)}"
        return "\n".join([first, *self.skipped.lines("  skipped "), *self.assumed.lines("  ")])

    def __repr__(self) -> str:
        return f"<{self.summary()}>"


class Tally(Counter[str]):
    """Counts how often each cause occurred, and remembers the first location as an example."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.examples: dict[str, str] = {}
        self._all_cases: dict[str, list[str]] = {}

    def add(self, cause: str, where: object, count: int = 1) -> None:
        self[cause] += count
        self.examples.setdefault(cause, str(where))

    def add_named(self, cause: str, where: object) -> None:
        """As `add`, for a cause of which `lines` names every case."""
        self.add(cause, where)
        self._all_cases.setdefault(cause, []).append(str(where))

    def rewrite(self, change: Callable[[str], str]) -> None:
        """Change the text of every location."""
        self.examples = {cause: change(text) for cause, text in self.examples.items()}
        self._all_cases = {cause: list(map(change, x)) for cause, x in self._all_cases.items()}

    def joined(self, other: "Tally") -> "Tally":
        both = Tally()
        for tally in (self, other):
            for cause, count in tally.items():
                both.add(cause, tally.examples.get(cause, ""), count)
                both._all_cases.setdefault(cause, []).extend(tally._all_cases.get(cause, ()))
        return both

    def lines(self, prefix: str = "") -> list[str]:
        lines = []
        for cause, count in self.items():
            example = self.examples.get(cause)
            lines.append(f"{prefix}{count} {cause}" + (f", such as {example}" if example else ""))
            lines += [f"{prefix}also {case}" for case in self._all_cases.get(cause, [])[1:]]
        return lines


def describe_split(split: str | None) -> str:
    return f"(split: {split})" if split else "(read whole)"


def marked_hidden(photo: Photo) -> Array | None:
    """Return which objects are labelled as occluded or as poorly visible, or None if not stated."""
    marks = [] if photo.occluded is None else [np.isin(photo.occluded, (1, 2))]
    marks += [] if photo.visibility is None else [photo.visibility < _CLEAR_VISIBILITY]
    return np.any(marks, axis=0) if marks else None


def keep_objects(photo: Photo, chosen: Array) -> Photo:
    """Keep the objects for which `chosen` is True. The boxes of the others become `ignored`."""
    columns = {name: getattr(photo, name) for name in _PER_OBJECT}
    kept = {name: None if rows is None else rows[chosen] for name, rows in columns.items()}
    ignored = np.concatenate([photo.ignored, photo.boxes[~chosen]])
    return dataclasses.replace(photo, **kept, ignored=ignored)  # type: ignore[arg-type]


def largest_areas(photos: Photos) -> Array:
    """Return the area of each class's largest object as (photos, classes), with 0 for none."""
    areas = np.zeros((len(photos), len(photos.class_names)))
    for row, photo in zip(areas, photos, strict=True):
        labelled = photo.labels >= 0
        np.maximum.at(row, photo.labels[labelled], photo.areas[labelled])
    return areas


def count_without_mask(photos: Photos) -> int:
    """Count the objects that have a box but no mask."""
    return sum(
        len(p.boxes) if p.run_lengths is None else sum(mask is None for mask in p.run_lengths)
        for p in photos
    )
