"""The layouts and settings in which timm and `transformers` save their models."""

import json
import types

import keras
import numpy as np
import pytest
import safetensors.numpy
import scipy.signal
from numpy.testing import assert_allclose

import comp_keras as ck
from comp_keras.backbones import hub, vgg
from tests.helpers import write_dinov2, write_vgg16

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
PIXEL = np.float32([30, 120, 250])
OWN = {"image_mean": [0.5, 0.4, 0.3], "image_std": 0.25}
TIMM_NAMES = ["conv1", "bn1", "layer1.0.conv1", "layer1.0.bn1", "layer1.0.conv2", "layer1.0.bn2"]
TIMM_NAMES += ["layer1.0.downsample.0", "layer1.0.downsample.1"]
_BLOCK = "encoder.stages.0.layers.0"
TRANSFORMERS_NAMES = [
    f"resnet.{unit}.{part}"
    for unit in (
        "embedder.embedder",
        f"{_BLOCK}.layer.0",
        f"{_BLOCK}.layer.1",
        f"{_BLOCK}.shortcut",
    )
    for part in ("convolution", "normalization")
]


def write_resnet(folder, names=TIMM_NAMES, **config):
    """Writes a ResNet of one block, under names that alternate between convolutions and norms."""
    rng, state = np.random.default_rng(0), {}
    for convolution, norm in zip(names[::2], names[1::2], strict=True):
        state[f"{convolution}.weight"] = rng.normal(size=(3, 3, 1, 1))
        for part in ("weight", "bias", "running_mean", "running_var"):
            state[f"{norm}.{part}"] = rng.uniform(0.5, 1, 3)
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(state, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def scaled_pixel(model):
    return np.asarray(model.get_layer("scale")(PIXEL[None, None, None]))[0, 0, 0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (PIXEL / 255 - MEAN) / STD),
        (OWN, (PIXEL / 255 - [0.5, 0.4, 0.3]) * 4),
        ({**OWN, "rescale_factor": 0.01}, (PIXEL / 100 - [0.5, 0.4, 0.3]) * 4),
        ({**OWN, "do_rescale": False}, (PIXEL - [0.5, 0.4, 0.3]) * 4),
        ({**OWN, "do_normalize": False}, PIXEL / 255),
    ],
)
def test_a_folder_states_its_own_scaling(settings, expected, tmp_path):
    write_dinov2(tmp_path, depth=0)
    resnet = write_resnet(tmp_path / "resnet", TIMM_NAMES[:2], model_type="resnet")
    for folder in (tmp_path, resnet):
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
        assert_allclose(scaled_pixel(ck.pretrained(folder, image_size=14)), expected, atol=1e-4)


@pytest.mark.parametrize("settings", [{"image_std": 0}, {"image_mean": [1, 2]}])
def test_a_scaling_that_cannot_be_used_is_refused(settings, tmp_path):
    write_dinov2(tmp_path, depth=0)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=r"preprocessor_config\.json must give one or three"):
        ck.pretrained(tmp_path)


@pytest.mark.filterwarnings("error:Could not download")
def test_a_model_at_the_hub_states_its_own_scaling(tmp_path, monkeypatch):
    failure = None

    def download(name, file):
        if file == "preprocessor_config.json":
            if failure:
                raise failure
            (tmp_path / file).write_text(json.dumps(OWN))
        return tmp_path / file

    write_dinov2(tmp_path, depth=0)
    monkeypatch.setattr(hub.huggingface_hub, "hf_hub_download", download)
    failure = ConnectionError()
    with pytest.raises(OSError, match="says how it scales"):
        ck.pretrained("some/model")
    failure.response = types.SimpleNamespace(status_code=404)  # The model has no such file.
    assert_allclose(scaled_pixel(ck.pretrained("some/model")), (PIXEL / 255 - MEAN) / STD, 1e-4)
    failure = None
    assert scaled_pixel(ck.pretrained("some/model"))[0] == pytest.approx((30 / 255 - 0.5) * 4)


def test_a_resnet_is_the_same_in_each_layout(tmp_path):
    timm = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}
    wrapper = {**timm, "model_type": "timm_wrapper", "model_args": None}
    folders = [
        write_resnet(tmp_path / "timm", **timm),
        write_resnet(tmp_path / "wrapper", [f"timm_model.{x}" for x in TIMM_NAMES], **wrapper),
        write_resnet(tmp_path / "own", TRANSFORMERS_NAMES, model_type="resnet"),
    ]
    (folders[2] / "preprocessor_config.json").write_text(json.dumps(OWN | {"image_mean": 0.5}))
    first, *others = map(ck.pretrained, folders)
    assert_allclose(scaled_pixel(first), (PIXEL / 255 - 0.5) * 4, atol=1e-5)
    for other in others:
        assert_allclose(scaled_pixel(other), scaled_pixel(first))
        keras.tree.map_structure(assert_allclose, other.get_weights(), first.get_weights())
    with pytest.raises(ValueError, match="`output_stride` set to 8"):
        ck.pretrained(write_resnet(tmp_path, **wrapper | {"model_args": {"output_stride": 8}}))


