import dataclasses
import gc
import types
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import comp_keras as ck
from comp_keras.compnet.amodal.grid import GRID, enlarge_mask, paste_mask
from comp_keras.compnet.amodal.overlaps import where_touching
from comp_keras.compnet.amodal.pipeline import classify_boxes
from comp_keras.data.resizing import crops
from tests.helpers import FIXTURES, NAMES, disc_photo

KEYS = {"class_id", "probabilities", "familiarity", "visible", "shape", "hidden_share", "in_front"}
KEYS |= {"ignored"}
BOXES = np.float32([[10, 10, 50, 50], [32, 14, 72, 54], [90, 30, 126, 66]])


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2]])
def test_boxes_alone_give_classes_masks_hidden_shares_and_order(box_model, order):
    labels = np.array([0, 2, 1])
    image, masks = disc_photo(BOXES[order], labels[order], np.random.default_rng(5))
    scene = ck.explain_photo(box_model, image, BOXES)
    assert set(scene) == KEYS
    assert_array_equal(scene["class_id"], labels)
    for row, truth in zip(order, masks, strict=True):
        assert iou(paste_mask(scene["visible"][row], BOXES[row], truth.shape), truth) > 0.75
    back, front, apart = order
    assert scene["in_front"][front, back] > 0.8
    assert_array_equal(scene["in_front"][apart], 0.5)
    assert scene["hidden_share"][back] == pytest.approx(0.33, abs=0.12)
    assert scene["hidden_share"][[front, apart]].max() < 0.12


