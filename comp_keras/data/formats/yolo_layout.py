"""Finding the files of a YOLO data set: its labels, its images and the names of its classes.

Darknet keeps the labels beside the images, while Ultralytics and Roboflow keep them in `labels/`.
An index file (`data.yaml`, or Darknet's `obj.data`) may name the classes and each split's images.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from pathlib import Path
from typing import Any

from comp_keras.core.class_names import folded_name
from comp_keras.data.formats.annotations import (
    ParsedLabels,
    Request,
    as_number,
    read_rows,
    read_text,
    read_yaml,
)
from comp_keras.data.formats.finding import ImageFinder
from comp_keras.data.formats.layouts import (
    child,
    existing,
    files_of_split,
    image_names,
    label_files,
)
from comp_keras.data.formats.splits import TRAINING, split_in_folders, split_kind
from comp_keras.data.photos import Tally

_YAML_SUFFIXES = (".yaml", ".yml")
_NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels", "classes.names")
# Text files with these names are skipped, unless they do hold rows of labels.
_NOT_LABELS = ("classes", "readme", "license", "train", "val", "valid", "test", "trainval", "notes")


@dataclasses.dataclass
class YoloLayout:
    """The files of a data set, and what is needed to parse them.

    Attributes:
        labels: The name of the image that belongs to each label file.
        roots: The folders of the images.
        unlabelled: The images that have no label file. If it is None, every image that is
            found belongs to the data set.
        names: The name of each class number, if a file gives them.
        keypoint_values: How many values of keypoints follow each box, if a file says so.
        files: The other files that were read, such as the index.
        skipped, assumed: What the user should be told of.
    """

    labels: dict[Path, str] = dataclasses.field(default_factory=dict)
    roots: list[Path] = dataclasses.field(default_factory=list)
    unlabelled: list[str] | None = None
    names: dict[int, str] | None = None
    keypoint_values: int | None = None
    files: list[Path] = dataclasses.field(default_factory=list)
    skipped: Tally = dataclasses.field(default_factory=Tally)
    assumed: Tally = dataclasses.field(default_factory=Tally)


def is_yolo_row(words: list[str]) -> bool:
    return len(words) >= 5 and all(math.isfinite(as_number(word)) for word in words)


def find_layout(request: Request) -> YoloLayout:
    path = request.path
    if path.suffix.lower() in (*_YAML_SUFFIXES, ".data") and path.is_file():
        return _from_index(path, request)
    source = child(path, "labels") or path
    folder = source if source.is_dir() else source.parent
    layout = YoloLayout(roots=existing([_sibling(folder, "labels", "images"), folder]))
    if source.is_dir():
        layout.labels = _labels_in(folder, Path())
        _keep_split(layout, folder, request)
    else:
        layout.labels, layout.unlabelled = image_names([source], folder), []
    for place in [folder.absolute(), *folder.absolute().parents][:3]:
        if index := child(place, "data.yaml", "dataset.yaml", "data.yml"):
            _read_class_names(layout, index, _read_index(index))
        elif names := child(place, *_NAME_FILES):
            _read_class_names(layout, names, {"names": names.name})
        if layout.files:
            break
    return layout


def _keep_split(layout: YoloLayout, folder: Path, request: Request) -> None:
    """Keep only the wanted split, if lists of images or subfolders divide the labels."""
    notes = ParsedLabels([], [], skipped=layout.skipped, assumed=layout.assumed)
    kept = files_of_split(list(layout.labels), folder, request.path, request, notes)
    if len(kept) < len(layout.labels):
        # An image without a label file shows its split only by its folder.
        in_folders = any(split_in_folders(file.parent.relative_to(folder)) for file in kept)
        roots = layout.roots if in_folders else []
        layout.unlabelled = _unlabelled_images(layout, roots, request.splits.chosen)
        layout.labels = {file: layout.labels[file] for file in kept}


def _unlabelled_images(layout: YoloLayout, roots: list[Path], chosen: list[str]) -> list[str]:
    """List the images without a label file, except those in the folder of another split."""
    stems, kinds = {file.stem for file in layout.labels}, set(map(split_kind, chosen))
    images = []
    for root in dict.fromkeys(roots):
        finder = ImageFinder([root])
        for image in itertools.filterfalse(finder.is_mask, finder.files):
            name = split_in_folders(image.relative_to(root).parent)
            if image.stem not in stems and (name is None or split_kind(name) in kinds):
                images.append(str(image.absolute()))
    return images


def _from_index(path: Path, request: Request) -> YoloLayout:
    index, layout = _read_index(path), YoloLayout()
    _read_class_names(layout, path, index)
    paths = {key: value for key, value in index.items() if value and split_kind(key)}
    if not paths:
        raise ValueError(f"{path} names no `train`, `val` or `test` images. Add one of them.")
    chosen = list(paths)
    if request.splits.wanted in (None, TRAINING) and all(
        paths[key] == paths[chosen[0]] for key in chosen
    ):
        chosen = chosen[:1]  # There is no choice to report.
    if not request.splits.reads_all(chosen):
        chosen = request.splits.choose(chosen, path)
        # Some index files give the training images as `val` too.
        same = [key for key in paths if any(paths[key] == paths[name] for name in chosen)]
        request.splits.report_if_training(same)
    for entry in (entry for key in chosen for entry in _as_list(paths[key], key, path)):
        found = _locate_path(entry, path, index.get("path"))
        if found and found.is_file():
            _read_image_list(layout, found, path)
        elif folder := found or _locate_path(
            entry.replace("images", "labels"), path, index.get("path")
        ):
            layout.roots.append(folder)
            labels = existing([_sibling(folder, "images", "labels"), folder])[0]
            layout.labels |= _labels_in(labels, folder.absolute())
        elif len(chosen) == 1:
            raise ValueError(f"{path} names {entry}, which does not exist. Correct it.")
    if request.images and layout.unlabelled is None and len(chosen) < len(paths):
        layout.unlabelled = _unlabelled_images(layout, request.images, chosen)
    return layout


def _labels_in(folder: Path, images: Path) -> dict[Path, str]:
    """Map each label file under a folder to the name of its image."""
    files = (
        file
        for file in label_files(folder, ".txt")
        if file.name.lower().partition(".")[0] not in _NOT_LABELS or _has_rows(file)
    )
    return {file: str(images / name) for file, name in image_names(files, folder).items()}


def _has_rows(file: Path) -> bool:
    with contextlib.suppress(ValueError):
        return any(is_yolo_row(words) for _, words in read_rows(file))
    return False


def _read_image_list(layout: YoloLayout, listing: Path, index: Path) -> None:
    """Add the images that a text file lists, one per line, to the layout."""
    layout.files.append(listing)
    layout.unlabelled = layout.unlabelled or []

    @functools.cache
    def look_in(stated: Path) -> tuple[Path, dict[str, Path]]:
        folder = _locate_path(str(stated), listing, index.parent.absolute()) or listing.parent
        labels = existing([_sibling(folder, "images", "labels"), folder])[0]
        layout.roots.append(folder)
        files = (file for file in labels.iterdir() if file.suffix.lower() == ".txt")
        return folder.absolute(), {folded_name(file.stem): file for file in files}

    for line in filter(None, map(str.strip, read_text(listing).split("\n"))):
        image = Path(line.replace("\\", "/"))
        folder, labels = look_in(image.parent)
        if file := labels.get(folded_name(image.stem)):
            layout.labels[file] = str(folder / image.name)
        else:
            layout.unlabelled.append(str(folder / image.name))


def _read_index(path: Path) -> dict[str, Any]:
    """Read `data.yaml`, or Darknet's `obj.data`."""
    if path.suffix.lower() == ".data":
        pairs = (line.partition("=") for line in read_text(path).split("\n"))
        return {key.strip().lower(): value.strip() for key, _, value in pairs}
    if not isinstance(content := read_yaml(path), dict):
        raise ValueError(f"{path} is not a YOLO data file, which has `names` and `train`.")
    return {str(key).lower(): value for key, value in content.items()}


