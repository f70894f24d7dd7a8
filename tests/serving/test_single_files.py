"""Exports to LiteRT and ONNX, run in `ai-edge-litert` and `onnxruntime`."""

import json
import sys
import zipfile

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import comp_keras as ck
from comp_keras.data.resizing import crops
from comp_keras.models.runtimes import SUFFIXES, converting
from comp_keras_main import main
from tests import helpers
from tests.helpers import (
    FIXTURES,
    NAMES,
    ROOT,
    blobs,
    open_file,
    small_classifier,
    small_cnn,
    small_net,
    stripes,
)

# The thin filter resizes this image by factors that a float32 cannot hold, such as 13 / 7.
SIZE = (98, 150)
each_format = pytest.mark.parametrize("format", SUFFIXES)


def run_unnamed(path, format, images):
    """Runs a file from Keras's own `export`, which chooses the names of its input and output."""
    if format == "tf_saved_model":
        loaded = tf.saved_model.load(path)
        return loaded.serve(images)
    if format == "onnx":
        session = onnxruntime.InferenceSession(path)
        return session.run(None, {session.get_inputs()[0].name: images})[0]
    assert b"Flex" not in path.read_bytes()
    run = Interpreter(str(path)).get_signature_runner("serving_default")
    return next(iter(run(**dict.fromkeys(run.get_input_details(), images)).values()))


def assert_agrees_at_any_batch_size(path, format, model, images):
    run, expected = open_file(path, format), model.explain(images)
    for rows in (slice(None), *(slice(row, row + 1) for row in range(len(images)))):
        outputs = run(images[rows])
        assert outputs.keys() == expected.keys() - {"mixture"}
        for key, values in outputs.items():
            assert_allclose(values, expected[key][rows], atol=1e-3, err_msg=key)


@each_format
def test_all_outputs_agree_with_the_model(model, shared_export, format):
    images = stripes(2, seed=3)[0].astype("float32")
    assert_agrees_at_any_batch_size(shared_export("format_5/boxes", format), format, model, images)


def wide_blobs(per_class, seed=0):
    images, labels = blobs(per_class, SIZE[1], seed)
    return images[:, : SIZE[0]], labels


def net_with_thin_filter(**settings):
    """Returns a model whose images are large enough for a thin filter, but that adapts quickly."""
    stack = [keras.Input((*SIZE, 3)), layers.Rescaling(1 / 128, -1), layers.Conv2D(12, 16, 16)]
    settings |= {"occluded_copies": 48, "refinement_epochs": 0, "num_mixtures": 2}
    return small_net("auto", keras.Sequential(stack), class_names=NAMES, **settings)


@pytest.fixture(scope="module")
def half_inpainted():
    """A model, and images of which its thin filter inpaints one half."""
    model = net_with_thin_filter(thin_occluder_steps=3)
    model.adapt(*wide_blobs(15), verbose=0)
    images, thin = wide_blobs(2, seed=1)[0].astype("float32"), model.thin_filter
    images[::2, :, ::5] = 250
    thin.biases["alarm"].assign_sub([np.median(thin.alarms(thin.standardize(images)))])
    return model, images


@pytest.mark.slow
@each_format
def test_the_thin_filter_inpaints_only_some_images_of_a_batch(half_inpainted, format, tmp_path):
    model, images = half_inpainted
    path = ck.export(model, tmp_path, format=format)
    assert path == tmp_path / "1" / f"model{SUFFIXES[format]}"
    assert_agrees_at_any_batch_size(path, format, model, images)


@pytest.mark.slow
def test_all_resizes_of_a_backbone_keep_their_values_in_onnx(tmp_path):
    x = images = keras.Input((3, 7, 3))
    sides = {"bilinear": (5, 13), "nearest": (15, 29), "bicubic": (11, 37), "lanczos3": (7, 41)}
    for interpolation, size in sides.items():
        x = layers.Resizing(*size, interpolation)(x)
    x = layers.Resizing(5, 11, antialias=True)(x)
    x = layers.Lambda(lambda maps: tf.image.resize(maps, (3, 5), "area"))(x)
    x = layers.UpSampling2D((3, 7))(x)
    model = keras.Model(images, layers.Dense(3)(layers.Flatten()(layers.Rescaling(0.02)(x))))
    pixels = stripes(1, (3, 7))[0].astype("float32")
    run = open_file(ck.export(model, tmp_path, format="onnx", preprocess="raw"), "onnx")
    assert_allclose(run(pixels)["probabilities"], tf.nn.softmax(model(pixels)), atol=1e-4)