@pytest.mark.parametrize(
    ("argument", "heads_alone"), [("shared", False), ("lost", False), ("lost", True)]
)
def test_a_neighbours_cells_count_less_for_the_class(box_model, argument, heads_alone):
    image, _ = disc_photo(BOXES[1:], [0, 1], np.random.default_rng(5))
    first, second = crops(image, BOXES[1:], box_model.image_size)
    halves = np.hstack([first[:, :32], second[:, 32:]])[None].astype("float32")
    features, sublayers = box_model.backbone_features(halves), box_model.sublayers
    if heads_alone:
        sublayers = dataclasses.replace(sublayers, linear_term=None, pooling=None, votes=None)
    left = np.float32(np.arange(GRID) < GRID // 2) * np.ones((1, GRID, 1), "float32")
    found = [
        classify_boxes(sublayers, features, None, **{"shared": 0 * left, argument: cells})[0][0]
        for cells in (left, 0 * left, 1 - left)
    ]
    if not heads_alone:
        assert_allclose(found[1], box_model.predict_on_batch(halves)[0], atol=1e-4)
    leads_of_first = np.log(found) @ [1, -1, 0]
    assert (np.diff(leads_of_first) > 0.1).all()


def test_given_masks_stand_in_for_the_models_own(box_model):
    image, masks = disc_photo(BOXES, [0, 2, 1], np.random.default_rng(5))
    own = ck.explain_photo(box_model, image, BOXES)
    masks[0, :30], masks[2] = False, False  # The first is not what the photo shows.
    detections = types.SimpleNamespace(xyxy=BOXES, mask=masks)
    for boxes, options in ((BOXES, {"masks": masks}), (detections, {})):
        scene = ck.explain_photo(box_model, image, boxes, **options)
        pasted = ck.paste_masks(scene["visible"], BOXES, image.shape[:2])
        assert iou(pasted[:2], masks[:2]) > 0.97
        assert_allclose(scene["visible"][2], own["visible"][2], atol=1e-5)
    with pytest.raises(ValueError, match=r"`masks` must have shape \(3, 70, 130\)"):
        ck.explain_photo(box_model, image, BOXES, masks=masks[:, ::2])


@pytest.mark.parametrize(
    ("left", "width", "order"), [(40, 48, 0.99), (43, 48, 0.55), (30, 20, 0.7)]
)
def test_only_objects_that_touch_have_a_sure_order(left, width, order):
    boxes, visible = (
        np.float32([[0, 0, 40, 40], [left, 0, left + 40, 40]]),
        np.ones((2, 48, 48), "f"),
    )
    visible[0, :, width:] = 0
    found = where_touching(
        np.float32([[0.5, 0.99], [0.01, 0.5]]), tf.constant(visible), tf.constant(boxes)
    )
    assert_allclose(found, [[0.5, order], [1 - order, 0.5]], atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_the_outputs_agree_with_each_other_and_follow_the_boxes_order(box_model, seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(256, size=(*rng.integers(30, 90, 2), 3), dtype="uint8")
    corners = rng.uniform(-10, 25, (18, 2))
    boxes = np.hstack([corners, corners + rng.uniform(11, 70, corners.shape)])
    scene, turn = ck.explain_photo(box_model, image, boxes), rng.permutation(18)
    for key in KEYS - {"class_id"}:
        assert ((scene[key] >= 0) & (scene[key] <= 1)).all(), key
    assert (scene["visible"] <= scene["shape"] + 1e-6).all()
    seen = scene["visible"].sum(axis=(1, 2)) / scene["shape"].sum(axis=(1, 2))
    assert (scene["hidden_share"] >= 1 - seen - 1e-4).all()
    assert_allclose(scene["in_front"] + scene["in_front"].T, 1, atol=1e-5)
    assert_array_equal(scene["class_id"], scene["probabilities"].argmax(axis=1))
    again = ck.explain_photo(box_model, image, boxes.clip(0, image.shape[1::-1] * 2)[turn])
    assert_allclose(again["in_front"], scene["in_front"][turn][:, turn], atol=5e-3)
    assert_allclose(again["visible"], scene["visible"][turn], atol=5e-3)


def test_no_boxes_a_blank_photo_and_given_classes(box_model):
    blank = np.zeros((70, 130, 3), "uint8")
    scene = ck.explain_photo(box_model, blank, [])
    assert set(scene) == KEYS
    assert [scene[key].shape for key in ("probabilities", "in_front")] == [(0, 3), (0, 0)]
    assert len(ck.plot_photo(blank, [], scene).axes) == 1
    scene = ck.explain_photo(box_model, blank, [[0, 0, 130, 70], [3, 3, 4, 4]], class_id=[2, 1])
    assert scene["class_id"].tolist() == [2, 1]
    assert all(np.isfinite(values).all() for values in scene.values())


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[0, 0, 9, 9], [5, 5, 5, 9]], "Row 1 .* empty or inverted"),
        ([[0, 0, 9, 9], [0, 0, 9, 9], [0, 0, np.inf, 9]], "Row 2 .* not finite"),
        ([[50, 0, 60, 9]], "Row 0 .* 40 x 30 image"),
        ([[0.1, 0.1, 0.9, 0.9]], "Row 0 .* in pixels"),
        ([0, 0, 9, 9], r"shape \(N, 4\)"),
        ([[0, 0, 9, 9]] * 5001, "over 5,000"),
    ],
)
def test_bad_boxes_are_refused_by_their_row(box_model, boxes, message):
    with pytest.raises(ValueError, match=message):
        ck.explain_photo(box_model, np.zeros((30, 40, 3), "uint8"), boxes)


@pytest.mark.parametrize(
    "name", ["compositional_net", pytest.param("free_size", marks=pytest.mark.slow)]
)
def test_a_model_of_crops_gives_what_it_can_and_is_not_kept_alive(name):
    model = keras.saving.load_model(FIXTURES / "format_1" / f"{name}.keras")
    image, masks = disc_photo(BOXES, [0, 2, 1], np.random.default_rng(5))
    with pytest.warns(UserWarning, match="adapted on crops"):
        scene = ck.explain_photo(model, image, BOXES)
    assert np.isnan(scene["familiarity"]).all()
    assert iou(paste_mask(scene["visible"][2], BOXES[2], image.shape[:2]), masks[2]) > 0.6
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_the_picture_names_each_object_as_text(box_model):
    image, _ = disc_photo(BOXES, [0, 2, 1], np.random.default_rng(5))
    figure = ck.plot_photo(image, BOXES, ck.explain_photo(box_model, image, BOXES))
    lines = [text.get_text() for text in figure.texts[1::2]]
    assert lines[0].startswith("0  blue") and lines[0].endswith("behind 1")
    assert lines[1].startswith(f"1  {NAMES[2]}")
    figure.draw_without_rendering()  # The name would be broken mathematics.


def test_a_thin_box_still_has_a_pixel():
    window, values = enlarge_mask(np.ones((4, 4)), np.float32([9.6, 2, 10, 5]))
    assert window == np.s_[2:5, 9:10] and values.shape == (3, 1)
