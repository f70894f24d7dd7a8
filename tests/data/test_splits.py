import json
import shutil

import pytest

from comp_keras.data import ImageFolder, read_boxes
from comp_keras.data.folders import read_class_folders
from comp_keras.data.formats.read import LabelWarning, holds_boxes
from comp_keras.data.formats.splits import HELD_OUT, TRAINING
from tests import label_writers as writers
from tests.data.layouts import LAYOUTS, coco_files, voc_lists, yolo_index, yolo_subfolders
from tests.label_writers import CLASSES, as_objects, random_objects, write

pytestmark = pytest.mark.filterwarnings("ignore::comp_keras.data.formats.read.LabelWarning")
OBJECTS = random_objects()
STEMS = {"train": "a", "val": "café v1.2", "test": "z"}


def stems(path, split=None, **options):
    return sorted(photo.path.stem for photo in read_boxes(path, split=split, **options))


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
    write(path / "train.txt", "images/train/a.jpg\n")  # The folders count before such a list.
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


@each_layout
def test_training_takes_one_split_even_if_images_are_given(layout, tmp_path):
    path = divided(layout, tmp_path, train="train", val="val")
    assert stems(path, TRAINING) == stems(path, TRAINING, images=tmp_path) == [STEMS["train"]]


@each_layout
def test_one_given_image_is_found_in_its_own_split(layout, tmp_path):
    path = divided(layout, tmp_path, train="train", test="test")
    assert stems(path, images=next(tmp_path.rglob("z.jpg"))) == ["z"]


def test_the_summary_states_the_format_the_split_and_the_counts(tmp_path):
    photos = read_boxes(divided(voc_lists, tmp_path / "a", train="train", val="valid"), split="val")
    assert photos[:1].summary().endswith("1 photos, 3 boxes, 3 classes, voc format (split: valid)")
    assert "cvat format (read whole)" in read_boxes(writers.cvat(tmp_path / "b", OBJECTS)).summary()


@pytest.mark.parametrize("writer", [writers.label_img, writers.labelme, writers.voc])
@pytest.mark.parametrize("classes", [("bus", "car", "train"), ("bus", "Train")])
def test_a_class_called_train_is_a_class(writer, classes, tmp_path):
    for name in classes:
        writer(tmp_path / name, {"a": [(name, [1, 2, 30, 20])]})
    for split in (None, TRAINING, HELD_OUT):
        photos = read_boxes(tmp_path, split=split)
        assert (photos.counts(), photos.split) == (dict.fromkeys(classes, 1), None)
        assert not photos.assumed


def test_a_class_called_train_may_have_splits_and_lie_in_one(tmp_path):
    for name in ("bus", "train"):
        for split in ("train", "val"):
            objects = {split: [(name, [1, 2, 30, 20])]}
            writers.label_img(tmp_path / "by_class" / name / split, objects)
            writers.label_img(tmp_path / "by_split" / split / name, objects)
    for path in tmp_path.iterdir():
        assert (stems(path), stems(path, HELD_OUT)) == (["train"] * 2, ["val"] * 2)


def test_folders_beside_the_splits_are_never_dropped_or_scored_in_silence(tmp_path):
    for name, stem in (("train", "a"), ("extra", "z")):
        writers.label_img(tmp_path / name, {stem: OBJECTS[stem]})
    assert "training split was read" in read_boxes(tmp_path, split=HELD_OUT).summary()
    assert stems(tmp_path, "train") == ["a"]
    writers.label_img(tmp_path / "eval", {"b": OBJECTS["a"]})
    assert (stems(tmp_path), stems(tmp_path, HELD_OUT)) == (["a"], ["b"])
    assert f"left out, such as {tmp_path / 'extra'}" in read_boxes(tmp_path).summary()


def test_lists_that_overlap_or_leave_files_out_are_reported(tmp_path):
    lists = writers.voc(tmp_path, OBJECTS) / "ImageSets" / "Main"
    write(lists / "trainval.txt", "a\nz\n")
    write(lists / "val.txt", "z\n")
    summary = read_boxes(tmp_path, split=HELD_OUT).summary()
    assert "training split was read" in summary
    assert "2 label files are in no list" in summary
    write(lists / "train.txt", "a\n")
    assert "training split was read" not in read_boxes(tmp_path, split=HELD_OUT).summary()


def test_one_file_is_divided_by_the_folders_of_its_images(tmp_path):
    for split in ("train", "val"):
        writers.images(tmp_path / "test" / split, [split])
    rows = "".join(f"test/{split}/{split}.jpg,1,2,30,20,car\n" for split in ("train", "val"))
    path = write(tmp_path / "boxes.csv", rows)
    assert (stems(path), stems(path, HELD_OUT)) == (["train"], ["val"])
    assert stems(write(tmp_path / "val.csv", rows), HELD_OUT) == ["train", "val"]


def test_the_standard_folders_of_coco_and_label_studio(tmp_path):
    coco = divided(coco_files, tmp_path / "coco", train="train2017", val="val2017")
    for file in list((coco / "annotations").iterdir()):
        for task in ("captions", "person_keypoints"):
            shutil.copy(file, file.with_name(file.name.replace("instances", task)))
    assert holds_boxes(coco)
    assert (stems(coco), stems(coco, HELD_OUT)) == ([STEMS["train"]], [STEMS["val"]])
    writers.images(tmp_path / "studio" / "images", OBJECTS)
    writers.yolo_files(tmp_path / "studio" / "labels", OBJECTS)
    write(tmp_path / "studio" / "notes.json", json.dumps({"categories": [], "info": {}}))
    assert read_boxes(tmp_path / "studio").format == "yolo"


def test_data_sets_side_by_side_are_no_classes_and_metadata_is_no_label(tmp_path):
    for name in ("bus", "car", "train"):
        writers.images(tmp_path / "classes" / name, ["a"])
        writers.voc(tmp_path / "devkit" / name, OBJECTS)
        writers.mot(tmp_path / "mot" / name, OBJECTS)
    write(tmp_path / "classes" / "credits.json", json.dumps([{"file_name": "bus/a.jpg"}]))
    write(tmp_path / "classes" / "train" / "a.xml", writers.voc_xml(OBJECTS["a"]))
    assert [holds_boxes(tmp_path / name) for name in ("classes", "devkit", "mot")] == [0, 1, 1]
    assert read_class_folders(tmp_path / "classes").class_names == ["bus", "car", "train"]


def test_class_folders_are_divided_by_the_same_rule(tmp_path):
    for split in ("Train", "validation"):
        for name in ("bus", "train"):
            writers.images(tmp_path / split / name, [split])
    writers.images(tmp_path / "test", ["unlabelled"])
    assert not holds_boxes(tmp_path)
    for split, name in ((TRAINING, "Train"), (HELD_OUT, "validation"), ("val", "validation")):
        folder = read_class_folders(tmp_path, split=split)
        assert [path.stem for path in folder.paths] == [name] * 2
        assert f"(split: {name.lower()})" in folder.summary()
    with pytest.raises(ValueError, match="no split 'val'"):
        read_class_folders(tmp_path / "Train", split="val")
    with pytest.raises(ValueError, match="holds the splits"):
        ImageFolder(tmp_path)
