"""Which images the commands read, what they say of them, and how they get past damaged ones."""

import errno
import json
import shutil
from collections import Counter
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from comp_keras.cli import explain, teach, train
from comp_keras.evaluation import audit, outcomes
from comp_keras_main import main
from tests.cli.pages import Page
from tests.helpers import FIXTURES, NAMES, small_cnn, write_disc_photos, write_folder

NET = FIXTURES / "format_3" / "compositional_net.keras"
PLAIN = ("--preprocess", "raw", "--class-names", *NAMES)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(outcomes, "MAX_MISTAKES", 2)
    monkeypatch.setattr(audit, "PICTURES_PER_LIST", 1)

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def decoded(monkeypatch):
    """Counts how often each file is decoded, by its name."""
    counts, convert = Counter(), Image.Image.convert

    def counting(image, *arguments, **options):
        if name := getattr(image, "filename", None):
            counts[Path(name).name] += 1
        return convert(image, *arguments, **options)

    monkeypatch.setattr(Image.Image, "convert", counting)
    return counts


def save_colour_classifier(activation="softmax"):
    """Saves a plain model that takes the colours of `NAMES` for their classes."""
    stack = [keras.Input((16, 16, 3)), keras.layers.GlobalAveragePooling2D()]
    model = keras.Sequential([*stack, keras.layers.Dense(3, activation)])
    model.set_weights([np.eye(3)[::-1] / 20, np.full(3, -5)])
    model.save("plain.keras")
    return "plain.keras"


def cut_short(path):
    """Leaves an image its header, so that only decoding shows the damage."""
    Path(path).write_bytes(Path(path).read_bytes()[:200])


class Reached(Exception):
    """Ends a command before its long work. It holds the arguments of that work."""


def arguments_of(module, step, run, *command):
    def stop(*arguments, **options):
        raise Reached(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Reached) as reached:
        patch.setattr(module, step, stop)
        run(*command)
    return reached.value.args


def test_each_command_takes_its_split_of_class_folders_and_says_so(run, capsys):
    small_cnn().save("base.keras")
    for per_class, split in enumerate(("test", "Validation", "train"), start=1):
        write_folder(Path("set", split), per_class)
    options = ("--backbone", "base.keras", "--out", "new.keras")
    assert len(arguments_of(train, "_train", run, "train", "set", *options)[2]) == 9
    assert len(arguments_of(explain, "Explainer", run, "explain", NET, "set", "--out", "x")[1]) == 9
    assert capsys.readouterr().err.count("class folders (split: train)") == 2

    command = ("evaluate", save_colour_classifier(), "set", *PLAIN)
    output = run(*command)
    assert "of 6 images" in output.out and "class folders (split: validation)" in output.err
    assert "of 3 images" in run(*command, "--split", "testing").out
    shutil.rmtree("set/test"), shutil.rmtree("set/Validation")
    assert "no validation or test split" in run(*command, status=1).err


def test_training_takes_the_training_split_even_where_the_images_are_given(run):
    small_cnn().save("base.keras")
    for split, count in (("train", 3), ("val", 2)):
        Path("set/images", split).mkdir(parents=True), Path("set/labels", split).mkdir(parents=True)
        for stem in (f"{split}{number}" for number in range(count)):
            Image.new("RGB", (32, 32)).save(f"set/images/{split}/{stem}.png")
            Path(f"set/labels/{split}/{stem}.txt").write_text("0 .3 .3 .4 .4\n1 .7 .7 .4 .4\n")
    options = ("set", "--images", "set/images", "--backbone", "base.keras", "--out", "new.keras")
    assert len(arguments_of(train, "_train", run, "train", *options)[2]) == 3
    assert len(arguments_of(teach, "_with_masks", run, "teach", *options)[0]) == 3


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_a_report_changes_no_figure_and_decodes_no_photo_again(run, decoded, activation):
    write_disc_photos(Path("photos"), 4)
    cut_short("photos/1.png")
    command = ("evaluate", save_colour_classifier(activation), "photos", "--json", *PLAIN)
    bare = run(*command)
    decoded.clear()
    assert run(*command, "--report", "out").out == bare.out
    assert decoded == {"0.png": 1, "2.png": 1, "3.png": 1}
    assert bare.err.count("1.png is not a readable image") == 1

    summary, page = json.loads(bare.out), Page("out/index.html")
    assert "1.png, which cannot be read" in page.text
    if activation == "softmax":
        assert (summary["images"], summary["accuracy"]) == (9, 1)
    else:
        assert summary["images"] == 3 and "mAP: 100.0% on 3 images" in page.text
        assert page.tags.count("img") == 2 and "is there, but got" in page.text
        refusal = run(*command, "--occlusion", status=1)
        assert "multi-label" in refusal.err and "1.png" not in refusal.err


