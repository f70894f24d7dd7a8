"""Reading PASCAL VOC and KITTI. Both are folders of label files that are named after the images."""

import math
from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from comp_keras.core.class_names import canonical_name
from comp_keras.data.formats.annotations import (
    Annotation,
    ImageAnnotations,
    LimitError,
    ParsedLabels,
    Request,
    as_flag,
    as_number,
    read_rows,
    read_xml,
)
from comp_keras.data.formats.finding import child, existing, label_files
from comp_keras.data.formats.splits import HELD_OUT, split_kind

_KITTI_LABEL_FOLDERS = ("label_2", "label_02", "labels")
_KITTI_COLUMNS = 15  # A detector's results have the score as one more column.
_UNKNOWN_OCCLUSION = 3  # KITTI's value for "unknown".


def read_voc(request: Request) -> ParsedLabels:
    """Read one XML file per image, from `Annotations/` or from beside the images."""
    source = child(request.path, "annotations") or request.path
    folder = source if source.is_dir() else source.parent
    above = folder.absolute().parent if source == request.path else request.path
    roots = [folder]
    if folder.absolute().name.lower() in ("annotations", "labels", "xml", "xmls"):
        roots = existing([child(above, "jpegimages", "images") or above, folder])
    parsed, splits = ParsedLabels(roots, label_files(source, ".xml")), request.splits
    # The lists do not apply to a single file, unless the user names one of them.
    uses_lists = source.is_dir() or splits.wanted not in (None, HELD_OUT)
    lists = _image_sets(parsed, folder, above, splits.wanted) if uses_lists else {}
    if not lists:
        parsed.files = splits.choose_files(parsed.files, folder)
    elif not splits.reads_all(lists):
        listed = set().union(*(lists[name] for name in splits.choose(lists, request.path)))
        parsed.files = [file for file in parsed.files if file in listed]
    for path in parsed.files:
        try:
            root = read_xml(path)
        except LimitError:
            raise
        except ValueError as error:
            parsed.skipped.add("unreadable label files", error)
            continue
        if root.tag == "annotation":
            parsed.images.append(_voc_image(root, path, folder))
        else:
            parsed.skipped.add("XML files that are no VOC <annotation>", path)
    return parsed


def _image_sets(
    parsed: ParsedLabels, folder: Path, above: Path, wanted: str | None
) -> dict[str, set[Path]]:
    """Return the XML files of each split that has a list in `ImageSets/Main`.

    VOC also has a list for each class, which counts only if it is the `wanted` one. A list that
    names none of the files is left out.
    """
    # The folder may hold several data sets with their own lists, as `VOCdevkit` does.
    files_by_root = defaultdict(list, {above: list(parsed.files), folder: list(parsed.files)})
    for file in parsed.files:
        for parent in file.relative_to(folder).parents:
            if parent.name.lower() == "annotations":
                files_by_root[folder / parent.parent].append(file)
    lists: dict[str, set[Path]] = defaultdict(set)
    for root, files in files_by_root.items():
        main = (image_sets := child(root, "imagesets")) and child(image_sets, "main")
        for listing in label_files(main, ".txt") if main else ():
            name = listing.stem.lower()
            if split_kind(name) or name == (wanted or "").lower():
                try:
                    lists[name] |= _listed_files(listing, files, folder)
                except LimitError:
                    raise
                except ValueError as error:
                    parsed.skipped.add("unreadable lists of images", error)
    return {name: files for name, files in lists.items() if files}


def _listed_files(listing: Path, files: list[Path], folder: Path) -> set[Path]:
    """Return the XML files that a list names. It may give their images' paths instead."""
    by_name = defaultdict(list)
    for file in files:
        for name in {file.stem, file.relative_to(folder).with_suffix("").as_posix()}:
            by_name[canonical_name(name)].append(file)
    listed: set[Path] = set()
    for _, words in read_rows(listing):
        line = Path(" ".join(words).replace("\\", "/"))
        names = map(canonical_name, (line.as_posix(), words[0], line.name, line.stem))
        listed.update(next((by_name[name] for name in names if name in by_name), ()))
    return listed


