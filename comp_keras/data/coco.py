"""COCO files as a stream of images with instance masks.

Object crops from a COCO file, sorted by an estimate of how much of each is hidden.
"""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from pycocotools import mask as mask_tools
from scipy.spatial import ConvexHull

from comp_keras.core.aliases import Array, PathLike, Size
from comp_keras.core.checks import as_size
from comp_keras.core.class_names import canonical_name, with_class_names
from comp_keras.data.folders import LabelledImages
from comp_keras.data.formats.annotations import Annotation, Request
from comp_keras.data.formats.assembly import check_box_count, notice_fractions
from comp_keras.data.formats.coco import read_coco
from comp_keras.data.formats.finding import ImageFinder
from comp_keras.data.formats.run_lengths import to_run_lengths
from comp_keras.data.images import MAX_PIXELS, read_image
from comp_keras.data.photos import RunLengths
from comp_keras.data.scenes import Scenes, resized_scene, scene_batches, stacked_scenes

# The first 20 classes after person, and the least area, in Stone et al.'s COCO-sub.
COCO_SUB_CLASSES = (
    *("bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat"),
    *("traffic light", "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat"),
    *("dog", "horse", "sheep", "cow", "elephant"),
)
COCO_SUB_MIN_AREA = 7000
_UNUSABLE = "annotations without a usable mask"


@dataclasses.dataclass(frozen=True)
class Instance:
    """One annotated region."""

    rle: dict[str, Any]
    area: int
    category: int  # Its class number, or -1 for a class that was left out.
    label: int  # As `category`, but also -1 for a crowd or a small object.


@dataclasses.dataclass(frozen=True)
class Record:
    """One image of a COCO file."""

    path: Path
    size: Size
    instances: list[Instance]  # Largest first, so that smaller ones are painted over them.


