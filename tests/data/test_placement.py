"""Labels land on their objects, or are refused."""

import base64
import json
import math
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import comp_keras as ck
from comp_keras.data import read_boxes
from comp_keras.data.formats import finding
from comp_keras.data.formats.fields import as_occlusion
from tests.label_writers import write

pytestmark = pytest.mark.filterwarnings("ignore::comp_keras.data.formats.read.LabelWarning")


def blank(path, size=(200, 100)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size).save(path)


def table(folder, *lines):
    blank(folder / "a.jpg")
    return read_boxes(write(folder / "boxes.csv", "\n".join(lines)))


@pytest.mark.parametrize(
    ("lines", "boxes"),
    [
        (["file,class,cx,cy,w,h,angle", "a.jpg,ship,100,50,80,20,-90"], [[90, 10, 110, 90]]),
        (
            ["file,class,cx,cy,w,h,radians", f"a.jpg,ship,100,50,80,20,{math.pi / 2}"],
            [[90, 10, 110, 90]],
        ),
        (
            [
                "file,label,x1,y1,x2,y2",
                "a.jpg,a,1,2,30,40",
                "class,ymin,xmin,ymax,xmax,image",
                "b,5,6,70,80,a.jpg",
            ],
            [[1, 2, 30, 40], [6, 5, 80, 70]],
        ),
        (["file,class,x,y,w,h,note", 'a.jpg,a,1,2,30,40,"seen,\nat last"'], [[1, 2, 31, 42]]),
    ],
)
def test_tables_are_read_as_they_are_meant(lines, boxes, tmp_path):
    assert table(tmp_path, *lines)[0].boxes.round().tolist() == boxes


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["file,class,cx,cy,w,h,angle", "a.jpg,ship,100,50,80,20,1.5"], "unknown unit"),
        (["file,class,left,top,w,h,angle", "a.jpg,ship,10,50,80,20,30"], "clear only for"),
        (["file,class,x,y,w,h", "a.jpg,a,160,70,80,60", "a.jpg,a,40,30,20,20"], "fit as centres"),
        (["a.jpg,1,1,9,9,car", 'a.jpg,2,2,9,9,"car', 'a.jpg,3,3,9,9,car"'], "quote near line 2"),
    ],
)
def test_a_table_that_is_not_clear_is_refused(lines, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        table(tmp_path, *lines)


def test_words_for_occlusion_count_as_whole_phrases():
    levels = [
        ["no_occlusion", "Not occluded", "fully visible", "none"],
        ["mostly visible", "partially-occluded", "slight_occlusion", "yes"],
        ["not visible", "invisible", "fully occluded", "Heavily Occluded"],
        ["not sure", "lower half", "partner"],
    ]
    assert [set(map(as_occlusion, words)) for words in levels] == [{0}, {1}, {2}, {3}]


def test_a_picture_inside_a_labelme_file_is_read(tmp_path):
    Image.new("RGB", (20, 10), "red").save(picture := tmp_path / "elsewhere.png")
    shapes = [{"label": "car", "points": [[1, 1], [9, 9]], "shape_type": "rectangle"}]
    data = base64.b64encode(picture.read_bytes()).decode()
    (folder := tmp_path / "set").mkdir()
    write(
        folder / "a.json", json.dumps({"shapes": shapes, "imagePath": "a.png", "imageData": data})
    )
    for images in (None, folder):
        assert read_boxes(folder, images=images)[0].read()[9, 19].tolist() == [255, 0, 0]


def test_mot_rows_follow_a_frame_step_and_a_dot_may_mark_thousands(tmp_path, monkeypatch):
    for frame in (10, 13, 16):
        blank(tmp_path / "seq" / "img1" / f"frame_{frame:06d}.png", (2000, 100))
    (tmp_path / "seq" / "gt").mkdir()
    write(tmp_path / "seq/gt/labels.txt", "cart")
    rows = [f"{n + 1};1;{10 + 3 * n};2;8;8;1;1;0,5" for n in range(3)] + ["1;2;1.201;2;8;8;1;1;1"]
    write(tmp_path / "seq/gt/gt.txt", "\n".join(rows))
    for folder, typed, start in ((tmp_path, "seq", "seq"), (tmp_path / "seq/gt", "gt.txt", "..")):
        monkeypatch.chdir(folder)
        photos = read_boxes(typed)
        assert {photo.path: photo.boxes[:, 0].tolist() for photo in photos} == {
            Path(start, "img1", f"frame_{frame:06d}.png"): [frame] for frame in (10, 13, 16)
        }
        assert photos.skipped.total() == 1 and str(tmp_path) not in photos.summary()


@pytest.mark.parametrize(
    ("stated", "found"), [("C:\\data\\case{}\\front.jpg", 60), ("x{}/front.jpg", 1)]
)
def test_files_of_one_name_are_not_each_compared_with_all(stated, found, tmp_path, monkeypatch):
    compared, similarity = [], finding._similarity
    monkeypatch.setattr(finding, "_similarity", lambda *x: compared.append(x) or similarity(*x))
    for number in range(60):
        blank(tmp_path / f"case{number}" / "front.jpg")
    names = [stated.format(number) for number in range(1, 60)] + ["case0/front.jpg"]
    photos = table(tmp_path, *(f"{name},1,1,9,9,car" for name in names))
    assert len(photos) == found and len(compared) <= 60


def test_class_folders_that_differ_in_letter_case_are_one_class(tmp_path):
    for name in ("Car", "car", "a", "A"):
        blank(tmp_path / name / "1.png")
    if len(list(tmp_path.iterdir())) < 4:
        pytest.skip("this file system ignores letter case")
    folder = ck.data.ImageFolder(tmp_path)
    assert (folder.class_names, folder.labels.tolist()) == (["A", "Car", "a"], [0, 1, 2, 1])


def test_deep_grey_images_must_agree_on_white(tmp_path):
    (tmp_path / "a").mkdir()
    for name, brightest in (("black", 0), ("dark", 3000), ("light", 4095)):
        Image.fromarray(np.full((9, 9), brightest, "uint16")).save(tmp_path / "a" / f"{name}.png")
    assert len(ck.data.ImageFolder(tmp_path)) == 3
    Image.fromarray(np.full((9, 9), 4100, "uint16")).save(tmp_path / "a" / "hot.tif")
    with pytest.raises(ValueError, match=r"dark.png .*hot.tif .*two greys"):
        ck.data.ImageFolder(tmp_path)
    with pytest.raises(ValueError, match="two greys"):
        table(tmp_path, "a/dark.png,1,1,5,5,x", "a/hot.tif,1,1,5,5,x")


@pytest.mark.parametrize("name", ["boxes.json", "drawing_002.png"])
def test_toy_photos_replace_only_their_own_files(name, tmp_path):
    for count in (1, 2):
        assert len(read_boxes(ck.data.toy_photos(tmp_path, count))) == count
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match=name):
        ck.data.toy_photos(tmp_path, 2)
    assert (tmp_path / name).read_text() == "mine"
