"""What a row means, as detectors and labelling tools write it. Most give the same box."""

import json
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from comp_keras.data import read_boxes
from comp_keras.data.photos import marked_hidden
from tests import label_writers as writers
from tests.label_writers import write

pytestmark = pytest.mark.filterwarnings("ignore::comp_keras.data.formats.read.LabelWarning")
BOX = [32, 12, 48, 28]
YOLO_BOX, YOLO_POLYGON = "0 0.5 0.5 0.2 0.4", "0 0.4 0.3 0.6 0.3 0.6 0.7 0.4 0.7"
KEYPOINTS = "0.45 0.4 0.98 0.55 0.4 0.97 0.5 0.6 0.3"


@pytest.fixture
def read(tmp_path):
    writers.images(tmp_path, ["a"])
    return lambda name, text, **options: read_boxes(write(tmp_path / name, text), **options)


def voc(*objects):
    entries = "".join(f"<object><name>car</name>{body}</object>" for body in objects)
    return f"<annotation>{entries}</annotation>"


def bndbox(*box):
    return "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format(
        *box
    )


def coco(*entries):
    annotations = [{"image_id": 0, "category_id": 0, **entry} for entry in entries]
    return json.dumps(writers.coco_content({"a": []}) | {"annotations": annotations})


@pytest.mark.parametrize("shape", [YOLO_BOX, YOLO_POLYGON, f"{YOLO_BOX} {KEYPOINTS}"])
@pytest.mark.parametrize(
    ("tail", "score"),
    [("", None), ("0.9", 0.9), ("7", None), ("0.9 7", 0.9), ("0.9 1", 0.9), ("0.9 7.0", 0.9)],
)
def test_a_score_and_a_track_id_are_no_corner(shape, tail, score, read):
    (photo,) = read("a.txt", f"{shape} {tail}")
    assert_allclose(photo.boxes, [BOX], atol=1e-4)
    assert (photo.scores if photo.scores is None else photo.scores[0]) == score
    assert (photo.masks is None) == (shape != YOLO_POLYGON)


def test_a_polygon_may_end_on_the_lower_edge(read):
    assert_allclose(read("a.txt", "0 0.5 0.5 0.25 1 0.75 1")[0].boxes, [[20, 20, 60, 40]])


def test_poses_are_known_by_their_index_or_by_one_visible_keypoint(read, tmp_path):
    rows = f"{YOLO_BOX} 0.5 0.5 2 0 0 0\n1{YOLO_BOX[1:]} 0 0 0 0 0 0"
    assert_allclose(read("a.txt", rows)[0].boxes, [BOX] * 2)
    write(tmp_path / "data.yaml", "names: [car]\nkpt_shape: [2, 2]")
    (photo,) = read("a.txt", f"{YOLO_BOX} 0.1 0.1 0.9 0.9 0.8 3")
    assert (photo.boxes.tolist(), photo.scores.tolist()) == ([BOX], [0.8])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "0 0.5 -0.1 1.2 0.2 0.9 0.5 0.5 0.25"),
        ("a.txt", "0 1.05 0.2 1.1 0.6"),
        ("a.csv", "a.jpg,0.5,-0.1,1.2,0.5,car"),
        ("a.xml", voc(bndbox(0.5, 0, 1.04, 0.5))),
        ("a.json", coco({"bbox": [0.5, -0.1, 0.6, 0.6]})),
    ],
)
def test_corners_past_the_edge_are_clipped(name, text, read):
    assert_allclose(read(name, text)[0].boxes, [[40, 0, 80, 20]], atol=1e-4)


def test_voc_boxes_from_0_to_1_are_not_shifted_and_not_mixed_with_pixels(read):
    fractions = bndbox(0.5, 0.5, 0.75, 1.0)
    assert read("a.xml", voc(fractions))[0].boxes.tolist() == [[40, 20, 60, 40]]
    photos = read("a.xml", voc(fractions, bndbox(33, 13, 48, 28)))
    assert photos[0].boxes.tolist() == [BOX]
    assert "among boxes in pixels" in photos.summary()