class CocoInstances:
    """The images of a COCO file. Pixels and masks are decoded only while they are streamed.

    Args:
        annotations: The JSON file.
        images: A folder that holds its images. Defaults to the usual places.
        classes: The class names to keep, in this order. Defaults to all, in the order of their ids.
        min_area: Objects with fewer pixels are not labelled.
        keep_empty: Whether to keep images without a labelled object, as negatives.

    Crowds, small objects and classes left out get the label -1: they count as other objects, but
    are never shown alone. `skipped` counts what was dropped, by reason.
    """

    def __init__(
        self,
        annotations: PathLike,
        images: PathLike | None = None,
        *,
        classes: Sequence[str] | None = None,
        min_area: float = 0,
        keep_empty: bool = True,
    ) -> None:
        self.path = Path(annotations)
        self.folder = self.path.parent if images is None else Path(images)
        self._finds_folder = images is None
        self._read(classes, min_area, keep_empty)

    @classmethod
    def coco_sub(cls, annotations: PathLike, images: PathLike | None = None) -> "CocoInstances":
        """Read MS-COCO as the paper's COCO-sub: 20 classes, and objects of at least 7,000 px."""
        return cls(
            annotations,
            images,
            classes=COCO_SUB_CLASSES,
            min_area=COCO_SUB_MIN_AREA,
            keep_empty=False,
        )

    def __len__(self) -> int:
        return len(self.records)

    @property
    def areas(self) -> Array:
        """(images, classes): the pixels of each class's largest labelled object, or 0."""
        areas = np.zeros((len(self), len(self.class_names)))
        for row, record in enumerate(self.records):
            for instance in record.instances:
                if instance.label >= 0:
                    areas[row, instance.label] = max(areas[row, instance.label], instance.area)
        return areas

    @property
    def labels(self) -> Array:
        """(images, classes): 1 where an image has a labelled object of the class."""
        return (self.areas > 0).astype("float32")

    def summary(self) -> str:
        """Say what was read and what was skipped."""
        objects = sum(i.label >= 0 for record in self.records for i in record.instances)
        text = (
            f"{self.path}: {len(self)} images, {objects} objects, {len(self.class_names)} classes"
        )
        return "\n".join([text, *self.skipped.lines("  skipped "), *self._assumed.lines("  ")])

    def check_images(self) -> None:
        """Read every image once, so that a bad one is named before long work starts."""
        for record in self.records:
            self.read_pixels(record)

    def read_pixels(self, record: Record) -> Array:
        """Return an image, turned the way that its masks were drawn."""
        if not os.path.isfile(record.path):  # noqa: PTH113 (`Path` raises for an overlong name.)
            raise FileNotFoundError(
                f"{self.path} lists {record.path}, which does not exist. Name a folder that "
                "holds just one image of that name (`images`, or --images)."
            )
        for upright in (True, False):  # Tools differ on whether they apply the EXIF rotation.
            pixels = read_image(record.path, upright=upright)
            if pixels.shape[:2] == record.size:
                return pixels
        raise ValueError(
            f"{record.path} is {pixels.shape[1]} x {pixels.shape[0]}, but {self.path} records "
            f"{record.size[1]} x {record.size[0]}, so its masks would not line up. Use the images "
            "that were annotated (`images`, or --images), or export the annotations again."
        )

    def read_scene(self, row: int, image_size: Size) -> tuple[Array, Array, Array]:
        """Return one resized image, its map of object numbers, and the objects' labels."""
        record = self.records[row]
        pixels = self.read_pixels(record)  # It bears out the size that the masks take.
        numbers = np.zeros(record.size, "int32")
        for number, instance in enumerate(record.instances, start=1):
            numbers[decode_mask(instance)] = number
        return resized_scene(pixels, numbers, (i.label for i in record.instances), image_size)

    def dataset(
        self,
        image_size: int | Size,
        batch_size: int = 32,
        *,
        shuffle: bool = False,
        flip: bool = False,
        seed: int | None = None,
    ) -> tf.data.Dataset:
        """Stream `({"images", "masks", "object_labels"}, multi-hot labels)` batches.

        `flip` mirrors half of the images, each with its mask.
        """
        size = as_size(image_size)
        read = functools.partial(self.read_scene, image_size=size)
        batches = scene_batches(
            read, self.labels, size, batch_size, shuffle=shuffle, flip=flip, seed=seed
        )
        return with_class_names(batches, self.class_names)

    def scenes(self, image_size: int | Size) -> Scenes:
        """Load everything into memory, as the measures of context and localisation need."""
        read = functools.partial(self.read_scene, image_size=as_size(image_size))
        return Scenes(*stacked_scenes(read, len(self)), self.class_names)

    def _read(self, classes: Sequence[str] | None, min_area: float, keep_empty: bool) -> None:
        reading = read_coco(Request(self.path, [], None, None))
        self.skipped, self.category_names = reading.skipped, reading.class_names or []
        self.class_names = list(self.category_names if classes is None else classes)
        number_of = {canonical_name(name): number for number, name in enumerate(self.class_names)}
        if classes is not None and not number_of.keys() & map(canonical_name, self.category_names):
            raise ValueError(
                f"{self.path} has none of the classes {list(classes)}. "
                f"It has {self.category_names}."
            )
        notice_fractions(reading)
        self._assumed = reading.assumed
        roots = reading.roots if self._finds_folder else [self.folder]
        located = ImageFinder(roots).find_all([sheet.names for sheet in reading.sheets])

        self.records: list[Record] = []
        masks = crowds = 0
        for sheet, found in zip(reading.sheets, located, strict=True):
            if sheet.size is None or sheet.size[0] * sheet.size[1] > MAX_PIXELS:
                self.skipped.add("images without a usable `height` and `width`", sheet.where)
                continue
            check_box_count(sheet)
            instances = []
            for mark in sheet.marks:
                if rle := self._run_lengths(mark, sheet.size):
                    area = int(mask_tools.area(rle))
                    category = number_of.get(canonical_name(mark.name), -1)
                    unlabelled = mark.ignored or area < min_area
                    instances.append(Instance(rle, area, category, -1 if unlabelled else category))
                    masks, crowds = masks + 1, crowds + mark.ignored
            if keep_empty or any(instance.label >= 0 for instance in instances):
                instances.sort(key=lambda instance: -instance.area)
                path = found.path or self.folder / sheet.names[0].replace("\\", "/")
                self.records.append(Record(path, sheet.size, instances))
            else:
                self.skipped["images without a labelled object"] += 1
        if crowds:
            cause = "crowds (`iscrowd`, which CVAT sets on brush masks) have no label"
            self._assumed.add(cause, "", crowds)
        self._check_usable(masks, crowds, min_area)

    def _check_usable(self, masks: int, crowds: int, min_area: float) -> None:
        if not masks:
            content = "boxes only" if self.skipped[_UNUSABLE] else "no usable annotation"
            raise ValueError(
                f"{self.path} has {content}, but object masks are needed. Export it as instance "
                f"segmentation, with polygons or RLE. {' '.join(self.skipped.lines('Skipped '))}"
            )
        if masks == crowds:
            raise ValueError(
                f"Every mask in {self.path} is marked as a crowd, as CVAT marks brush masks. Set "
                "`iscrowd` to 0 for single objects."
            )
        if not self.labels.any():
            raise ValueError(
                f"No object in {self.path} is of the chosen classes and has {min_area:g} pixels. "
                "Choose other classes, or lower the least area."
            )

    def _run_lengths(self, mark: Annotation, size: Size) -> RunLengths | None:
        try:
            if mark.outline is not None:
                return to_run_lengths(mark.outline, size, fractions=mark.fractions)
            self.skipped.add(_UNUSABLE, mark.where)
        except ValueError as error:
            self.skipped.add(_UNUSABLE, f"{mark.where}, one of the {error}")
        return None


