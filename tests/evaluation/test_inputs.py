"""Each measure gives the same figure for data in any form."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose
from PIL import Image

import comp_keras as ck
from comp_keras import evaluation
from tests.helpers import NAMES, Batches, stripes, tiny_classifier, with_masks

IMAGES, LABELS = (rows[[0, 3, 1, 4, 2, 5]] for rows in stripes(2, (16, 16)))
X = with_masks(IMAGES)
SCENES = ck.data.Scenes(IMAGES, X["masks"], LABELS[:, None], NAMES)
MEASURES = {
    "context": lambda *args, **kw: list(evaluation.context_precision(*args, **kw).values()),
    "shift": lambda *args, **kw: evaluation.activation_shift(*args, **kw)["shift"],
    "back-traces": evaluation.guided_backpropagation,
    "mass": evaluation.localization_mass,
    "occlusion": lambda *args, **kw: (
        evaluation.evaluate_occlusion(*args, diffuse=False, verbose=False, **kw).image_means
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("folder")
    for row, label in enumerate(LABELS):
        for part, pixels in (("images", IMAGES), ("masks", X["masks"].astype("uint8"))):
            (root / part / NAMES[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[row]).save(root / part / NAMES[label] / f"{row}.png")
    return ck.data.ImageFolder(root / "images", NAMES[::-1], masks=root / "masks")


@pytest.mark.parametrize("measure", MEASURES.values(), ids=MEASURES)
def test_all_forms_agree_and_are_checked(measure, folder):
    base = tiny_classifier()
    taught = ck.teach_compositionality(base, preprocess="mobilenet", class_names=NAMES)
    expected = measure(base, (X, LABELS), preprocess="mobilenet")
    for data in (folder, Batches(X, 2 - LABELS, class_names=NAMES[::-1])):
        assert_allclose(measure(taught, data), expected, atol=1e-5)
    with pytest.raises(ValueError, match="Do not divide"):
        measure(taught, tf.data.Dataset.from_tensors((with_masks(IMAGES / 255), LABELS)))
    with pytest.raises(ValueError, match="mark nothing"):
        measure(taught, ({**X, "masks": 0 * X["masks"]}, LABELS))
    with pytest.raises(ValueError, match="`preprocess`"):
        measure(base, folder)


def test_scenes_and_photos_serve_too(disc_photos):
    model = tiny_classifier(layers.Rescaling(1 / 255))
    assert evaluation.localization_mass(model, SCENES) == evaluation.localization_mass(
        model, (X, LABELS)
    )
    report = evaluation.evaluate_occlusion(model, disc_photos[:2], preprocess="raw", verbose=False)
    assert len(report.correct["L0"]) == 6
    assert evaluation.guided_backpropagation(model, disc_photos[:2]).shape == (2, 16, 16)
    with pytest.raises(ValueError, match="needs object masks"):
        evaluation.context_precision(model, (IMAGES, LABELS))


def test_the_shift_is_measured_on_the_object_behind_a_crop():
    model = tiny_classifier(layers.CenterCrop(8, 8))
    maps = evaluation.activation_shift(model, IMAGES, X["masks"])["maps"]
    assert np.array_equal(maps[0] > 0, [[False, True], [True, True]])
