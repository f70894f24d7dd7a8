"""Where a YOLO data set keeps its class names, images and label files.

YOLO's text files: Darknet's beside the images, and Ultralytics' and Roboflow's in `labels/`.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from comp_keras.core.class_names import folded_name
from comp_keras.data.formats.annotations import (
    Annotation,
    ImageAnnotations,
    LimitError,
    ParsedLabels,
    Request,
    number,
    read_rows,
    read_text,
    read_yaml,
)
from comp_keras.data.formats.finding import child, existing, label_files
from comp_keras.data.formats.splits import choose_split
from comp_keras.data.photos import Tally

YAML_SUFFIXES = (".yaml", ".yml")
_NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels", "classes.names")
_NOT_LABELS = ("classes", "readme", "license", "train", "val", "valid", "test", "notes")


@dataclasses.dataclass
class YoloLayout:
    """A data set's label files, and what is needed to read them."""

    labels: dict[Path, str] = dataclasses.field(default_factory=dict)  # To each one's image name.
    roots: list[Path] = dataclasses.field(default_factory=list)  # The images' folders.
    unlabelled: list[str] | None = None  # Images without a label file, if the set lists its images.
    names: dict[int, str] | None = None
    has_poses: bool = False
    files: list[Path] = dataclasses.field(default_factory=list)  # The others that were read.
    assumed: Tally = dataclasses.field(default_factory=Tally)


def find_layout(request: Request) -> YoloLayout:
    path = request.path
    if path.suffix.lower() in (*YAML_SUFFIXES, ".data") and path.is_file():
        return _from_index(path, request)
    source = child(path, "labels") or path
    folder = source if source.is_dir() else source.parent
    layout = YoloLayout(roots=existing([_swapped(folder, "labels", "images"), folder]))
    if source.is_dir():
        layout.labels = _labels_in(folder, Path())
    else:
        layout.labels, layout.unlabelled = {source: source.stem}, []
    for place in [folder.absolute(), *folder.absolute().parents][:3]:
        if index := child(place, "data.yaml", "dataset.yaml", "data.yml"):
            _take_names(layout, index, _read_index(index))
        elif names := child(place, *_NAME_FILES):
            _take_names(layout, names, {"names": names.name})
        if layout.files:
            break
    return layout


def _labels_in(folder: Path, images: Path) -> dict[Path, str]:
    """Map the label files below a folder to their images' paths, without the suffix."""
    return {
        file: str(images / file.relative_to(folder).with_suffix(""))
        for file in label_files(folder, ".txt")
        if file.name.lower().partition(".")[0] not in _NOT_LABELS or _has_rows(file)
    }


def is_yolo_row(words: list[str]) -> bool:
    return len(words) >= 5 and all(math.isfinite(number(word)) for word in words)


def _has_rows(file: Path) -> bool:
    with contextlib.suppress(ValueError):
        return any(is_yolo_row(words) for _, words in read_rows(file))
    return False


def _from_index(path: Path, request: Request) -> YoloLayout:
    index, layout = _read_index(path), YoloLayout()
    _take_names(layout, path, index)
    parts = {key: index[key] for key in ("train", "val", "valid", "test") if index.get(key)}
    if not parts:
        raise ValueError(f"{path} names no `train`, `val` or `test` images. Add one of them.")
    chosen = list(parts)
    if request.split or not request.images:  # Images that are given may belong to any part.
        distinct = len({str(value) for value in parts.values()}) > 1
        chosen = [choose_split(chosen, request.split, path, layout.assumed if distinct else None)]
    for entry in (entry for key in chosen for entry in _as_list(parts[key], key, path)):
        found = _resolve(entry, path, index.get("path"))
        if found and found.is_file():
            _take_list(layout, found, path)
        elif folder := found or _resolve(
            entry.replace("images", "labels"), path, index.get("path")
        ):
            layout.roots.append(folder)
            labels = existing([_swapped(folder, "images", "labels"), folder])[0]
            layout.labels |= _labels_in(labels, folder.absolute())
        elif len(chosen) == 1:
            raise ValueError(f"{path} names {entry}, which does not exist. Correct it.")
    return layout


def _take_list(layout: YoloLayout, listing: Path, index: Path) -> None:
    """Add the images that a text file lists, one per line."""
    layout.files.append(listing)
    layout.unlabelled = layout.unlabelled or []

    @functools.cache
    def look_in(stated: Path) -> tuple[Path, dict[str, Path]]:
        folder = _resolve(str(stated), listing, index.parent.absolute()) or listing.parent
        labels = existing([_swapped(folder, "images", "labels"), folder])[0]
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


