"""The ids and the masks in the file of `predict --coco`, given a model that is always right."""

import dataclasses
import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as mask_tools
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import comp_keras as ck
from comp_keras.cli.coco_output import CocoOutput

pytestmark = pytest.mark.filterwarnings("ignore::comp_keras.data.formats.read.LabelWarning")
CLASSES = ["tram", "BUS", "car"]  # The model's. No source has a tram.


def write_source(folder, image_ids, categories, used):
    """Writes two photos, each with a car and a bus that fill their boxes. `used` are their ids."""
    images, annotations = [], []
    for number, key in enumerate(image_ids):
        Image.new("RGB", (40, 20)).save(folder / f"{number}.png")
        images.append({"id": key, "file_name": f"{number}.png", "width": 40, "height": 20})
        for left, category in zip((number, 20), used, strict=True):
            outline = [left, 2, left + 9, 2, left + 9, 12, left, 12]
            entry = {"id": len(annotations) + 1, "image_id": key, "category_id": category}
            entry |= {"bbox": [left, 2, 9, 10], "segmentation": [outline], "area": 90, "iscrowd": 0}
            annotations.append(entry)
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "truth.json").write_text(json.dumps(content))
    return folder / "truth.json"


def written(photos, path):
    output, class_id = CocoOutput(photos, CLASSES), np.array([2, 1])
    answer = {"class_id": class_id, "probabilities": np.eye(3)[class_id]}
    answer |= {"visible": np.ones((2, 48, 48)), "in_front": np.full((2, 2), 0.5)}
    for photo in photos:
        output.add(photo, answer | {"hidden_share": np.zeros(2), "familiarity": np.ones(2)})
    output.write(path)
    return json.loads(path.read_text())


def test_the_output_lies_on_the_picture_that_the_source_labels(tmp_path):
    source = write_source(tmp_path, [1, 2], [category(1, "car"), category(2, "bus")], [1, 2])
    (exif := Image.Exif())[274] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "0.png", exif=exif)
    Image.new("RGB", (80, 40)).save(tmp_path / "1.png")
    found, true = written(ck.data.read_boxes(source), tmp_path / "out.json"), COCO(source)
    assert [(image["width"], image["height"]) for image in found["images"]] == [(40, 20)] * 2
    for ours, theirs in zip(found["annotations"], true.dataset["annotations"], strict=True):
        assert ours["bbox"] == theirs["bbox"]
        assert np.array_equal(mask_tools.decode(ours["segmentation"]), true.annToMask(theirs))


def category(key, name, parent=None):
    return {"id": key, "name": name, "supercategory": parent}


@pytest.mark.parametrize(
    ("image_ids", "categories", "ids"),
    [
        ([0, 9], [category(0, "Car"), category(7, "bus")], [8, 7, 0]),
        (["007", "7"], [category("1", "Car"), category("2", "bus")], ["3", "2", "1"]),
        (["b", "a"], [category("c", "car"), category("b", "Bus")], ["1", "b", "c"]),
        ([2**70, 2**70 + 1], [category(1, "car"), category(2, "bus")], [3, 2, 1]),
        # Roboflow's empty parent has the name of a class, or an id above those of the classes.
        ([1, 2], [category(0, "BUS"), category(1, "bus", "BUS"), category(2, "car")], [3, 1, 2]),
        ([1, 2], [category(1, "car", "all"), category(2, "bus"), category(3, "all")], [4, 2, 1]),
        ([1, 2], [category(1, "car", "Tram"), category(2, "bus"), category(9, "Tram")], [9, 2, 1]),
    ],
)
def test_cocoeval_scores_the_file_against_its_source(tmp_path, image_ids, categories, ids):
    source = write_source(tmp_path, image_ids, categories, used=ids[:0:-1])
    content = written(ck.data.read_boxes(source), tmp_path / "found.json")
    assert [image["id"] for image in content["images"]] == image_ids
    assert [entry["id"] for entry in content["categories"]] == ids
    truth = COCO(source)
    for results in (COCO(tmp_path / "found.json"), truth.loadRes(content["annotations"])):
        scoring = COCOeval(truth, results, "segm")
        scoring.evaluate(), scoring.accumulate(), scoring.summarize()
        assert scoring.stats[0] == pytest.approx(1)


@pytest.fixture
def photos(tmp_path):
    categories = [category(1, "car"), category(2, "bus")]
    return ck.data.read_boxes(write_source(tmp_path, [5, 1], categories, used=[1, 2]))


def test_an_image_without_an_id_gets_a_free_one_and_a_shared_id_is_refused(photos, tmp_path):
    def with_first_id(key):
        return photos.replace([dataclasses.replace(photos[0], image_id=key), photos[1]])

    content = written(with_first_id(None), tmp_path / "found.json")
    assert [image["id"] for image in content["images"]] == [2, 1]
    with pytest.raises(ValueError, match="both have the id 1"):
        CocoOutput(with_first_id(1), CLASSES)


def test_a_masks_memory_follows_its_box(photos, tmp_path):
    large = photos.replace([dataclasses.replace(photos[0], size=(9000, 12000))])
    tracemalloc.start()
    try:
        content = written(large, tmp_path / "found.json")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5e6  # A whole mask takes 108 MB.
    assert mask_tools.toBbox(content["annotations"][1]["segmentation"]).tolist() == [20, 2, 9, 10]
