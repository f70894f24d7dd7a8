"""Telling the format of labels, and which files in a folder hold them."""

import itertools
import re
import string
from pathlib import Path

from comp_keras.data.formats.annotations import (
    MAX_DATASET_BYTES,
    read_text,
)
from comp_keras.data.formats.finding import IMAGE_FOLDERS
from comp_keras.data.formats.kitti import is_kitti_row
from comp_keras.data.formats.layouts import LABEL_FOLDERS, child, images_in
from comp_keras.data.formats.mot import GROUND_TRUTH, is_mot_row
from comp_keras.data.formats.splits import SplitResolver, split_in_folders, split_kind
from comp_keras.data.formats.tables import find_columns
from comp_keras.data.formats.yolo_layout import is_yolo_row
from comp_keras.data.images import IMAGE_SUFFIXES, subfolders, walk_files

_FORMAT_BY_SUFFIX = {
    **{".json": "coco", ".xml": "voc", ".csv": "csv", ".tsv": "csv"},
    **dict.fromkeys((".yaml", ".yml", ".data"), "yolo"),
}
_FOLDER_FORMATS = ("voc", "yolo", "kitti", "labelme", "mot")  # Their readers take a folder.
# People convert these formats for training, and keep the originals beside the result.
_CONVERTED_FORMATS = ("labelme", "mot")
# COCO's own folder has files for other tasks beside those with instances.
_OTHER_COCO_TASKS = ("captions", "image_info", "person_keypoints", "panoptic", "stuff", "labels")
_VOC_ROOT = re.compile(rb"<(\w+:)?annotation[\s>/]")
_CVAT_ROOT = re.compile(rb"<annotations\b[^>]*>\s*<(version|meta|image|track)\b")
# To stay quick, detection samples this many files of a kind, and this many bytes from the start of
# a file. Both are set by hand.
_FILES_SAMPLED = 200
_BYTES_SAMPLED = 1 << 16

Source = tuple[str, Path]  # A format, and the file or folder that its reader takes.


