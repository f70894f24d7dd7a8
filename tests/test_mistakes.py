"""Input that could lose a file, or give a wrong answer in silence."""

import errno
import gc
import io
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import comp_keras as ck
from comp_keras.backbones.graph import Graph
from comp_keras.backbones.outputs import output_activation
from comp_keras.serving.decoding import decode_image
from comp_keras.teaching.objects import fit_for_xla
from tests.helpers import (
    NAMES,
    small_classifier,
    small_cnn,
    small_net,
    stripes,
    two_object_scenes,
    write_folder,
)
from tests.image_writers import image_files


def test_a_save_that_fails_leaves_the_earlier_file(adapted, tmp_path, monkeypatch):
    def fill_the_disk(_, path):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "m.keras").write_text("earlier")
    monkeypatch.setattr(keras.Model, "save", fill_the_disk)
    with pytest.raises(OSError, match=r"m\.keras \(No space"):
        adapted.save(tmp_path / "m.keras")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_datasets_are_matched_to_the_model_by_name(tmp_path):
    model = small_net(class_names=NAMES)
    model.adapt(*stripes(8), verbose=0)
    write_folder(tmp_path, 2)
    for data in (
        ck.data.ImageFolder(tmp_path, NAMES[::-1]).dataset(32),
        keras.utils.image_dataset_from_directory(
            tmp_path, label_mode="categorical", class_names=NAMES[:0:-1], image_size=(32, 32)
        ),
    ):
        model.compile()  # The accuracy keeps to the first form of labels that it sees.
        assert model.evaluate(data, verbose=0, return_dict=True)["accuracy"] == 1
    with pytest.raises(ValueError, match=r"classes \['cow'\]"):
        model.evaluate(ck.data.ImageFolder(tmp_path, ["cow", *NAMES]).dataset(32))


def test_links_stray_files_and_parts_of_a_set_make_no_class(tmp_path):
    folder = write_folder(tmp_path / "train", 2)
    (folder / "blue" / "up").symlink_to("../..")
    (folder / "blue" / "other").symlink_to(f"../{NAMES[1]}")
    (folder / "blue" / "notes.txt").write_text("P1 left cheek\n")
    (folder / "m.keras.progress").mkdir()
    assert np.bincount(ck.data.ImageFolder(folder).labels).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="parts"):
        ck.data.ImageFolder(tmp_path)


def test_a_name_that_is_not_utf8_is_spelled_out():
    names = [os.fsdecode(b"caf\xe9"), "b", "c"]
    assert small_net(class_names=names).class_names[0] == r"caf\xe9"


def test_a_failed_adapt_changes_nothing_and_what_is_left_out_is_counted():
    model = small_net(base=small_cnn((None, None)))
    with pytest.raises(ValueError, match="no training image"):
        model.adapt(stripes(1, (16, 16))[0], [0, 0, 0], verbose=0)
    images, labels = stripes(4)
    rows = np.eye(3)[labels]
    rows[:2] = [[0, 0, 0], [1, 1, 0]]
    with pytest.warns(UserWarning, match="leaves out 2 images whose label row"):
        model.adapt(images, rows, verbose=0)
    assert_array_equal(model.predict(list(images), verbose=0).argmax(axis=1), labels)


@pytest.mark.filterwarnings("ignore:Some images have no value above")
@pytest.mark.parametrize(
    ("white", "dtype"), [(1, "float32"), (255, "int32"), (4095, "uint16"), (65535, "uint16")]
)
def test_deep_grey_keeps_its_contrast(white, dtype, tmp_path):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    values = (ramp * white).astype(dtype)
    Image.fromarray(values).save(tmp_path / "a.tif")
    for pixels in (
        ck.data.read_image(tmp_path / "a.tif"),
        ck.data.ImageArrays([values], [0], "a").read(0),
    ):
        assert_allclose(pixels[..., 1], 255 * ramp, atol=1.01)


@pytest.mark.filterwarnings("ignore:Some images have no value above")
@pytest.mark.parametrize("seed", range(3))
def test_an_export_decodes_as_predict_does_or_declines(seed, tmp_path):
    run = tf.function(decode_image, input_signature=[tf.TensorSpec((), tf.string)])
    for name, (image, form, options, answered) in image_files(seed).items():
        image.save(file := io.BytesIO(), form, **options)
        (tmp_path / "a").write_bytes(file.getvalue())
        pixels, decoded = run(file.getvalue())
        assert bool(decoded) == answered, name
        if answered:
            assert_array_equal(pixels, ck.data.read_image(tmp_path / "a"), name)
            assert np.ptp(pixels) > 0
        assert not run(file.getvalue()[:30])[1], name
    assert not run(b"")[1]


