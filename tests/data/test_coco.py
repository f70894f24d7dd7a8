import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from pycocotools import mask as mask_tools
from pycocotools.coco import COCO

from comp_keras.data import CocoCrops, CocoInstances
from tests.helpers import NAMES, save_coco, write_coco

pytestmark = pytest.mark.filterwarnings("ignore::comp_keras.data.formats.read.LabelWarning")
SIZE = (30, 40)
FIRST_BOX = np.zeros(SIZE, "uint8")
FIRST_BOX[4:24, 2:22] = 1
LISTED = [len(list(run)) for _, run in itertools.groupby(FIRST_BOX.ravel("F"))]
PACKED = mask_tools.encode(np.asfortranarray(FIRST_BOX))["counts"].decode()
OUTLINE = [2, 4, 22, 4, 22, 24, 2, 24]


@pytest.fixture
def content(tmp_path):
    return write_coco(tmp_path)


@pytest.mark.parametrize(
    "segmentation",
    [
        [OUTLINE],
        OUTLINE,
        [[1, 1, 9, 9], OUTLINE],
        {"size": SIZE, "counts": LISTED},
        {"size": SIZE, "counts": PACKED},
    ],
)
def test_every_form_of_mask(tmp_path, content, segmentation):
    content["annotations"][0]["segmentation"] = segmentation
    _, mask, labels = CocoInstances(save_coco(tmp_path, content)).read_scene(0, SIZE)
    assert_array_equal(mask == 1, FIRST_BOX)
    assert_array_equal(labels, [0, 1])


def test_a_byte_order_mark_and_backslashes(tmp_path):
    content = write_coco(tmp_path / "photos")
    for image in content["images"]:
        image["file_name"] = "photos\\" + image["file_name"]
    coco = CocoInstances(save_coco(tmp_path, content, "utf-8-sig"))
    assert coco.class_names == NAMES and len(coco.scenes(SIZE).images) == 6


def test_what_is_skipped_is_counted(tmp_path, content):
    entries = content["annotations"]
    entries[0]["segmentation"], entries[1]["segmentation"] = [], [[1, 2, 3, 4]]
    del entries[2]["segmentation"]
    entries[4]["image_id"], entries[6]["category_id"] = 999, 999
    coco = CocoInstances(save_coco(tmp_path, content))
    assert coco.skipped.total() == 5
    assert "6 photos, 7 boxes" in coco.summary()
    x, y = next(iter(coco.dataset(SIZE)))
    assert_array_equal(x["object_labels"][:2], [[-1, -1], [2, -1]])
    assert_array_equal(y[:2], [[0, 0, 0], [0, 0, 1]])


def test_crowds_small_objects_and_other_classes_stay_unlabelled(tmp_path, content):
    content["annotations"][0]["iscrowd"] = 1
    path = save_coco(tmp_path, content)
    assert_array_equal(CocoInstances(path).scenes(SIZE).object_labels[0], [-1, 1])
    assert_array_equal(CocoInstances(path, min_area=300).scenes(SIZE).object_labels[1], [1, -1])
    subset = CocoInstances(path, classes=[NAMES[2]], keep_empty=False).scenes(SIZE)
    assert_array_equal(subset.object_labels, [[-1, 0], [0, -1]] * 2)
    assert subset.masks.max() == 2


def test_masks_follow_resizing_and_flips(tmp_path, content):
    coco = CocoInstances(save_coco(tmp_path, content))
    x, _ = next(iter(coco.dataset((15, 20), shuffle=True, flip=True, seed=0).repeat(3).rebatch(18)))
    assert_array_equal(np.max(x["images"], axis=-1) > 145, x["masks"] > 0)
    assert set(x["masks"].numpy()[:, 7, 3]) == {1, 2}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda c: [a.update(segmentation=[], bbox=[1, 1, 9, 9]) for a in c["annotations"]],
            "only",
        ),
        (lambda c: c["images"][1].update(id=0), "several images one id"),
        (lambda c: [a.update(iscrowd=1) for a in c["annotations"]], "brush masks as crowds"),
        (lambda c: c.pop("annotations"), "not in COCO's instance format"),
    ],
)
def test_files_that_cannot_be_used_say_why(tmp_path, content, spoil, message):
    spoil(content)
    with pytest.raises(ValueError, match=message):
        CocoInstances(save_coco(tmp_path, content))


