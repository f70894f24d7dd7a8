"""Each command from its arguments to its output, and the messages for mistakes."""

import errno
import inspect
import json
import os
import resource
import shutil
import subprocess
import sys
import time
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import comp_keras as ck
from comp_keras.cli import before_after, explain
from comp_keras.data.formats.read import FORMATS
from comp_keras_main import LABEL_FORMATS, build_parser, main
from tests.cli.pages import Page
from tests.helpers import NAMES, run_python, save_coco, small_classifier, write_coco, write_folder
from tests.label_writers import CLASSES, voc

COMMAND = [sys.executable, "-m", "comp_keras_main"]


def run(*arguments):
    tf.random.set_seed(None)  # As in a fresh process.
    return main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def work(made_once):
    """A folder with data, a plain `cnn.keras`, and `m.keras` from `train`. Leave it as it is."""

    def write(folder):
        write_folder(folder / "train", 3)
        write_folder(folder / "test", 2, seed=1)
        save_coco(folder / "coco", write_coco(folder / "coco"))
        small_classifier().save(folder / "cnn.keras")
        options = ["--backbone", folder / "cnn.keras", "--layers", "pool2"]
        assert run("train", folder / "train", *options, "--out", folder / "m.keras") == 0
        assert not (folder / "m.keras.progress").exists()

    return made_once("commands", write)


def test_help_does_not_load_tensorflow():
    code = (
        "import sys, comp_keras_main as m; m.build_parser().print_help(); print(set(sys.modules))"
    )
    output = run_python(code)
    assert "evaluate" in output
    assert "'tensorflow'" not in output
    assert "'numpy'" not in output


def test_teach_has_the_defaults_of_the_library():
    args = build_parser().parse_args(["teach", "photos", "--out", "m.keras"])
    parameters = inspect.signature(ck.teach_compositionality).parameters
    for name in ("layers", "variant", "mask_shrink", "swap_share", "discount_background"):
        assert getattr(args, name) == parameters[name].default


def test_every_label_format_of_the_library_is_offered():
    assert LABEL_FORMATS == FORMATS


def test_evaluate_gives_the_accuracy_and_the_occlusion_benchmark(work, tmp_path, capsys):
    command = ("evaluate", work / "m.keras", work / "test")
    assert run(*command) == 0
    output = capsys.readouterr()
    assert "Accuracy: 100.0% of 6 images" in output.out and "warning" not in output.err
    assert run(*command, "--occlusion", "--json", "--plots", tmp_path) == 0
    assert len(json.loads(capsys.readouterr().out)["occlusion"]["cells"]) == 13
    assert (tmp_path / "localization.png").is_file()


def test_evaluate_leaves_out_training_images_however_they_are_saved(work, tmp_path, capsys):
    mixed = shutil.copytree(work / "test", tmp_path / "mixed")
    shutil.copy(work / "train" / "blue" / "0.png", mixed / "blue" / "copy.png")
    Image.open(work / "train" / "blue" / "3.png").save(mixed / "blue" / "resaved.bmp")
    shutil.rmtree(mixed / "grün")
    assert run("evaluate", work / "m.keras", mixed, "--json", "--report", tmp_path) == 0
    output = capsys.readouterr()
    found = json.loads(output.out)
    assert (found["images"], found["training_images"], found["not_measured"]) == (4, 2, ["grün"])
    for text in (output.err, Page(tmp_path / "index.html").text):
        assert "was trained on 2 of these 6 images" in text


def test_the_training_set_gets_an_audit_but_no_accuracy(work, tmp_path, capsys):
    command = ("evaluate", work / "m.keras", work / "train")
    assert run(*command) == 1
    assert run(*command, "--report", tmp_path) == 0
    assert (
        "%" not in capsys.readouterr().out and "wrong_label" in (tmp_path / "audit.csv").read_text()
    )
    assert run(*command, "--with-training-images", "--report", tmp_path) == 0
    assert "of 9 images" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["index.html", "audit.csv"])
