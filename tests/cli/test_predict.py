"""`comp-keras predict` on image files."""

import csv
import io
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from comp_keras.cli import predict as prediction
from comp_keras.evaluation.plots import plot_hidden
from comp_keras_main import main
from tests.helpers import FIXTURES, NAMES, stripes

MODEL, OLD = FIXTURES / "format_3" / "compositional_net.keras", FIXTURES / "format_1"


@pytest.fixture
def predict(tmp_path, monkeypatch, capsys):
    """Runs the command beside `m.keras` and a half-hidden `a.png`, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(MODEL, "m.keras")
    image = stripes(1, seed=1)[0][1]
    image[:, :16] = 255
    Image.fromarray(image).save("a.png")

    def run(*arguments):
        assert main(["predict", *map(str, arguments)]) == 0
        return capsys.readouterr()

    return run


def test_every_form_gives_the_same_classes_hidden_share_and_familiarity(predict):
    expected = keras.saving.load_model(MODEL).explain(np.asarray(Image.open("a.png"))[None])
    hidden, familiarity = expected["hidden_share"][0], expected["familiarity"][0]
    record = json.loads(predict("m.keras", "a.png", "--json", "--top", 9).out)
    assert [record["hidden_share"], record["familiarity"]] == pytest.approx(
        [hidden, familiarity], abs=1e-4
    )
    order = np.argsort(-expected["probabilities"][0])
    assert [entry["class_name"] for entry in record["top"]] == [NAMES[i] for i in order]
    first, second, _ = record["top"]
    assert predict("m.keras", "a.png", "--top", 2).out == (
        f"a.png: grün {first['probability']:.1%}, {second['class_name']} "
        f"{second['probability']:.1%}; {hidden:.0%} hidden, familiarity {familiarity:.2f}\n"
    )
    rows = list(
        csv.DictReader(io.StringIO(predict("m.keras", "a.png", "a.png", "--csv", "--top", 2).out))
    )
    assert len(rows) == 2
    assert list(rows[1]) == [
        *("file", "class_name", "probability", "hidden_share", "familiarity"),
        *("class_name_2", "probability_2"),
    ]
    assert rows[1]["class_name_2"] == second["class_name"]
    assert float(rows[1]["hidden_share"]) == pytest.approx(hidden, abs=1e-4)


def test_names_stay_text_in_a_spreadsheet(predict):
    files = ["=1+1.png", "+a.png", "-b.png", "@c.png", " =d.png", 'e,"f";=g\n.png']
    for name in files:
        shutil.copy("a.png", name)
    options = ["--csv", "--top", 3, "--class-names", "=A1", "@B", "+C"]
    rows = list(
        csv.DictReader(io.StringIO(predict("m.keras", *(f"./{f}" for f in files), *options).out))
    )
    assert [row["file"] for row in rows] == [f"'{name}" for name in files[:5]] + files[5:]
    assert {rows[0][f"class_name{rank}"] for rank in ("", "_2", "_3")} == {"'=A1", "'@B", "'+C"}


def test_an_older_model_says_that_it_is_not_calibrated_and_what_to_do(predict):
    output = predict(OLD / "compositional_net.keras", "a.png", "--json")
    assert "no hidden share and no familiarity" in output.err and "train it again" in output.err
    assert json.loads(output.out)["hidden_share"] is None
    assert predict(OLD / "compositional_net.keras", "a.png", "--csv").out.endswith(',"",""\n')
    assert predict(OLD / "compositional_net.keras", "a.png").out.endswith("%\n")
    header = predict(OLD / "multi_label.keras", "a.png", "--csv").out.splitlines()[0]
    assert header == "file,class_name,probability,classes"


@pytest.mark.parametrize("size", [(300, 100), (90, 150)])
def test_a_map_keeps_the_photos_proportions_under_its_title(predict, monkeypatch, size):
    figures = []
    monkeypatch.setattr(
        prediction, "plot_hidden", lambda *a: figures.append(plot_hidden(*a)) or figures[0]
    )
    Image.open("a.png").resize(size, Image.Resampling.NEAREST).save("b.png")
    record = json.loads(predict("m.keras", "b.png", "--maps", "maps", "--json").out)
    assert Path(record["map"]).is_file()
    title = figures[0].texts[0].get_text()
    assert title.startswith(record["class_name"])
    assert f"{record['hidden_share']:.0%} hidden, familiarity {record['familiarity']:.2f}" in title
    photo, veil = figures[0].axes[0].images
    frame = photo.get_window_extent()
    assert frame.width / frame.height == pytest.approx(size[0] / size[1], rel=0.01)
    assert veil.get_extent() == photo.get_extent()
    assert veil.get_array()[:, :3].min() > 0.5 > veil.get_array()[:, 5:].mean()
