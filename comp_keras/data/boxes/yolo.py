"""YOLO's text files: Darknet's beside the images, and Ultralytics' and Roboflow's in `labels/`."""

from collections.abc import Mapping

import numpy as np

from comp_keras.data.boxes.sheets import Mark, Reading, Request, Sheet
from comp_keras.data.boxes.yolo_layouts import find_layout, is_yolo_row
from comp_keras.data.label_files import LimitError, number, read_rows

_SLACK = 0.01  # How far a share may lie outside 0 to 1.


def read_yolo(request: Request) -> Reading:
    layout = find_layout(request)
    reading = Reading(layout.roots, layout.files, assumed=layout.assumed)
    reading.file_per_image = layout.unlabelled is None
    names = layout.names
    if names is None and request.classes is not None:
        given = request.classes
        names = dict(given) if isinstance(given, Mapping) else dict(enumerate(given))
    for path, image in layout.labels.items():
        sheet = Sheet([image], str(path))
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
    reading.sheets += [Sheet([image], image) for image in layout.unlabelled or ()]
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
    words: list[str], where: str, names: Mapping[int, str] | None, poses: bool, reading: Reading
) -> Mark | None:
    index, *values = (number(word.replace(",", ".")) for word in words)
    if not is_yolo_row(words[:5]) or not index.is_integer() or index < 0:
        reading.skipped.add("rows that are not a class number and four more numbers", where)
        return None
    if names is not None and int(index) not in names:
        reading.skipped.add("rows whose class number has no name", where)
        return None
    mark = Mark(str(int(index)) if names is None else names[int(index)], None, where, True)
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


def _may_be_pose(mark: Mark) -> bool:
    """Tell whether a polygon's first two points, as a box's centre and size, hold the others."""
    centre, sides, *points = np.reshape(mark.outline, (-1, 2))
    return all(not p.any() or (np.abs(p - centre) <= sides / 2 + _SLACK).all() for p in points)
