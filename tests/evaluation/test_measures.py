import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose

import comp_keras as ck
from comp_keras import evaluation
from comp_keras.evaluation.metrics import calibration_error
from tests.helpers import NAMES, small_classifier, stripes, two_object_scenes

SCENES = ck.data.Scenes(*two_object_scenes(12)[0].values(), NAMES)


def colour_detector(kernel_size=1):
    """Returns a model that finds class c where channel c is brighter than any background."""
    conv = layers.Conv2D(3, kernel_size, padding="same", activation="relu", name="conv")
    model = keras.Sequential([keras.Input((32, 32, 3)), conv, layers.GlobalAveragePooling2D()])
    kernel = np.ones((kernel_size, kernel_size, 1, 1)) * np.eye(3) / kernel_size**2
    conv.set_weights([kernel, np.full(3, -125.0 * (kernel_size == 1))])
    return model


def test_top_k_accuracy_and_average_precision():
    labels = np.array([[1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]])
    scores = np.array([[0.9, 0.8, 0.1, 0], [0.2, 0.7, 0.3, 0], [0.1, 0.1, 0.2, 0]])
    assert evaluation.top_k_accuracy(labels, scores) == 0.75
    assert_allclose(evaluation.average_precisions(labels, scores), [1, 1 / 2, 1 / 3, np.nan])


def test_precision_by_size_has_twenty_negatives_per_positive():
    areas, scores = np.array([[100], [10_000], [0], [0]]), np.array([[0.1], [0.9], [0.5], [0.5]])
    by_size = evaluation.average_precision_by_size(areas, scores)
    assert_allclose(list(by_size.values()), [1 / 21, np.nan, 1])


def test_calibration_error():
    confidence, correct = np.array([0.95, 0.95, 0.5, 0.5]), np.array([1, 0, 1, 1])
    assert calibration_error(confidence, correct) == pytest.approx((0.45 + 0.5) / 2)


def test_only_a_model_that_reads_the_background_fails_out_of_context():
    assert evaluation.context_precision(colour_detector(), SCENES) == {
        "in_context": 1,
        "out_of_context": 1,
    }
    hinted = SCENES.images * 0
    hinted[:, -1, -1] = 255 * SCENES.labels  # No object reaches this corner.
    scenes = ck.data.Scenes(hinted, SCENES.masks, SCENES.object_labels, NAMES)
    result = evaluation.context_precision(colour_detector(), scenes)
    assert result == pytest.approx({"in_context": 1, "out_of_context": SCENES.labels.mean()})


def test_activation_shift_needs_a_view_beyond_the_object():
    masks = SCENES.masks == 2
    assert not evaluation.activation_shift(colour_detector(), SCENES.images, masks)["shift"].any()
    wide = ck.teach_compositionality(colour_detector(3), num_classes=3)
    result = evaluation.activation_shift(wide, SCENES.images, masks)
    conv = wide.base_model.layers[0]
    difference = conv(SCENES.images) - conv(SCENES.images * masks[..., None])
    assert_allclose(result["maps"], np.linalg.norm(difference, axis=-1) * masks, atol=1e-3)
    assert (result["shift"] > 0).all()


def test_guided_backpropagation_follows_its_definition():
    conv, dense = layers.Conv2D(5, 1, activation="relu"), layers.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((4, 4, 3)), conv, layers.Flatten(), dense])
    images = np.random.default_rng(0).normal(size=(2, 4, 4, 3))
    upstream = dense.kernel.numpy().T[[2, 0]].reshape(2, 4, 4, 5)
    guided = np.maximum(upstream, 0) * (conv(images).numpy() > 0)
    expected = np.abs(guided @ conv.kernel.numpy()[0, 0].T).sum(axis=-1)
    assert_allclose(
        evaluation.guided_backpropagation(model, images, np.array([2, 0])), expected, atol=1e-5
    )
    assert evaluation.localization_mass(colour_detector(), SCENES) == pytest.approx(1)


def test_one_sigmoid_is_traced_as_two_classes():
    one, two = small_classifier("sigmoid", 1), small_classifier("softmax", 2)
    two.layers[-1].kernel.assign(one.layers[-1].kernel.numpy() * [-0.5, 0.5])
    images = stripes(1)[0][:2]
    traces = [evaluation.guided_backpropagation(model, images, [0, 1]) for model in (one, two)]
    assert_allclose(*traces, atol=1e-7)
