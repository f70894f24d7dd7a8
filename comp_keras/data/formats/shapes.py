"""The shapes that labelling tools draw, as annotations: turned boxes, ellipses and masks."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from comp_keras.core.aliases import Array
from comp_keras.data.formats.annotations import Annotation

Point = Sequence[float]

_ELLIPSE_CORNERS = 64  # An ellipse becomes a polygon with this many corners. Set by hand.


class Patch(NamedTuple):
    """A painted mask that spans one box of its image. It is decoded only when it is checked."""

    box: Sequence[float]
    decode: Callable[[], Array]


class Pieces(NamedTuple):
    """A mask that is the union of polygons, each as a flat list of x and y, and of patches."""

    polygons: list[list[float]]
    patches: list[Patch]


def bounds(points: Sequence[Point]) -> tuple[float, ...]:
    """Return the smallest box that holds the points. It is all NaN if one is not a number."""
    if not points or not all(math.isfinite(value) for point in points for value in point):
        return (math.nan,) * 4
    x, y = zip(*points, strict=True)
    return min(x), min(y), max(x), max(y)


def turned_box(box: Sequence[float], degrees: float) -> Sequence[float]:
    """Return the bounds of a box that is turned about its centre.

    >>> np.round(turned_box((60, 40, 140, 60), 90)).tolist()
    [90.0, 10.0, 110.0, 90.0]
    """
    left, top, right, bottom = box
    if degrees == 0 or right <= left or bottom <= top:
        return box
    corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
    return bounds(_turned(corners, ((left + right) / 2, (top + bottom) / 2), degrees))


def ellipse(centre: Point, radii: Point, degrees: float = 0) -> list[Point]:
    """Return the outline of an ellipse, as the points of a polygon."""
    angles = (2 * math.pi * step / _ELLIPSE_CORNERS for step in range(_ELLIPSE_CORNERS))
    points = [
        (centre[0] + radii[0] * math.cos(angle), centre[1] + radii[1] * math.sin(angle))
        for angle in angles
    ]
    return _turned(points, centre, degrees)


def polygon_annotation(name: str, points: Sequence[Point], where: str) -> Annotation:
    pieces = Pieces([[value for point in points for value in point]], [])
    return Annotation(name, bounds(points), where, segmentation=pieces)


def patch_annotation(name: str, patch: Patch, where: str) -> Annotation:
    return Annotation(name, patch.box, where, segmentation=Pieces([], [patch]))


def join_groups(shapes: Iterable[tuple[Hashable | None, Annotation]]) -> list[Annotation]:
    """Make one object of the shapes that share a class and a group, unless the group is None.

    That is how labelling tools record an object which an occluder cuts into several pieces.
    """
    objects: dict[Hashable, list[Annotation]] = {}
    for position, (group, shape) in enumerate(shapes):
        objects.setdefault(position if group is None else (shape.name, group), []).append(shape)
    return [group[0] if len(group) == 1 else _joined(group) for group in objects.values()]


def _joined(shapes: list[Annotation]) -> Annotation:
    corners = [corner for s in shapes if s.box for corner in (s.box[:2], s.box[2:])]
    joined = dataclasses.replace(shapes[0], box=bounds(corners))
    if masks := [shape.segmentation for shape in shapes if shape.segmentation]:
        polygons = [polygon for mask in masks for polygon in mask.polygons]
        joined.segmentation = Pieces(polygons, [patch for mask in masks for patch in mask.patches])
    for field in ("truncated", "difficult", "occluded"):
        stated = (getattr(shape, field) for shape in shapes)
        setattr(joined, field, max((value for value in stated if value is not None), default=None))
    return joined


def _turned(points: Sequence[Point], centre: Point, degrees: float) -> list[Point]:
    """Turn points clockwise, as they appear in an image."""
    angle = np.radians(degrees) if math.isfinite(degrees) else math.nan
    cos, sin = math.cos(angle), math.sin(angle)
    offsets = ((x - centre[0], y - centre[1]) for x, y in points)
    return [(centre[0] + cos * x - sin * y, centre[1] + sin * x + cos * y) for x, y in offsets]
