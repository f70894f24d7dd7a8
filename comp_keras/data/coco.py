"""COCO files as a stream of images with instance masks."""

import contextlib
import dataclasses
import io
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image
from pycocotools import mask as mask_tools
from pycocotools.coco import COCO

from comp_keras.core.aliases import Array, PathLike, Size
from comp_keras.data.scenes import Scenes
from comp_keras.layers.base import as_size
from comp_keras.pixels.files import read_image
from comp_keras.pixels.resizing import resize_array

# The first 20 classes after person, and the least area, in Stone et al.'s COCO-sub.
COCO_SUB_CLASSES = (
    *("bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat"),
    *("traffic light", "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat"),
    *("dog", "horse", "sheep", "cow", "elephant"),
)
COCO_SUB_MIN_AREA = 7000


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
        images: The folder that its `file_name`s start from. Defaults to the file's own.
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
        self.skipped: Counter[str] = Counter()
        try:
            self._read(_load_index(self.path), classes, min_area, keep_empty)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{self.path} is not in COCO's instance format ({type(error).__name__}: {error}). "
                "It needs `images` with sizes, `annotations` and `categories`."
            ) from error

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
        """Say in one line what was read and what was skipped."""
        objects = sum(i.label >= 0 for record in self.records for i in record.instances)
        text = (
            f"{self.path}: {len(self)} images, {objects} objects, {len(self.class_names)} classes"
        )
        skipped = ", ".join(f"{count} {reason}" for reason, count in self.skipped.items())
        return f"{text}; skipped {skipped}" if skipped else text

    def check_images(self) -> None:
        """Read every image once, so that a bad one is named before long work starts."""
        for record in self.records:
            self.read_pixels(record)

    def read_pixels(self, record: Record) -> Array:
        """Return an image, turned the way that its masks were drawn."""
        if not record.path.is_file():
            raise FileNotFoundError(
                f"{self.path} lists {record.path}, which does not exist. Give the folder that "
                "its file names start from (`images`, or --images)."
            )
        for upright in (True, False):  # Tools differ on whether they apply the EXIF rotation.
            pixels = read_image(record.path, upright=upright)
            if pixels.shape[:2] == record.size:
                return pixels
        raise ValueError(
            f"{record.path} is {pixels.shape[1]} x {pixels.shape[0]}, but {self.path} records "
            f"{record.size[1]} x {record.size[0]}, so its masks would not line up. Use the images "
            "that were annotated, or export the annotations again."
        )

    def read_scene(self, row: int, image_size: Size) -> tuple[Array, Array, Array]:
        """Return one resized image, its map of object numbers, and the objects' labels."""
        record = self.records[row]
        numbers = np.zeros(record.size, "int32")
        for number, instance in enumerate(record.instances, start=1):
            numbers[decode_mask(instance)] = number
        shrunk = Image.fromarray(numbers).resize(image_size[::-1], Image.Resampling.NEAREST)
        labels = np.array([instance.label for instance in record.instances] or [-1], "int32")
        return resize_array(self.read_pixels(record), image_size), np.asarray(shrunk), labels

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

        def load(row: Any, labels: Any) -> Any:
            image, mask, objects = tf.numpy_function(
                lambda index: self.read_scene(index, size), [row], ("float32", "int32", "int32")
            )
            x = {
                "images": tf.ensure_shape(image, (*size, 3)),
                "masks": tf.ensure_shape(mask, size),
                "object_labels": tf.ensure_shape(objects, (None,)),
            }
            return x, labels

        rows = tf.data.Dataset.from_tensor_slices((np.arange(len(self)), self.labels))
        rows = rows.shuffle(len(self), seed) if shuffle else rows
        scenes = rows.map(load, num_parallel_calls=tf.data.AUTOTUNE)
        scenes = _flip_half(scenes, seed) if flip else scenes
        padding = ({"images": 0.0, "masks": 0, "object_labels": -1}, 0.0)
        return scenes.padded_batch(batch_size, padding_values=padding).prefetch(2)

    def scenes(self, image_size: int | Size) -> Scenes:
        """Load everything into memory, as the measures of context and localisation need."""
        images, masks, labels = zip(
            *(self.read_scene(row, as_size(image_size)) for row in range(len(self))), strict=True
        )
        width = max(map(len, labels))
        padded = [np.pad(row, (0, width - len(row)), constant_values=-1) for row in labels]
        pixels = np.stack([image.round().astype("uint8") for image in images])
        return Scenes(pixels, np.stack(masks), np.stack(padded), self.class_names)

    def _read(
        self, coco: COCO, classes: Sequence[str] | None, min_area: float, keep_empty: bool
    ) -> None:
        names = {key: str(coco.cats[key]["name"]) for key in sorted(coco.cats)}
        self.category_names = list(dict.fromkeys(names.values()))
        self.class_names = list(self.category_names if classes is None else classes)
        if classes is not None and not set(classes) & set(self.category_names):
            raise ValueError(
                f"{self.path} has none of the classes {list(classes)}. "
                f"It has {self.category_names}."
            )
        number_of = {name: number for number, name in enumerate(self.class_names)}
        if len(coco.imgs) < len(coco.dataset["images"]):
            raise ValueError(f"{self.path} gives several images one id. Give each its own.")
        for image_id, entries in coco.imgToAnns.items():
            if image_id not in coco.imgs:
                self.skipped["annotations of unlisted images"] += len(entries)

        self.records: list[Record] = []
        found_mask = False
        for image_id, image in coco.imgs.items():
            size, instances = (int(image["height"]), int(image["width"])), []
            for entry in coco.imgToAnns.get(image_id, []):
                rle = self._run_lengths(entry, size)
                area = int(mask_tools.area(rle)) if rle else 0
                if entry["category_id"] not in names:
                    self.skipped["annotations of unlisted categories"] += 1
                elif not rle or not area:
                    self.skipped["annotations without a usable mask"] += 1
                else:
                    category = number_of.get(names[entry["category_id"]], -1)
                    unlabelled = int(entry.get("iscrowd") or 0) or area < min_area
                    instances.append(Instance(rle, area, category, -1 if unlabelled else category))
                    found_mask = True
            if keep_empty or any(instance.label >= 0 for instance in instances):
                instances.sort(key=lambda instance: -instance.area)
                self.records.append(Record(self._locate(image["file_name"]), size, instances))
            else:
                self.skipped["images without a labelled object"] += 1
        if not found_mask:
            boxes = self.skipped["annotations without a usable mask"]
            content = "boxes only" if boxes else "no annotation of a listed image and category"
            raise ValueError(
                f"{self.path} has {content}, but object masks are needed. Export it as instance "
                "segmentation, with polygons or RLE."
            )
        if not self.labels.any():
            raise ValueError(
                f"No object in {self.path} is of the chosen classes and has {min_area:g} pixels. "
                "Choose other classes, or lower the least area."
            )

    def _run_lengths(self, entry: dict[str, Any], size: Size) -> dict[str, Any] | None:
        shape = entry.get("segmentation")
        if not shape:
            return None
        if isinstance(shape, dict):
            counts, mask_size = shape["counts"], tuple(shape["size"])
            if not counts:
                return None
            listed = isinstance(counts, list)
            if mask_size != size or (listed and sum(counts) != size[0] * size[1]):
                raise ValueError(
                    f"Annotation {entry['id']} in {self.path} has a {mask_size} mask that does not "
                    f"fill its {size} image, so it would not line up. Export the annotations again."
                )
            return mask_tools.frPyObjects(shape, *size) if listed else shape
        outlines = shape if isinstance(shape[0], list) else [shape]
        polygons = [p for p in (np.ravel(o).tolist() for o in outlines) if len(p) >= 6]
        if polygons and len(polygons) < len(outlines):
            self.skipped["polygons of under three points"] += len(outlines) - len(polygons)
        return mask_tools.merge(mask_tools.frPyObjects(polygons, *size)) if polygons else None

    def _locate(self, file_name: str) -> Path:
        return self.folder / PurePosixPath(file_name.replace("\\", "/"))


def decode_mask(instance: Instance) -> Array:
    return mask_tools.decode([instance.rle])[..., 0].astype(bool)


def _flip_half(scenes: tf.data.Dataset, seed: int | None = None) -> tf.data.Dataset:
    """Mirror half of some unbatched scenes, each with its mask."""

    def mirror(scene: Any, coin: Any) -> Any:
        x, labels = scene
        axes = tf.ones([coin % 2], "int32")  # The width's, or none.
        return {**x, **{key: tf.reverse(x[key], axes) for key in ("images", "masks")}}, labels

    coins = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
    return tf.data.Dataset.zip(scenes, coins).map(mirror)


def _load_index(path: Path) -> COCO:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. Give the path of a COCO JSON file.")
    coco = COCO()
    try:
        coco.dataset = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Export it again.") from error
    for number, entry in enumerate(coco.dataset["annotations"]):
        entry.setdefault("id", number)
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
    return coco
