"""`read_boxes`: from a path to photos with boxes."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from comp_keras.core.aliases import PathLike
from comp_keras.core.photos import Photos, Tally
from comp_keras.data.boxes.assembly import IGNORED, OTHER_SIZE, assemble
from comp_keras.data.boxes.coco import read_coco
from comp_keras.data.boxes.formats import FORMATS, choose_source
from comp_keras.data.boxes.kitti import read_kitti
from comp_keras.data.boxes.sheets import Request
from comp_keras.data.boxes.splits import HELD_OUT, SPLITS
from comp_keras.data.boxes.tables import read_table
from comp_keras.data.boxes.voc import read_voc
from comp_keras.data.boxes.yolo import read_yolo
from comp_keras.data.finding import MISSING
from comp_keras.layers.base import check_choice

_READERS = dict(zip(FORMATS, (read_coco, read_voc, read_yolo, read_kitti, read_table), strict=True))


class LabelWarning(UserWarning):
    """Some labels were skipped, or left something open."""


def read_boxes(
    path: PathLike,
    *,
    images: PathLike | Sequence[PathLike] | None = None,
    format: str | None = None,
    classes: Sequence[str] | Mapping[Any, str] | None = None,
    split: str | None = None,
) -> Photos:
    """Read photos with boxes. No image is decoded until it is used.

    A bad box or a missing image is skipped, and a warning gives the counts by cause.

    Args:
        path: A COCO or CSV file, a `data.yaml`, or a folder with VOC, YOLO or KITTI labels.
        images: The folder of the images, or several folders or files, if they are not where the
            format keeps them. For COCO results, also the COCO file that lists the images.
        format: `"coco"`, `"voc"`, `"yolo"`, `"kitti"` or `"csv"`, if the path does not tell.
        classes: The names to keep, in this order. Where the files only number their classes, these
            are the numbers' names, as a list or a dict.
        split: `"train"`, `"val"` or `"test"`, where the path holds several parts. Defaults to the
            first. For VOC, any list in `ImageSets/Main`; there it defaults to all images.
    """
    check_choice("format", format and format.lower(), (None, *FORMATS))
    if isinstance(classes, str):
        raise TypeError(f"`classes` must list names, as in [{classes!r}].")
    given = [images] if isinstance(images, str | os.PathLike) else list(images or ())
    for place in given:
        if not Path(place).exists():
            raise FileNotFoundError(f"`images` is {place}, which does not exist. Check the path.")
    assumed = Tally()
    format, source = choose_source(Path(path), format and format.lower(), split, assumed)
    if format != "voc":
        check_choice("split", split, (None, *SPLITS, HELD_OUT))
    request = Request(source, [Path(place) for place in given], classes, split)
    reading = _READERS[format](request)
    roots = [place for place in request.images if place.suffix.lower() != ".json"]
    listed, names = assemble(reading, roots or reading.roots)
    photos = Photos(listed, names, source=str(source), category_ids=reading.category_ids)
    for cause, count in assumed.items():
        reading.assumed.add(cause, "", count)
    photos.skipped, photos.assumed = reading.skipped, reading.assumed
    photos.label_files = reading.files
    _check_usable(photos, bool(roots))
    if classes is not None:
        photos = _only(photos, list(classes.values() if isinstance(classes, Mapping) else classes))
    if photos.assumed or photos.skipped.keys() - {IGNORED}:
        warnings.warn(photos.summary(), LabelWarning, stacklevel=2)
    return photos


def _check_usable(photos: Photos, has_images: bool) -> None:
    if any(len(photo.boxes) for photo in photos):
        return
    causes = "; ".join(photos.skipped.lines("skipped ")) or "it labels no object"
    remedy = "Check the labels."
    if photos.skipped.keys() & {MISSING, OTHER_SIZE} and not photos:
        remedy = f"{'Check' if has_images else 'Give'} the images' folder: `images`, or --images."
    raise ValueError(f"{photos.source} has no usable box: {causes}. {remedy}")


def _only(photos: Photos, classes: list[str]) -> Photos:
    chosen = photos.with_classes(classes)
    if not any(chosen.counts().values()):
        raise ValueError(
            f"{photos.source} has none of the classes {classes}. It has {photos.class_names}."
        )
    return chosen
