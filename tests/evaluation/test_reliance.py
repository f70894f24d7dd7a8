import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_array_equal

import comp_keras as ck
from comp_keras.evaluation.reliance import RelianceReport
from comp_keras.evaluation.report import backgrounds_section
from tests.helpers import biased_squares, small_classifier, small_vit, write_images

X, Y, GROUNDS = biased_squares(200, usual=0.8)


def by_colour():
    """Returns a classifier that names the background's class."""
    same = layers.Conv2D(
        3, 1, use_bias=False, kernel_initializer=lambda *_, **__: np.eye(3)[None, None]
    )
    head = layers.Dense(2, kernel_initializer="identity")
    pooling = [layers.AveragePooling2D(2), layers.GlobalAveragePooling2D()]
    return keras.Sequential(
        [keras.Input((32, 32, 3)), layers.Rescaling(1 / 255), same, *pooling, head]
    )


@pytest.mark.parametrize("masks", [None, X["masks"]])
def test_a_model_that_reads_the_background_is_found_out(masks):
    report = ck.evaluation.background_reliance(by_colour(), X["images"], Y, masks)
    assert_array_equal(report.suggested, GROUNDS)
    found, count = report.to_dict(), int(np.sum(GROUNDS != Y))
    assert found["background_alone"] == pytest.approx(1 - count / 200)
    assert (found["images"], found["chance"], found["usual"]["accuracy"]) == (200, 0.5, 1)
    wilson = pytest.approx([0, 1.96**2 / (count + 1.96**2)], abs=1e-4)
    assert found["unusual"] == {"images": count, "accuracy": 0, "interval": wilson}
    assert "does worse" in str(report)


def test_the_objects_do_not_count_as_background():
    x, y, _ = biased_squares(200, usual=0.5)
    x["images"][:, 8:24, 8:24] = 255 * y[:, None, None, None]
    report = ck.evaluation.background_reliance(small_classifier(classes=2), (x, y))
    assert report.to_dict()["background_alone"] < 0.6 and "say little" in report.verdict


def test_too_few_unusual_images_are_said_to_be_too_few(tmp_path):
    x, y, _ = biased_squares(60, usual=1, classes=3)
    folder = ck.data.ImageFolder(write_images(tmp_path, x["images"], y))
    report = ck.evaluation.background_reliance(small_vit(), folder)
    assert "too few" in report.verdict and report.to_dict()["unusual"]["images"] < 5


@pytest.mark.parametrize(
    ("activation", "data", "message"),
    [
        ("sigmoid", (X["images"], Y), "multi-label"),
        ("softmax", (X["images"][:4], Y[:4]), "needs 10 images"),
        ("softmax", (X["images"] / 255, Y), "0 to 255"),
        ("softmax", (X["images"], Y, X["masks"][:, :8]), "like the images"),
    ],
)
def test_what_cannot_be_measured_is_refused(activation, data, message):
    with pytest.raises(ValueError, match=message):
        ck.evaluation.background_reliance(small_classifier(activation, 2), *data)


@pytest.mark.parametrize(("usual", "shown"), [(0.8, True), (0.5, False)])
def test_the_report_shows_images_only_if_their_backgrounds_tell(usual, shown):
    labels = np.arange(100) % 2
    suggested = np.where(np.arange(100) < 100 * usual, labels, 1 - labels)
    report = RelianceReport(np.arange(100), labels, labels, suggested)
    section = backgrounds_section(report, ["a", "b"], lambda row: (row, X["images"][row]))
    assert report.verdict in section and ("<figure" in section) == shown
