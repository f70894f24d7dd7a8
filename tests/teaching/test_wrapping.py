import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose

import comp_keras as ck
from comp_keras.teaching.objects import padded_for_xla
from tests.helpers import small_classifier, small_cnn, small_net, stripes, two_object_scenes

X, Y = two_object_scenes()
IMAGES, LABELS = stripes(4)
SINGLE = {"images": IMAGES, "masks": np.pad(np.ones((12, 20, 20), bool), [(0, 0), (6, 6), (6, 6)])}


def nested(**call):
    images = keras.Input((32, 32, 3))
    inner = keras.Sequential(
        [keras.Input((32, 32, 3)), small_cnn(), layers.BatchNormalization(name="norm")]
    )
    pooled = layers.GlobalAveragePooling2D()(inner(images, **call))
    return keras.Model(images, layers.Dense(3)(layers.Dropout(0.1)(pooled)))


def shared_residual():
    images = keras.Input((32, 32, 3))
    x = layers.Conv2D(4, 3, 4, kernel_regularizer="l2")(images / 255)
    shared = layers.Conv2D(4, 3, padding="same", name="shared")
    for _ in range(2):
        x = keras.ops.relu(x + shared(x))
    return keras.Model(images, layers.Dense(3, "softmax")(layers.Flatten()(x)))


class Subclassed(keras.Model):
    def __init__(self, raw_tf=False, **kwargs):
        super().__init__(**kwargs)
        self.pool = tf.reduce_mean if raw_tf else keras.ops.mean
        self.conv, self.norm = layers.Conv2D(4, 3, 4), layers.BatchNormalization()
        self.dense = layers.Dense(3)
        self(np.zeros((1, 32, 32, 3), "float32"))

    def call(self, x, training=False):
        return self.dense(self.pool(self.norm(self.conv(x / 255), training=training), (1, 2)))