def test_a_report_replaces_no_file_of_the_users(work, tmp_path, capsys, name):
    (tmp_path / name).write_text("mine")
    assert run("evaluate", work / "m.keras", work / "test", "--report", tmp_path) == 1
    assert "did not write" in capsys.readouterr().err and (tmp_path / name).read_text() == "mine"


def test_export_prints_the_version_that_it_wrote(work, tmp_path, capsys):
    assert run("export", work / "cnn.keras", tmp_path / "served", "--preprocess", "raw") == 0
    assert capsys.readouterr().out.strip() == str(tmp_path / "served" / "1")
    assert (tmp_path / "served" / "1" / "saved_model.pb").is_file()


def test_evaluate_a_users_own_model(work, capsys):
    assert run("evaluate", work / "cnn.keras", work / "test", "--preprocess", "raw", "--json") == 0
    assert set(json.loads(capsys.readouterr().out)["classes"]) == set(NAMES)


def test_predict_carries_on_after_a_bad_file_and_keeps_maps_apart(work, tmp_path, capsys):
    for name in ("a/same.png", "b/same.png"):
        (tmp_path / name).parent.mkdir()
        shutil.copy(work / "test" / "grün" / "1.png", tmp_path / name)
    (tmp_path / "a" / "bad.jpg").write_text("no image")
    inputs = [tmp_path / "a", tmp_path / "gone.png", tmp_path / "b" / "same.png"]
    assert run("predict", work / "m.keras", *inputs, "--json", "--maps", tmp_path / "maps") == 1
    output = capsys.readouterr()
    lines = [json.loads(line) for line in output.out.splitlines()]
    assert [line["class_name"] for line in lines] == ["grün"] * 2
    assert lines[1]["file"] == str(inputs[2])
    assert len(list((tmp_path / "maps").glob("*.png"))) == 2
    assert "bad.jpg is not a readable image" in output.err
    assert "gone.png does not exist" in output.err


