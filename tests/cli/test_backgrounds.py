"""`teach` with one class per image, and `evaluate --backgrounds`."""

import json
import re

import keras
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import comp_keras as ck
from comp_keras_main import main
from tests.cli.pages import Page
from tests.helpers import NAMES, biased_squares, small_classifier, small_vit, write_images


def run(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    x, y, _ = biased_squares(300, usual=0.85, strength=25)
    return write_images(tmp_path_factory.mktemp("biased"), x["images"], y)


def unusual_accuracies(output):
    return list(map(float, re.findall(r"(?:before|after) +([\d.]+)%", output)[2:]))


@pytest.mark.slow
def test_teach_takes_class_folders_and_measures_before_and_after(folder, tmp_path, capsys):
    small_classifier().save(base := tmp_path / "base.keras")
    options = ["--backbone", base, "--hold-out", 0.5, "--epochs", 1, "--plain"]
    assert run("teach", folder, *options, "--out", out := tmp_path / "m.keras") == 0
    output = capsys.readouterr().out
    before, after = unusual_accuracies(output)
    assert after > before + 10

    report = tmp_path / "report"
    options = ["--preprocess", "raw", "--backgrounds", "--json", "--report", report]
    assert run("evaluate", out, folder, *options) == 0
    found = json.loads(capsys.readouterr().out)
    groups = [found["backgrounds"][key] for key in ("usual", "unusual")]
    right = sum(group["images"] * group["accuracy"] for group in groups)
    assert right / 300 == pytest.approx(found["accuracy"])
    text = Page(report / "index.html").text
    assert f"24 of {groups[1]['images']}" in text and f"on a background of {NAMES[1]}" in text


def test_keep_head_teaches_the_classifier_as_it_is(folder, tmp_path, capsys):
    classifier = small_classifier(classes=2)
    for layer in classifier.layers[:-1]:
        layer.trainable = False
    classifier.compile(keras.optimizers.SGD(0.003), "sparse_categorical_crossentropy")
    classifier.save(base := tmp_path / "base.keras")
    options = ["--backbone", base, "--keep-head", "--class-names", *NAMES[1::-1], "--epochs", 1]
    assert run("teach", folder, *options, "--out", tmp_path / "m.keras") == 0
    taught = keras.saving.load_model(tmp_path / "m.keras")
    assert isinstance(taught.optimizer, keras.optimizers.SGD) and taught.resizing == "bilinear"
    assert [layer.name for layer in taught.base_model.layers] == [x.name for x in classifier.layers]
    assert_array_equal(taught.get_weights()[0], classifier.get_weights()[0])
    data = ck.data.ImageFolder(folder)
    assert np.mean(taught.predict(data, verbose=0).argmax(axis=1) == 1 - data.labels) > 0.7
    assert len(unusual_accuracies(capsys.readouterr().out)) == 2


def test_a_transformer_takes_boxes_as_single_labels(folder, tmp_path, capsys):
    data = ck.data.ImageFolder(folder)
    rows = [f"{path},8,8,24,24,{NAMES[y]}" for path, y in zip(data.paths, data.labels, strict=True)]
    (labels := tmp_path / "boxes.csv").write_text("\n".join(rows[::3]), "utf-8")
    small_vit().save(base := tmp_path / "base.keras")
    options = ["--backbone", base, "--single-label", "--epochs", 1]
    assert run("teach", labels, *options, "--out", tmp_path / "m.keras") == 0
    output = capsys.readouterr()
    assert "They were held out" in output.out and "Finding masks" not in output.err
    taught = keras.saving.load_model(tmp_path / "m.keras")
    assert not taught.multi_label and len(taught.trainable_weights) == 2


@pytest.mark.parametrize(
    ("classes", "activation", "options", "message"),
    [
        (3, "softmax", ["--keep-head"], "Name the model's with --class-names"),
        (2, "sigmoid", ["--keep-head"], "it is multi-label"),
        (2, "softmax", ["--class-names", "a", "b"], "belongs to --keep-head"),
        (2, "softmax", ["--masks-from", "m.keras"], "Leave --masks-from out"),
        (2, "softmax", ["--no-discount"], "need the discount"),
    ],
)
def test_flags_that_do_not_fit_are_named(
    folder, tmp_path, capsys, classes, activation, options, message
):
    small_classifier(activation, classes).save(base := tmp_path / "base.keras")
    assert run("teach", folder, "--backbone", base, *options, "--out", tmp_path / "m.keras") == 1
    assert message in capsys.readouterr().err