@pytest.mark.parametrize(
    ("make", "taps"),
    [
        (small_classifier, None),
        (nested, ["conv1", "pool2"]),
        (shared_residual, ["shared#1", "shared"]),
        (Subclassed, None),
        pytest.param(
            lambda: keras.applications.MobileNet((32, 32, 3), 0.25, weights=None, classes=3),
            None,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_shares_weights_and_equals_the_base_at_inference(make, taps, tmp_path):
    base = make()
    taught = ck.teach_compositionality(base, layers=taps)
    before = base.get_weights()
    history = taught.fit(X, Y, verbose=0).history
    assert isinstance(taught.optimizer, keras.optimizers.Adam)
    assert taught.base_model is base
    assert list(map(id, taught.weights)) == list(map(id, base.weights))
    assert history["compositional_loss"][0] > 0
    assert not np.allclose(before[0], base.get_weights()[0])
    taught.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras", {"Subclassed": Subclassed})
    assert loaded.get_config()["layer_steps"] == taught.get_config()["layer_steps"]
    for model in (taught, loaded):
        assert_allclose(model(X["images"]), base(X["images"]), atol=1e-5)


def test_default_layers_are_the_topmost_convolution_and_pooling():
    assert ck.teach_compositionality(small_classifier()).layer_names == ["conv2", "pool2"]


def test_regularisers_count_once():
    base = shared_residual()
    logs = ck.teach_compositionality(base).evaluate(X, Y, return_dict=True, verbose=0)
    expected = logs["discriminative_loss"] + logs["compositional_loss"] + float(sum(base.losses))
    assert logs["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("make", [nested, Subclassed])
def test_moving_statistics_see_only_the_unmasked_images(make):
    base, twin = make(), make()
    twin.set_weights(base.get_weights())
    twin(X["images"], training=True)
    ck.teach_compositionality(base, swap_share=0).train_on_batch(X, Y)
    for ours, plain in zip(base.non_trainable_weights, twin.non_trainable_weights, strict=True):
        assert_allclose(ours, plain, atol=1e-6)


def test_a_part_that_is_called_for_inference_keeps_its_statistics():
    base = nested(training=False)
    norm = base.layers[1].get_layer("norm")
    ck.teach_compositionality(base).train_on_batch(X, Y)
    assert not np.any(norm.moving_mean) and np.all(norm.moving_variance == 1)


def test_both_streams_normalise_alike():
    base = keras.Sequential([keras.Input((32, 32, 3)), layers.BatchNormalization(name="norm")])
    taught = ck.teach_compositionality(base, layers="norm", num_classes=3, variant="object_only")
    assert taught.train_on_batch(SINGLE, LABELS, return_dict=True)["compositional_loss"] < 1e-9


@pytest.mark.parametrize("objects", ["random", "all"])
@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_missing_tiny_and_uneven_objects(objects, jit_compile):
    x, y = two_object_scenes()
    x["masks"][:3], x["object_labels"][:2], y[:2] = 0, -1, 0  # Row 2 has labels but no pixels.
    x["masks"][3] = 0
    x["masks"][3, 5, 5] = 1
    x["object_labels"][4, 1] = -1
    taught = ck.teach_compositionality(nested(), objects=objects)
    taught.compile(jit_compile=jit_compile)
    empty = taught.train_on_batch(
        {key: value[:3] for key, value in x.items()}, y[:3], return_dict=True
    )
    assert empty["masked_loss"] == empty["compositional_loss"] == 0
    logs = taught.train_on_batch({key: value[3:] for key, value in x.items()}, y[3:])
    assert all(np.isfinite(values).all() for values in (logs, *taught.get_weights()))


@pytest.mark.parametrize(
    ("loss", "labels"),
    [("sparse_categorical_crossentropy", LABELS), ("categorical_crossentropy", np.eye(3)[LABELS])],
)
def test_a_users_loss_metrics_and_class_weights(loss, labels):
    taught = ck.teach_compositionality(small_classifier(), swap_share=0)
    weights = np.array([0.5, 1, 3])[LABELS]
    expected = taught.evaluate(SINGLE, LABELS, sample_weight=weights, return_dict=True, verbose=0)
    taught.compile(keras.optimizers.SGD(0.0), loss, metrics=["accuracy"])
    history = taught.fit(SINGLE, labels, class_weight={0: 0.5, 1: 1, 2: 3}, verbose=0).history
    assert {key: history[key][0] for key in expected} == pytest.approx(expected, rel=1e-5)
    right = np.argmax(taught(IMAGES), axis=1) == LABELS
    assert history["accuracy"][0] == pytest.approx(right.mean())


def test_validation_with_and_without_masks():
    taught = ck.teach_compositionality(small_classifier())
    with_masks = taught.fit(X, Y, validation_data=(X, Y), verbose=0).history
    assert with_masks["val_compositional_loss"][0] > 0
    plain = taught.evaluate(X["images"], Y, return_dict=True, verbose=0)
    assert plain == pytest.approx(
        {"loss": with_masks["val_unmasked_loss"][0], "accuracy": with_masks["val_accuracy"][0]}
    )
    stop = keras.callbacks.EarlyStopping(min_delta=10)
    history = taught.fit(
        X, Y, epochs=9, validation_data=(X["images"], Y), callbacks=[stop], verbose=0
    )
    assert len(history.epoch) == 2


def test_a_single_sigmoid_output_is_two_classes():
    taught = ck.teach_compositionality(small_classifier("sigmoid", 1), compositional_weight=0)
    taught.compile(keras.optimizers.Adam(0.02))
    taught.fit(SINGLE, (LABELS > 0).astype(int), epochs=15, verbose=0)
    assert (np.argmax(taught.serve(IMAGES)["probabilities"], axis=1) == (LABELS > 0)).all()


@pytest.mark.slow
def test_learns_under_mixed_precision_and_feeds_a_compositional_net(mixed_float16):
    base = small_cnn()
    taught = ck.teach_compositionality(base, num_classes=3)
    taught.compile("adam")
    history = taught.fit(SINGLE, LABELS, epochs=30, verbose=0).history
    assert isinstance(taught.optimizer, keras.optimizers.LossScaleOptimizer)
    assert 0 < history["loss"][-1] < 0.9 * history["loss"][0]
    assert len(taught.weights) == len(base.weights) + 2
    # At the paper's prior, this barely trained network sees some whole images as occluded.
    model = small_net(base=taught.base_model, occlusion_prior=0.1)
    model.adapt(IMAGES, LABELS, verbose=0)
    assert_allclose(model.backbone(IMAGES)[1], base(IMAGES), atol=1e-3)
    assert np.mean(np.argmax(model(IMAGES), axis=1) == LABELS) > 0.7


def with_first(layer):
    return keras.Sequential(
        [keras.Input((32, 32, 3)), keras.Sequential([layer]), small_classifier()]
    )


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (lambda: with_first(layers.MixUp()), {}, "mixes images"),
        (small_classifier, {"preprocess": layers.Pipeline([layers.CutMix()])}, "CutMix"),
        (lambda: Subclassed(raw_tf=True), {}, "keras.ops"),
        (lambda: keras.Sequential([layers.Conv2D(2, 1)]), {}, "keras.Input"),
        (small_cnn, {}, "num_classes"),
        (small_classifier, {"num_classes": 5}, "3 outputs"),
        (small_classifier, {"multi_label": True}, "softmax"),
        (small_classifier, {"variant": "both"}, "variant"),
        (small_classifier, {"gamma": 2}, "gamma"),
        (small_classifier, {"compositional_weight": [1, 2, 3]}, "compositional_weight"),
        (small_classifier, {"layers": "conv9"}, r"conv2  \(stride 4, 16 channels\)"),
    ],
)
def test_what_cannot_be_taught_is_refused(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        ck.teach_compositionality(make(), **arguments)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({"images": X["images"], "masks": X["masks"]}, "`object_labels` is needed"),
        ({**X, "masks": X["masks"][:, :8]}, "like the images"),
        ({**X, "masks": X["masks"] * 100}, "2 columns"),
        ({**X, "masks": X["masks"] / 3}, "fractions"),
        ({**X, "object_labels": X["object_labels"] + 1}, "from 0 to 2"),
    ],
)
def test_bad_masks_are_named(x, message):
    with pytest.raises(ValueError, match=message):
        ck.teach_compositionality(small_classifier()).fit(x, Y, verbose=0)


def test_teaching_under_xla_pads_and_checks_a_datasets_objects():
    x, y = two_object_scenes()
    x["object_labels"][3, 0] = 7
    taught = ck.teach_compositionality(small_classifier())
    taught.compile(jit_compile=True)
    with pytest.raises(ValueError, match="object_labels"):
        taught.fit(tf.data.Dataset.from_tensors((x, y)), verbose=0)
    widths = tf.data.Dataset.range(1, 19, 8).map(
        lambda n: ({"masks": [[[0]]], "object_labels": tf.zeros((1, n), "int32")}, y[:1])
    )
    assert [x["object_labels"].shape[1] for x, _ in padded_for_xla(widths)] == [16, 16, 64]
