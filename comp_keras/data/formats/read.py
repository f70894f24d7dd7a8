"""`read_boxes`: from a path to `Photos`, by way of the format's reader."""

import dataclasses
import itertools
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from comp_keras.core.aliases import PathLike
from comp_keras.core.checks import check_choice
from comp_keras.data.formats.annotations import ParsedLabels, Request
from comp_keras.data.formats.assembly import IGNORED, OTHER_SIZE, assemble
from comp_keras.data.formats.coco import read_coco
from comp_keras.data.formats.cvat import read_cvat
from comp_keras.data.formats.detection import choose_source
from comp_keras.data.formats.detection import holds_boxes as holds_boxes
from comp_keras.data.formats.fields import UNKNOWN_OCCLUSION
from comp_keras.data.formats.finding import MISSING, ImageFinder
from comp_keras.data.formats.kitti import read_kitti
from comp_keras.data.formats.labelme import read_labelme
from comp_keras.data.formats.mot import read_mot
from comp_keras.data.formats.splits import SplitResolver, split_in_folders, split_kind
from comp_keras.data.formats.tables import read_table
from comp_keras.data.formats.voc import read_voc
from comp_keras.data.formats.yolo import read_yolo
from comp_keras.data.photos import Photos

_READERS = {
    "coco": read_coco,
    "voc": read_voc,
    "yolo": read_yolo,
    "kitti": read_kitti,
    "csv": read_table,
    "labelme": read_labelme,
    "cvat": read_cvat,
    "mot": read_mot,
}
FORMATS = tuple(_READERS)
_SINGLE_FILE_FORMATS = ("coco", "csv", "cvat")  # One file of theirs may hold several splits.


