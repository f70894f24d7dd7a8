"""A detector's output as it is: scores, duplicates, and the masks in the photo."""

import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pycocotools import mask as mask_tools

import comp_keras as ck
from comp_keras.compnet.amodal.detections import read_detections
from tests.helpers import disc_photo

BOXES = np.float32([[10, 10, 50, 50], [32, 14, 72, 54], [90, 30, 126, 66]])
IMAGE, MASKS = disc_photo(BOXES, [0, 2, 1], np.random.default_rng(5))
# A duplicate of the first object, the three objects, a weak box, and one squeezed against the edge.
ROWS = np.float32([[11, 10, 51, 50], *BOXES, [20, 20, 100, 60], [130, 5, 130, 30]])
SCORES = np.float32([0.6, 0.9, 0.8, 0.25, 0.2, 0.7])
IGNORED = [True, False, False, False, True, True]


def test_weak_and_repeated_boxes_get_answers_but_change_no_others(box_model):
    scene = ck.explain_photo(box_model, IMAGE, np.column_stack([ROWS, SCORES]))
    assert scene["ignored"].tolist() == IGNORED
    for key, values in ck.explain_photo(box_model, IMAGE, BOXES).items():
        assert_array_equal(scene[key][1:4, 1:4] if key == "in_front" else scene[key][1:4], values)
    assert (scene["in_front"][IGNORED] == 0.5).all() and (
        scene["in_front"][:, IGNORED] == 0.5
    ).all()
    assert scene["class_id"][0] == 0 and all(np.isfinite(x).all() for x in scene.values())
    figure = ck.plot_photo(IMAGE, np.column_stack([ROWS, SCORES]), scene)
    assert [text.get_text()[0] for text in figure.texts[1::2]] == ["1", "2", "3"]
    assert ck.explain_photo(box_model, IMAGE, [[*BOXES[0], 0.4]], min_score=0.5)["ignored"].all()


@pytest.mark.parametrize(
    "boxes",
    [
        np.column_stack([ROWS, SCORES, np.arange(6)]).tolist(),
        types.SimpleNamespace(xyxy=ROWS, conf=SCORES),
        types.SimpleNamespace(xyxy=ROWS, confidence=SCORES),
    ],
)
def test_each_form_of_detections_reads_alike(boxes):
    found = read_detections(boxes, (70, 130))
    assert_array_equal(found.boxes, [*ROWS[:5], [129, 5, 130, 6]])
    assert found.ignored(0.25).tolist() == IGNORED


def test_boxes_without_scores_are_labels():
    for boxes in (ROWS[:5], types.SimpleNamespace(xyxy=ROWS[:5], confidence=None)):
        assert not read_detections(boxes, (70, 130)).ignored(1).any()


@pytest.mark.parametrize("seed", range(5))
def test_exactly_the_duplicates_of_kept_boxes_are_ignored(seed):
    rng = np.random.default_rng(seed)
    boxes, scores = rng.uniform(0, 8, (40, 4)) + np.array([5, 5, 50, 50]), rng.random(40)
    ignored = read_detections(np.column_stack([boxes, scores]), (70, 130)).ignored(0.25)
    sized = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    repeats = (mask_tools.iou(sized, sized, [0] * 40) > 0.8) & (scores[:, None] < scores) & ~ignored
    assert_array_equal(ignored, (scores < 0.25) | repeats.any(axis=1))


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[0.1, 0.1, 0.9, 0.9, 0.8]], "in pixels"),
        ([[9, 0, 5, 9, 0.8]], "is inverted"),
        (types.SimpleNamespace(xyxy=BOXES, conf=[1]), "3 boxes but 1 scores"),
        (np.ones((2, 7)), "scores in the fifth column"),
    ],
)
def test_detections_that_make_no_sense_are_refused(boxes, message):
    with pytest.raises(ValueError, match=message):
        read_detections(boxes, (70, 130))


def test_masks_are_pasted_where_their_boxes_were_clipped():
    masks = np.zeros((2, 4, 4))
    masks[0, :, :2], masks[1] = 1, 0.6
    expected = np.zeros((2, 20, 30), bool)
    expected[0, 2:10, 0:4], expected[1, 15:, 20:] = True, True
    assert_array_equal(
        ck.paste_masks(masks, [[-5, 2, 8, 10], [20, 15, 40, 40]], (20, 30)), expected
    )
    assert ck.paste_masks(masks[:0], [], (20, 30)).shape == (0, 20, 30)
    with pytest.raises(ValueError, match="each of the 1 boxes"):
        ck.paste_masks(masks, [[0, 0, 9, 9]], (20, 30))


def test_supervision_draws_the_masks_of_its_own_detections(box_model):
    import supervision as sv

    detections = sv.Detections(ROWS, confidence=SCORES)
    scene = ck.explain_photo(box_model, IMAGE, detections)
    detections.class_id = scene["class_id"]
    detections.mask = ck.paste_masks(scene["visible"], detections, IMAGE.shape[:2])
    kept = detections[~scene["ignored"] & (scene["hidden_share"] < 0.2)]
    assert_array_equal(kept.xyxy, BOXES[1:])
    tinted = (sv.MaskAnnotator().annotate(IMAGE.copy(), kept) != IMAGE).any(axis=-1)
    assert np.mean(tinted == (MASKS[1] | MASKS[2])) > 0.95
    assert not len(ck.explain_photo(box_model, IMAGE, sv.Detections.empty())["ignored"])
