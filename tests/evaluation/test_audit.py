import csv
import math
from pathlib import Path

import numpy as np

from comp_keras.cli.outputs import save_table
from comp_keras.evaluation import audit
from comp_keras.evaluation.outcomes import MultiLabelOutcomes, Outcomes


def table(outcomes, path):
    save_table(audit.COLUMNS, outcomes.audit.rows(), path)
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_each_list_is_the_top_of_a_plain_sort_and_starts_with_its_pictures(tmp_path):
    rng, outcomes = np.random.default_rng(0), Outcomes(["=a", "b", "c"])
    probabilities, labels = rng.dirichlet([1] * 3, 400), rng.integers(3, size=400)
    hidden, familiarity = rng.random((2, 400)).round(1)  # Rounding makes ties.
    for n in range(400):
        outputs = {"probabilities": probabilities[n], "hidden_share": hidden[n]}
        place = audit.Place(Path(f"-{n}.jpg"), n, [1, 2, 3, n])
        outcomes.add(place, labels[n], outputs | {"familiarity": familiarity[n]}, None)
    odds = [
        p[label] / np.delete(p, label).max() for p, label in zip(probabilities, labels, strict=True)
    ]
    rows = table(outcomes, tmp_path / "audit.csv")
    for name, keys in (
        ("wrong_label", odds),
        ("most_hidden", -hidden),
        ("least_familiar", familiarity),
    ):
        expected = np.argsort(keys, kind="stable")[:20].tolist()
        listed = [row for row in rows if row["list"] == name]
        assert [int(row["object"]) for row in listed] == expected
        assert [row["file"] for row in listed] == [f"'-{n}.jpg" for n in expected]
        assert [int(row["ymax"]) for row in listed] == expected
        assert [entry.place.number for entry, _ in outcomes.audit.pictured[name]] == expected[:12]
    assert {row["label"] for row in rows} == {"'=a", "b", "c"}


def test_a_list_that_the_model_cannot_make_is_left_out(tmp_path):
    plain, one_class = Outcomes(["a", "b"]), Outcomes(["a"])
    plain.add(audit.Place(Path("x")), 0, {"probabilities": np.array([0.0, 1.0])}, None)
    one_class.add(
        audit.Place(Path("x")), 0, {"probabilities": np.ones(1), "hidden_share": 0.5}, None
    )
    [row] = table(plain, tmp_path / "a.csv")
    assert (row["list"], row["rival"], row["object"], row["xmin"]) == ("wrong_label", "b", "", "")
    assert math.isfinite(float(row["doubt"]))
    assert [row["list"] for row in table(one_class, tmp_path / "b.csv")] == ["most_hidden"]


def test_a_multi_label_photo_is_listed_by_the_class_that_is_most_in_doubt(tmp_path):
    outcomes = MultiLabelOutcomes(["a", "b"])
    for number, probabilities in enumerate([(0.6, 0.1), (0.9, 0.7), (0.1, 0.6)]):
        outcomes.add(Path(str(number)), np.array([50, 0]), np.array(probabilities), None)
    rows = [
        (row["file"], row["label"], row["rival"]) for row in table(outcomes, tmp_path / "a.csv")
    ]
    assert rows == [("2", "a", ""), ("1", "", "b"), ("0", "a", "")]