def test_the_benchmark_skips_damaged_files_and_takes_the_class_names_given(run):
    write_folder(Path("folders"), 2)
    cut_short("folders/blue/0.png")
    # These names are the numbers of other outputs than their own.
    for name, number in zip(NAMES, "120", strict=True):
        Path("folders", name).rename(f"folders/{number}")
    Path("cut_outs").mkdir()
    Image.fromarray(np.uint8(np.tri(8)[..., None] * [9, 9, 9, 255])).save("cut_outs/good.png")
    Path("cut_outs/bad.png").write_text("no image")
    command = ["evaluate", save_colour_classifier(), "folders", "--json", *PLAIN[:3], *"120"]
    command += ["--occlusion", "--occluders", "cut_outs"]
    output = run(*command)
    summary = json.loads(output.out)
    assert summary["images"] == 5
    assert summary["accuracy"] == summary["occlusion"]["cells"]["L0"] == 1
    assert [output.err.count(f"{stem}.png is not a readable") for stem in ("0", "bad")] == [1, 1]
    Path("cut_outs/good.png").unlink()
    assert "No image of --occluders can be read" in run(*command, status=1).err


def test_training_and_explaining_go_on_without_damaged_images(run, capsys):
    small_cnn().save("base.keras")
    write_folder(Path("folders"), 2)
    write_disc_photos(Path("photos"), 3)
    cut_short("folders/blue/0.png"), cut_short("photos/1.png")
    options = ("--backbone", "base.keras", "--out", "new.keras")

    command = ("train", "folders", *options, "--backgrounds", "photos")
    _, _, folder, backgrounds, _ = arguments_of(train, "_train", run, *command)
    assert (len(folder), folder.labels.tolist(), len(backgrounds)) == (5, [0, 1, 1, 2, 2], 2)
    photos, *_ = arguments_of(teach, "_with_masks", run, "teach", "photos", *options)
    assert [photo.path.name for photo in photos] == ["0.png", "2.png"]
    for data, count in (("folders", 5), ("photos", 2)):
        command = ("explain", NET, data, "--out", "out", "--predict", "photos/1.png")
        assert len(arguments_of(explain, "Explainer", run, *command)[1]) == count
    log = capsys.readouterr().err
    assert [log.count(f"{stem}.png is not a readable") for stem in (0, 1)] == [2, 5]

    cut_short("folders/blue/3.png")
    assert "class 'blue' can be read" in run("train", "folders", *options, status=1).err


def test_predict_names_every_damaged_photo_and_answers_for_the_given_others(run):
    labels = write_disc_photos(Path("photos"), 5)
    shutil.copytree("photos", "given", ignore=shutil.ignore_patterns("4.png"))
    cut_short("given/0.png")
    for stem in (1, 2):
        Path(f"given/{stem}.png").write_text("no image")
    command = ("predict", save_colour_classifier(), "given", "--json", *PLAIN)
    for boxes in ((), ("--boxes", labels)):
        output = run(*command, *boxes, status=1)
        assert {json.loads(line)["file"] for line in output.out.splitlines()} == {"given/3.png"}
        assert all(f"given/{stem}.png is not a readable" in output.err for stem in range(3))
        assert "have no box" not in output.err
        assert ("given: 4 image files without labels (read whole)" in output.err) != bool(boxes)


@pytest.mark.parametrize(
    "command",
    [
        "train folders --out out/m.keras",
        "train folders --out m.keras --cache out",
        "evaluate NET folders --report out",
        "evaluate NET folders --occlusion --plots out",
        "predict NET folders --maps out",
    ],
)
def test_a_refused_permission_is_named_before_any_work(run, monkeypatch, command):
    write_folder(Path("folders"), 1)
    mkdir = Path.mkdir

    def refusing(path, *arguments, **options):
        if path.name == "out":
            raise PermissionError(errno.EACCES, "Permission denied")
        mkdir(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", refusing)
    output = run(*(NET if word == "NET" else word for word in command.split()), status=1)
    message = output.err.splitlines()[-1]
    assert "Cannot write to out (Permission denied)" in message and "space" not in message
    assert not output.out


def test_train_joins_several_sources_by_class_name(run):
    small_cnn().save("cnn.keras")
    write_folder(Path("old"), 2)
    write_folder(Path("new"), 3, seed=1)
    shutil.rmtree(Path("old", NAMES[0]))
    Path("new", NAMES[2]).rename(Path("new", NAMES[2].upper()))
    flags = ("--backbone", "cnn.keras", "--layers", "pool2", "--recipe", "paper", "--epochs", 0)
    printed = run("train", "old", "new", "./old", *flags, "--out", "m.keras", "--show-settings").err
    assert "In all: 13 images of 3 classes" in printed and "concentration 30" in printed
    model = keras.saving.load_model("m.keras")
    assert model.class_names == [*NAMES[1:], NAMES[0]]
    assert (
        "Accuracy: 100.0% of 9" in run("evaluate", "m.keras", "new", "--with-training-images").out
    )

    write_disc_photos(Path("photos"), 2)
    refusal = run("train", "old", "photos", *flags, "--out", "n.keras", status=1).err
    assert "photos holds photos with boxes, but old holds class folders" in refusal
