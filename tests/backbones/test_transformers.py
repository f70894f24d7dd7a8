import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose

import comp_keras as ck
from comp_keras.backbones import hub
from tests.helpers import small_classifier, small_net, small_vit, stripes, write_dinov2

# Five entries of the last tokens, from transformers 5.27.1, for the pattern in the test below.
TRANSFORMERS_TOKENS = {
    ("small", (224, 224)): [-3.1269, -0.8468, -0.0078, 1.1461, 0.7357],
    ("small", (112, 168)): [-2.6867, -1.8833, -3.4862, 0.6402, -3.0463],
    ("with-registers-small", (112, 168)): [-1.9126, 0.6155, 1.0881, 0.3624, 1.0867],
}


@pytest.mark.parametrize(("leading", "size"), [(0, (32, 32)), (1, (16, 64)), (5, (48, 24))])
@pytest.mark.parametrize("patching", ["convolution", "reshape"])
def test_the_last_tokens_become_a_map(leading, size, patching):
    base = small_vit(size, leading, patching)
    model = small_net(base=base)
    assert model.layer_names == ["final"]
    assert ("final", 8, 16) in ck.feature_layers(base)
    images = stripes(1, size)[0].astype("float32")
    tokens = np.asarray(keras.Model(base.input, base.get_layer("final").output)(images))
    expected = tokens[:, leading:].reshape(3, size[0] // 8, size[1] // 8, 16)
    assert_allclose(model.backbone(images), expected, atol=1e-5)


@pytest.mark.slow
def test_a_transformer_finds_occluders_and_can_be_saved(tmp_path):
    model = small_net("auto", small_vit((32, 48), 2), layers=["block", "final"])
    model.adapt(*stripes(15, (32, 48)), verbose=0)
    images, labels = stripes(2, (32, 48), seed=1)
    images[:, :, :16] = 255
    result = model.explain(images)
    assert result["class_id"].tolist() == labels.tolist()
    assert (result["occlusion"][:, :, :2] > 0).all()
    assert np.mean(result["occlusion"][:, :, 2:] < 0) > 0.9
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras", safe_mode=True)
    assert [weight.name for weight in loaded.trainable_weights] == ["kernels"] * 2
    reloaded = loaded.explain(images)
    for key in ("probabilities", "occlusion", "hidden_share", "familiarity"):
        assert_allclose(reloaded[key], result[key], atol=1e-3, err_msg=key)


def test_a_grid_that_cannot_be_told_is_asked_for():
    images = keras.Input((16, 24, 3))
    tokens = layers.Reshape((7, 4))(layers.Dense(28)(layers.Flatten()(images)))
    base = keras.Model(images, layers.MultiHeadAttention(1, 4, name="attend")(tokens, tokens))
    for act in (lambda: small_net(base=base), lambda: ck.feature_layers(base)):
        with pytest.raises(ValueError, match=r"'attend' puts out 7 tokens.*`token_grid="):
            act()
    with pytest.raises(ValueError, match=r"cannot fill a grid of \(3, 3\)"):
        small_net(base=base, token_grid=(3, 3))
    pixels = stripes(1, (16, 24))[0].astype("float32")
    maps = small_net(base=base, token_grid=(2, 3)).backbone(pixels)
    assert_allclose(maps, np.asarray(base(pixels))[:, 1:].reshape(3, 2, 3, 4), rtol=1e-4)


def test_a_cnn_with_attention_in_its_head_keeps_its_maps():
    top = [layers.Reshape((16, 16)), layers.Dense(4), layers.GlobalAveragePooling1D()]
    base = keras.Sequential([keras.Input((32, 32, 3)), *small_classifier().layers[:-2], *top])
    assert small_net(base=base).layer_names == ["pool1", "pool2"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), TRANSFORMERS_TOKENS)
def test_dinov2_gives_the_tokens_of_transformers(name, size):
    try:
        model = ck.pretrained(
            f"facebook/dinov2-{name}", image_size=None if size[0] == 224 else size
        )
    except OSError as error:
        pytest.skip(str(error))
    rows, columns = np.mgrid[: size[0], : size[1]]
    pattern = np.stack([rows * 7 + columns * 3, rows * columns, columns * 11], axis=-1) % 256
    tokens = np.asarray(model(pattern[None].astype("float32")))
    found = tokens[0, [0, 1, 20, 50, -1], [0, 100, 200, 300, 383]]
    assert_allclose(found, TRANSFORMERS_TOKENS[name, size], atol=1e-3)
    if size == (224, 224):
        assert ck.compositional_net(model, 2).backbone.output_shape == (None, 16, 16, 384)


def test_another_size_of_dinov2_loads_from_a_folder(tmp_path):
    write_dinov2(tmp_path)
    model = ck.pretrained(tmp_path, image_size=(28, 60))
    assert model.output_shape == (None, 1 + 2 * 4, 24)
    assert [layer.name for layer in model.layers[-2:]] == ["block2_out", "tokens"]
    assert model.get_layer("block1_attention").num_heads == 3


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: write_dinov2(f, model_type="swin"), "'swin'.*dinov2-small.*can be loaded"),
        (lambda f: write_dinov2(f, use_swiglu_ffn=True), "without a plain GELU"),
        (lambda f: write_dinov2(f, num_hidden_layers=3), "not one whole DINOv2"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "Download both again"),
        (lambda f: (f / "config.json").write_text("<html>"), "not a JSON object"),
        (lambda f: (f / "model.safetensors").rename(f / "model.bin"), "has no model.safetensors"),
    ],
)
def test_a_folder_that_cannot_be_loaded_says_why(tmp_path, spoil, message):
    write_dinov2(tmp_path)
    spoil(tmp_path)
    with pytest.raises((ValueError, OSError), match=message):
        ck.pretrained(tmp_path)


@pytest.mark.parametrize("name", ["facebook/dinov2-base", "timm/resnet18.a1_in1k"])
def test_without_a_network_the_message_says_what_loads_and_how(monkeypatch, name):
    def fail(*_):
        raise ConnectionError

    monkeypatch.setattr(hub.huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(OSError, match=r"in a folder and pass it.*dinov2-small.*can be loaded"):
        ck.pretrained(name)