def choose_source(path: Path, format: str | None, splits: SplitResolver) -> Source:
    """Return the one set of labels at a path. If there are several, the error lists them."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Give a label file, or a folder of them.")
    if path.is_file():
        if format := format or _file_format(path):
            return format, path
        raise ValueError(f"Cannot tell the format of {path}. Pass `format` (--format).")
    found = _sources_in(path, format)
    has_own_file = any(source != path and source.parent == path for _, source in found)
    if not has_own_file and (folder := _split_folder(path, format, splits)):
        return choose_source(folder, format, splits)
    found = _sources_of_split(_without_originals(found, splits), path, splits)
    if len(found) == 1:
        return found[0]
    if found:
        listed = "; ".join(f"{name} in {source}" for name, source in found[:10])
        raise ValueError(
            f"{path} holds several sets of labels: {listed}. Give the path of one, or pass "
            "`format` (--format)."
        )
    if format and format in _FOLDER_FORMATS:
        return format, path
    raise ValueError(
        f"Found no {format + ' ' if format else ''}labels in {path}. Give a COCO, CVAT or CSV "
        "file, a data.yaml, or a folder of VOC, YOLO, KITTI, labelme or MOT files."
    )


def holds_boxes(path: Path) -> bool:
    """Tell whether a path holds labels with boxes, as opposed to one folder of images per class.

    Class folders win if the path could be both, because they may contain stray label files.
    """
    if not path.is_dir():
        return path.is_file() or path.suffix.lower() in _FORMAT_BY_SUFFIX
    folders = subfolders(path)
    kinds = {folder: split_kind(folder.name.rstrip(string.digits)) for folder in folders}
    named = [folder for folder, kind in kinds.items() if kind]
    # One folder `train` is a class, unless it has labels of its own and just one other beside it.
    has_splits = len(named) > 1 or any(
        kinds[folder] != "train" or (len(folders) == 2 and _sources_in(folder)) for folder in named
    )
    has_splits |= len({split_in_folders(Path(folder.name)) for folder in folders} - {None}) > 1
    could_be_classes = len(folders) > 1 and not has_splits and all(map(_could_be_class, folders))
    return not could_be_classes and bool(_sources_in(path))


def _could_be_class(folder: Path) -> bool:
    if folder.name.lower() in (*IMAGE_FOLDERS, "img1"):
        return False
    if child(folder, *LABEL_FOLDERS, "gt") and not images_in(folder):
        return False  # It is a data set of its own, as each year in `VOCdevkit` is.
    return any(file.suffix.lower() in IMAGE_SUFFIXES for file in walk_files(folder))


def _file_format(path: Path) -> str | None:
    by_suffix = _FORMAT_BY_SUFFIX.get(path.suffix.lower())
    if by_suffix in ("voc", None) and _CVAT_ROOT.search(_start(path)):
        return "cvat"
    if by_suffix == "coco":
        return _json_format(path) or "coco"
    return by_suffix or _text_format(path) or _json_format(path)


def _split_folder(folder: Path, format: str | None, splits: SplitResolver) -> Path | None:
    """Return the subfolder with the labels of the wanted split, if each split has one."""
    folders = subfolders(folder)
    if not any(splits.name_of(path.name) for path in folders):
        return None
    formats = {path: {name for name, _ in _sources_in(path, format)} for path in folders}
    own = set().union(*(formats[path] for path in folders if splits.name_of(path.name)))
    if own == {"kitti"} and child(folder, "imagesets"):
        return None  # Its lists divide the folder `training`.
    split_of = {path: splits.name_of(path.name) for path in folders if formats[path] & own}
    kinds = [split_kind(name) for name in split_of.values() if name]
    others = [path for path, name in split_of.items() if not name]
    # The reader must start above the folders if one split is spread over several, if others have a
    # split in a longer name, or if the only one may be a class.
    if len(set(kinds)) < len(kinds) or any(split_in_folders(Path(p.name)) for p in others):
        return None
    if len(kinds) == 1 and others and split_of.get(folder / str(splits.named)) is None:
        return None
    return next(iter(splits.choose_among(split_of, folder, can_join=False)), None)


def _without_originals(found: list[Source], splits: SplitResolver) -> list[Source]:
    kept = [source for source in found if source[0] not in _CONVERTED_FORMATS] or found
    for format, _ in set(found) - set(kept):
        splits.assumed[f"set of {format} labels was passed over; `format` chooses"] = 1
    return kept


def _sources_of_split(found: list[Source], folder: Path, splits: SplitResolver) -> list[Source]:
    """Keep the label files of the wanted split, if their names or their folders show splits."""
    split_of = {
        path: None
        if path == folder or (format == "yolo" and len(found) == 1)  # The reader finds the splits.
        else splits.name_in_file(path) or split_in_folders(path.parent.relative_to(folder))
        for format, path in found
    }
    kept = splits.choose_among(split_of, folder, can_join=False)
    return [source for source in found if source[1] in kept]


def _sources_in(folder: Path, format: str | None = None) -> list[Source]:
    """List the sets of labels in and below a folder, of one format or of any."""
    by_suffix: dict[str, list[Path]] = {suffix: [] for suffix in (*_FORMAT_BY_SUFFIX, ".txt")}
    for file in walk_files(folder):
        by_suffix.get(file.suffix.lower(), []).append(file)
    indexes = [f for suffix in (".yaml", ".yml", ".data") for f in by_suffix[suffix]]
    found = [
        ("yolo", f) for f in indexes if f.parent == folder and re.search(b"train|val", _start(f))
    ]
    texts = by_suffix[".txt"][:: 1 + len(by_suffix[".txt"]) // _FILES_SAMPLED]
    text_formats = (name for name in map(_text_format, texts) if name in ("kitti", "yolo"))
    if not found and (text_format := next(text_formats, None)):
        found.append((text_format, folder))
    # MOT's other files hold a detector's boxes, which must not pass for labels.
    if any(f.name.lower() == GROUND_TRUTH and _text_format(f) == "mot" for f in by_suffix[".txt"]):
        found.append(("mot", folder))
    xml = {file: _start(file) for file in by_suffix[".xml"][:_FILES_SAMPLED]}
    if any(map(_VOC_ROOT.search, xml.values())):
        found.append(("voc", folder))
    found += [("cvat", file) for file, start in xml.items() if _CVAT_ROOT.search(start)]
    json_formats = {file: _json_format(file) for file in by_suffix[".json"]}
    if "labelme" in json_formats.values():
        found.append(("labelme", folder))
    coco = [file for file, name in json_formats.items() if name == "coco"]
    has_instances = {file.parent for file in coco if file.name.lower().startswith("instances")}
    found += [
        ("coco", file)
        for file in coco
        if file.parent not in has_instances or not file.name.lower().startswith(_OTHER_COCO_TASKS)
    ]
    found += [("csv", f) for f in by_suffix[".csv"] + by_suffix[".tsv"] if _has_boxes(f)]
    return [source for source in found if format in (None, source[0])]


def _start(file: Path) -> bytes:
    """Return the start of a file in lower case, such that words are found even in UTF-16."""
    if not file.is_file():  # It is a broken link, or a pipe that would never answer.
        return b""
    with file.open("rb") as stream:
        return stream.read(_BYTES_SAMPLED).replace(b"\0", b"").lower()


def _json_format(file: Path) -> str | None:
    """Tell COCO and labelme by their keys from other JSON, such as credits or lists of classes."""
    start = _start(file)
    keys = set(re.findall(rb'"(\w{1,20})"\s*:', start))
    sections = keys & {b"images", b"annotations", b"categories"}
    is_whole = start.rstrip().endswith((b"}", b"]")) and file.stat().st_size <= _BYTES_SAMPLED
    is_results = b"image_id" in keys and bool(keys & {b"bbox", b"segmentation"})
    if is_results or len(sections) >= (3 if is_whole else 1):
        return "coco"
    # Some files start with the copy of their image, which fills the sample.
    return "labelme" if b"shapes" in keys or (b"imagedata" in keys and not is_whole) else None


def _has_boxes(table: Path) -> bool:
    try:
        return find_columns(read_text(table, MAX_DATASET_BYTES), table) is not None
    except ValueError:
        # If the file looks like labels, its reader will report the error.
        return b"xmin" in _start(table)


def _text_format(file: Path) -> str | None:
    """Tell the format of a text file by its first rows."""
    lines = map(str.strip, _start(file).decode("utf-8-sig", "ignore").splitlines())
    rows = list(itertools.islice((line for line in lines if line and line[0] != "#"), 5))
    if any(is_mot_row(row, file) for row in rows):
        return "mot"
    if any(is_kitti_row(row.split()) for row in rows):
        return "kitti"
    return "yolo" if any(is_yolo_row(row.split()) for row in rows) else None
