"""Where a YOLO data set keeps its class names, images and label files."""

import dataclasses
from pathlib import Path
from typing import Any

from comp_keras.core.photos import Tally
from comp_keras.data.boxes.sheets import Request
from comp_keras.data.boxes.splits import choose_split
from comp_keras.data.finding import ImageFinder, child, existing, label_files
from comp_keras.data.label_files import read_text, read_yaml

YAML_SUFFIXES = (".yaml", ".yml")
_NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels", "classes.names")
_NOT_LABELS = ("classes", "readme", "license", "train", "val", "valid", "test", "notes")


@dataclasses.dataclass
class Layout:
    """Either the `labels` lead to the images, or the `listed` images to their labels."""

    names: dict[int, str] | None = None
    has_poses: bool = False
    roots: list[Path] = dataclasses.field(default_factory=list)
    listed: list[Path] = dataclasses.field(default_factory=list)
    labels: list[tuple[Path, str]] | None = None  # Each file, with the name of its image.
    files: list[Path] = dataclasses.field(default_factory=list)  # The others that were read.
    assumed: Tally = dataclasses.field(default_factory=Tally)


def find_layout(request: Request) -> Layout:
    path = request.path
    if path.suffix.lower() in (*YAML_SUFFIXES, ".data") and path.is_file():
        return _from_index(path, request)
    source = child(path, "labels") or path
    folder = source if source.is_dir() else source.parent
    layout = Layout(roots=existing([_swapped(folder, "labels", "images"), folder]))
    layout.labels = [
        (file, str(file.relative_to(folder).with_suffix("")))
        for file in label_files(source, ".txt")
        if file.name.lower().partition(".")[0] not in _NOT_LABELS or file == path
    ]
    nearby = [folder.absolute(), *folder.absolute().parents][:3]
    for place in nearby:
        if index := child(place, "data.yaml", "dataset.yaml", "data.yml"):
            _take_names(layout, index, _read_index(index))
        elif names := child(place, *_NAME_FILES):
            _take_names(layout, names, {"names": names.name})
        if layout.files:
            break
    return layout


def label_path(image: Path) -> Path:
    """Return an image's label file: under `labels` in place of `images`, or else beside it."""
    folders = existing([_swapped(image.parent, "images", "labels"), image.parent])
    files = [folder / f"{image.stem}{suffix}" for folder in folders for suffix in (".txt", ".TXT")]
    return next(iter(existing(files)), image.with_suffix(".txt"))


def _from_index(path: Path, request: Request) -> Layout:
    index, layout = _read_index(path), Layout()
    _take_names(layout, path, index)
    parts = {key: index[key] for key in ("train", "val", "valid", "test") if index.get(key)}
    if not parts:
        raise ValueError(f"{path} names no `train`, `val` or `test` images. Add one of them.")
    chosen = list(parts)
    if request.split or not request.images:  # Images that are given may belong to any part.
        distinct = len({str(value) for value in parts.values()}) > 1
        chosen = [choose_split(chosen, request.split, path, layout.assumed if distinct else None)]
    for entry in (e for key in chosen for e in _as_list(parts[key], key, path)):
        found = _resolve(entry, path, index.get("path"))
        if found is None and len(chosen) == 1:
            raise FileNotFoundError(f"{path} names {entry}, which does not exist. Correct it.")
        if found and found.is_dir():
            layout.roots.append(found)
        elif found:
            lines = [line.strip() for line in read_text(found).split("\n") if line.strip()]
            layout.listed += [_resolve(x, found, path.parent.absolute()) or Path(x) for x in lines]
            layout.files.append(found)
    layout.listed += ImageFinder(layout.roots).files
    layout.roots = layout.roots or [path.parent]
    return layout


def _read_index(path: Path) -> dict[str, Any]:
    """Read `data.yaml`, or Darknet's `obj.data`."""
    if path.suffix.lower() == ".data":
        pairs = (line.partition("=") for line in read_text(path).split("\n"))
        return {key.strip().lower(): value.strip() for key, _, value in pairs}
    if not isinstance(content := read_yaml(path), dict):
        raise ValueError(f"{path} is not a YOLO data file, which has `names` and `train`.")
    return {str(key).lower(): value for key, value in content.items()}


def _take_names(layout: Layout, path: Path, index: dict[str, Any]) -> None:
    layout.has_poses, names = "kpt_shape" in index, index.get("names")
    layout.files.append(path)
    if names and isinstance(names, str):
        if (file := _resolve(names, path, None)) is None:
            raise FileNotFoundError(f"{path} names {names}, which does not exist. Correct it.")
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
    return next(iter(existing(base / tail for tail in tails for base in bases)), None)


def _swapped(folder: Path, old: str, new: str) -> Path | None:
    """Replace the last folder of a name in a path, if the result exists."""
    for start in (folder, folder.absolute()):
        for parent in (start, *start.parents):
            if parent.name.lower() == old:
                twin = child(parent.parent, new)
                return twin and twin / start.relative_to(parent)
    return None
