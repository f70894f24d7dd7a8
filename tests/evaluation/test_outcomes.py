import math
from pathlib import Path

import numpy as np
import pytest

from comp_keras.data.photos import Photo
from comp_keras.evaluation.audit import Place
from comp_keras.evaluation.outcomes import MultiLabelOutcomes, Outcomes, mark_of
from comp_keras.evaluation.photo_plot import box_thumbnail


def test_an_unknown_occlusion_is_not_clean():
    marks = {"occluded": np.array([0, 1, 2, 3, 3]), "truncated": np.array([0, 0, 0, 0, 0.3])}
    photo = Photo(Path("a.png"), (9, 9), np.ones((5, 4)), np.zeros(5, int), **marks)
    assert [mark_of(photo, row) for row in range(5)] == [
        *("clean", "occluded", "occluded", "occlusion unknown", "truncated")
    ]
    photo = Photo(
        photo.path, (9, 9), photo.boxes, photo.labels, visibility=np.array([1, 0.3, np.nan])
    )
    assert [mark_of(photo, row) for row in range(3)] == ["clean", "occluded", "occlusion unknown"]


def test_multi_label_mistakes_are_ordered_by_how_wrong_they_are():
    outcomes = MultiLabelOutcomes(["a", "b"])
    for number, probabilities in enumerate([(0.6, 0.4), (0.9, 0.7), (0.1, 0.6), (0.3, 0.8)]):
        outcomes.add(Path(str(number)), np.array([50, 0]), np.array(probabilities), None)
    assert [mistake[:4] for mistake in outcomes.mistakes] == [
        ("2", "a", None, 0.1),
        ("3", None, "b", 0.8),
        ("1", None, "b", 0.7),
    ]


def test_a_thumbnail_keeps_the_box_on_its_object_and_lets_the_photo_go():
    image = np.zeros((1500, 3000, 3), "uint8")
    image[100:1000, 1800:2900] = 1
    pixels, box = box_thumbnail(image, np.array([1800, 100, 2900, 1000], "float32"))
    rows, columns = np.nonzero(pixels[..., 0])
    assert np.abs(box - (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)).max() < 1.5
    assert pixels.base is None and max(pixels.shape) <= 600


def test_the_hidden_share_is_scored_where_the_labels_have_a_visibility():
    outcomes = Outcomes(["only"])
    for found, true in ((0.1, 0), (0.3, 0.5), (0.9, math.nan)):
        outputs = {"probabilities": np.ones(1), "hidden_share": np.float32(found)}
        outcomes.add(Place(Path("a.jpg")), 0, outputs, None, true_share=true)
    summary = outcomes.summary()
    assert math.isnan(summary["accuracy"]) and "classes" not in summary
    assert summary["hidden_share"] == pytest.approx(
        {"objects": 2, "mean_error": 0.15, "of_whole": 0.1}
    )
