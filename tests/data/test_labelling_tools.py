"""The formats of labelme, CVAT and MOT, beyond plain boxes."""

import base64
import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from comp_keras.data import read_boxes
from comp_keras.data.photos import marked_hidden
from tests import label_writers as writers
from tests.label_writers import as_objects, cvat_box, cvat_xml, write

pytestmark = pytest.mark.filterwarnings("ignore::comp_keras.data.formats.read.LabelWarning")
PATCH = np.array([[0, 1, 1], [1, 1, 0]], bool)


def square(left):
    return [[left, 10], [left + 10, 10], [left + 10, 20], [left, 20]]


def test_labelme_shapes(tmp_path):
    writers.images(tmp_path / "photos", ["a"])
    Image.fromarray(PATCH.astype("uint8")).save(file := io.BytesIO(), "PNG")
    mask = base64.b64encode(file.getvalue()).decode()
    shapes = [
        {"label": "car", "points": square(0), "group_id": 0},
        {"label": "car", "points": square(20), "group_id": 0, "flags": {"occluded": True}},
        {"label": "bus", "points": square(40), "group_id": 0, "shape_type": "rectangle"},
        {"label": "ball", "points": [[60, 20], [63, 24]], "shape_type": "circle"},
        {"label": "dot", "points": [[5.0, 30.0], [7.0, 31.0]], "shape_type": "mask", "mask": mask},
        {"label": "__ignore__", "points": square(70)},
        {"label": "nose", "points": [[1, 1]], "shape_type": "point"},
    ]
    write(tmp_path / "drawn" / "a.json", writers.labelme_json("..\\photos\\a", shapes))
    photos = read_boxes(tmp_path / "drawn")
    boxes = [[0, 10, 30, 20], [40, 10, 50, 20], [55, 15, 65, 25], [5, 30, 8, 32]]
    assert as_objects(photos) == {"a": list(zip(["car", "bus", "ball", "dot"], boxes, strict=True))}
    assert_allclose(photos[0].masks.sum(axis=(1, 2)), [200, 0, 78, 4], rtol=0.05)
    assert_array_equal(photos[0].masks[3, 30:32, 5:8], PATCH)
    assert photos[0].occluded.tolist() == [1, 0, 0, 0]
    assert photos[0].ignored.tolist() == [[70, 10, 80, 20]]
    assert "1 shapes without an area" in photos.summary()


def test_converted_labels_come_before_their_originals(tmp_path):
    objects = writers.random_objects()
    writers.yolo_folder(writers.labelme(tmp_path, objects), objects)
    assert "yolo format" in (summary := read_boxes(tmp_path).summary())
    assert "labelme labels was passed over" in summary
    assert read_boxes(tmp_path, format="labelme").format == "labelme"


def test_cvat_shapes(tmp_path):
    writers.images(tmp_path / "images", ["a"])
    shapes = (
        '<polygon label="car" occluded="1" points="0,10;10,10;10,20;0,20" group_id="1">'
        '<attribute name="occlusion">__undefined__</attribute></polygon>'
        '<mask label="car" rle="1, 4, 1" left="20" top="30" width="3" height="2" group_id="1"/>'
        '<ellipse label="no" cx="60" cy="20" rx="10" ry="5" rotation="90"/>'
        '<box label="no" xtl="1" ytl="2" xbr="3" ybr="4" occluded="0" group_id="2">'
        '<attribute name="occlusion">2</attribute></box>'
        + cvat_box([30, 15, 50, 25], 'label="no" rotation="90" group_id="2"')
        + '<tag label="day"/><points label="no" points="1,1"/>'
    )
    path = write(tmp_path / "annotations.xml", cvat_xml(f'<image name="a.jpg">{shapes}</image>'))
    photos = read_boxes(path)
    boxes = [[0, 10, 23, 32], [55, 10, 65, 30], [1, 2, 3, 4], [35, 10, 45, 30]]
    assert_allclose(photos[0].boxes, boxes, atol=1e-4)
    assert (photos.class_names, photos[0].occluded.tolist()) == (writers.CLASSES, [1, 0, 2, 0])
    assert_array_equal(photos[0].masks[0, 30:32, 20:23], PATCH)
    assert photos[0].masks[0].sum() == 104
    assert photos.skipped.total() == 1


def test_cvat_tracks_end_where_the_object_is_outside(tmp_path):
    writers.images(tmp_path / "images", [f"frame_00000{n}" for n in (4, 5, 6)])
    boxes = (cvat_box([n, 2, 9, 9], f'frame="{n}" outside="{int(n == 6)}"') for n in (4, 5, 6))
    track = f'<track id="0" label="car" task_id="1">{"".join(boxes)}</track>'
    photos = read_boxes(write(tmp_path / "annotations.xml", cvat_xml(track)))
    assert as_objects(photos) == {f"frame_00000{n}": [("car", [n, 2, 9, 9])] for n in (4, 5)}
    assert not photos.assumed
    write(
        tmp_path / "annotations.xml", cvat_xml(track + track.replace('task_id="1"', 'task_id="2"'))
    )
    with pytest.raises(ValueError, match="several tasks"):
        read_boxes(tmp_path)


@pytest.mark.parametrize("separator", [",", ", ", " "])
def test_mot_keeps_visibility_and_ignores_what_the_benchmark_does(separator, tmp_path):
    writers.images(tmp_path / "img1", ["000001", "000002", "000003"])
    rows = "2,1,11,6,20,30,1,1,0.25\n2,2,-4,1,20,30,1,3,0.9\n2,3,41,1,10,10,0,8,1\n"
    write(tmp_path / "gt" / "gt.txt", rows.replace(",", separator))
    write(tmp_path / "det" / "det.txt", "1,-1,11,6,20,30,0.7,-1,-1,-1\n")
    photos = read_boxes(tmp_path)
    pedestrian = ("pedestrian", [10, 5, 30, 35])
    assert as_objects(photos) == {"000002": [pedestrian, ("car", [0, 0, 15, 30])]}
    assert (len(photos), photos[1].ignored.tolist()) == (3, [[40, 0, 50, 10]])
    assert marked_hidden(photos[1]).tolist() == [True, False]
    assert read_boxes(tmp_path, classes=["car"])[1].visibility.tolist() == [0.9]
    assert read_boxes(tmp_path, classes=["cow", "hen", "pig"]).counts()["pig"] == 1
    (detected,) = photos = read_boxes(tmp_path / "det" / "det.txt")
    assert as_objects(photos) == {"000001": [pedestrian]}
    assert (detected.scores.tolist(), detected.visibility) == ([0.7], None)


@pytest.mark.parametrize(
    "stems",
    [
        ["frame_000000", "frame_000001"],
        ["img00001", "img00002"],
        ["0", "1"],
        ["IMG_4711", "IMG_4720"],
        ["east", "west"],
    ],
)
def test_mot_frames_under_other_names(stems, tmp_path):
    writers.images(tmp_path / "img1", stems)
    write(tmp_path / "gt" / "gt.txt", "2,1,10,5,20,30,1,1,1.0\n")
    write(tmp_path / "gt" / "labels.txt", "cow\n")
    assert as_objects(read_boxes(tmp_path)) == {stems[1]: [("cow", [10, 5, 30, 35])]}
