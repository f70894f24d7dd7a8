"""Writing a SavedModel: its versions, its check, its warnings, and the models it accepts."""

import errno
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose

import comp_keras as ck
from comp_keras.serving import saved_model
from comp_keras.serving.saved_model import ServingWarning
from tests.helpers import FIXTURES, small_classifier, small_cnn, stripes

IMAGES = stripes(2, seed=3)[0]


def export_plain(path, model=None, **arguments):
    return ck.export(model or small_classifier(), path, **{"preprocess": "raw", **arguments})


@pytest.mark.slow
def test_weights_are_stored_once_and_without_the_optimizer(shared_export):
    taught = keras.saving.load_model(FIXTURES / "format_3" / "taught.keras")
    assert taught.optimizer.built
    variables = shared_export("format_3/taught") / "variables" / "variables"
    shapes = [shape for _, shape in tf.train.list_variables(str(variables))]
    assert sum(np.prod(shape) for shape in shapes if shape) == taught.count_params()


@pytest.mark.slow
def test_dropout_augmentation_and_mixed_precision(serve, mixed_float16, tmp_path):
    stack = [
        layers.RandomFlip(),
        layers.RandomRotation(0.5),
        small_classifier(None, scales=False),
        layers.Dropout(0.9),
    ]
    model = keras.Sequential([keras.Input((32, 32, 3)), *stack])
    outputs = serve(
        export_plain(tmp_path, model, preprocess="vgg16"), images=IMAGES.astype("float32")
    )
    logits = model(
        keras.applications.vgg16.preprocess_input(IMAGES.astype("float32")), training=False
    )
    assert outputs["probabilities"].dtype == "float32"
    assert_allclose(outputs["probabilities"], tf.nn.softmax(tf.cast(logits, "float32")), atol=2e-3)


@pytest.mark.slow
def test_a_multi_label_model_with_a_free_size(serve, tmp_path):
    top = [layers.GlobalAveragePooling2D(), layers.Dense(3)]
    taught = ck.teach_compositionality(small_cnn((None, None), top), multi_label=True)
    with pytest.raises(ValueError, match="preprocessing was never declared"):
        ck.export(taught, tmp_path)
    with pytest.raises(ValueError, match="image_size"):
        export_plain(tmp_path, taught)
    outputs = serve(export_plain(tmp_path, taught, image_size=32), images=IMAGES.astype("float32"))
    assert_allclose(outputs["probabilities"], tf.sigmoid(taught(IMAGES)), atol=1e-5)
    assert "occlusion" not in outputs


@pytest.mark.filterwarnings("error::comp_keras.serving.saved_model.ServingWarning")
def test_versions_count_up_and_are_never_replaced(tmp_path):
    (tmp_path / "007").mkdir()
    (tmp_path / "notes").mkdir()
    assert export_plain(tmp_path) == tmp_path / "8"
    with pytest.raises(FileExistsError, match="Version 7 exists"):
        export_plain(tmp_path, version=7)
    assert export_plain(tmp_path, version=3) == tmp_path / "3"
    assert {path.name for path in tmp_path.iterdir()} == {"007", "notes", "8", "3"}


def test_nothing_loadable_exists_before_the_check_passes(tmp_path, monkeypatch):
    seen, compare = [], saved_model._check_reloaded

    def look_then_compare(*arguments):
        seen.extend(path.name for path in tmp_path.iterdir())  # What a kill would leave.
        compare(*arguments)

    monkeypatch.setattr(saved_model, "_check_reloaded", look_then_compare)
    model = small_classifier()
    model.layers[-1].bias.assign([np.nan] * 3)
    with pytest.raises(ValueError, match=r"Nothing was exported.*itself gives NaN"):
        export_plain(tmp_path, model)
    assert [name.isdigit() for name in seen] == [False]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_operations_that_a_default_server_cannot_run_are_reported(tmp_path):
    in_python = layers.Lambda(
        lambda x: tf.ensure_shape(tf.numpy_function(np.abs, [x], x.dtype), x.shape), (4,)
    )
    top = [layers.Conv2D(4, 1, groups=2), layers.GlobalAveragePooling2D(), in_python]
    with pytest.warns(ServingWarning) as caught:
        export_plain(tmp_path, small_cnn(top=top))
    needs_xla, needs_python = (str(w.message) for w in caught if w.category is ServingWarning)
    assert "--xla_cpu_compilation_enabled=true" in needs_xla
    assert "calls Python" in needs_python


def test_wrong_arguments_are_named(model, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Cannot write to"):
        ck.export(model, tmp_path / "file" / "below")
    with pytest.raises(ValueError, match="other preprocessing"):
        ck.export(model, tmp_path, preprocess="vgg16")
    with pytest.raises(ValueError, match="with its head"):
        export_plain(tmp_path, small_cnn())


@pytest.mark.parametrize(
    ("error", "number"),
    [
        (tf.errors.PermissionDeniedError, errno.EACCES),
        (tf.errors.FailedPreconditionError, errno.EROFS),
        (tf.errors.ResourceExhaustedError, errno.ENOSPC),
    ],
)
def test_an_error_of_writing_keeps_its_cause(error, number, tmp_path, monkeypatch):
    def refuse(*_):
        raise error(None, None, f"{tmp_path}/variables; {os.strerror(number)} [Op:SaveV2]")

    monkeypatch.setattr(tf.saved_model, "save", refuse)
    with pytest.raises(OSError) as caught:
        saved_model.save_signatures({}, tmp_path)
    assert caught.value.errno == number


def test_the_export_method_of_keras_gives_the_probabilities(model, tmp_path):
    model.export(str(tmp_path), verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert_allclose(loaded.serve(IMAGES.astype("float32")), model(IMAGES), atol=1e-5)
