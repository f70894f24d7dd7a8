import json
import shutil

import pytest

from comp_keras.data import read_boxes
from comp_keras.data.formats.read import LabelWarning
from comp_keras.data.formats.splits import HELD_OUT
from tests import label_writers as writers
from tests.label_writers import CLASSES, as_objects, random_objects, write

pytestmark = pytest.mark.filterwarnings("ignore::comp_keras.data.formats.read.LabelWarning")
OBJECTS = random_objects()
STEMS = {"train": "a", "val": "café v1.2", "test": "z"}


def stems(path, split=None, **options):
    return sorted(photo.path.stem for photo in read_boxes(path, split=split, **options))


def voc_lists(folder, splits):
    for name, objects in splits.items():
        write(writers.voc(folder, objects) / f"ImageSets/Main/{name}.txt", "\n".join(objects))
    return folder


def voc_devkit(folder, splits):
    return voc_lists(folder / "VOC2007", splits).parent


def voc_subfolders(folder, splits):
    for name, objects in splits.items():
        writers.voc(folder, objects, f"Annotations/{name}", f"JPEGImages/{name}")
    return folder


def coco_files(folder, splits):
    for name, objects in splits.items():
        writers.images(folder / name, objects)
        content = json.dumps(writers.coco_content(objects))
        write(folder / "annotations" / f"instances_{name}.json", content)
    return folder


def yolo_subfolders(folder, splits):
    for name, objects in splits.items():
        writers.images(folder / "images" / name, objects)
        writers.yolo_files(folder / "labels" / name, objects)
    return folder


def yolo_index(folder, splits):
    keys = "".join(f"{name}: images/{name}\n" for name in splits)
    return write(yolo_subfolders(folder, splits) / "data.yaml", f"{keys}names: {CLASSES}")


def kitti_folders(folder, splits):
    for name, objects in splits.items():
        writers.kitti(folder / name, objects)
    return folder


def table_folders(folder, splits):
    for name, objects in splits.items():
        writers.table(folder / name, objects)
    return folder


LAYOUTS = [
    *(voc_lists, voc_devkit, voc_subfolders, coco_files, yolo_subfolders, yolo_index),
    *(kitti_folders, table_folders),
]
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)


def divided(layout, folder, **names):
    """Writes one photo for each split, under the given spelling of its name."""
    return layout(folder, {name: {STEMS[k]: OBJECTS[STEMS[k]]} for k, name in names.items()})


@each_layout
@pytest.mark.parametrize(
    ("train", "val"),
    [("train", "val"), ("train", "valid"), ("Training", "Validation"), ("train2017", "val2017")],
)
def test_every_layout_and_spelling_gives_the_split_that_is_asked_for(layout, train, val, tmp_path):
    path = divided(layout, tmp_path, train=train, val=val, test="test")
    assert stems(path) == stems(path, "train") == [STEMS["train"]]
    assert stems(path, HELD_OUT) == stems(path, "val") == stems(path, val) == [STEMS["val"]]
    assert stems(path, "test") == [STEMS["test"]]
    photos = read_boxes(path, split="validation")[:1]
    assert photos.split.lower() == val.lower()
    assert f"(split: {photos.split})" in photos.summary()


@each_layout
def test_a_missing_split_is_refused_and_training_images_are_not_held_out(layout, tmp_path):
    path = divided(layout, tmp_path, train="train")
    assert stems(path) == stems(path, "train") == [STEMS["train"]]
    with pytest.raises(ValueError, match=r"no validation or test split.*\['train'\]"):
        read_boxes(path, split=HELD_OUT)
    path = divided(layout, tmp_path, train="train", test="test")
    assert stems(path, HELD_OUT) == [STEMS["test"]]
    with pytest.raises(ValueError, match="no split 'val'"):
        read_boxes(path, split="val")


