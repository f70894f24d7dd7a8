"""Reading labelme: one JSON file per image, with its rectangles, polygons, circles and masks."""

import base64
import functools
import io
import math
from typing import Any

from comp_keras.core.aliases import Array
from comp_keras.data.formats.annotations import (
    MAX_EXPORT_BYTES,
    Annotation,
    ImageAnnotations,
    ParsedLabels,
    Request,
    as_number,
    read_json,
)
from comp_keras.data.formats.fields import as_size, set_attributes
from comp_keras.data.formats.layouts import LabelFolder
from comp_keras.data.formats.shapes import (
    Patch,
    Point,
    bounds,
    ellipse,
    join_groups,
    patch_annotation,
    polygon_annotation,
)
from comp_keras.data.images import read_mask

# labelme's own scripts give these two labels a meaning.
_BACKGROUND, _IGNORED = "_background_", "__ignore__"
# The shapes that only give a box. X-AnyLabeling calls a turned rectangle a `rotation`.
_RECTANGLES = ("rectangle", "oriented_rectangle", "rotation")


def read_labelme(request: Request) -> ParsedLabels:
    folder = LabelFolder(request, ".json")
    parsed = folder.parsed
    for path in parsed.files:
        with parsed.skipping("unreadable label files"):
            content = read_json(path, MAX_EXPORT_BYTES)
            if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
                parsed.skipped.add("JSON files without labelme's `shapes`", path)
                continue
            names = folder.names(path, str(content.get("imagePath") or ""))
            size = as_size(content.get("imageHeight"), content.get("imageWidth"))
            annotations = _objects(content["shapes"], str(path), parsed)
            parsed.images.append(ImageAnnotations(names, str(path), annotations, size))
            if content.get("imageData"):
                parsed.images[-1].embedded_in = path
    return parsed


def _objects(shapes: list[Any], path: str, parsed: ParsedLabels) -> list[Annotation]:
    grouped = []
    for position, shape in enumerate(shapes, start=1):
        where = f"{path} shape {position}"
        if not isinstance(shape, dict) or not (points := _points(shape.get("points"))):
            parsed.skipped.add("shapes without a list of `points`", where)
        elif not (annotation := _annotation(shape, points, where)):
            parsed.skipped.add("shapes without an area, such as points and lines", where)
        elif annotation.name != _BACKGROUND:
            annotation.ignored = annotation.name == _IGNORED
            # X-AnyLabeling adds `attributes`, and writes `difficult` and `score` into the shape.
            own = {key: value for key, value in shape.items() if value is not None}
            set_attributes(annotation, own, shape.get("flags"), shape.get("attributes"))
            grouped.append((str(own["group_id"]) if "group_id" in own else None, annotation))
    return join_groups(grouped)


def _points(stated: Any) -> list[Point]:
    if isinstance(stated, list) and all(isinstance(p, list) and len(p) == 2 for p in stated):
        return [(as_number(x), as_number(y)) for x, y in stated]
    return []


def _annotation(shape: dict[str, Any], points: list[Point], where: str) -> Annotation | None:
    name = "" if shape.get("label") is None else str(shape["label"])
    kind = shape.get("shape_type") or "polygon"  # The oldest files have only polygons.
    if kind in _RECTANGLES:  # The corners come in the order in which they were drawn.
        return Annotation(name, bounds(points), where)
    if kind == "polygon":
        return polygon_annotation(name, points, where)
    if kind == "circle" and len(points) == 2:  # These are the centre and a point on the circle.
        return polygon_annotation(name, ellipse(points[0], [math.dist(*points)] * 2), where)
    if kind == "mask":  # The points lie in the first and the last pixel of a PNG image.
        left, top, right, bottom = (edge // 1 for edge in bounds(points))
        decode = functools.partial(_decode_mask, str(shape.get("mask")))
        return patch_annotation(name, Patch((left, top, right + 1, bottom + 1), decode), where)
    return None


def _decode_mask(text: str) -> Array:
    return read_mask(io.BytesIO(base64.b64decode(text)))
