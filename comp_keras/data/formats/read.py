"""`read_boxes`, and how it detects the format and the label files at a path."""

import itertools
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from comp_keras.core.aliases import PathLike
from comp_keras.core.checks import check_choice
from comp_keras.data.formats.annotations import MAX_DATASET_BYTES, Request, read_rows, read_text
from comp_keras.data.formats.assembly import IGNORED, OTHER_SIZE, assemble
from comp_keras.data.formats.coco import read_coco
from comp_keras.data.formats.finding import MISSING
from comp_keras.data.formats.splits import SplitResolver, split_in_folders, split_kind
from comp_keras.data.formats.tables import find_columns, read_table
from comp_keras.data.formats.voc_kitti import is_kitti_row, read_kitti, read_voc
from comp_keras.data.formats.yolo import is_yolo_row, read_yolo
from comp_keras.data.images import IMAGE_SUFFIXES, is_system_file, walk_files
from comp_keras.data.photos import Photos

FORMATS = ("coco", "voc", "yolo", "kitti", "csv")
_READERS = dict(zip(FORMATS, (read_coco, read_voc, read_yolo, read_kitti, read_table), strict=True))
_FORMAT_BY_SUFFIX = {
    **{".json": "coco", ".xml": "voc", ".csv": "csv", ".tsv": "csv"},
    **dict.fromkeys((".yaml", ".yml", ".data"), "yolo"),
}
_COCO_KEYS = (b'"annotations"', b'"categories"', b'"file_name"', b'"image_id"')
# Folders with these names belong to the layout of a format, so they are not class folders.
_LAYOUT_FOLDER = re.compile(r"(jpeg)?images|image_0?2|(train(ing)?|val(id)?|test(ing)?)\d*")
# To stay quick, detection samples this many files of a kind, and this many bytes from the start of
# a file. Both are set by hand.
_FILES_SAMPLED = 200
_BYTES_SAMPLED = 1 << 16

Source = tuple[str, Path]  # A format, and the file or folder that its reader takes.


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
        path: A COCO or CSV file, a `data.yaml`, or a folder with VOC, YOLO or KITTI labels.
        images: The folder of the images, or several folders or files, if they are not where the
            format keeps them. For COCO results, also the COCO file that lists the images.
        format: `"coco"`, `"voc"`, `"yolo"`, `"kitti"` or `"csv"`, if the path does not tell.
        classes: The names to keep, in this order. Where the files only number their classes, these
            are the numbers' names, as a list or a dict.
        split: `"train"`, `"val"` or `"test"`, in any usual spelling, or for VOC the name of any
            list in `ImageSets/Main`. A split that the path does not hold is refused. Defaults to
            the training split, or to everything if the path is not divided into splits.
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
    splits = SplitResolver(split or None, Path(path), given)
    format, source = _choose_source(Path(path), format and format.lower(), splits)
    parsed = _READERS[format](Request(source, given, classes, splits))
    split = splits.finish()
    roots = [root for root in given if root.suffix.lower() != ".json"]
    photos = assemble(parsed, roots or parsed.roots, source)
    photos.format, photos.split = format, split
    photos.assumed.update(splits.assumed)
    _check_usable(photos, bool(roots))
    if classes is not None:
        names = classes.values() if isinstance(classes, Mapping) else classes
        photos = _keep_classes(photos, list(names))
    if photos.assumed or photos.skipped.keys() - {IGNORED}:
        warnings.warn(photos.summary(), LabelWarning, stacklevel=2)
    return photos


def holds_boxes(path: Path) -> bool:
    """Tell whether a path holds labels with boxes, as opposed to one folder of images per class.

    Class folders win if the path could be both, because they may contain stray label files.
    """
    if not path.is_dir():
        return path.is_file() or path.suffix.lower() in _FORMAT_BY_SUFFIX
    folders = [p for p in path.iterdir() if p.is_dir() and not is_system_file(Path(p.name))]
    could_be_classes = len(folders) > 1 and all(
        not _LAYOUT_FOLDER.fullmatch(folder.name.lower())
        and any(file.suffix.lower() in IMAGE_SUFFIXES for file in walk_files(folder))
        for folder in folders
    )
    return not could_be_classes and bool(_sources_in(path))


def _check_usable(photos: Photos, has_images: bool) -> None:
    if any(len(photo.boxes) for photo in photos):
        return
    causes = "; ".join(photos.skipped.lines("skipped ")) or "it labels no object"
    remedy = "Check the labels."
    if photos.skipped.keys() & {MISSING, OTHER_SIZE} and not photos:
        remedy = f"{'Check' if has_images else 'Give'} the images' folder: `images`, or --images."
    raise ValueError(f"{photos.source} has no usable box: {causes}. {remedy}")