@pytest.mark.slow
def test_layers_that_learned_nothing_survive_the_folding_of_constants(tmp_path):
    format = "litert"
    model = net_with_thin_filter()
    images, labels = wide_blobs(2)
    model.adapt(images, labels, verbose=0)  # Too few to fit the thin filter or the linear term.
    outputs = open_file(ck.export(model, tmp_path, format=format), format)(images.astype("float32"))
    expected = model.explain(images)
    for key, values in outputs.items():
        assert_allclose(values, expected[key], atol=1e-3, err_msg=key)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["convolutional", "transformer", "taught"])
def test_keras_exports_a_freshly_loaded_model_to_each_runtime(kind, tmp_path):
    images, labels = stripes(4)
    base = small_classifier()
    if kind == "transformer":
        helpers.write_dinov2(tmp_path, depth=1)
        base = ck.pretrained(tmp_path, image_size=32)
    if kind == "taught":
        top = [layers.Resizing(3, 3), layers.Resizing(5, 5), layers.Flatten(), layers.Dense(3)]
        model = ck.teach_compositionality(small_cnn(top=top), preprocess="raw")
    else:
        model = small_net("paper", base)
        model.adapt(images, labels, verbose=0)
    model.save(tmp_path / "m.keras")
    for format, suffix in {"tf_saved_model": "", **SUFFIXES}.items():
        path = tmp_path / f"exported{suffix}"
        keras.saving.load_model(tmp_path / "m.keras").export(path, format=format, verbose=False)
        served = run_unnamed(path, format, images.astype("float32"))
        assert_allclose(served, model.predict(images, verbose=0), atol=1e-3, err_msg=format)


@pytest.mark.slow
@each_format
def test_a_model_of_any_aspect_ratio_is_exported_at_one_size(format, tmp_path):
    model = keras.saving.load_model(FIXTURES / "format_3" / "free_size.keras")
    path = ck.export(model, tmp_path / f"new/m{SUFFIXES[format]}", format=format, image_size=40)
    images = stripes(1, (40, 40))[0].astype("float32")
    served = open_file(path, format)(images)["probabilities"]
    assert_allclose(served, model.predict(images, verbose=0), atol=1e-3)


@each_format
def test_the_sample_client_answers_as_predict(shared_export, format, tmp_path, capsys):
    photo = tmp_path / "photo.png"
    Image.fromarray(stripes(1, (50, 70))[0][1]).save(photo)
    assert main(["predict", str(FIXTURES / "format_5" / "boxes.keras"), str(photo), "--json"]) == 0
    expected = json.loads(capsys.readouterr().out)
    forbid = "import sys; sys.modules.update(tensorflow=None, keras=None, comp_keras=None)\n"
    client = (ROOT / "examples" / f"{format}_client.py").read_text("utf-8")
    path = shared_export("format_5/boxes", format)
    answer = json.loads(helpers.run_python(forbid + client, path, photo))
    assert answer.pop("class_name") == expected["class_name"]
    assert answer == pytest.approx({key: expected[key] for key in answer}, abs=1e-3)

    boxes = [[20.5, 10, 50, 38], [40, 0, 70, 30]]  # The second one's margin lies partly outside.
    arguments = [",".join(map(str, box)) for box in boxes]
    lines = helpers.run_python(forbid + client, path, photo, *arguments).splitlines()
    model = keras.saving.load_model(FIXTURES / "format_5" / "boxes.keras")
    pixels = crops(ck.data.read_image(photo), np.float32(boxes), model.image_size)
    found = [json.loads(line)["probability"] for line in lines]
    assert_allclose(found, np.max(model(pixels), axis=1), atol=0.02)