@pytest.mark.parametrize(
    "segmentation",
    [
        {"size": [9, 9], "counts": [81]},
        {"size": SIZE, "counts": "52"},
        [[1, 1, None, 2, 9, 9]],
        [["n/a"] * 6],
    ],
)
def test_a_bad_mask_costs_only_its_annotation(tmp_path, content, segmentation):
    content["annotations"][0]["segmentation"] = segmentation
    coco = CocoInstances(save_coco(tmp_path, content))
    assert "11 boxes" in coco.summary() and "coco.json annotation 1" in coco.summary()


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"width": 80}, "of another size"), ({"file_name": "x" * 5000}, "missing images")],
)
def test_an_image_that_does_not_fit_is_skipped_with_a_warning(tmp_path, content, change, cause):
    content["images"][1] |= change
    with pytest.warns(UserWarning, match=cause):
        assert len(CocoInstances(save_coco(tmp_path, content))) == 5


def test_the_habits_of_exporters(tmp_path, content):
    expected = CocoInstances(save_coco(tmp_path, content)).scenes(SIZE)
    for category in content["categories"]:
        category["supercategory"] = "project"
    content["categories"].append({"id": 99, "name": "project"})
    for image in content["images"]:
        image |= {"id": str(image["id"]), "file_name": f"..\\upload\\4\\{image['file_name']}"}
    for entry in content["annotations"]:
        entry["segmentation"] = [np.divide(entry["segmentation"][0], SIZE[::-1] * 4).tolist()]
    coco = CocoInstances(save_coco(tmp_path, content))
    assert coco.class_names == NAMES and "from 0 to 1" in coco.summary()
    assert_array_equal(coco.scenes(SIZE).masks, expected.masks)
    assert_array_equal(coco.scenes(SIZE).images, expected.images)


def test_an_object_on_a_larger_one_is_not_hidden(tmp_path, content):
    content["annotations"][1]["segmentation"] = [[0, 0, 40, 0, 40, 30, 0, 30]]
    assert CocoCrops(CocoInstances(save_coco(tmp_path, content))).hidden_shares()[1] == 0


def test_masks_drawn_without_the_exif_rotation(tmp_path, content):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(tmp_path / "0.png").copy().save(tmp_path / "0.png", exif=exif)
    image, mask, _ = CocoInstances(save_coco(tmp_path, content)).read_scene(0, SIZE[::-1])
    assert_array_equal(image.max(axis=-1) > 145, mask > 0)


def test_crops_and_their_hidden_share(tmp_path, content):
    halves = [[2, 4, 7, 4, 7, 24, 2, 24], [17, 4, 22, 4, 22, 24, 17, 24]]
    content["annotations"][0]["segmentation"] = halves
    content["annotations"][1]["segmentation"] = [[7, 0, 17, 0, 17, 30, 7, 30]]
    crops = CocoCrops(CocoInstances(save_coco(tmp_path, content)))
    assert len(crops) == 12
    assert crops.read(1).shape == (20, 20, 3)
    assert crops.read_mask(1).mean() == 0.5
    assert crops.hidden_shares()[1] == pytest.approx(0.5, abs=0.02)
    assert list(crops.levels()[:3]) == ["L0", "L2", "L0"]


@pytest.mark.parametrize(
    ("annotations", "images"),
    [
        ("coco_tiny/annotations/instances_train2017.json", "coco_tiny/train2017"),
        ("coco_tiny/annotations/instances_val2017.json", "coco_tiny/val2017"),
        ("voc_instances/train.json", "voc_instances/train"),
        ("voc_instances/test.json", "voc_instances/test"),
        ("coco_exports/labelme/annotations.json", "coco_exports/labelme"),
    ],
)
def test_real_files_agree_with_pycocotools(shared_data, annotations, images):
    coco, oracle = (
        CocoInstances(shared_data / annotations, shared_data / images),
        COCO(shared_data / annotations),
    )
    for row, image_id in list(enumerate(oracle.imgs))[:25]:
        size = coco.records[row].size
        union = sum(map(oracle.annToMask, oracle.imgToAnns[image_id]), np.zeros(size))
        assert_array_equal(coco.read_scene(row, size)[1] > 0, union > 0)


def test_coco_sub(shared_data):
    path = shared_data / "coco_tiny/annotations/instances_train2017.json"
    coco = CocoInstances.coco_sub(path)
    assert coco.class_names == CocoInstances(path).class_names[1:21]
    assert coco.areas.max(axis=1).min() >= 7000


def test_classes_are_chosen_in_any_letter_case(tmp_path, content):
    path = save_coco(tmp_path, content)
    coco = CocoInstances(path, classes=[NAMES[2].upper(), "other"])
    assert_array_equal(coco.labels[:, 0], CocoInstances(path).labels[:, 2])
    assert CocoCrops(coco, all_classes=False).class_names == [NAMES[2].upper()]