def _keep_classes(photos: Photos, classes: list[str]) -> Photos:
    chosen = photos.with_classes(classes)
    if not any(chosen.counts().values()):
        raise ValueError(
            f"{photos.source} has none of the classes {classes}. It has {photos.class_names}."
        )
    return chosen


def _choose_source(path: Path, format: str | None, splits: SplitResolver) -> Source:
    """Return the one set of labels at a path. If there are several, the error lists them."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Give a label file, or a folder of them.")
    if path.is_file():
        if format := format or _FORMAT_BY_SUFFIX.get(path.suffix.lower()) or _text_format([path]):
            return format, path
        if _mentions(path, *_COCO_KEYS):
            return "coco", path
        raise ValueError(f"Cannot tell the format of {path}. Pass `format`: one of {FORMATS}.")
    found = _sources_in(path, format)
    has_own_file = any(source != path and source.parent == path for _, source in found)
    if not has_own_file and (folders := _split_folders(path, format)):
        return _choose_source(path / splits.choose(folders, path)[0], format, splits)
    found = _sources_of_split(found, path, splits)
    if len(found) == 1:
        return found[0]
    if found:
        listed = "; ".join(f"{name} in {source}" for name, source in found[:10])
        raise ValueError(
            f"{path} holds several sets of labels: {listed}. Give the path of one, or pass "
            "`format` (--format)."
        )
    if format in ("voc", "yolo", "kitti"):
        return format, path
    raise ValueError(
        f"Found no {format + ' ' if format else ''}labels in {path}. Give a COCO or CSV file, a "
        "data.yaml, or a folder of VOC, YOLO or KITTI files."
    )


def _split_folders(folder: Path, format: str | None) -> list[str]:
    """List the subfolders that each hold the labels of one whole split."""
    names = [
        path.name
        for path in sorted(folder.iterdir())
        if split_kind(path.name) and path.is_dir() and _sources_in(path, format)
    ]
    # If one split is spread over several folders, the reader must start above them.
    return names if len(set(map(split_kind, names))) == len(names) else []


def _sources_of_split(found: list[Source], folder: Path, splits: SplitResolver) -> list[Source]:
    """Keep the label files of the wanted split, if their names or their folders show splits."""
    names = [
        None
        if path == folder or (format == "yolo" and len(found) == 1)  # The reader finds the splits.
        else splits.name_in_file(path) or split_in_folders(path.parent.relative_to(folder))
        for format, path in found
    ]
    if not any(names) or (splits.wanted is None and not all(names)):
        return found
    chosen = splits.choose(filter(None, names), folder)
    return [source for source, name in zip(found, names, strict=True) if name in chosen]


def _sources_in(folder: Path, format: str | None = None) -> list[Source]:
    """List the sets of labels in and below a folder, of one format or of any."""
    by_suffix: dict[str, list[Path]] = {suffix: [] for suffix in (*_FORMAT_BY_SUFFIX, ".txt")}
    for file in walk_files(folder):
        by_suffix.get(file.suffix.lower(), []).append(file)
    indexes = [f for suffix in (".yaml", ".yml", ".data") for f in by_suffix[suffix]]
    found = [("yolo", f) for f in indexes if f.parent == folder and _mentions(f, b"train", b"val")]
    if not found and (text_format := _text_format(by_suffix[".txt"])):
        found.append((text_format, folder))
    if any(_mentions(file, b"<annotation") for file in by_suffix[".xml"][:_FILES_SAMPLED]):
        found.append(("voc", folder))
    found += [("coco", file) for file in by_suffix[".json"] if _mentions(file, *_COCO_KEYS)]
    found += [("csv", f) for f in by_suffix[".csv"] + by_suffix[".tsv"] if _has_boxes(f)]
    return [source for source in found if format in (None, source[0])]


def _mentions(file: Path, *keywords: bytes) -> bool:
    """Tell whether one of the keywords occurs near the start of a file, even in UTF-16."""
    with file.open("rb") as stream:
        start = stream.read(_BYTES_SAMPLED).replace(b"\0", b"").lower()
    return any(keyword in start for keyword in keywords)


def _has_boxes(table: Path) -> bool:
    try:
        return find_columns(read_text(table, MAX_DATASET_BYTES), table) is not None
    except ValueError:
        # If the file looks like labels, its reader will report the error.
        return _mentions(table, b"xmin")


def _text_format(files: list[Path]) -> str | None:
    """Return "kitti" or "yolo" if a sample of the text files has rows of that format."""
    for file in files[:: 1 + len(files) // _FILES_SAMPLED]:
        try:
            rows = [words for _, words in itertools.islice(read_rows(file), 5)]
        except ValueError:
            continue
        if any(map(is_kitti_row, rows)):
            return "kitti"
        if any(map(is_yolo_row, rows)):
            return "yolo"
    return None
