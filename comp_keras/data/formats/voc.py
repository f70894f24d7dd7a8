"""PASCAL VOC's XML: one file per image, in `Annotations/` or beside the image."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from comp_keras.data.formats.annotations import (
    Annotation,
    ImageAnnotations,
    LimitError,
    ParsedLabels,
    Request,
    flag,
    number,
    read_rows,
    read_xml,
)
from comp_keras.data.formats.finding import child, existing, label_files
from comp_keras.data.formats.splits import HELD_OUT


def read_voc(request: Request) -> ParsedLabels:
    source = child(request.path, "annotations") or request.path
    folder = source if source.is_dir() else source.parent
    above = folder.absolute().parent if source == request.path else request.path
    roots = [folder]
    if folder.absolute().name.lower() in ("annotations", "labels", "xml", "xmls"):
        roots = existing([child(above, "jpegimages", "images") or above, folder])
    reading = ParsedLabels(roots, _in_split(label_files(source, ".xml"), above, request.split))
    for path in reading.files:
        try:
            root = read_xml(path)
        except LimitError:
            raise
        except ValueError as error:
            reading.skipped.add("unreadable label files", error)
            continue
        if root.tag == "annotation":
            reading.sheets.append(_sheet(root, path, folder))
        else:
            reading.skipped.add("XML files that are no VOC <annotation>", path)
    return reading


def _in_split(files: list[Path], folder: Path, split: str | None) -> list[Path]:
    listing = split and folder / "ImageSets" / "Main" / f"{split}.txt"
    if not listing or (split in (HELD_OUT, None) or not listing.parent.is_dir()):
        return files
    stems = {words[0] for _, words in read_rows(listing)}
    return [path for path in files if path.stem in stems]


def _sheet(root: Element, path: Path, folder: Path) -> ImageAnnotations:
    # The file's own name comes first, since `filename` stays as it was when files are renamed.
    names = [str(path.relative_to(folder).with_suffix("")), root.findtext("filename") or ""]
    sheet = ImageAnnotations([name for name in names if name.strip()], str(path))
    height, width = (number(root.findtext(f"size/{side}")) for side in ("height", "width"))
    if 1 <= height < math.inf and 1 <= width < math.inf:
        sheet.size = (int(height), int(width))
    for place, entry in enumerate(root.findall("object"), start=1):  # Not a person's `part`s.
        left, top, right, bottom = (
            number(entry.findtext(f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax")
        )
        box = (left - 1, top - 1, right, bottom)
        mark = Annotation(entry.findtext("name") or "", box, f"{path} object {place}")
        mark.truncated = flag(entry.findtext("truncated"))
        mark.difficult = flag(entry.findtext("difficult"))
        mark.occluded = None if entry.find("occluded") is None else flag(entry.findtext("occluded"))
        sheet.marks.append(mark)
    return sheet
