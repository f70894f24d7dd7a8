"""Random photos, splits and boxes read back the same, whichever layout and writer they have."""

import warnings

import numpy as np
import pytest

from comp_keras.data import read_boxes
from comp_keras.data.formats.splits import HELD_OUT, TRAINING
from tests import label_writers as writers
from tests.data.layouts import LAYOUTS
from tests.label_writers import CLASSES, HEIGHT, WIDTH, as_objects

with warnings.catch_warnings(action="ignore"):  # It warns that it works without OpenCV.
    import supervision

pytestmark = pytest.mark.filterwarnings("ignore::comp_keras.data.formats.read.LabelWarning")
SPELLINGS = {
    "train": ["train", "Training", "train2017"],
    "val": ["val", "valid", "Validation", "val2017"],
    "test": ["test", "testing"],
}


def random_splits(rng):
    """Maps the kind of each split to its spelling and its objects."""
    splits = {}
    for kind in ["train", *rng.permutation(["val", "test"])[: rng.integers(1, 3)]]:
        objects = {}
        for _ in range(rng.integers(1, 4)):
            stem = rng.choice(["{}", "IMG_{}", "café {}.v2", "{}.webp"]).format(rng.integers(10**6))
            objects[stem] = [
                (str(rng.choice(CLASSES)), random_box(rng)) for _ in range(rng.integers(1, 4))
            ]
        splits[str(kind)] = str(rng.choice(SPELLINGS[kind])), objects
    return splits


def random_box(rng):
    x, y = (sorted(rng.choice(side + 1, 2, replace=False).tolist()) for side in (WIDTH, HEIGHT))
    return [x[0], y[0], x[1], y[1]]


def by_supervision(export):
    """Turns one of supervision's exports into a layout with a folder for each split."""

    def layout(folder, splits):
        for name, objects in splits.items():
            writers.images(folder / name / "images", objects)
            detections = {
                str(folder / name / "images" / f"{stem}.jpg"): supervision.Detections(
                    np.array([box for _, box in pairs], float),
                    class_id=np.array([CLASSES.index(label) for label, _ in pairs]),
                )
                for stem, pairs in objects.items()
            }
            export(
                supervision.DetectionDataset(CLASSES, list(detections), detections), folder / name
            )
        return folder

    layout.__name__ = export.__name__
    return layout


@by_supervision
def supervision_coco(data, folder):
    data.as_coco(annotations_path=str(folder / "_annotations.coco.json"))


@by_supervision
def supervision_voc(data, folder):
    data.as_pascal_voc(annotations_directory_path=str(folder / "Annotations"))


@by_supervision
def supervision_yolo(data, folder):
    data.as_yolo(None, str(folder / "labels"), str(folder / "data.yaml"))


@by_supervision
def supervision_labelme(data, folder):
    data.as_labelme(annotations_directory_path=str(folder / "annotations"))


def in_folders(writer):
    def layout(folder, splits):
        for name, objects in splits.items():
            writer(folder / name, objects)
        return folder

    layout.__name__ = f"{writer.__name__}_in_folders"
    return layout


@pytest.mark.parametrize(
    "layout",
    [
        *LAYOUTS,
        *(supervision_coco, supervision_voc, supervision_yolo, supervision_labelme),
        *map(in_folders, (writers.label_img, writers.yolo_folder, writers.retinanet)),
        *map(in_folders, (writers.cvat, writers.cvat_video)),
    ],
    ids=lambda layout: layout.__name__,
)
def test_every_split_reads_back_the_same(layout, tmp_path):
    for seed in range(5):
        splits = random_splits(np.random.default_rng(seed))
        path = layout(tmp_path / str(seed), dict(splits.values()))
        defaults = {
            None: "train",
            TRAINING: "train",
            HELD_OUT: "val" if "val" in splits else "test",
        }
        for wanted, kind in (defaults | {kind: kind for kind in SPELLINGS}).items():
            if kind not in splits:
                with pytest.raises(ValueError, match=f"no split '{kind}'"):
                    read_boxes(path, split=wanted)
                continue
            photos, (name, objects) = read_boxes(path, split=wanted), splits[kind]
            assert as_objects(photos) == objects, (seed, wanted)
            assert (len(photos), photos.split.lower()) == (len(objects), name.lower())
            assert not photos.skipped
