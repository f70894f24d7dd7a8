"""Rounded mixtures, and the small files and exports that they make."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import comp_keras as ck
from comp_keras.compnet import packing
from comp_keras.compnet.packing import pack, round_to_codes
from tests.helpers import open_file, small_net, stripes

IMAGES, LABELS = stripes(6)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("seed", range(4))
def test_rounded_coefficients_survive_packing(bits, seed):
    rng = np.random.default_rng(seed)
    exact = rng.dirichlet([0.2] * (9 + seed), (3, 1 + seed, 5, 4)).astype("float32")
    exact[:, :, :, 1 + seed :] = 0
    assert pack(exact) is None
    round_to_codes(alpha := exact.copy(), bits)
    used, shares = np.s_[:, :, :, : 1 + seed], exact / exact.max(-1, keepdims=True).clip(1e-9)
    assert np.abs(alpha**0.25 - shares**0.25).max() <= 0.501 / (2**bits - 1)
    packed = pack(alpha)
    assert packed.codes.size == np.ceil(alpha[used].size * bits / 8)
    assert_array_equal(packed.array(), alpha[used])
    assert_allclose(packed.tensor(packed.codes), alpha[used], rtol=1e-5)


def wide_net(**settings):
    """Its alpha has 1.5 million coefficients, and nothing else in it is large."""
    stack = [
        keras.Input((32, 32, 3)),
        keras.layers.Conv2D(
            4, 3, padding="same", kernel_initializer=keras.initializers.GlorotUniform(0)
        ),
    ]
    model = small_net("paper", keras.Sequential(stack), num_kernels=256, num_mixtures=2, **settings)
    model.adapt(IMAGES, LABELS, verbose=0)
    return model


def megabytes(path):
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file()) / 1e6


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "format"), [(4, "tf_saved_model"), (4, "litert"), (8, "onnx")])
@pytest.mark.usefixtures("without_serve_boxes")
def test_files_and_exports_are_small_and_answer_alike(bits, format, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "MOST_EXACT", 0)
    if bits == 4:
        monkeypatch.setattr(packing, "MOST_FINE", 0)
        monkeypatch.setattr(packing, "MOST_FINE_PER_CLASS", 0)
    model = wide_net(rounded=True)
    expected, size = model.explain(IMAGES), 1.58 * bits / 8
    model.save(tmp_path / "m.keras")
    assert megabytes(tmp_path / "m.keras") < size + 0.2
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    for before, after in zip(model.get_weights(), loaded.get_weights(), strict=True):
        assert_array_equal(before, after)

    path = ck.export(loaded, tmp_path / "out", format=format)
    if format == "tf_saved_model":
        served, path = tf.saved_model.load(path), path / "variables"
        run = served.signatures["serve_pixels"]
    else:
        run = open_file(path, format)
    assert megabytes(path) < size + 0.2
    for _ in range(2):  # The first call unpacks.
        outputs = run(
            tf.constant(IMAGES, "float32")
            if format == "tf_saved_model"
            else IMAGES.astype("float32")
        )
        for key in ("probabilities", "occlusion"):
            assert_allclose(outputs[key], expected[key], atol=1e-3)


def test_rounding_changes_little_and_outlasts_training(monkeypatch):
    exact = wide_net(rounded=True)
    assert pack(exact.heads[0].mixture.mixtures.numpy()) is None  # It is small enough.
    monkeypatch.setattr(packing, "MOST_EXACT", 0)
    model = wide_net(rounded=True)
    assert_allclose(model(IMAGES), exact(IMAGES), atol=0.01)
    model.fit(IMAGES, LABELS, verbose=0)
    assert pack(model.heads[0].mixture.mixtures.numpy()).bits == 8