@pytest.mark.parametrize(
    ("top", "expected"),
    [
        (lambda: [layers.Dense(3, tf.nn.softmax)], "softmax"),
        (lambda: [layers.Dense(3, layers.Softmax()), layers.Dropout(0.1)], "softmax"),
        (lambda: [layers.Dense(3), layers.Lambda(keras.ops.softmax)], "softmax"),
        (lambda: [layers.Dense(3, lambda x: 1 / (1 + keras.ops.exp(-x)))], "sigmoid"),
        (lambda: [layers.Dense(3, "log_softmax")], None),
        (lambda: [layers.Dense(3, "relu")], None),
    ],
)
def test_probabilities_are_told_from_logits_however_they_are_written(top, expected):
    assert output_activation(Graph(small_cnn(top=[layers.Flatten(), *top()]))) == expected


class Forgetful(layers.Layer):
    factor = 1.0

    def call(self, x):
        return x * self.factor


def test_own_functions_are_copied_and_a_wrong_copy_is_refused():
    own = Forgetful(name="forgetful")
    base = keras.Sequential(
        [keras.Input((32, 32, 3)), layers.Conv2D(4, 3, 4, activation=lambda x: 2 * x), own]
    )
    images = stripes(1)[0].astype("float32")
    assert_allclose(
        small_net(base=base, layers="forgetful").features(images)[0], base(images), atol=1e-3
    )
    own.factor = 3.0
    with pytest.raises(ValueError, match="copy of layer 'forgetful'"):
        small_net(base=base, layers="forgetful")
    first = keras.Sequential(
        [keras.Input((3, 32, 32)), layers.Conv2D(4, 3, data_format="channels_first")]
    )
    with pytest.raises(ValueError, match="channels_first"):
        small_net(base=first)


def test_a_model_that_is_dropped_leaves_no_graph_behind():
    def graphs_after_a_fold(recipe):
        small_net(recipe, layers="pool2").fit(*stripes(4), verbose=0)
        ck.teach_compositionality(small_cnn(), num_classes=3).fit(*two_object_scenes(), verbose=0)
        keras.utils.clear_session()
        gc.collect()
        return sum(issubclass(type(thing), tf.Graph) for thing in gc.get_objects())

    assert graphs_after_a_fold("paper") >= graphs_after_a_fold("auto")


def test_keras_export_gives_the_probabilities(adapted, tmp_path):
    adapted.export(str(tmp_path), verbose=False)
    images, loaded = stripes(1)[0].astype("float32"), tf.saved_model.load(tmp_path)
    assert_allclose(loaded.serve(images), adapted(images), atol=1e-5)


def test_arguments_work_as_one_would_guess_or_are_reported():
    model = ck.compositional_net(small_cnn(), 3, recipe=ck.Recipe(num_kernels=7))
    assert model.recipe.num_kernels == 7
    model, (images, labels) = small_net(), stripes(4)
    with pytest.warns(UserWarning, match="No pixel is above 1"):
        model.adapt(images, labels, backgrounds=list(images[:2] / 255), verbose=0)
    batches = tf.data.Dataset.from_tensor_slices((images, labels)).batch(3)
    with pytest.warns(UserWarning, match="`backgrounds` has no effect"):
        model.fit(batches, backgrounds=images, cache_features=True, verbose=0)
    assert int(model.optimizer.iterations) == 4


def test_one_sigmoid_is_traced_as_two_classes():
    one, two = (small_classifier(*head) for head in (("sigmoid", 1), ("softmax", 2)))
    two.layers[-1].kernel.assign(one.layers[-1].kernel.numpy() * [-0.5, 0.5])
    traces = [
        ck.evaluation.guided_backpropagation(m, stripes(1)[0][:2], [0, 1]) for m in (one, two)
    ]
    assert_allclose(*traces, atol=1e-7)


def test_teaching_under_xla_pads_and_checks_a_datasets_objects():
    x, y = two_object_scenes()
    x["object_labels"][3, 0] = 7
    taught = ck.teach_compositionality(small_classifier())
    taught.compile(jit_compile=True)
    with pytest.raises(tf.errors.OpError, match="object_labels"):
        taught.fit(tf.data.Dataset.from_tensors((x, y)), verbose=0)
    widths = tf.data.Dataset.range(1, 19, 8).map(
        lambda n: ({"masks": [[[0]]], "object_labels": tf.zeros((1, n), "int32")}, y[:1])
    )
    assert [x["object_labels"].shape[1] for x, _ in fit_for_xla(widths, 3, True)] == [16, 16, 64]
