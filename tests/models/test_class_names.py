"""A data set's classes reach the model by name, or the data set is refused."""

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import comp_keras as ck
from comp_keras.core.saved_files import FEEDING, FORMAT_VERSION, decoded, encoded
from comp_keras.models.fit_data import class_names_for, read_labelled
from tests.helpers import (
    NAMES,
    Batches,
    stripes,
    tiny_classifier,
    tiny_net,
    with_masks,
    write_folder,
)

IMAGES, LABELS = stripes(4, (16, 16))


def named(names, labels=LABELS):
    dataset = tf.data.Dataset.from_tensor_slices((IMAGES, labels)).batch(6)
    dataset.class_names = names
    return dataset


def labels_for(model, data):
    stream = read_labelled(model, class_names_for(model, data), data).x
    return np.concatenate([y for _, y in stream]).tolist()


@pytest.fixture(scope="module")
def model():
    return tiny_net(class_names=NAMES)


@pytest.mark.parametrize(
    "data",
    [
        lambda: named(NAMES[::-1]).cache().prefetch(1).take(2),
        lambda: named(NAMES[::-1]).take(1).concatenate(named(NAMES[::-1]).skip(1)),
        lambda: ck.data.with_cut_out(named(NAMES[::-1]).prefetch(1)),
        lambda: Batches(IMAGES, LABELS, class_names=NAMES[::-1]),
        lambda: Batches(IMAGES, LABELS, class_indices=dict(zip(NAMES, (2, 1, 0), strict=True))),
    ],
)
def test_a_stream_in_another_order_is_renumbered(model, data):
    assert labels_for(model, data()) == (2 - LABELS).tolist()


def test_rows_of_fewer_classes_are_widened(model):
    data = Batches(IMAGES, np.eye(2)[LABELS % 2], class_names=[NAMES[2], NAMES[0]])
    assert labels_for(model, data) == np.eye(3)[2 - 2 * (LABELS % 2)].tolist()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: named(NAMES[::-1]).map(lambda x, y: (x, y)), "may have changed its labels"),
        (lambda: named([*NAMES[:2], "pink"]), r"classes \['pink'\]"),
        (lambda: named(["a", "b", "c"]), "not among the model's"),
        (lambda: named(NAMES).concatenate(named(NAMES[::-1])), "`class_names` differ"),
    ],
)
def test_a_stream_that_cannot_be_matched_is_refused(model, data, message):
    with pytest.raises(ValueError, match=message):
        labels_for(model, data())


def test_a_mapped_stream_passes_if_it_agrees_or_says_what_its_labels_mean(model):
    assert labels_for(model, named(NAMES).map(lambda x, y: (x, y))) == LABELS.tolist()
    turned = named(NAMES[::-1]).map(lambda x, y: (x, 2 - y))
    turned.class_names = NAMES
    assert labels_for(model, turned) == (2 - LABELS).tolist()


def test_class_weights_are_refused_where_the_numbers_differ(model):
    with pytest.raises(ValueError, match="`class_weight`"):
        model.fit(named(NAMES[::-1]), class_weight={0: 2.0})


def test_a_model_without_names_takes_them_only_from_data_that_passes(tmp_path):
    generator = tf.keras.preprocessing.image.ImageDataGenerator
    model, folder = tiny_net(), write_folder(tmp_path, 2)
    with pytest.raises(ValueError, match="Do not divide"):
        model.fit(generator(rescale=1 / 255).flow_from_directory(folder, (16, 16)), verbose=0)
    assert model.class_names == ["0", "1", "2"]
    model.fit(generator().flow_from_directory(folder, (16, 16), classes=NAMES[::-1]), verbose=0)
    assert (model.class_names, model.resizing) == (NAMES[::-1], "nearest")
    assert model.explain(IMAGES)["class_id"].tolist() == (2 - LABELS).tolist()


def test_numbered_folders_keep_the_order_that_a_keras_classifier_learned():
    by_letter, labels = sorted(map(str, range(12))), np.arange(12)
    data = named(by_letter, labels)
    unnamed = ck.teach_compositionality(tiny_classifier(classes=12))
    assert labels_for(unnamed, data) == labels.tolist()
    numbered = ck.teach_compositionality(tiny_classifier(classes=12), class_names=range(12))
    assert labels_for(numbered, data) == list(map(int, by_letter))
    unnamed.fit(with_masks(IMAGES), labels, verbose=0)  # Now its class 10 is the label 10.
    assert labels_for(unnamed, data) == list(map(int, by_letter))


@pytest.mark.parametrize(
    "names", [{"b": 1, "c": 2, "a": 0}, {2: "c", 0: "a", 1: "b"}, {"0": "a", "2": "c", "1": "b"}]
)
def test_names_may_come_as_a_dict(names):
    assert tiny_net(class_names=names).class_names == ["a", "b", "c"]


@pytest.mark.parametrize("names", [{"a": 1, "b": 2, "c": 3}, {"a", "b", "c"}, "abc"])
def test_names_without_an_order_are_refused(names):
    with pytest.raises(ValueError, match="`class_names`"):
        tiny_net(class_names=names)


@pytest.mark.parametrize("name", ["m.weights.h5", "m.keras"])
def test_a_weights_file_brings_what_a_new_model_has_not_learned(name, tmp_path):
    first, second = (
        tiny_net(keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(8, 4, 4)]))
        for _ in range(2)
    )
    first.adapt(named(NAMES), verbose=0)
    (first.save if name == "m.keras" else first.save_weights)(tmp_path / name)
    second.load_weights(tmp_path / name)
    assert (second.class_names, second.resizing, second.image_size) == (NAMES, "bilinear", (16, 16))
    np.testing.assert_array_equal(second(IMAGES), first(IMAGES))


def test_a_weights_file_must_fit_the_models_classes_and_brings_its_record(tmp_path):
    def taught(names):
        return ck.teach_compositionality(tiny_classifier(), class_names=names, preprocess="raw")

    folder, path = (
        ck.data.ImageFolder(write_folder(tmp_path / "data", 2)),
        tmp_path / "m.weights.h5",
    )
    (first := taught(NAMES)).fit(folder.dataset(16).prefetch(1), verbose=0)
    first.save_weights(path)
    other = taught(NAMES[::-1])
    before = other.get_weights()
    with pytest.raises(ValueError, match="has the classes"):
        other.load_weights(path)
    assert all(map(np.array_equal, before, other.get_weights()))
    for names in (None, [name.upper() for name in NAMES]):
        (other := taught(names)).load_weights(path)
        assert other.class_names == (names or NAMES)
        assert other.count_training_files(folder.paths) == 6
    with h5py.File(path, "a") as file:
        feeding = decoded(file["vars"].pop(FEEDING)) | {"format_version": FORMAT_VERSION + 1}
        file["vars"][FEEDING] = encoded(feeding)
    with pytest.raises(ValueError, match="Upgrade comp_keras"):
        other.load_weights(path)
