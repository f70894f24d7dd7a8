"""The serving tests share the exports of saved fixtures, since each export takes many seconds."""

import functools

import keras
import pytest
import tensorflow as tf

from tests.helpers import FIXTURES


@pytest.fixture(scope="session")
def model():
    """A calibrated CompositionalNet of boxes, with probes. Tests must leave it as it is."""
    return keras.saving.load_model(FIXTURES / "format_5" / "boxes.keras")


@pytest.fixture(scope="session")
def exported(shared_export):
    """The folder of `model`'s SavedModel."""
    return shared_export("format_5/boxes")


@pytest.fixture(scope="session")
def serve():
    """Returns `serve(folder, signature, **inputs)`, which runs a SavedModel and gives arrays."""
    load = functools.cache(tf.saved_model.load)

    def run(folder, signature="serve_pixels", **inputs):
        tensors = {name: tf.constant(values) for name, values in inputs.items()}
        outputs = load(str(folder)).signatures[signature](**tensors)
        return {key: values.numpy() for key, values in outputs.items()}

    return run
