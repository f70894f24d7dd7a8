"""Labels land on their own photo, and on no other of the same name."""

import json
import shutil

import pytest
from PIL import Image

from comp_keras.data import read_boxes
from tests import label_writers as writers
from tests.data.layouts import coco_files, voc_lists, yolo_index, yolo_subfolders
from tests.label_writers import WRITERS, write

pytestmark = pytest.mark.filterwarnings("ignore::comp_keras.data.formats.read.LabelWarning")


def car(left):
    return [("car", [left, 2, left + 9, 20])]


def lefts(root, path, **options):
    """Maps each photo that has boxes to their left edges."""
    return {
        photo.path.relative_to(root).as_posix(): photo.boxes[:, 0].round().tolist()
        for photo in read_boxes(path, **options)
        if len(photo.boxes)
    }


@pytest.mark.parametrize("writer", [*WRITERS, writers.mot, writers.cvat_video])
def test_only_the_given_files_are_read(writer, tmp_path):
    path = writer(tmp_path / "set", {"a": car(1), "b": car(2)})
    original = next(tmp_path.rglob("b.jpg"))
    assert list(lefts(tmp_path, path, images=original).values()) == [[2]]
    writers.images(tmp_path / "chosen", ["b"])
    assert lefts(tmp_path, path, images=tmp_path / "chosen") == {"chosen/b.jpg": [2]}


@pytest.mark.parametrize("start", ["{}/all", "../all"])
def test_paths_that_lead_out_of_the_given_folder_are_not_followed(start, tmp_path):
    writers.images(tmp_path / "all", ["a", "b"])
    writers.images(tmp_path / "chosen", ["a"])
    rows = "".join(f"{start.format(tmp_path)}/{stem}.jpg,1,2,9,9,car\n" for stem in "ab")
    path = write(tmp_path / "labels" / "boxes.csv", rows)
    assert lefts(tmp_path, path, images=tmp_path / "chosen") == {"chosen/a.jpg": [1]}
    assert not read_boxes(path, images=tmp_path / "chosen").assumed
    Image.new("RGB", (80, 40), "red").save(tmp_path / "chosen" / "a.jpg")
    assert "differ from the labelled" in read_boxes(path, images=tmp_path / "chosen").summary()


def test_a_given_photo_gets_its_own_labels_and_not_those_of_a_namesake(tmp_path):
    writers.images(tmp_path, ["a"])
    writers.images(tmp_path / "day2", ["a"])
    path = write(tmp_path / "boxes.csv", "a.jpg,1,2,9,9,car\nday2/a.jpg,2,2,9,9,car\n")
    assert lefts(tmp_path, path, images=tmp_path / "day2") == {"day2/a.jpg": [2]}
    assert lefts(tmp_path, path, images=tmp_path / "a.jpg") == {"a.jpg": [1]}


def test_a_copy_is_told_from_its_namesakes_by_its_content(tmp_path):
    for day, colour in (("day1", "red"), ("day2", "blue"), ("chosen", "blue")):
        (tmp_path / day).mkdir()
        Image.new("RGB", (80, 40), colour).save(tmp_path / day / "a.jpg")
    path = write(tmp_path / "boxes.csv", "day1/a.jpg,1,2,9,9,car\nday2/a.jpg,2,2,9,9,car\n")
    assert lefts(tmp_path, path, images=tmp_path / "chosen") == {"chosen/a.jpg": [2]}


@pytest.mark.parametrize("start", ["", "/another/machine/"])
def test_a_photo_missing_from_its_folder_is_not_replaced_by_a_namesake(start, tmp_path):
    writers.images(tmp_path / "day1", ["b"])
    writers.images(tmp_path / "day2", ["a"])
    path = write(
        tmp_path / "boxes.csv", "".join(f"{start}day1/{s}.jpg,1,2,9,9,car\n" for s in "ab")
    )
    assert lefts(tmp_path, path) == {"day1/b.jpg": [1]}


@pytest.mark.parametrize("layout", [coco_files, yolo_index, yolo_subfolders])
def test_splits_may_number_their_photos_alike(layout, tmp_path):
    path = layout(tmp_path, {"train": {"1": car(1)}, "val": {"1": car(2)}})
    image = next(tmp_path.rglob("val/1.jpg"))
    expected = {image.relative_to(tmp_path).as_posix(): [2]}
    assert lefts(tmp_path, path, images=image.parent) == expected
    assert lefts(tmp_path, path, images=tmp_path, split="val") == expected


@pytest.mark.parametrize("layout", [yolo_index, yolo_subfolders, voc_lists])
def test_a_missing_photo_is_not_replaced_by_one_of_another_split(layout, tmp_path):
    # Every VOC file that the writer makes states the `filename` a.jpg.
    stem = "z" if layout is voc_lists else "a"
    path = layout(tmp_path, {"train": {"a": car(1)}, "val": {stem: car(2), "b": car(3)}})
    max(tmp_path.rglob(f"{stem}.jpg")).unlink()
    assert list(lefts(tmp_path, path, split="val").values()) == [[3]]


