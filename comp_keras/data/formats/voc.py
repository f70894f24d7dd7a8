"""Reading PASCAL VOC: one XML file per image, in `Annotations/` or beside the images."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from comp_keras.data.formats.annotations import (
    Annotation,
    ImageAnnotations,
    ParsedLabels,
    Request,
    as_number,
    is_fractional_box,
    read_xml,
)
from comp_keras.data.formats.fields import as_size, set_attributes
from comp_keras.data.formats.layouts import LabelFolder
from comp_keras.data.formats.shapes import turned_box


def read_voc(request: Request) -> ParsedLabels:
    folder = LabelFolder(request, ".xml")
    parsed = folder.parsed
    for path in parsed.files:
        with parsed.skipping("unreadable label files"):
            root = read_xml(path)
            if root.tag != "annotation":
                parsed.skipped.add("XML files that are no VOC <annotation>", path)
                continue
            # The <part> elements within an object, such as a hand, are not objects themselves.
            annotations = [
                _annotation(entry, f"{path} object {position}")
                for position, entry in enumerate(root.findall("object"), start=1)
            ]
            names = folder.names(path, root.findtext("filename") or "")
            size = as_size(root.findtext("size/height"), root.findtext("size/width"))
            parsed.images.append(ImageAnnotations(names, str(path), annotations, size))
    return parsed


def _annotation(entry: Element, where: str) -> Annotation:
    # CVAT keeps a box's angle and the attributes that a user has defined in a list of their own.
    attributes = {
        attribute.findtext("name", ""): attribute.findtext("value", "")
        for attribute in entry.findall("attributes/attribute")
    }
    box = turned_box(_box(entry), as_number(attributes.get("rotation") or 0))
    name = entry.findtext("name", "")
    annotation = Annotation(name, box, where, truncated=False, difficult=False)
    set_attributes(annotation, {field.tag: field.text or "" for field in entry}, attributes)
    return annotation


def _box(entry: Element) -> Sequence[float]:
    if (turned := entry.find("robndbox")) is not None:  # roLabelImg gives the angle in radians.
        x, y, width, height, angle = _numbers(turned, "cx", "cy", "w", "h", "angle")
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return turned_box(box, math.degrees(angle))
    if (corners := entry.find("bndbox")) is None:
        return (math.nan,) * 4
    left, top, right, bottom = edges = _numbers(corners, "xmin", "ymin", "xmax", "ymax")
    # VOC counts pixels from 1, and includes the last one. Values from 0 to 1 count no pixels.
    return edges if is_fractional_box(edges) else (left - 1, top - 1, right, bottom)


def _numbers(element: Element, *tags: str) -> list[float]:
    return [as_number(element.findtext(tag)) for tag in tags]
