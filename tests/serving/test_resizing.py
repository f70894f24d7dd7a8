"""What is served is what was trained: the same resizing, and the same pixels from each file."""

import json
import runpy
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import comp_keras as ck
from comp_keras.data.datasets import resizing_of
from comp_keras.models.image_runner import ImageRunner
from comp_keras_main import main
from tests.helpers import ROOT, open_file, stripes, tiny_classifier, tiny_cnn, tiny_net


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Images of noise, which each way of resizing turns into something else."""
    root, rng = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    for name in "abc":
        (root / name).mkdir()
        Image.fromarray(rng.integers(0, 256, (64, 75, 3), "uint8")).save(root / name / "0.png")
    return root


def flow(folder, **options):
    generator = tf.keras.preprocessing.image.ImageDataGenerator()
    return generator.flow_from_directory(folder, (16, 16), shuffle=False, **options)


def keras_dataset(folder):
    return keras.utils.image_dataset_from_directory(folder, image_size=(16, 16), shuffle=False)


READERS = {
    "ours": lambda folder: ck.data.ImageFolder(folder).dataset(16).map(lambda *x: x).prefetch(1),
    "Keras": lambda folder: keras_dataset(folder).cache(),
    "flow": flow,
    "bilinear flow": lambda folder: flow(folder, interpolation="bilinear"),
}


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_files_are_resized_as_the_training_data_was(reader, folder, tmp_path):
    model, data = tiny_net(), reader(folder)
    model.adapt(data, verbose=0)
    model.save(tmp_path / "m.keras")
    loaded, files = keras.saving.load_model(tmp_path / "m.keras"), ck.data.ImageFolder(folder)
    assert loaded.resizing == resizing_of(data)
    served = [ImageRunner(loaded).resize(files.read(row)) for row in range(3)]
    assert_allclose(served, next(iter(data))[0], atol=1.01)  # Pillow rounds to whole numbers.
    assert_allclose(loaded.predict(files, verbose=0), loaded(np.stack(served)), atol=1e-5)


def test_arrays_are_antialiased_and_an_untrained_wrapper_resizes_as_keras_does():
    model = tiny_net()
    model.adapt(*stripes(1, (16, 16)), verbose=0)
    assert model.resizing == "antialiased"
    assert ck.teach_compositionality(tiny_classifier()).resizing == "bilinear"
    with pytest.raises(ValueError, match="`resizing` must be one of"):
        model.resizing = "bicubic"


def odd_files(folder):
    """Writes files whose pixels a plain conversion to RGB gets wrong."""
    ramp = np.linspace(0, 1, 32 * 40).reshape(32, 40) ** 2
    ink = np.zeros((32, 40, 4), "uint8")
    ink[..., 3] = 255 * ramp
    files = {
        "16.png": (60000 * ramp).astype("uint16"),
        "12.tif": (4000 * ramp).astype("int32"),
        "float.tif": ramp.astype("float32"),
        "ink.png": ink,
    }
    for name, pixels in files.items():
        Image.fromarray(pixels).save(folder / name)
    return [folder / name for name in files]


@pytest.mark.filterwarnings("ignore:Some images have no value above")
def test_the_serving_client_sends_what_predict_sees(tmp_path):
    upright_png = runpy.run_path(str(ROOT / "examples" / "serving_client.py"))["upright_png"]
    for path in odd_files(tmp_path):
        (tmp_path / "sent").write_bytes(upright_png(path))
        assert_array_equal(ck.data.read_image(tmp_path / "sent"), ck.data.read_image(path))


@pytest.mark.filterwarnings("ignore:Some images have no value above")
@pytest.mark.parametrize(
    ("name", "client", "flags"),
    [("m.ONNX", "onnx", []), ("m.tflite", "litert", ["--resizing", "nearest"])],
)
def test_a_suffix_chooses_the_format_and_its_client_answers_as_predict(
    name, client, flags, folder, tmp_path, capsys, monkeypatch
):
    saved, flags = str(tmp_path / "m.keras"), ["--preprocess", "mobilenet", *flags]
    tiny_classifier().save(saved)
    assert main(["export", saved, str(tmp_path / name), *flags]) == 0
    files = list(map(str, [folder / "a" / "0.png", *odd_files(tmp_path)]))
    capsys.readouterr()
    assert main(["predict", saved, *files, "--json", *flags]) == 0
    for expected in map(json.loads, capsys.readouterr().out.splitlines()):
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / name), expected["file"]])
        runpy.run_path(str(ROOT / "examples" / f"{client}_client.py"))
        answer = json.loads(capsys.readouterr().out)
        assert answer["probability"] == pytest.approx(expected["probability"], abs=1e-4)


def test_a_suffix_that_contradicts_the_format_leaves_nothing(tmp_path):
    for name, format in (("m.onnx", "tf_saved_model"), ("m.tflite", "onnx"), ("m.keras", None)):
        with pytest.raises(ValueError, match="is the name of a"):
            ck.export(tiny_classifier(), tmp_path / name, format=format, preprocess="raw")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "format"), [("m.onnx", "onnx"), ("m.tflite", "litert")])
def test_grouped_convolutions_in_mixed_precision_export(name, format, mixed_float16, tmp_path):
    top = [layers.Conv2D(8, 3, groups=8), layers.GlobalAveragePooling2D(), layers.Dense(3)]
    model, images = (
        tiny_cnn(layers.Normalization(mean=[90, 100, 110], variance=[1e4] * 3), top=top),
        stripes(1, (16, 16))[0],
    )
    served = open_file(ck.export(model, tmp_path / name, preprocess="raw"), format)
    expected = keras.ops.softmax(model(images))
    assert expected.dtype == "float16"  # The model is left as it was.
    assert_allclose(served(images.astype("float32"))["probabilities"], expected, atol=0.005)