@pytest.mark.parametrize("writer", [writers.voc, writers.kitti])
def test_data_sets_side_by_side_keep_their_own_photos(writer, tmp_path):
    for year in (1, 2):
        writer(tmp_path / f"set{year}", {"a": car(year)})
    found = lefts(tmp_path, tmp_path)
    assert {name[:4]: edges for name, edges in found.items()} == {"set1": [1], "set2": [2]}


def test_kitti_labels_stay_off_the_test_images_of_the_same_number(tmp_path):
    writers.kitti(tmp_path / "training", {"0": car(1), "1": car(2)})
    (images := tmp_path / "testing" / "image_2").mkdir(parents=True)
    Image.new("RGB", (80, 40), "red").save(images / "0.jpg")
    for name, stem in (("train", "0"), ("val", "1"), ("test", "0")):
        write(tmp_path / "ImageSets" / f"{name}.txt", stem)
    with pytest.raises(ValueError, match="no split 'test'"):
        read_boxes(tmp_path, split="test")
    with pytest.raises(ValueError, match="no usable box"):
        read_boxes(tmp_path, images=images)


def test_masks_are_not_taken_for_their_photos(tmp_path):
    root = writers.voc(tmp_path / "VOC2012", {"a": car(1), "b": car(2)})
    (root / "SegmentationClass").mkdir()
    for path in ("SegmentationClass/a.png", "SegmentationClass/b.png", "JPEGImages/a.png"):
        Image.new("L", (80, 40)).save(root / path)
    (root / "JPEGImages" / "b.jpg").unlink()
    for options in ({}, {"images": root}):
        assert lefts(root, tmp_path, **options) == {"JPEGImages/a.jpg": [1]}


@pytest.mark.parametrize("writer", WRITERS)
def test_double_suffixes(writer, tmp_path):
    path = writer(tmp_path, {"a": car(1), "a.jpg": car(2), "b.webp": car(3)})
    found = {name.rpartition("/")[2]: edges for name, edges in lefts(tmp_path, path).items()}
    assert found == {"a.jpg": [1], "a.jpg.jpg": [2], "b.webp.jpg": [3]}


def test_a_label_file_may_keep_the_suffix_of_its_image(tmp_path):
    writers.yolo_folder(tmp_path, {"a": car(1)})
    shutil.move(tmp_path / "a.txt", tmp_path / "a.jpg.txt")
    assert lefts(tmp_path, tmp_path) == {"a.jpg": [1]}


def results(folder, *rows):
    rows = [{"category_id": 0, "bbox": [n, 2, 9, 9], **row} for n, row in enumerate(rows, start=1)]
    return write(folder / "results.json", json.dumps(rows))


def test_results_go_by_their_file_name_and_get_the_ids_of_the_coco_file(tmp_path):
    objects = {"1": [], "2": [], "north": []}
    writers.images(tmp_path, objects)
    write(tmp_path / "truth.json", json.dumps(writers.coco_content(objects)))
    path = results(tmp_path, {"image_id": 1, "file_name": "1.jpg"}, {"image_id": "north"})
    assert lefts(tmp_path, path) == {"1.jpg": [1], "north.jpg": [2]}
    assert [photo.image_id for photo in read_boxes(path)] == [0, 1, 2]
    assert "also another image's name" in read_boxes(results(tmp_path, {"image_id": 1})).summary()


def test_results_of_two_files_with_one_stem_stay_apart(tmp_path):
    for name in ("a.jpg", "a.png"):
        Image.new("RGB", (80, 40)).save(tmp_path / name)
    path = results(tmp_path, *({"image_id": "a", "file_name": n} for n in ("a.jpg", "a.png")))
    assert lefts(tmp_path, path) == {"a.jpg": [1], "a.png": [2]}


@pytest.mark.parametrize("ids", [["7", "8"], ["007", "7"], [7, "7"], [0, 2**70], [1.0, "a"]])
def test_coco_ids_are_kept_exactly(ids, tmp_path):
    writers.images(tmp_path, ["0", "1"])
    content = {
        "images": [{"id": key, "file_name": f"{n}.jpg"} for n, key in enumerate(ids)],
        "categories": [{"id": key, "name": f"c{n}"} for n, key in enumerate(ids)],
        "annotations": [{"image_id": k, "category_id": k, "bbox": [1, 2, 9, 9]} for k in ids],
    }
    photos = read_boxes(write(tmp_path / "a.json", json.dumps(content)))
    assert repr([photo.image_id for photo in photos]) == repr(ids)
    assert repr([photos.category_ids[f"c{n}"] for n in (0, 1)]) == repr(ids)
    assert [photos.class_names[photo.labels[0]] for photo in photos] == ["c0", "c1"]


@pytest.mark.parametrize("used", [1, 2])
def test_a_parent_category_does_not_take_the_id_of_its_namesake(used, tmp_path):
    writers.images(tmp_path, ["a"])
    content = writers.coco_content({"a": car(1)})
    content["annotations"][0]["category_id"] = used
    content["categories"] = [
        {"id": key, "name": name, "supercategory": "bus" if key else "none"}
        for key, name in enumerate(["bus", "bus", "car"])
    ]
    photos = read_boxes(write(tmp_path / "a.json", json.dumps(content)))
    assert photos.category_ids == {"bus": 1, "car": 2}