def test_explain_draws_every_kernel_the_viewpoints_and_predictions(
    work, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(explain, "KERNELS_PER_PICTURE", 8)
    image = work / "test" / "grün" / "1.png"
    arguments = [work / "train", "--out", tmp_path]
    assert run("explain", work / "m.keras", *arguments, "--predict", image, image) == 0
    kernels = [f"kernels_{page:02}.png" for page in (1, 2, 3)]  # There are 20 kernels.
    names = [*kernels, "viewpoints_01.png", "1_parts.png", "1_2_parts.png"]
    assert capsys.readouterr().out.splitlines() == [str(tmp_path / name) for name in names]
    assert {path.name for path in tmp_path.iterdir()} == set(names)
    assert run("explain", work / "cnn.keras", *arguments) == 1
    assert "cnn.keras has no parts to draw" in capsys.readouterr().err


@pytest.mark.slow
def test_train_and_evaluate_on_coco_crops(work, tmp_path, capsys):
    coco, out = work / "coco" / "coco.json", tmp_path / "m.keras"
    options = ["--backbone", work / "cnn.keras", "--recipe", "reference", "--epochs", 1]
    assert run("train", coco, *options, "--backgrounds", work / "coco", "--out", out) == 0
    assert run("evaluate", out, coco, "--json", "--with-training-images") == 0
    assert json.loads(capsys.readouterr().out)["levels"] == {"L0": {"images": 12, "accuracy": 1}}


def kill_then_resume(arguments, progress, capsys):
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not progress():
            time.sleep(0.01)
        process.kill()
    out = arguments[-1]
    assert out.read_text() == "older model"
    assert run(*arguments) == 0
    log = capsys.readouterr().err
    assert "Resuming" in log
    assert list(out.parent.iterdir()) == [out]
    return log


@pytest.mark.slow
def test_a_killed_teach_resumes_and_gives_a_multi_label_model(work, tmp_path, capsys):
    coco, out = work / "coco" / "coco.json", tmp_path / "m.keras"
    out.write_text("older model")
    arguments = ["teach", coco, "--backbone", work / "cnn.keras", "--epochs", 12, "--out", out]
    log = kill_then_resume(arguments, lambda: any(tmp_path.glob("*/epoch-*.keras")), capsys)
    assert " 0/12 " not in log and "12/12" in log and "Fitting the head" not in log
    assert int(keras.saving.load_model(out).optimizer.iterations) == 12
    assert run("evaluate", out, coco, "--json", "--with-training-images") == 0
    assert json.loads(capsys.readouterr().out)["mean_average_precision"] == 1
    assert run("predict", out, work / "coco" / "0.png", "--json") == 0
    assert set(NAMES[:2]) <= set(json.loads(capsys.readouterr().out)["classes"])


@pytest.mark.slow
def test_teach_takes_boxes_measures_before_and_after_and_writes_a_plain_model(
    work, tmp_path, capsys, monkeypatch
):
    objects = {f"{n}": [(CLASSES[n % 3], [10, 5, 40, 35])] for n in range(40)}
    photos, out = voc(tmp_path / "voc", objects), tmp_path / "m.keras"
    for number, path in enumerate(sorted(photos.rglob("*.jpg"), key=lambda p: int(p.stem))):
        ground = np.random.default_rng(number).integers(256, size=(4, 4), dtype="uint8")
        image = Image.fromarray(ground).resize(Image.open(path).size).convert("RGB")
        colour = (150 + 2 * number) * np.eye(3, dtype=int)[number % 3]
        image.paste(tuple(colour), (10, 5, 40, 35))
        image.save(path, quality=100, subsampling=0)
    # The classes differ only in colour. This backbone sees little of it, so its mAP can move.
    backbone = small_classifier()
    kernel = backbone.get_weights()[0]
    kernel = 0.1 * kernel + 0.9 * kernel.mean(axis=2, keepdims=True)
    backbone.weights[0].assign(kernel)
    backbone.save(tmp_path / "base.keras")
    measured_kernels, results, known = [], [], []

    def measure(model, scenes):
        known.append(model.count_training_files(photos.rglob("*.jpg")))
        measured_kernels.append(model.base_model.get_weights()[0])
        results.append(ck.evaluation.context_precision(model, scenes))
        return results[-1]

    monkeypatch.setattr(before_after, "context_precision", measure)
    options = ["--backbone", tmp_path / "base.keras", "--hold-out", 0.5, "--plain"]
    assert (
        run("teach", photos, *options, "--epochs", 1, "--learning-rate", 0.005, "--out", out) == 0
    )
    output = capsys.readouterr()
    assert "Finding masks for 40 boxes" in output.err and "2/2" in output.err

    taught_kernel = keras.saving.load_model(out).get_weights()[0]
    assert np.abs(taught_kernel - kernel).max() > 0.001
    assert_array_equal(measured_kernels, [kernel, taught_kernel])
    before, after = results
    assert before != after and 20 <= known[1] <= 22  # Similar photos stay on one side.
    title, _, *rows = output.out.splitlines()
    assert title == f"mAP on {40 - known[1]} held-out photos"
    assert [row.split() for row in rows] == [
        [*key.split("_"), f"{before[key]:.1%}", f"{after[key]:.1%}"]
        for key in ("in_context", "out_of_context")
    ]
    with zipfile.ZipFile(out) as file:
        config = file.read("config.json")
    assert b"comp_keras" not in config and b"Adam" not in config
    assert run("evaluate", out, photos, "--preprocess", "raw", "--json") == 0
    assert json.loads(capsys.readouterr().out)["mean_average_precision"] > 0.45  # Chance is 1/3.


@pytest.mark.slow
def test_a_killed_train_resumes_to_the_same_model(work, tmp_path, capsys):
    out, features = tmp_path / "m.keras", tmp_path / "m.keras.progress" / "features"
    out.write_text("older model")
    arguments = ["train", work / "train", "--backbone", work / "cnn.keras", "--layers", "pool2"]
    kill_then_resume(
        [*arguments, "--out", out], lambda: features.exists() and features.stat().st_size, capsys
    )
    resumed, whole = (keras.saving.load_model(path) for path in (out, work / "m.keras"))
    for first, second in zip(resumed.get_weights(), whole.get_weights(), strict=True):
        assert_allclose(first, second, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train nowhere --out x.keras", "nowhere is not a folder"),
        ("train train --out x.h5", "ends in .keras"),
        ("train train --out cnn.keras/x.keras", "Cannot write to cnn.keras"),
        ("train train --out x.keras --backbone VGG17", "VGG17 is unknown"),
        ("train train --out x.keras --backbone cnn.keras --layers top", "pool2  (stride 8"),
        ("train train --out x.keras --backgrounds nowhere", "nowhere is not a folder"),
        ("teach coco/0.png --out x.keras", "Cannot tell the format"),
        ("teach coco/coco.json --out x.keras --classes blue pink", "no class 'pink'"),
        ("teach coco/coco.json --out x.keras --backbone cnn.keras --images train", "--images"),
        ("teach train --out x.keras --keep-head", "needs your own classifier"),
        ("teach coco/coco.json --out x.keras --masks-from m.keras", "has a mask"),
        ("predict gone.keras test", "gone.keras is not a file"),
        ("predict coco/0.png test", "not a whole .keras file"),
        ("predict cnn.keras test", "preprocess"),
        ("predict cnn.keras test --preprocess raw --maps x", "has no maps"),
        ("evaluate m.keras test --occlusion --occluders coco", "no RGBA cut-out"),
    ],
)
def test_mistakes_get_a_message(work, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(work)
    assert run(*arguments.split()) == 1
    assert message in capsys.readouterr().err
    assert not list(work.glob("x*"))


@pytest.mark.slow
def test_a_full_disk_is_named_and_leaves_no_half_export(work, tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    options = ["--backbone", work / "cnn.keras", "--out", tmp_path / "m.keras"]
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        trained = run("train", work / "train", *options)
        exported = run("export", work / "cnn.keras", tmp_path / "served", "--preprocess", "raw")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert trained == exported == 1
    assert capsys.readouterr().err.count(f"comp-keras: Cannot write to {tmp_path}") == 2
    assert not list(tmp_path.glob("served/*"))


def test_a_download_that_cannot_be_stored_does_not_blame_the_connection(work, monkeypatch, capsys):
    def refused(include_top, weights):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(keras.applications, "VGG16", refused)
    assert run("train", work / "train", "--backbone", "VGG16", "--out", work / "x.keras") == 1
    message = capsys.readouterr().err
    assert "KERAS_HOME sets (Permission denied)" in message and "connection" not in message


def test_a_keras_application_gets_its_familys_preprocessing(work, tmp_path, monkeypatch, capsys):
    def fake(include_top, weights):
        if weights and failing:
            raise Exception("URL fetch failure")
        return small_classifier(scales=False)

    for module in (keras.applications, keras.applications.vgg16):
        monkeypatch.setattr(module, "VGG16", fake)
    arguments = ["train", work / "train", "--backbone", "VGG16", "--recipe", "paper", "--epochs", 0]
    for failing in (True, False):
        assert run(*arguments, "--out", tmp_path / "m.keras") == failing
    assert "Check the connection, or pass timm/vgg16.tv_in1k" in capsys.readouterr().err
    assert keras.saving.load_model(tmp_path / "m.keras").preprocess.family == "vgg16"


@pytest.mark.parametrize(
    ("backend", "message"),
    [pytest.param("tensorflow", "gone", marks=pytest.mark.slow), ("jax", "KERAS_BACKEND")],
)
def test_an_error_is_the_only_line(backend, message):
    environment = {**os.environ, "KERAS_BACKEND": backend}
    environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
    command = [*COMMAND, "predict", "gone.keras", "a.png"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert message in line