ROTATION = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
ROBNDBOX = f"<cx>40</cx><cy>20</cy><w>20</w><h>10</h><angle>{math.pi / 2}</angle>"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", coco({"bbox": [30, 15, 20, 10], "attributes": {"rotation": 90.0}})),
        ("a.xml", voc(bndbox(31, 16, 50, 25) + ROTATION)),
        ("a.xml", voc(f"<robndbox>{ROBNDBOX}</robndbox>")),
        ("a.csv", "file,class,x1,y1,x2,y2,x3,y3,x4,y4\na.jpg,car,40,10,45,20,40,30,35,20"),
    ],
)
def test_a_turned_box_gives_its_bounds(name, text, read):
    assert_allclose(read(name, text)[0].boxes, [[35, 10, 45, 30]], atol=1e-4)


def test_occlusion_levels_are_kept(read):
    levels = list(enumerate([0, 1, 2, "true", 2.0, "heavy", 0.3, -1]))
    rows = "".join(f"a.jpg,car,{n},2,20,20,{level}\n" for n, level in levels)
    for name, text in (
        ("a.json", coco(*({"bbox": [n, 2, 9, 9], "occluded": v} for n, v in levels))),
        (
            "a.json",
            coco(*({"bbox": [n, 2, 9, 9], "attributes": {"Occlusion": v}} for n, v in levels)),
        ),
        ("a.xml", voc(*(f"{bndbox(n + 1, 2, 20, 20)}<occluded>{v}</occluded>" for n, v in levels))),
        ("a.csv", f"file,class,xmin,ymin,xmax,ymax,IsOccluded\n{rows}"),
    ):
        photos = read(name, text)
        assert photos[0].occluded.tolist() == [0, 1, 2, 1, 2, 2, 1, 3]
        assert marked_hidden(photos[0]).tolist() == [False, *[True] * 6, False]
        assert "count as unknown" in photos.summary()
    assert read("a.xml", voc(bndbox(*BOX) + "<truncated>2</truncated>"))[0].truncated[0]


@pytest.mark.parametrize("encoding", ["gb2312", "GBK", "shift_jis", "euc-kr", "big5", "utf-16"])
def test_xml_is_read_in_its_declared_encoding(encoding, tmp_path):
    writers.images(tmp_path, ["a"])
    text = f"<?xml version='1.0' encoding='{encoding}'?>" + writers.voc_xml([("牛", BOX)])
    (tmp_path / "a.xml").write_bytes(text.encode(encoding))
    assert read_boxes(tmp_path).class_names == ["牛"]


@pytest.mark.parametrize(
    "text",
    [
        "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax\na,xclick,car,1,0.4,0.6,0.3,0.7",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ncar,32,12,16,16,a.jpg",
        "image,x,y,width,height,label\na.jpg,32,12,16,16,car",
        "image,width,height,x,y,w,h,label\na.jpg,80,40,32,12,16,16,car",
        "xcenter,ycenter,width,height,confidence,class,name,image\n40,20,16,16,0.9,2,car,a.jpg",
        "filename,class,name,xmin,ymin,xmax,ymax\na.jpg,car,Herbie,32,12,48,28",
        "name,class,x0,y0,x1,y1\na.jpg,car,32,12,48,28",
    ],
    ids=lambda text: text[:30],
)
def test_the_usual_headers_of_tables(text, read):
    photos = read("boxes.csv", text)
    assert photos.class_names == ["car"]
    assert_allclose(photos[0].boxes, [BOX], atol=1e-4)
    assert "stated size" not in photos.summary()


def test_open_images_names_its_classes_apart_and_marks_groups(read, tmp_path):
    write(tmp_path / "oidv6-class-descriptions.csv", "/m/0k4j,Car\n")
    rows = "a,/m/0k4j,0.4,0.6,0.3,0.7,1,0\na,/m/0k4j,0,0.5,0,0.5,0,1"
    photos = read(
        "boxes.csv", f"ImageID,LabelName,XMin,XMax,YMin,YMax,IsTruncated,IsGroupOf\n{rows}"
    )
    assert photos.counts() == {"Car": 1}
    assert_array_equal(photos[0].truncated, np.array([True]))
    assert photos[0].ignored.tolist() == [[0, 0, 40, 20]]