@pytest.mark.slow
@each_format
def test_the_command_prints_the_path_of_the_file(format, tmp_path, capsys):
    saved = FIXTURES / "format_3" / "taught.keras"
    assert main(["export", str(saved), str(tmp_path), "--format", format]) == 0
    path = tmp_path / "1" / f"model{SUFFIXES[format]}"
    assert capsys.readouterr().out.strip() == str(path)
    recorded = np.load(saved.with_suffix(".npz"))
    outputs = open_file(path, format)(recorded["images"].astype("float32"))
    assert_allclose(outputs["probabilities"], recorded["probabilities"], atol=1e-3)


@pytest.mark.slow
def test_eight_bits_shrink_the_backbone_and_spare_the_mixtures(tmp_path):
    base = small_cnn(
        top=[layers.Conv2D(128, 3, padding="same"), layers.Conv2D(128, 3, name="last")]
    )
    model = small_net("paper", base, layers="last", class_names=NAMES)
    images, labels = stripes(6)
    model.adapt(images, labels, verbose=0)
    exact, small = (
        ck.export(model, tmp_path, format="litert", quantize=quantize) for quantize in (False, True)
    )
    assert small.stat().st_size < 0.5 * exact.stat().st_size
    assert json.loads(zipfile.ZipFile(small).read("class_names.json")) == NAMES
    outputs = open_file(small, "litert")(images.astype("float32"))
    assert_array_equal(outputs["class_id"], labels)
    assert np.abs(outputs["occlusion"] - model.explain(images)["occlusion"]).mean() < 0.1


@pytest.mark.slow
def test_operations_in_eight_bits_state_the_version_that_reads_them(tmp_path):
    top = [layers.Conv2D(256, 4), layers.Flatten(), layers.Dense(256, "relu"), layers.Dense(3)]
    path = ck.export(small_cnn(top=top), tmp_path, format="litert", quantize=True, preprocess="raw")
    content, kinds = schema.ModelT.InitFromPackedBuf(path.read_bytes()), schema.BuiltinOperator
    graph, versions = content.subgraphs[0], {}
    for operator in graph.operators:
        if any(graph.tensors[index].type == schema.TensorType.INT8 for index in operator.inputs):
            code = content.operatorCodes[operator.opcodeIndex]
            versions[code.builtinCode] = code.version
    assert versions == {kinds.CONV_2D: 5, kinds.FULLY_CONNECTED: 12}


def test_a_fault_of_the_converter_does_not_blame_the_backbone():
    with (
        pytest.raises(ValueError, match=r"\(bad shape\).*Upgrade tf2onnx") as caught,
        converting("onnx"),
    ):
        raise RuntimeError("bad shape\nin many lines")
    assert "backbone" not in str(caught.value)


@each_format
def test_a_failed_check_leaves_the_earlier_file(format, tmp_path):
    model, path = small_classifier(), tmp_path / f"m{SUFFIXES[format]}"
    model.layers[-1].bias.assign([np.nan] * 3)
    path.write_text("earlier")
    with pytest.raises(ValueError, match="Nothing was exported"):
        ck.export(model, path, format=format, preprocess="raw")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [
        (path.name, "earlier")
    ]


@each_format
def test_an_operation_that_the_runtime_lacks_is_named(format, tmp_path):
    top = [layers.Lambda(tf.math.bessel_i0e), layers.Flatten(), layers.Dense(3, "softmax")]
    with pytest.raises(ValueError, match=f"cannot be exported to {format}.*BesselI0e"):
        ck.export(small_cnn(top=top), tmp_path, format=format, preprocess="raw")
    assert not list(tmp_path.iterdir())


def test_wrong_arguments_and_missing_extras_are_named(model, tmp_path, monkeypatch):
    for arguments, message in (
        ({"format": "tflite"}, "`format` must be one of"),
        ({"format": "onnx", "quantize": True}, "is for the format litert"),
        ({"format": "onnx", "version": 2}, "is one file"),
    ):
        with pytest.raises(ValueError, match=message):
            ck.export(model, tmp_path / "m.onnx", **arguments)
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(ImportError, match="pip install ai-edge-litert"):
        ck.export(model, tmp_path, format="litert")
    with pytest.raises(ImportError, match="pip install tf2onnx onnxruntime"):
        model.export(tmp_path / "m.onnx", format="onnx")
    assert not list(tmp_path.iterdir())
