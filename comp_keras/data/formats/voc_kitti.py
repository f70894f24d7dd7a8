"""Reading PASCAL VOC and KITTI. Both are folders of label files that are named after the images."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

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
from comp_keras.data.formats.splits import HELD_OUT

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
    parsed = ParsedLabels(roots, _in_split(label_files(source, ".xml"), above, request.split))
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


def _in_split(files: list[Path], folder: Path, split: str | None) -> list[Path]:
    listing = split and folder / "ImageSets" / "Main" / f"{split}.txt"
    if not listing or (split in (HELD_OUT, None) or not listing.parent.is_dir()):
        return files
    stems = {words[0] for _, words in read_rows(listing)}
    return [path for path in files if path.stem in stems]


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
    source = child(base, *_KITTI_LABEL_FOLDERS) or base
    folder = source if source.is_dir() else source.parent
    above = folder.absolute().parent if source == base else base
    images = child(above, "image_2", "image_02", "images")
    parsed = ParsedLabels(existing([images, folder]), label_files(source, ".txt"))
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
