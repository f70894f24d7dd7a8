import keras
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose

import comp_keras as ck
from comp_keras.backbones import hub, resnet
from comp_keras.backbones.features import stage_outputs, topmost_outputs
from comp_keras.backbones.graph import Graph
from comp_keras.backbones.outputs import output_activation
from tests.helpers import small_cnn, small_net, stripes

_CONVNEXT = "convnext_tiny_stage_{}_block_{}_identity_add"
DEFAULT_LAYERS = {
    "VGG16": ["block4_pool", "block5_pool"],
    "ResNet50": ["conv4_block6_out", "conv5_block3_out"],
    "MobileNetV2": ["block_12_add", "block_15_add"],
    "EfficientNetB0": ["block5c_add", "block6d_add"],
    "ConvNeXtTiny": [_CONVNEXT.format(2, 8), _CONVNEXT.format(3, 2)],
}
# Logits 0, 200, ... 800 of timm 1.0.32 for the pattern in the test below.
TIMM_LOGITS = {
    resnet.RESNET18: [-4.6825, -6.9056, -6.5340, -6.9925, -7.2087],
    resnet.RESNET50: [-16.1583, -14.4767, -14.6317, -14.4123, -7.2529],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DEFAULT_LAYERS)
def test_keras_applications(name):
    base = getattr(keras.applications, name)(
        weights=None, input_shape=(64, 64, 3), include_top=name != "VGG16"
    )
    config = base.to_json()
    model = ck.compositional_net(base, 3, recipe="paper", num_kernels=4, num_mixtures=1, seed=0)
    assert model.layer_names == DEFAULT_LAYERS[name]
    assert base.to_json() == config
    assert not set(map(id, base.weights)) & set(map(id, model.weights))
    images = stripes(1, (64, 64))[0]
    if name != "ConvNeXtTiny":  # Its sums are operations, which `get_layer` does not know.
        taps = keras.Model(base.input, [base.get_layer(n).output for n in model.layer_names])
        for copied, own in zip(model.backbone(images), taps(images), strict=True):
            assert_allclose(copied, own, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "choose", "expected"),
    [
        ("DenseNet121", stage_outputs, ["conv4_block24_concat", "conv5_block16_concat"]),
        ("InceptionResNetV2", stage_outputs, ["block17_20_ac", "custom_scale_layer_39"]),
        ("NASNetMobile", topmost_outputs, ["activation_187"]),
    ],
)
def test_default_layers_of_blocks_without_a_plain_sum(name, choose, expected):
    keras.utils.clear_session()
    base = getattr(keras.applications, name)(weights=None, input_shape=(96, 96, 3))
    assert choose(Graph(base)) == expected


def test_nested_models_with_clashing_names_and_state(tmp_path):
    inner = small_cnn()
    normalization = layers.Normalization()
    normalization.adapt(stripes(2)[0].astype("float32"))
    images = keras.Input((32, 32, 3))
    maps = layers.Conv2D(5, 1, 2, name="conv1")(inner(normalization(images)))
    base = keras.Model(images, layers.Dense(2)(layers.Flatten()(maps)))
    assert ck.feature_layers(base)[-1] == ("conv1", 16, 5)
    assert (f"{inner.name}/conv1", 2, 12) in ck.feature_layers(base)
    model = ck.compositional_net(base, 3, layers=[inner.name, "conv1"])
    model.save(tmp_path / "m.keras")
    pixels = stripes(1)[0].astype("float32")
    found = keras.saving.load_model(tmp_path / "m.keras").backbone(pixels)
    assert_allclose(found[0], inner(normalization(pixels)), atol=1e-5)
    assert_allclose(found[1], keras.Model(images, maps)(pixels), atol=1e-5)


def test_the_default_layers_are_the_ends_of_residual_blocks():
    x = images = keras.Input((64, 64, 3))
    for stride in (2, 4, 8, 16, 32):
        shortcut = layers.Conv2D(4, 2, 2)(x)
        x = layers.Add()([shortcut, layers.Conv2D(4, 1)(shortcut)])
        x = layers.ReLU(name=f"block_{stride}")(x)
    x = layers.ReLU(name="top")(layers.BatchNormalization()(layers.Conv2D(8, 1)(x)))
    graph = Graph(keras.Model(images, x))
    assert stage_outputs(graph) == ["block_16", "block_32"]
    assert topmost_outputs(graph) == ["block_32", "top"]