class LabelWarning(UserWarning):
    """Some labels were skipped, or something had to be assumed to read them."""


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
        path: A COCO, CVAT or CSV file, a `data.yaml`, or a folder with labels in any format.
        images: The folder of the images, or several folders or files, if they are not where the
            format keeps them. Only these are read. For COCO results, also the COCO file that lists
            the images.
        format: `"coco"`, `"voc"`, `"yolo"`, `"kitti"`, `"csv"`, `"labelme"`, `"cvat"` or `"mot"`,
            if the path does not tell.
        classes: The names to keep, in this order. Where the files only number their classes, these
            are the numbers' names, as a list or a dict.
        split: `"train"`, `"val"` or `"test"`, in any usual spelling, or for VOC the name of any
            list in `ImageSets/Main`. A split that the path does not hold is refused. Defaults to
            the training split, or to everything if the path is not divided into splits.

    Returns:
        The photos, with their class names.

    Examples:
        >>> len(ck.data.read_boxes("street/train")[0].boxes)
        3
    """
    check_choice("format", format and format.lower(), (None, *FORMATS))
    if isinstance(classes, str):
        raise TypeError(f"`classes` must list names, as in [{classes!r}].")
    given = list(map(Path, [images] if isinstance(images, str | os.PathLike) else images or ()))
    for root in given:
        if not root.exists():
            raise FileNotFoundError(f"`images` is {root}, which does not exist. Check the path.")
    if not isinstance(split, str | None):
        raise ValueError(f'`split` must be a name such as "val", but got {split!r}.')
    roots = [root for root in given if root.suffix.lower() != ".json"]
    splits = SplitResolver(split or None, Path(path), roots)
    format, source = choose_source(Path(path), format and format.lower(), splits)
    parsed = _READERS[format](Request(source, given, classes, splits))
    if format in _SINGLE_FILE_FORMATS:
        _keep_split(parsed, source, splits)
    if format != "kitti":
        _report_unknown_occlusion(parsed)
    split = splits.finish({entry.name for image in parsed.images for entry in image.annotations})
    finder = ImageFinder(roots or parsed.roots, parsed.roots if roots else None, splits.chosen)
    names = list(classes.values() if isinstance(classes, Mapping) else classes or ())
    photos = assemble(parsed, finder, source, names)
    if not Path(path).is_absolute():
        photos = _as_typed(photos, [root for root in roots if root.is_absolute()])
    photos.format, photos.split = format, split
    photos.assumed.update(splits.assumed)
    photos.assumed.examples |= splits.assumed.examples
    _check_usable(photos, bool(roots))
    if classes is not None:
        photos = _keep_classes(photos, names)
    if photos.assumed or photos.skipped.keys() - {IGNORED}:
        warnings.warn(photos.summary(), LabelWarning, stacklevel=2)
    return photos


def _as_typed(photos: Photos, absolute_roots: list[Path]) -> Photos:
    """Make relative again the paths that the readers made absolute, since those get shown."""
    here = Path.cwd()
    starts = [
        (folder, Path(*[".."] * up)) for up, folder in enumerate([here, *here.parents[:-1]][:3])
    ]

    def typed(path: Path) -> Path:
        if any(map(path.is_relative_to, absolute_roots)):
            return path
        near = (
            way / path.relative_to(start) for start, way in starts if path.is_relative_to(start)
        )
        return next(near, path)

    photos = photos.replace(dataclasses.replace(photo, path=typed(photo.path)) for photo in photos)
    photos.label_files = list(map(typed, photos.label_files))
    for tally in (photos.skipped, photos.assumed):
        tally.rewrite(lambda text: str(typed(Path(text))) if Path(text).is_absolute() else text)
    return photos


def _keep_split(parsed: ParsedLabels, source: Path, splits: SplitResolver) -> None:
    """Keep the wanted split of one file, which states it for each image or in its folder's name."""
    groups = [image.split or "" for image in parsed.images]
    if not any(map(splits.name_of, groups)):
        # A file that is named after one split may well take its images from the folders of several.
        if splits.chosen:
            return
        folders = [Path(image.names[0].replace("\\", "/")).parts[:-1] for image in parsed.images]
        levels = zip(*folders, strict=False)
        shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
        groups = [split_in_folders(Path(*parts[shared:])) or "" for parts in folders]
        if not all(groups) or len(set(map(split_kind, groups))) < 2:
            return
    split_of = {f"subset {group!r}": splits.name_of(group) for group in dict.fromkeys(groups)}
    kept = splits.choose_among(split_of, source)
    pairs = zip(parsed.images, groups, strict=True)
    parsed.images = [image for image, group in pairs if f"subset {group!r}" in kept]


def _report_unknown_occlusion(parsed: ParsedLabels) -> None:
    """Tell the user of unknown levels, since only KITTI defines the level 3 as that."""
    for annotation in (entry for image in parsed.images for entry in image.annotations):
        if annotation.occluded == UNKNOWN_OCCLUSION:
            cause = "occlusion levels are not 0, 1 or 2, and count as unknown"
            parsed.assumed.add(cause, annotation.where)


def _check_usable(photos: Photos, has_images: bool) -> None:
    if any(len(photo.boxes) for photo in photos):
        return
    causes = "; ".join(photos.skipped.lines("skipped ")) or "it labels no object"
    remedy = "Check the labels."
    if photos.skipped.keys() & {MISSING, OTHER_SIZE} and not photos:
        remedy = f"{'Check' if has_images else 'Give'} the images' folder: `images`, or --images."
    elif photos.skipped.keys() == {IGNORED}:
        remedy = "CVAT marks brush masks as crowds. Set `iscrowd` to 0 for single objects."
    raise ValueError(f"{photos.source} has no usable box: {causes}. {remedy}")


def _keep_classes(photos: Photos, classes: list[str]) -> Photos:
    chosen = photos.with_classes(classes)
    if not any(chosen.counts().values()):
        raise ValueError(
            f"{photos.source} has none of the classes {classes}. It has {photos.class_names}."
        )
    return chosen