def _take_names(layout: YoloLayout, path: Path, index: dict[str, Any]) -> None:
    layout.has_poses, names = "kpt_shape" in index, index.get("names")
    layout.files.append(path)
    if names and isinstance(names, str):
        if (file := _resolve(names, path, None)) is None or not file.is_file():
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


def _resolve(entry: str, file: Path, root: Any) -> Path | None:
    """Find a path that a file names. It may start with folders of the machine it was made on."""
    stated = Path(entry.replace("\\", "/"))
    bases = [file.parent / root, file.parent] if isinstance(root, str | Path) else [file.parent]
    tails = [Path(*stated.parts[start:]) for start in range(min(len(stated.parts), 30) or 1)]
    if stated.parts[:1] == ("..",):  # Roboflow's `../train` means the one beside the file.
        tails.insert(0, Path(*stated.parts[1:]))
    tails = [tail for tail in tails if tail.name or not tail.anchor]  # Never search a whole disk.
    return next(iter(existing(base / tail for tail in tails for base in bases)), None)


def _swapped(folder: Path, old: str, new: str) -> Path | None:
    """Replace the last folder of a name in a path, if the result exists."""
    for start in (folder, folder.absolute()):
        for parent in (start, *start.parents):
            if parent.name.lower() == old:
                twin = child(parent.parent, new)
                return twin and twin / start.relative_to(parent)
    return None


_SLACK = 0.01  # How far a share may lie outside 0 to 1.


def read_yolo(request: Request) -> ParsedLabels:
    layout = find_layout(request)
    reading = ParsedLabels(layout.roots, layout.files, assumed=layout.assumed)
    reading.file_per_image = layout.unlabelled is None
    names = layout.names
    if names is None and request.classes is not None:
        given = request.classes
        names = dict(given) if isinstance(given, Mapping) else dict(enumerate(given))
    for path, image in layout.labels.items():
        sheet = ImageAnnotations([image], str(path))
        reading.files.append(path)
        try:
            for where, words in read_rows(path):
                if mark := _mark(words, where, names, layout.has_poses, reading):
                    sheet.marks.append(mark)
        except LimitError:
            raise
        except ValueError as error:
            reading.skipped.add("unreadable label files", error)
            continue
        reading.sheets.append(sheet)
    reading.sheets += [ImageAnnotations([image], image) for image in layout.unlabelled or ()]
    marks = [mark for sheet in reading.sheets for mark in sheet.marks]
    if names is None:
        names = {key: str(key) for key in sorted({int(mark.name) for mark in marks})}
        reading.assumed.add("classes have no name, and are called by number", "", len(names))
    reading.class_names = list(dict.fromkeys(names[key] for key in sorted(names)))
    outlined = [mark for mark in marks if mark.outline]
    if len({len(mark.outline) for mark in outlined}) == 1 and all(map(_may_be_pose, outlined)):
        cause = "rows were read as polygons, but may be poses; then give data.yaml a `kpt_shape`"
        reading.assumed.add(cause, outlined[0].where, len(outlined))
    return reading


def _mark(
    words: list[str],
    where: str,
    names: Mapping[int, str] | None,
    poses: bool,
    reading: ParsedLabels,
) -> Annotation | None:
    index, *values = (number(word.replace(",", ".")) for word in words)
    if not is_yolo_row(words[:5]) or not index.is_integer() or index < 0:
        reading.skipped.add("rows that are not a class number and four more numbers", where)
        return None
    if names is not None and int(index) not in names:
        reading.skipped.add("rows whose class number has no name", where)
        return None
    mark = Annotation(str(int(index)) if names is None else names[int(index)], None, where, True)
    flags = values[6::3] if len(values) % 3 == 1 else []  # A pose's points may say if they show.
    if len(values) < 6 or poses or (2 in flags and set(flags) <= {0, 1, 2}):
        x, y, width, height = shares = values[:4]
        mark.box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        is_score = len(values) == 5 and values[4] <= 1 and not words[5].isdecimal()
        mark.scores = values[4] if is_score else None
    else:
        mark.outline = shares = values[: len(values) // 2 * 2]
        mark.box = (*np.min(points := np.reshape(shares, (-1, 2)), axis=0), *points.max(axis=0))
    if min(shares) < -_SLACK or max(shares) > 1 + _SLACK:
        reading.skipped.add("rows with values outside 0 to 1, perhaps in pixels", where)
        return None
    return mark


def _may_be_pose(mark: Annotation) -> bool:
    """Tell whether a polygon's first two points, as a box's centre and size, hold the others."""
    centre, sides, *points = np.reshape(mark.outline, (-1, 2))
    return all(not p.any() or (np.abs(p - centre) <= sides / 2 + _SLACK).all() for p in points)
