"""Reading YOLO's text files, which have one row per object.

A row holds a class number and then a box, a pose or a polygon. A pose is a box followed by
keypoints. Detectors append a score, a track id, or both in that order. Nothing marks which of these
a row is, so `_RowStyle` is worked out from all rows together. `yolo_layout.py` finds the files.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from comp_keras.core.aliases import Array
from comp_keras.data.formats.annotations import (
    MAX_NORMALIZED,
    Annotation,
    ImageAnnotations,
    ParsedLabels,
    Request,
    as_number,
    read_rows,
)
from comp_keras.data.formats.fields import as_fraction
from comp_keras.data.formats.shapes import bounds
from comp_keras.data.formats.yolo_layout import YoloLayout, find_layout, is_yolo_row

# Rows can be poses if this share of their keypoints lies within their boxes, give or take this
# fraction of the image. Both are set by hand.
_KEYPOINTS_INSIDE = 0.9
_TOLERANCE = 0.01


class _Row(NamedTuple):
    name: str
    values: list[float]  # All numbers after the class.
    last_whole: int | None  # The last of them, if it is written as a whole number.
    where: str


class _RowStyle(NamedTuple):
    pose_lengths: Mapping[int, int]  # For the length of a pose's row, that of its box and points.
    is_tracked: bool  # Whether the rows end with a track id.


def read_yolo(request: Request) -> ParsedLabels:
    layout = find_layout(request)
    parsed = ParsedLabels(layout.roots, [*layout.files, *layout.labels])
    parsed.skipped, parsed.assumed = layout.skipped, layout.assumed
    parsed.keeps_unlabelled = layout.unlabelled is None
    names = layout.names
    if names is None and request.classes is not None:
        given = request.classes
        names = dict(given) if isinstance(given, Mapping) else dict(enumerate(given))
    rows_of = {}
    for path in layout.labels:
        with parsed.skipping("unreadable label files"):
            rows = (_row(words, where, names, parsed) for where, words in read_rows(path))
            rows_of[path] = list(filter(None, rows))
    all_rows = [row for rows in rows_of.values() for row in rows]
    style = _row_style(all_rows, layout, parsed)
    for path, own_rows in rows_of.items():
        annotations = list(filter(None, (_annotation(row, style, parsed) for row in own_rows)))
        parsed.images.append(ImageAnnotations([layout.labels[path]], str(path), annotations))
    parsed.images += [ImageAnnotations([name], name) for name in layout.unlabelled or ()]
    if names is None:
        used = {int(entry.name) for image in parsed.images for entry in image.annotations}
        names = {number: str(number) for number in used}
        parsed.assumed.add("classes have no name, and are called by number", "", len(names))
    parsed.class_names = list(dict.fromkeys(names[key] for key in sorted(names)))
    return parsed


def _row(
    words: list[str], where: str, names: Mapping[int, str] | None, parsed: ParsedLabels
) -> _Row | None:
    index, *values = (as_number(word.replace(",", ".")) for word in words)
    if not is_yolo_row(words[:5]) or not index.is_integer() or index < 0:
        parsed.skipped.add("rows that are not a class number and four more numbers", where)
        return None
    if names is not None and int(index) not in names:
        parsed.skipped.add("rows whose class number has no name", where)
        return None
    is_whole = values[-1].is_integer() and (words[-1].isdecimal() or not 0 <= values[-1] <= 1)
    name = str(int(index)) if names is None else names[int(index)]
    return _Row(name, values, int(values[-1]) if is_whole else None, where)


def _row_style(rows: list[_Row], layout: YoloLayout, parsed: ParsedLabels) -> _RowStyle:
    """Work out which rows are poses and whether they are tracked, and report what is in doubt."""
    pose_lengths = _pose_lengths([row for row in rows if len(row.values) >= 6], layout, parsed)
    even = [row for row in rows if len(row.values) % 2 == 0]
    # A score and the track id 1 look like a polygon's last corner on the image's lower edge.
    paired = [row for row in even if len(row.values) >= 6 and len(row.values) not in pose_lengths]
    is_tracked = any(row.last_whole not in (None, 0, 1) for row in paired)
    if paired and not is_tracked and all(map(_may_be_first_track, even)):
        cause = "rows end with a whole number, which was taken for a track id and not for a corner"
        parsed.assumed.add(cause, paired[0].where, len(paired))
        is_tracked = True
    return _RowStyle(pose_lengths, is_tracked)


def _may_be_first_track(row: _Row) -> bool:
    """Tell whether a row ends with 0 or 1, although its other points are far from that edge."""
    heights = row.values[1:-2:2]
    return row.last_whole is not None and all(abs(y - row.last_whole) > _TOLERANCE for y in heights)


def _pose_lengths(rows: list[_Row], layout: YoloLayout, parsed: ParsedLabels) -> dict[int, int]:
    lengths = {len(row.values) for row in rows}
    if layout.keypoint_values is not None:
        return dict.fromkeys(lengths, 4 + layout.keypoint_values)
    # In labels, a keypoint's third value is its visibility, which is 0, 1 or 2.
    if labelled := {len(row.values) for row in rows if _has_visibilities(row.values)}:
        return {length: length for length in labelled}
    if len(lengths) != 1:  # Polygons differ in length, while poses do not.
        return {}
    length = lengths.pop()
    values = np.array([row.values for row in rows])
    if length >= 8 and _fit_poses(values, 2):
        cause = "rows were read as polygons, but may be poses; then give data.yaml a `kpt_shape`"
        parsed.assumed.add(cause, rows[0].where, len(rows))
    elif length >= 10 and _fit_poses(values, 3):  # A detector gives each keypoint a confidence.
        cause = "rows were read as poses, since their points lie within their first four values"
        parsed.assumed.add(cause, rows[0].where, len(rows))
        return {length: length - (length - 4) % 3}
    return {}


def _has_visibilities(values: list[float]) -> bool:
    return len(values) % 3 == 1 and 2 in values[6::3] and set(values[6::3]) <= {0, 1, 2}


def _fit_poses(rows: Array, step: int) -> bool:
    """Tell whether rows could be boxes followed by keypoints of `step` values within them."""
    count = (rows.shape[1] - 4) // step
    points = rows[:, 4 : 4 + count * step].reshape(len(rows), count, step)[..., :2]
    with np.errstate(all="ignore"):
        inside = np.abs(points - rows[:, None, :2]) <= rows[:, None, 2:4] / 2 + _TOLERANCE
    # A keypoint that is not seen is written as 0, 0.
    return bool(np.mean(inside.all(axis=2) | ~points.any(axis=2)) >= _KEYPOINTS_INSIDE)


def _annotation(row: _Row, style: _RowStyle, parsed: ParsedLabels) -> Annotation | None:
    values, is_pose = row.values, len(row.values) in style.pose_lengths
    if is_pose:
        end = style.pose_lengths[len(values)]
    elif len(values) % 2:
        end = len(values) - 1
    else:
        has_pair = style.is_tracked and values[-1].is_integer() and len(values) > 4
        end = len(values) - 2 * has_pair
    annotation = Annotation(row.name, None, row.where, normalized=True)
    if is_pose or end == 4:
        x, y, width, height = coordinates = values[:4]
        annotation.box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    else:  # A turned box is written as the polygon of its four corners.
        annotation.segmentation = coordinates = values[:end]
        annotation.box = bounds(list(zip(coordinates[::2], coordinates[1::2], strict=True)))
    if any(not 1 - MAX_NORMALIZED <= value <= MAX_NORMALIZED for value in coordinates):
        parsed.skipped.add("rows with values far outside 0 to 1, perhaps in pixels", row.where)
        return None
    # A single value after the shape is a score, unless it is a whole number: that is a track id.
    if (extra := values[end:]) and (len(extra) > 1 or row.last_whole is None):
        annotation.scores = as_fraction(extra[0])
        if math.isnan(annotation.scores):
            parsed.assumed.add("rows have a value that is no score, which was left out", row.where)
    return annotation