def _voc_image(root: Element, path: Path, folder: Path) -> ImageAnnotations:
    # The XML file's own name is tried first, because `filename` goes stale when files are renamed.
    names = [str(path.relative_to(folder).with_suffix("")), root.findtext("filename") or ""]
    image = ImageAnnotations([name for name in names if name.strip()], str(path))
    height, width = (as_number(root.findtext(f"size/{side}")) for side in ("height", "width"))
    if 1 <= height < math.inf and 1 <= width < math.inf:
        image.size = (int(height), int(width))
    # Only <object> elements are read, and not the <part> elements within them, such as a hand.
    for position, entry in enumerate(root.findall("object"), start=1):
        left, top, right, bottom = (
            as_number(entry.findtext(f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax")
        )
        box = (left - 1, top - 1, right, bottom)  # VOC counts from 1, and includes the last pixel.
        annotation = Annotation(entry.findtext("name") or "", box, f"{path} object {position}")
        annotation.truncated = as_flag(entry.findtext("truncated"))
        annotation.difficult = as_flag(entry.findtext("difficult"))
        if entry.find("occluded") is not None:
            annotation.occluded = as_flag(entry.findtext("occluded"))
        image.annotations.append(annotation)
    return image


def read_kitti(request: Request) -> ParsedLabels:
    """Read `label_2/` beside `image_2/`, or the tracking set, which has a file per sequence."""
    base = child(request.path, "training") or request.path
    if base != request.path:
        request.splits.choose([base.name], request.path)
    source = child(base, *_KITTI_LABEL_FOLDERS) or base
    folder = source if source.is_dir() else source.parent
    above = folder.absolute().parent if source == base else base
    images = child(above, "image_2", "image_02", "images")
    files = request.splits.choose_files(label_files(source, ".txt"), folder)
    parsed = ParsedLabels(existing([images, folder]), files)
    for path in parsed.files:
        stem = str(path.relative_to(folder).with_suffix(""))
        try:
            parsed.images += _kitti_images(path, stem, parsed)
        except LimitError:
            raise
        except ValueError as error:
            parsed.skipped.add("unreadable label files", error)
    return parsed


def is_kitti_row(words: list[str]) -> bool:
    own = words[2:] if _is_tracking(words) else words
    if len(own) < _KITTI_COLUMNS:
        return False
    return math.isnan(as_number(own[0])) and math.isfinite(as_number(own[4]))


def _is_tracking(words: list[str]) -> bool:
    """Tell whether a row starts with a frame number and a track id, as in the tracking set."""
    is_long = len(words) >= _KITTI_COLUMNS + 2
    return is_long and words[0].isdecimal() and math.isnan(as_number(words[2]))


def _kitti_images(path: Path, stem: str, parsed: ParsedLabels) -> list[ImageAnnotations]:
    images: dict[str, ImageAnnotations] = {}
    for where, words in read_rows(path):
        name = stem
        if _is_tracking(words):
            name, words = f"{stem}/{words[0].zfill(6)}", words[2:]
        if len(words) not in (_KITTI_COLUMNS, _KITTI_COLUMNS + 1):
            parsed.skipped.add(f"rows without KITTI's {_KITTI_COLUMNS} columns", where)
            continue
        truncated, occlusion, _, *box = map(as_number, words[1:8])
        annotation = Annotation(words[0], box, where, ignored=words[0].lower() == "dontcare")
        annotation.truncated = min(truncated, 1.0) if truncated > 0 else 0.0
        annotation.occluded = int(occlusion) if occlusion in (0, 1, 2) else _UNKNOWN_OCCLUSION
        annotation.scores = as_number(words[-1]) if len(words) > _KITTI_COLUMNS else None
        images.setdefault(name, ImageAnnotations([name], str(path))).annotations.append(annotation)
    return list(images.values()) or [ImageAnnotations([stem], str(path))]
