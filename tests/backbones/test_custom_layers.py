"""A user's own layers, and layers in training mode, in a model that is wrapped."""

import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

import comp_keras as ck
from tests.helpers import open_file, small_net, stripes

IMAGES, LABELS = stripes(1, (16, 16))
IMAGES = IMAGES.astype("float32")


class WithoutKwargs(layers.Layer):
    def __init__(self, filters):
        super().__init__()
        self.convolution, self.norm = layers.Conv2D(filters, 1), layers.BatchNormalization()

    def call(self, x, training=None):
        return self.norm(self.convolution(x), training=training)


class WithoutConfig(layers.Layer):
    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.inner = inner

    def call(self, x, other=None, factor=1.0):
        return self.inner(x) if other is None else self.inner(x) + factor * other


class WithPartOfConfig(layers.Dense):
    def __init__(self, units, factor=1.0, **kwargs):
        super().__init__(units, **kwargs)
        self.factor = factor

    def call(self, x):
        return self.factor * super().call(x)


class AlwaysTraining(WithoutConfig):
    def call(self, x):
        return self.inner(x, training=True)


def base_with(top):
    images = keras.Input((16, 16, 3))
    maps = top(layers.Conv2D(4, 4, 4)(layers.Rescaling(1 / 128, -1)(images)))
    return keras.Model(images, layers.Identity(name="last")(maps))


def wrapped(base, **settings):
    return small_net(base=base, layers="last", num_kernels=4, num_mixtures=1, **settings)


@pytest.mark.parametrize(
    ("top", "remedy"),
    [
        (lambda x: WithoutKwargs(4)(x), r"`WithoutKwargs.__init__` pass `\*\*kwargs`"),
        (lambda x: WithoutConfig(layers.Dense(4))(x, x, factor=2.0), "`get_config` with all"),
        (lambda x: WithPartOfConfig(4, factor=3.0)(x), "`get_config` with all"),
    ],
)
def test_a_layer_without_a_whole_config_works_until_it_is_saved(top, remedy, tmp_path):
    base = base_with(top)
    model, expected = wrapped(base), base(IMAGES)
    assert base.trainable_weights and not model.backbone.trainable_weights
    base.set_weights([0 * weight for weight in base.get_weights()])
    assert_allclose(model.backbone(IMAGES), expected, atol=1e-5)
    with pytest.raises(ValueError, match=remedy):
        model.save(tmp_path / "m.keras")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")
def test_such_a_layer_trains_and_exports_and_its_weights_are_saved(tmp_path):
    base = base_with(WithoutKwargs(4))
    before, model = base.get_weights(), wrapped(base, backbone_learning_rate=0.1)
    model.fit(IMAGES, LABELS, verbose=0)
    keras.tree.map_structure(assert_array_equal, base.get_weights(), before)
    assert not np.allclose(model.backbone.layers[-2].get_weights()[0], before[2])
    model.save_weights(tmp_path / "m.weights.h5")
    again = wrapped(base, backbone_learning_rate=0.1)
    again.load_weights(tmp_path / "m.weights.h5")
    served = open_file(ck.export(again, tmp_path, format="onnx"), "onnx")(IMAGES)
    assert_allclose(served["occlusion"], model.explain(IMAGES)["occlusion"], atol=1e-3)


@pytest.mark.parametrize(
    "make", [lambda: WithoutKwargs(3), lambda: WithPartOfConfig(3, factor=0.5)]
)
def test_such_a_layer_can_preprocess(make):
    preprocess = make()
    model = wrapped(base_with(layers.ReLU()), preprocess=preprocess)
    assert_allclose(model.prepare(IMAGES), preprocess(IMAGES), atol=1e-4)
    assert preprocess.trainable


def test_layers_that_were_called_with_training_true_run_in_inference_mode():
    noisy = keras.Sequential([layers.GaussianNoise(1), layers.RandomFlip()])
    stack = [layers.Dropout(0.5), noisy, WithoutConfig(layers.Dropout(0.5))]
    norm = layers.BatchNormalization()

    def top(x):
        for layer in (*stack, norm):
            x = layer(x, training=True)
        return x

    base = base_with(top)
    model = wrapped(base, backbone_learning_rate=0.1)
    expected = keras.Model(base.input, base.layers[2].output)(IMAGES) / np.sqrt(1 + norm.epsilon)
    assert_allclose(model.features(IMAGES)[0], expected, atol=1e-5)


@pytest.mark.parametrize("kind", [layers.RandomFlip, layers.BatchNormalization])
def test_a_layer_that_sets_training_true_itself_is_refused_by_name(kind):
    base = base_with(AlwaysTraining(kind(), name="stubborn"))
    before = base.get_weights()
    with pytest.raises(ValueError, match=r"'stubborn' stays in training mode.*`training=True`"):
        wrapped(base)
    keras.tree.map_structure(assert_array_equal, base.get_weights(), before)