def decode_mask(instance: Instance) -> Array:
    return mask_tools.decode([instance.rle])[..., 0].astype(bool)


LEVEL_STARTS = {"L0": 0.0, "L1": 0.2, "L2": 0.4, "L3": 0.6}


class CocoCrops(LabelledImages):
    """One tight crop per labelled object.

    Args:
        coco: The file. Its `classes` and `min_area` choose the objects.
        all_classes: Whether to keep the names of classes that have no object, as is needed to
            match a model's numbering.
    """

    def __init__(self, coco: CocoInstances, *, all_classes: bool = True) -> None:
        self.coco = coco
        self.objects = [
            (record, index)
            for record in coco.records
            for index, instance in enumerate(record.instances)
            if instance.label >= 0
        ]
        labels = np.array([record.instances[index].label for record, index in self.objects])
        kept = np.arange(len(coco.class_names)) if all_classes else np.unique(labels)
        self.class_names = [coco.class_names[number] for number in kept]
        self.labels = np.searchsorted(kept, labels).astype("int32")

    def read(self, row: int) -> Array:
        return self.coco.read_pixels(self.objects[row][0])[self._box(row)]

    def read_mask(self, row: int) -> Array:
        record, index = self.objects[row]
        return decode_mask(record.instances[index])[self._box(row)]

    def summary(self) -> str:
        return self.coco.summary()

    def hidden_shares(self) -> Array:
        """Estimate the hidden share of each object; see `mask_hidden_share`."""
        return np.array([hidden_share(record, index) for record, index in self.objects])

    def levels(self) -> Array:
        """Return `"L0"` to `"L3"` for each object: under 20%, 20-40%, 40-60% or more hidden."""
        return level_of(self.hidden_shares())

    def _box(self, row: int) -> tuple[slice, slice]:
        record, index = self.objects[row]
        left, top, width, height = mask_tools.toBbox(record.instances[index].rle).astype(int)
        return slice(top, top + height), slice(left, left + width)


def level_of(shares: Array | float) -> Array:
    return np.array(list(LEVEL_STARTS))[np.digitize(shares, list(LEVEL_STARTS.values())[1:])]


def hidden_share(record: Record, index: int) -> float:
    masks = [instance.rle for instance in record.instances]
    return mask_hidden_share(masks[index], masks[:index] + masks[index + 1 :])


def mask_hidden_share(own: RunLengths, others: list[RunLengths]) -> float:
    """Estimate how much of an object other annotated objects hide.

    Their pixels within the convex hull of its mask count as hidden parts of it. So an occluder
    that has no annotation or covers a whole end is missed, and one seen through a gap counts.
    """
    if not others:
        return 0.0
    left, top, width, height = mask_tools.toBbox(own).astype(int)
    visible, covered = (
        mask_tools.decode([mask])[top : top + height, left : left + width, 0] > 0
        for mask in (own, mask_tools.merge(others))
    )
    # The four corners of each pixel give even a one-pixel line an area.
    rows = np.flatnonzero(visible.any(axis=1))
    ends = (visible[rows].argmax(axis=1), width - visible[rows, ::-1].argmax(axis=1))
    corners = np.concatenate([np.stack([x, rows + dy], 1) for x in ends for dy in (0, 1)])
    outline = corners[ConvexHull(corners).vertices].ravel().astype(float).tolist()
    hull = mask_tools.decode(mask_tools.frPyObjects([outline], height, width))[..., 0] > 0
    hidden = np.count_nonzero(hull & covered & ~visible)
    return hidden / (hidden + np.count_nonzero(visible))