def test_registers_come_before_the_patches_and_are_saved(tmp_path):
    write_dinov2(tmp_path, depth=0, model_type="dinov2_with_registers")
    state = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    state["embeddings.register_tokens"] = np.ones((1, 4, 24), "float32")
    state = {f"dinov2_with_registers.{key}": value for key, value in state.items()}
    safetensors.numpy.save_file(state, tmp_path / "model.safetensors")
    base, images = ck.pretrained(tmp_path, image_size=(28, 42)), np.ones((1, 28, 42, 3), "float32")
    ck.compositional_net(base, 2, recipe="paper", num_kernels=4).save(tmp_path / "m.keras")
    maps = keras.saving.load_model(tmp_path / "m.keras").backbone(images)
    assert_allclose(maps, np.asarray(base(images))[:, 5:].reshape(1, 2, 3, 24), atol=1e-5)


def test_vgg16_has_the_layers_of_keras_and_the_convolutions_of_pytorch(tmp_path):
    state, model = write_vgg16(tmp_path), ck.pretrained(tmp_path)
    usual = keras.applications.VGG16(include_top=False, weights=None)
    assert [layer.name for layer in model.layers[2:]] == [layer.name for layer in usual.layers[1:]]
    image = np.random.default_rng(0).uniform(0, 255, (32, 40, 3))
    x = ((image / 255 - MEAN) / STD).transpose(2, 0, 1)
    for number in sorted({int(key.split(".")[1]) for key in state}):
        padded, key = np.pad(x, [(0, 0), (1, 1), (1, 1)]), f"features.{number}"
        x = np.concatenate(
            [scipy.signal.correlate(padded, k, "valid") for k in state[f"{key}.weight"]]
        )
        x = np.maximum(x + state[f"{key}.bias"][:, None, None], 0)
        if number in (2, 7, 14, 21, 28):
            x = np.lib.stride_tricks.sliding_window_view(x, (2, 2), (1, 2))[:, ::2, ::2].max((3, 4))
    assert x.any()
    assert_allclose(model(image[None])[0], x.transpose(1, 2, 0), rtol=1e-3, atol=1e-4)


def test_a_vgg16_that_lacks_weights_is_refused(tmp_path):
    state = write_vgg16(tmp_path)
    del state["features.28.bias"]
    safetensors.numpy.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="does not hold the weights of timm's VGG16"):
        ck.pretrained(tmp_path)


def test_scaling_the_pixels_twice_is_refused(tmp_path):
    write_vgg16(tmp_path)
    base = ck.pretrained(tmp_path, image_size=32)
    with pytest.raises(ValueError, match='Pass `preprocess="raw"`'):
        ck.compositional_net(base, 2, preprocess="vgg16", recipe="paper", num_kernels=2)
    classifier = keras.Sequential([base, keras.layers.Flatten(), keras.layers.Dense(2)])
    with pytest.raises(ValueError, match='Pass `preprocess="raw"`'):
        ck.teach_compositionality(classifier, preprocess="vgg16")


@pytest.mark.slow
def test_vgg16_gives_timms_outputs():
    try:
        path = hub.download(vgg.VGG16, hub.WEIGHTS_FILE)
    except OSError as error:
        pytest.skip(str(error))
    rows, columns = np.mgrid[:224, :224]
    pattern = np.stack([rows * 7 + columns * 3, rows * columns, columns * 11], axis=-1)[None] % 256
    # From timm 1.0.32: logits 0, 200, ... 800, and pool5's sums over channels for a smaller image.
    logits = vgg.load_vgg16(path, (224, 224), include_top=True)(pattern)[0, ::200]
    assert_allclose(logits, [-2.0085, -3.0578, 1.2489, 4.8505, 1.0671], atol=1e-3)
    sums = np.sum(ck.pretrained(vgg.VGG16)(pattern[:, :97, :64])[0], axis=-1)
    assert_allclose(sums, [[264.018, 269.596], [125.815, 155.351], [109.184, 156.997]], atol=0.01)
