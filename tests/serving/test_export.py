import io
import json
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import comp_keras as ck
from comp_keras.models.image_runner import ImageRunner
from comp_keras.serving import saved_model
from comp_keras.serving.saved_model import ServingWarning
from tests.helpers import NAMES, run_python, small_classifier, small_cnn, small_net, stripes
from tests.image_writers import DECODES_WEBP

IMAGES, LABELS = stripes(2, seed=3)


def encoded(image, form="PNG", mode="RGB"):
    file = io.BytesIO()
    Image.fromarray(image).convert(mode).save(file, form)
    return file.getvalue()


def serve(folder, signature="serve_pixels", **inputs):
    model = tf.saved_model.load(str(folder))
    outputs = model.signatures[signature](**keras.tree.map_structure(tf.constant, inputs))
    return {key: value.numpy() for key, value in outputs.items()}


def export_plain(path, model=None, **arguments):
    return ck.export(model or small_classifier(), path, **{"preprocess": "raw", **arguments})


def test_both_signatures_equal_the_model(adapted, exported):
    expected = adapted.explain(IMAGES)
    files = np.array([encoded(image) for image in IMAGES], object)
    for outputs in (
        serve(exported, images=IMAGES.astype("float32")),
        serve(exported, "serving_default", image_bytes=files),
    ):
        figures = ("probabilities", "occlusion", "hidden_share", "familiarity")
        assert set(outputs) == {"class_id", "class_name", *figures}
        assert [name.decode() for name in outputs["class_name"]] == [NAMES[i] for i in LABELS]
        assert_array_equal(outputs["class_id"], LABELS)
        for key in figures:
            assert outputs[key].dtype == "float32"
            assert_allclose(outputs[key], expected[key], atol=1e-4)


def test_files_of_any_size_and_form_share_a_request_and_agree_with_predict(adapted, exported):
    forms = [
        ("JPEG", "RGB"),
        ("JPEG", "L"),
        ("JPEG", "CMYK"),
        ("PNG", "RGBA"),
        ("PNG", "P"),
        ("PNG", "LA"),
    ]
    forms += [("GIF", "P"), ("BMP", "RGB"), ("BMP", "L")]
    forms += [("WEBP", "RGB"), ("WEBP", "RGBA")] * DECODES_WEBP
    files = [
        encoded(stripes(1, (30 + 9 * i, 90 - 5 * i))[0][i % 3], *form)
        for i, form in enumerate(forms)
    ]
    served = serve(exported, "serving_default", image_bytes=np.array(files, object))
    local = ImageRunner(adapted).classify([ck.data.read_image(io.BytesIO(f)) for f in files])
    for row, form in enumerate(forms):
        tolerance = 0.2 if form[1] == "CMYK" else 1e-3  # The two decoders round CMYK differently.
        assert_allclose(
            served["occlusion"][row], local["occlusion"][row], atol=tolerance, err_msg=str(form)
        )


def test_runs_without_keras_and_comp_keras(adapted, exported, tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(IMAGES[1]))
    code = """
import sys
sys.modules["keras"] = sys.modules["comp_keras"] = None
import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
files = tf.io.read_file(sys.argv[2])[None]
print(model.signatures["serving_default"](image_bytes=files)["probabilities"].numpy().tolist())
"""
    found = json.loads(run_python(code, exported, tmp_path / "a.png"))
    assert_allclose(found, adapted(IMAGES[1:2]), atol=1e-5)


def test_weights_are_stored_once_and_without_the_optimizer(tmp_path):
    taught = ck.teach_compositionality(small_classifier(), preprocess="raw")
    taught.optimizer.build(taught.trainable_variables)
    stored = tf.train.list_variables(str(ck.export(taught, tmp_path) / "variables" / "variables"))
    assert sum(np.prod(shape) for _, shape in stored if shape) == taught.count_params()


def test_a_reference_model_serves_any_aspect_ratio(tmp_path):
    model = small_net("reference", small_cnn((None, None)), layers="pool2")
    model.adapt(IMAGES, LABELS, verbose=0)
    images = [stripes(1, size)[0][row] for row, size in enumerate([(40, 80), (64, 32)])]
    files = np.array([encoded(image) for image in images], object)
    served = serve(ck.export(model, tmp_path), "serving_default", image_bytes=files)
    assert served["occlusion"].shape == (2, 4, 4)
    assert_allclose(
        served["probabilities"], ImageRunner(model).classify(images)["probabilities"], atol=1e-5
    )


def test_dropout_augmentation_and_mixed_precision(mixed_float16, tmp_path):
    stack = [
        layers.RandomFlip(),
        layers.RandomRotation(0.5),
        small_classifier(None),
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


def test_a_multi_label_model_with_a_free_size(tmp_path):
    top = [layers.GlobalAveragePooling2D(), layers.Dense(3)]
    taught = ck.teach_compositionality(small_cnn((None, None), top), multi_label=True)
    with pytest.raises(ValueError, match="preprocessing was never declared"):
        ck.export(taught, tmp_path)
    with pytest.raises(ValueError, match="image_size"):
        export_plain(tmp_path, taught)
    outputs = serve(export_plain(tmp_path, taught, image_size=32), images=IMAGES.astype("float32"))
    assert_allclose(outputs["probabilities"], tf.sigmoid(taught(IMAGES)), atol=1e-5)
    assert "occlusion" not in outputs


def test_versions_count_up_and_are_never_replaced(tmp_path):
    (tmp_path / "007").mkdir()
    (tmp_path / "notes").mkdir()
    assert export_plain(tmp_path) == tmp_path / "8"
    with pytest.raises(FileExistsError, match="Version 7 exists"):
        export_plain(tmp_path, version=7)
    assert export_plain(tmp_path, version=3) == tmp_path / "3"
    assert {path.name for path in tmp_path.iterdir()} == {"007", "notes", "8", "3"}


def test_nothing_loadable_exists_before_the_check_passes(tmp_path, monkeypatch):
    seen, compare = [], saved_model._compare

    def look_then_compare(*arguments):
        seen.extend(path.name for path in tmp_path.iterdir())  # What a kill would leave.
        compare(*arguments)

    monkeypatch.setattr(saved_model, "_compare", look_then_compare)
    model = small_classifier()
    model.layers[-1].bias.assign([np.nan] * 3)
    with pytest.raises(ValueError, match="Nothing was exported"):
        export_plain(tmp_path, model)
    assert [name.isdigit() for name in seen] == [False]
    assert not list(tmp_path.iterdir())


def test_operations_that_need_a_server_flag_are_reported(tmp_path):
    top = [layers.Conv2D(4, 1, groups=2), layers.GlobalAveragePooling2D()]
    with pytest.warns(ServingWarning, match="--xla_cpu_compilation_enabled=true"):
        export_plain(tmp_path, small_cnn(top=top))
    with warnings.catch_warnings():
        warnings.simplefilter("error", ServingWarning)
        export_plain(tmp_path)


def test_python_operations_are_reported(tmp_path):
    in_python = layers.Lambda(
        lambda x: tf.ensure_shape(tf.numpy_function(np.abs, [x], x.dtype), x.shape), (3,)
    )
    with pytest.warns(ServingWarning, match="calls Python"):
        export_plain(tmp_path, keras.Sequential([small_classifier(), in_python]))


def test_mistakes_are_named(adapted, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Cannot write to"):
        ck.export(adapted, tmp_path / "file" / "below")
    with pytest.raises(ValueError, match="other preprocessing"):
        ck.export(adapted, tmp_path, preprocess="vgg16")
    with pytest.raises(ValueError, match="with its head"):
        export_plain(tmp_path, small_cnn())