@pytest.mark.parametrize(
    "writer", [writers.coco_results, writers.voc, writers.yolo_folder, writers.kitti, writers.table]
)
def test_a_source_without_splits_is_read_whole_unless_one_is_named(writer, tmp_path):
    path = writer(tmp_path, OBJECTS)
    assert stems(path) == stems(path, HELD_OUT)
    assert read_boxes(path).split is None
    with pytest.raises(ValueError, match="no split 'val'"):
        read_boxes(path, split="val")


def test_a_path_may_name_its_own_split(tmp_path):
    coco = divided(coco_files, tmp_path / "coco", train="train2017", val="val2017") / "annotations"
    assert stems(coco / "instances_val2017.json", "val") == [STEMS["val"]]
    for split in ("train", "val2014"):
        with pytest.raises(ValueError, match="holds only 'val2017'"):
            read_boxes(coco / "instances_val2017.json", split=split)
    with pytest.warns(LabelWarning, match="training split was read for evaluation"):
        assert stems(coco / "instances_train2017.json", HELD_OUT) == [STEMS["train"]]
    shutil.move(coco / "instances_val2017.json", coco / "minival.json")
    assert stems(coco / "minival.json", "val", images=coco.parent) == [STEMS["val"]]
    export = writers.darknet(tmp_path / "test", OBJECTS)  # Its index has only the key `train`.
    assert len(stems(export, "test")) == len(stems(export, HELD_OUT)) == 4


def test_an_index_that_validates_on_its_training_images_is_reported(tmp_path):
    path = writers.ultralytics(tmp_path, OBJECTS)
    write(path, path.read_text("utf-8") + "val: images/train\n")
    assert "training split was read" in read_boxes(path, split=HELD_OUT).summary()


@pytest.mark.parametrize("layout", [voc_lists, yolo_index])
def test_given_images_are_looked_up_in_all_splits_unless_one_is_named(layout, tmp_path):
    path = divided(layout, tmp_path, train="train", test="test")
    with pytest.warns(LabelWarning, match="in all the splits"):
        assert stems(path, images=next(tmp_path.rglob("z.jpg"))) == ["z"]
    assert stems(path, "train", images=tmp_path) == ["a"]


def test_images_without_labels_stay_in_their_split(tmp_path):
    path = divided(yolo_subfolders, tmp_path, train="train", test="test")
    writers.images(path / "images" / "train", ["empty"])
    assert (stems(path), stems(path, "test")) == (["a", "empty"], ["z"])


def test_voc_lists_as_people_write_them(tmp_path):
    lists = writers.voc(tmp_path, OBJECTS) / "ImageSets" / "Main"
    write(lists / "val.txt", "")
    write(lists / "car_train.txt", "a  1\n")
    assert len(stems(tmp_path)) == 4
    assert stems(tmp_path, "car_train") == ["a"]
    write(lists / "trainval.txt", "data\\JPEGImages\\a.jpg\n")
    write(lists / "test.txt", "z.jpg\n")
    assert (stems(tmp_path), stems(tmp_path, HELD_OUT)) == (["a"], ["z"])
    assert stems(tmp_path / "Annotations" / "z.xml") == ["z"]


def test_the_default_choice_among_several_splits_is_reported(tmp_path):
    for split, stem in (("train", "a"), ("valid", "z")):
        writers.roboflow(tmp_path / "staging", {stem: OBJECTS[stem]})
        shutil.move(tmp_path / "staging" / "train", tmp_path / "yolo" / split)
        writers.table(tmp_path / "csv" / split, {stem: OBJECTS[stem]})
    write(tmp_path / "yolo" / "data.yaml", f"train: train/images\nval: valid\nnames: {CLASSES}")
    for path in (tmp_path / "yolo", tmp_path / "csv"):
        assert list(as_objects(read_boxes(path))) == ["a"]
        assert "`split`" in read_boxes(path).summary()
        assert list(as_objects(read_boxes(path, split="val"))) == ["z"]
        with pytest.raises(ValueError, match="no split 'test'"):
            read_boxes(path, split="test")
    write(writers.voc(tmp_path / "voc", OBJECTS) / "ImageSets/Main/trainval.txt", "z\n")
    assert list(as_objects(read_boxes(tmp_path / "voc", split="trainval"))) == ["z"]
