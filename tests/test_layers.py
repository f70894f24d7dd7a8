"""The contract of each public layer. `make test-layers` runs this file on other backends too."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose

import comp_keras as ck
from comp_keras import layers
from tests.helpers import FIXTURES, ROOT, small_classifier

only_elsewhere = pytest.mark.skipif(
    keras.config.backend() == "tensorflow", reason="is for other backends: `make test-layers`"
)
RNG = np.random.default_rng(0)
FEATURES, MASKS = RNG.normal(size=(4, 3, 5, 6)), RNG.random((4, 7, 10)) < 0.4
# For each layer: its arguments, its inputs after the first, and the shape of its main output.
CASES = {
    "VMFActivation": ({"num_kernels": 7, "concentration": 5, "centered": True}, [], (3, 5, 7)),
    "MixtureLikelihood": ({"num_classes": 3, "num_mixtures": 2}, [], (3, 5, 3, 2)),
    "OcclusionCompetition": ({"num_occluders": 2}, [RNG.normal(size=(4, 3, 5, 3, 2))], (3,)),
    "CompositionalHead": (
        # 80 models per position and another grid than the input's take the less usual paths.
        {"num_classes": 20, "num_kernels": 7, "occlusion_prior": 0.1, "grid_size": (4, 4)},
        [],
        (20,),
    ),
    "MaskReapply": ({"shrink": "area"}, [MASKS], (3, 5, 6)),
}
each_layer = pytest.mark.parametrize("name", layers.__all__)


def model_around(name):
    """Returns a dense layer and the layer under test with seeded weights, and their inputs."""
    arguments, others, _ = CASES[name]
    x = [np.float32(values) for values in (FEATURES, *others)]
    inputs = [keras.Input(values.shape[1:]) for values in x]
    outputs = getattr(layers, name)(**arguments)(keras.layers.Dense(6)(inputs[0]), *inputs[1:])
    model = keras.Model(inputs, outputs["scores"] if isinstance(outputs, dict) else outputs)
    rng = np.random.default_rng(1)
    for weight in model.trainable_weights:
        values = rng.normal(0, 0.5, weight.shape)
        # A coefficient below zero must get no gradient.
        weight.assign(np.clip(values + 0.3, -1e-37, 0.9) if weight.name == "mixtures" else values)
    return model, x


def step(model, x):
    """Takes one step of plain gradient descent, and returns how it changed each weight."""
    before = model.get_weights()
    model.compile(keras.optimizers.SGD(0.1), lambda y, outputs: ops.mean(ops.tanh(outputs / 10)))
    model.train_on_batch(x, np.zeros(4))
    return [after - old for after, old in zip(model.get_weights(), before, strict=True)]


def values_and_changes(name):
    model, x = model_around(name)
    return [model.predict_on_batch(x), *step(model, x)]


@each_layer
def test_it_builds_and_is_saved(name, tmp_path):
    model, x = model_around(name)
    outputs = model.predict_on_batch(x)
    assert model.output.shape[1:] == outputs.shape[1:] == CASES[name][2]
    layer = model.layers[-1]
    assert type(layer).from_config(layer.get_config()).get_config() == layer.get_config()
    model.save(tmp_path / "m.keras")
    assert_allclose(keras.saving.load_model(tmp_path / "m.keras").predict_on_batch(x), outputs)


@each_layer
def test_a_step_trains_all_trainable_weights_and_no_others(name):
    model, x = model_around(name)
    before = model.get_weights()
    for weight, old, change in zip(model.weights, before, step(model, x), strict=True):
        assert np.isfinite(change).all() and change.any() == weight.trainable, weight.path
        if weight.name == "mixtures":
            assert (old < 0).any() and not change[old < 0].any()


@each_layer
def test_it_trains_under_mixed_precision(name, mixed_float16):
    model, x = model_around(name)
    outputs = model.predict_on_batch(x)
    assert outputs.dtype == ("float16" if name == "MaskReapply" else "float32")
    changes = step(model, x)
    assert changes[0].any() and all(np.isfinite(change).all() for change in changes)
    keras.config.set_dtype_policy("float32")
    assert_allclose(outputs, model_around(name)[0].predict_on_batch(x), atol=0.05)


@only_elsewhere
def test_values_and_gradients_are_those_on_tensorflow(tmp_path):
    command = [sys.executable, "-m", "tests.test_layers", tmp_path]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "tensorflow"}, cwd=ROOT, check=True)
    for name in CASES:
        expected = np.load(tmp_path / f"{name}.npz").values()
        for found, values in zip(values_and_changes(name), expected, strict=True):
            assert_allclose(found, values, rtol=1e-3, atol=1e-3 * abs(values).max(), err_msg=name)


@only_elsewhere
@pytest.mark.parametrize(
    "call",
    [
        ck.compositional_net,
        ck.teach_compositionality,
        lambda model: ck.export(model, "nowhere", preprocess="raw"),
        lambda model: ck.evaluation.evaluate_occlusion(model, None),
        lambda model: ck.evaluation.context_precision(model, None),
        lambda model: keras.saving.load_model(FIXTURES / "format_5" / "taught.keras"),
        lambda model: keras.saving.load_model(FIXTURES / "format_5" / "boxes.keras"),
    ],
)
def test_the_rest_says_that_it_needs_tensorflow(call):
    with pytest.raises(ValueError, match="needs Keras's TensorFlow backend"):
        call(small_classifier())


if __name__ == "__main__":
    for case in CASES:
        np.savez(f"{sys.argv[1]}/{case}.npz", *values_and_changes(case))