def _read_class_names(layout: YoloLayout, path: Path, index: dict[str, Any]) -> None:
    names = index.get("names")
    if "kpt_shape" in index:
        shape = index["kpt_shape"]
        count = math.prod(map(as_number, shape), start=1.0) if isinstance(shape, list) else math.nan
        if not count.is_integer() or count < 1:
            raise ValueError(f"`kpt_shape` in {path} must be two numbers, such as [17, 3].")
        layout.keypoint_values = int(count)
    layout.files.append(path)
    if names and isinstance(names, str):
        if (file := _locate_path(names, path, None)) is None or not file.is_file():
            raise ValueError(f"{path} names {names}, which does not exist. Correct it.")
        names = [line.strip() for line in read_text(file).split("\n") if line.strip()]
        layout.files.append(file)
    if isinstance(names, list):
        names = {str(key): name for key, name in enumerate(names)}
    if names:
        if not all(
            key.isdecimal() and len(key) < 9 and isinstance(n, str) for key, n in names.items()
        ):
            raise ValueError(f"`names` in {path} must list the classes, or map numbers to them.")
        layout.names = {int(key): name.strip() for key, name in names.items()}


def _as_list(value: Any, key: str, path: Path) -> list[str]:
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise ValueError(f"`{key}` in {path} must be a path, or a list of paths.")
    return entries


def _locate_path(entry: str, file: Path, root: Any) -> Path | None:
    """Find a path that is stated in `file`, relative to that file or to the data set's `root`.

    The path may start with folders of the machine that it was written on, so its leading folders
    are dropped one by one until it exists.
    """
    stated = Path(entry.replace("\\", "/"))
    bases = [file.parent / root, file.parent] if isinstance(root, str | Path) else [file.parent]
    tails = [Path(*stated.parts[start:]) for start in range(min(len(stated.parts), 30) or 1)]
    if stated.parts[:1] == ("..",):  # Roboflow writes `../train` for a folder beside the file.
        tails.insert(0, Path(*stated.parts[1:]))
    tails = [tail for tail in tails if tail.name or not tail.anchor]  # Never search a whole disk.
    return next(iter(existing(base / tail for tail in tails for base in bases)), None)


def _sibling(folder: Path, old: str, new: str) -> Path | None:
    """Replace the last folder called `old` in a path by `new`, as from `images` to `labels`."""
    for start in (folder, folder.absolute()):
        for parent in (start, *start.parents):
            if parent.name.lower() == old:
                sibling = child(parent.parent, new)
                return sibling and sibling / start.relative_to(parent)
    return None
