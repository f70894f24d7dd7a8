"""The commands on photos with boxes."""

import copy
import csv
import io
import json
from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import comp_keras as ck
from comp_keras.cli import evaluate, predict
from comp_keras.compnet.amodal.explain import PhotoRunner
from comp_keras.data.formats.read import holds_boxes
from comp_keras_main import main
from tests import label_writers
from tests.cli.pages import Page
from tests.helpers import (
    FIXTURES,
    NAMES,
    small_classifier,
    small_cnn,
    write_disc_photos,
    write_folder,
)

LABELS = "photos/boxes.json"


@pytest.fixture(scope="module")
def traced_once():
    """Returns a stand-in for `PhotoRunner` that traces `m.keras` once, since that takes seconds."""
    first = {}

    def photo_runner(image_runner):
        if not isinstance(image_runner.model, ck.CompositionalNet):
            return PhotoRunner(image_runner)
        runner = copy.copy(first.setdefault("runner", PhotoRunner(image_runner)))
        runner.image_runner = image_runner  # It may have other class names.
        return runner

    return photo_runner


@pytest.fixture
def run(box_model, traced_once, tmp_path, monkeypatch, capsys):
    """Runs a command beside `m.keras` and four photos with masks, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    for command in (evaluate, predict):
        monkeypatch.setattr(command, "PhotoRunner", traced_once)
    box_model.save("m.keras")
    write_disc_photos(Path("photos"), 4, seed=1, masks=lambda mask, _: mask)

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run


def test_predict_gives_what_explain_photo_does_in_every_form(run, box_model):
    photo = ck.data.read_boxes(LABELS)[3]
    explanation = ck.explain_photo(box_model, photo.read(), photo.boxes)
    command = ("predict", "m.keras", photo.path, "--boxes", LABELS)
    output = run(*command, "--json", "--maps", "photos")
    records = list(map(json.loads, output.out.splitlines()))
    assert "missing" not in output.err
    assert [record["box"] for record in records] == photo.boxes.tolist()
    assert [record["class_name"] for record in records] == [
        NAMES[i] for i in explanation["class_id"]
    ]
    assert_allclose([r["hidden_share"] for r in records], explanation["hidden_share"], atol=1e-4)
    assert records[0]["behind"] == [1]
    assert Image.open(records[0]["map"]).width > 400
    rows = list(csv.DictReader(io.StringIO(run(*command, "--csv", "--top", 2).out)))
    assert [float(rows[2][key]) for key in ("xmin", "ymin", "xmax", "ymax")] == records[2]["box"]
    assert rows[0]["behind"] == "1"
    assert run(*command).out.splitlines()[0].endswith("; behind #1")


def test_the_coco_output_is_scored_against_the_labels_and_never_replaces_them(run):
    command = ("predict", "m.keras", "photos", "--boxes", LABELS, "--coco")
    assert len(run(*command, "out/found.json", "--csv").out.splitlines()) == 1 + 12
    truth, found = COCO(LABELS), COCO("out/found.json")
    for results in (found, truth.loadRes(found.dataset["annotations"])):
        scoring = COCOeval(truth, results, "segm")
        scoring.evaluate(), scoring.accumulate(), scoring.summarize()
        assert scoring.stats[1] > 0.9
    assert (
        ck.data.read_boxes("out/found.json", images="photos").counts()
        == ck.data.read_boxes(LABELS).counts()
    )
    assert "is an input" in run(*command, f"out/../{LABELS}", status=1).err


def test_evaluate_matches_names_and_reports_on_one_page_that_keeps_them_as_text(run, recwarn):
    content = json.loads(Path(LABELS).read_text())
    name = '<script>alert("x")</script>'
    content["categories"][0]["name"] = name
    for entry in content["annotations"][:2]:
        entry["category_id"] = (entry["category_id"] + 1) % 3
    content["annotations"][2]["difficult"] = 1
    for entry in content["annotations"][1:4]:
        entry["occluded"] = True
    content["categories"].reverse()
    Path(LABELS).write_text(json.dumps(content))
    names = ("--class-names", name, *NAMES[1:])
    summary = json.loads(
        run("evaluate", "m.keras", "photos", "--report", "out", "--json", *names).out
    )
    assert (summary["images"], summary["accuracy"]) == (11, pytest.approx(9 / 11))
    assert summary["marks"]["difficult"] == {"images": 1, "accuracy": 1}
    assert summary["marks"]["occluded"] == {"images": 2, "accuracy": 0.5}
    assert summary["marks"]["clean"]["images"] == 3
    assert sum(group["images"] for group in summary["hidden"].values()) == 11
    page = Page("out/index.html")
    assert "script" not in page.tags and name in page.text
    assert page.tags.count("img") == 2 + 3 * 12  # The mistakes, and the audit's three lists.
    rows = list(csv.DictReader(Path("out/audit.csv").read_text().splitlines()))
    doubted = {(Path(row["file"]).name, row["object"]) for row in rows[:2]}
    assert doubted == {(content["images"][0]["file_name"], number) for number in "01"}
    assert all(address.startswith("data:") for address in page.addresses)
    run("evaluate", "m.keras", LABELS)
    assert any("classes that the model lacks" in str(warning.message) for warning in recwarn)


def test_a_plain_classifier_takes_boxes_and_class_folders_get_a_report(run):
    small_classifier().save("plain.keras")
    plain = ("--preprocess", "raw", "--class-names", *NAMES)
    lines = run("predict", "plain.keras", "photos", "--boxes", LABELS, *plain).out.splitlines()
    assert len(lines) == 12 and "hidden" not in lines[0]
    assert "Mean of 13" in run("evaluate", "plain.keras", LABELS, "--occlusion", *plain).out
    run("evaluate", "m.keras", write_folder(Path("folders"), 2), "--report", "out")
    assert "Confusion matrix" in Page("out/index.html").text


@pytest.mark.slow
def test_train_takes_boxes_and_leaves_out_a_broken_photo(run):
    small_cnn().save("base.keras")
    write_disc_photos(Path("train"), 6)
    Path("train/5.png").write_bytes(Path("train/5.png").read_bytes()[:200])
    options = ("--backbone", "base.keras", "--recipe", "paper", "--epochs", 1)
    assert "5.png is not a readable" in run("train", "train", *options, "--out", "new.keras").err
    model = keras.saving.load_model("new.keras")
    assert model.knows_boxes and model.class_names == NAMES
    assert np.isfinite(model.predict(np.zeros((1, 32, 32, 3)), verbose=0)).all()


@pytest.mark.parametrize("writer", label_writers.WRITERS, ids=lambda writer: writer.__name__)
def test_every_layout_is_told_from_class_folders(writer, tmp_path):
    writer(tmp_path / "set", label_writers.random_objects())
    assert holds_boxes(tmp_path / "set")
    folders = write_folder(tmp_path / "classes", 1)
    label_writers.write(folders / "blue" / "0.xml", label_writers.voc_xml([("a", (1, 1, 5, 5))]))
    assert not holds_boxes(folders)


def test_a_detectors_weak_box_is_marked_and_the_unfamiliar_is_unknown(run):
    photo = ck.data.read_boxes(LABELS)[0]
    content = json.loads(Path(LABELS).read_text())
    for entry, score in zip(content["annotations"], [0.9, 0.3, 0.9] * 4, strict=True):
        entry["score"] = score
    Path(LABELS).write_text(json.dumps(content))
    command = ("predict", "m.keras", photo.path, "--boxes", LABELS)
    usual = list(map(json.loads, run(*command, "--json").out.splitlines()))
    assert [(r["ignored"], r["behind"]) for r in usual] == [(False, [1]), (False, []), (False, [])]
    lines = run(*command, "--min-score", 0.5).out.splitlines()
    assert "behind" not in lines[0] and lines[1].endswith("; ignored")

    limit = max(record["familiarity"] for record in usual)
    output = run(*command, "--csv", "--unknown-below", limit).out
    expected = [r["class_name"] if r["familiarity"] == limit else "unknown" for r in usual]
    assert [row["class_name"] for row in csv.DictReader(io.StringIO(output))] == expected
    assert "unknown" in expected
    output = run("predict", "m.keras", photo.path, "--unknown-below", 1)
    assert output.out.startswith(f"{photo.path}: unknown; ")
    assert "pass their boxes as --boxes" in output.err
    taught = FIXTURES / "format_3" / "taught.keras"
    assert (
        "needs a familiarity"
        in run("predict", taught, "photos", "--unknown-below", 0.1, status=1).err
    )
