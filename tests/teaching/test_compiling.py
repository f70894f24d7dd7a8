"""A taught model trains as its classifier was compiled to."""

import keras
import numpy as np
import pytest
from keras import layers

import comp_keras as ck
from comp_keras.core.labels import Accuracy
from tests.helpers import stripes, tiny_classifier, tiny_cnn, two_object_scenes, with_masks

IMAGES, LABELS = stripes(4, (16, 16))
IMAGES = IMAGES / np.float32(255)
X = with_masks(IMAGES)


def test_the_optimizers_settings_the_loss_and_the_metrics_are_taken_over(tmp_path):
    base, rows = tiny_classifier(activation=None), np.eye(3)[LABELS]
    optimizer = keras.optimizers.SGD(3e-5, momentum=0.7, clipnorm=2.0)
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.3)
    base.compile(optimizer, loss, metrics=["accuracy", keras.metrics.TopKCategoricalAccuracy(2)])
    base.fit(IMAGES, rows, verbose=0)
    expected = base.evaluate(IMAGES, rows, return_dict=True, verbose=0)
    taught = ck.teach_compositionality(base)
    assert taught.optimizer.get_config() == optimizer.get_config()
    for labels in (rows, LABELS):  # A folder gives numbers, whatever the loss expects.
        assert taught.evaluate(IMAGES, labels, return_dict=True, verbose=0) == pytest.approx(
            expected
        )
    history = taught.fit(X, LABELS, epochs=2, verbose=0).history
    assert set(expected) <= set(history)
    assert (int(optimizer.iterations), int(taught.optimizer.iterations)) == (1, 2)
    taught.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert loaded.optimizer.get_config() == optimizer.get_config()
    assert set(loaded.evaluate(IMAGES, rows, return_dict=True, verbose=0)) == set(expected)


def test_a_users_own_schedule_loss_and_metric_need_no_config():
    class Constant(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.0

    def seven(y_true, y_pred):
        return 7 + 0 * y_pred[:, 0]

    base = tiny_classifier()
    base.compile(keras.optimizers.Adam(Constant()), [seven], metrics=[[seven]])
    history = ck.teach_compositionality(base).fit(X, LABELS, verbose=0).history
    assert history["seven"] == history["unmasked_loss"] == [7]


def test_a_sparse_loss_takes_scenes_with_several_classes_or_none():
    x, y = two_object_scenes(side=16)
    y[0] = 0
    base = tiny_classifier(layers.Rescaling(1 / 255))
    expected = ck.teach_compositionality(base).evaluate(x, y, return_dict=True, verbose=0)
    base.compile("adam", "sparse_categorical_crossentropy")
    del expected["accuracy"]
    found = ck.teach_compositionality(base).evaluate(x, y, return_dict=True, verbose=0)
    assert found == pytest.approx(expected, rel=1e-4)


def test_an_uncompiled_classifier_gets_a_safe_rate_and_logs_no_term_without_weight():
    taught = ck.teach_compositionality(tiny_classifier(), gamma=0, compositional_weight=0)
    assert float(taught.optimizer.learning_rate) == pytest.approx(1e-4)
    history = taught.fit(X, LABELS, verbose=0).history
    assert set(history) == {"loss", "accuracy", "discriminative_loss", "unmasked_loss"}


@pytest.mark.parametrize(
    ("form", "labels", "outputs", "expected"),
    [
        ({}, [1, 1], [[0.2, 0.8], [0.6, 0.4]], 0.5),
        ({}, [[1, 1, 0], [0, 0, 0]], [[0.2, 0.7, 0.1], [1, 0, 0]], 0.5),
        ({"sigmoid": True, "from_logits": True}, [1, 0], [[0.3], [-0.1]], 1),
        ({"sigmoid": True}, [[1, 0], [1, 1]], [[0.9, 0.3], [0.9, 0.3]], 0.75),
    ],
)
def test_accuracy_for_each_kind_of_head(form, labels, outputs, expected):
    assert float(Accuracy(**form)(np.array(labels), np.array(outputs))) == expected


@pytest.mark.parametrize(
    ("top", "classes"),
    [
        (lambda: [layers.Dense(5), layers.BatchNormalization()], 5),
        (lambda: [layers.Dense(1)], 2),
        (lambda: [layers.Reshape((1, 1, 8)), layers.Conv2D(4, 1), layers.Flatten()], 4),
        (lambda: [layers.LayerNormalization()], None),
        (lambda: [layers.Dense(3, "relu"), layers.Dropout(0.1)], None),
        (lambda: [], None),
    ],
)
def test_a_head_is_told_from_pooled_features(top, classes):
    base = tiny_cnn(top=[layers.ReLU(), layers.GlobalAveragePooling2D(), *top()])
    for wrap in (ck.teach_compositionality, ck.compositional_net):
        if classes:
            assert wrap(base).num_classes == classes
        else:
            with pytest.raises(ValueError, match="Pass `num_classes`"):
                wrap(base)
            assert wrap(base, class_names=list("abcdef")).num_classes == 6


def test_a_new_head_of_one_unit_tells_two_classes_apart():
    taught = ck.teach_compositionality(tiny_cnn(), num_classes=1)
    assert (taught.activation, taught.num_classes) == ("sigmoid", 2)
