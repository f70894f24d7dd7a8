"""The layouts and settings in which timm and `transformers` save their models."""

import json
import types

import keras
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import comp_keras as ck
from comp_keras.backbones import hub
from tests.helpers import write_dinov2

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
    with pytest.warns(UserWarning, match="gets ImageNet's mean"):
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