def test_a_custom_activation_is_copied():
    convolution = layers.Conv2D(4, 3, 4, activation=lambda x: 2 * x, name="doubled")
    base = keras.Sequential([keras.Input((32, 32, 3)), convolution])
    images = stripes(1)[0].astype("float32")
    copied = small_net(base=base, layers="doubled").features(images)[0]
    assert_allclose(copied, base(images), atol=1e-3)


def test_channels_first_is_refused():
    convolution = layers.Conv2D(4, 3, data_format="channels_first")
    with pytest.raises(ValueError, match="channels_first"):
        small_net(base=keras.Sequential([keras.Input((3, 32, 32)), convolution]))


@pytest.mark.parametrize(
    ("top", "expected"),
    [
        (lambda: [layers.Dense(3, tf.nn.softmax)], "softmax"),
        (lambda: [layers.Dense(3, layers.Softmax()), layers.Dropout(0.1)], "softmax"),
        (lambda: [layers.Dense(3), layers.Lambda(keras.ops.softmax)], "softmax"),
        (lambda: [layers.Dense(3, lambda x: 1 / (1 + keras.ops.exp(-x)))], "sigmoid"),
        (lambda: [layers.Dense(3, "log_softmax")], None),
        (lambda: [layers.Dense(3, "relu")], None),
    ],
)
def test_probabilities_are_told_from_logits_however_they_are_written(top, expected):
    assert output_activation(Graph(small_cnn(top=[layers.Flatten(), *top()]))) == expected


def test_a_wrong_layer_name_lists_the_good_ones():
    with pytest.raises(
        ValueError, match=r"(?s)'pool9' is not one.*pool2  \(stride 8, 16 channels\)"
    ):
        ck.compositional_net(small_cnn(), 3, layers="pool9")


def test_models_that_are_no_cnn_are_refused():
    with pytest.raises(ValueError, match="batch, height, width, channels"):
        ck.compositional_net(keras.Sequential([keras.Input((9,)), layers.Dense(2)]), 3)
    with pytest.raises(ValueError, match="convolutional"):
        ck.compositional_net(keras.Sequential([keras.Input((4, 4, 3)), layers.Flatten()]), 3)
    with pytest.raises(TypeError, match="Keras 2"):
        ck.compositional_net(type("Sequential", (), {"__module__": "tf_keras.src.engine"})(), 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", TIMM_LOGITS)
def test_resnets_give_timms_outputs(name):
    try:
        model = ck.pretrained_resnet(name, include_top=True)
    except OSError as error:
        pytest.skip(str(error))
    rows, columns = np.mgrid[:97, :64]
    pattern = np.stack([rows * 7 + columns * 3, rows * columns, columns * 11], axis=-1) % 256
    assert_allclose(model(pattern[None].astype("float32"))[0, ::200], TIMM_LOGITS[name], atol=1e-3)
    blocks = (1, 1) if name == resnet.RESNET18 else (5, 2)
    expected = [f"layer3_{blocks[0]}_out", f"layer4_{blocks[1]}_out"]
    assert ck.compositional_net(model, 2).layer_names == expected


def test_a_local_folder_of_weights(tmp_path):
    state = {"conv1.weight": np.ones((4, 3, 7, 7), "float32")}
    safetensors.numpy.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="does not hold the weights"):
        ck.pretrained_resnet(tmp_path)
    for part in ("weight", "bias", "running_mean", "running_var"):
        state[f"bn1.{part}"] = np.ones(4, "float32")
    safetensors.numpy.save_file(state, tmp_path / "model.safetensors")
    assert ck.pretrained_resnet(tmp_path, image_size=(32, 32)).output_shape == (None, 8, 8, 4)


def test_a_failed_download_names_the_remedy(monkeypatch):
    def fail(*_):
        raise ConnectionError

    monkeypatch.setattr(hub.huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(OSError, match="in a folder and pass it"):
        ck.pretrained_resnet()


@pytest.mark.parametrize(
    ("name", "side", "convolutions", "dense_inputs"),
    [
        ("mnist", 120, 7, 15 * 15 * 128),
        ("objects", 128, 12, 8 * 8 * 512),
        ("coco", 256, 12, 131_072),
    ],
)
def test_the_papers_networks(name, side, convolutions, dense_inputs):
    model = ck.paper_cnn(name, 10)
    assert model.input_shape == (None, side, side, 3)
    assert sum(isinstance(layer, layers.Conv2D) for layer in model.layers) == convolutions
    assert model.layers[-1].kernel.shape == (dense_inputs, 10)
    assert ck.paper_cnn(name, 10, scale=0.25).layers[-1].kernel.shape[0] == dense_inputs // 4
