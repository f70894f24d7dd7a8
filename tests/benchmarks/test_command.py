"""`python -m benchmarks`: resuming, and the tables that it makes."""

import json

import numpy as np
import pytest

from benchmarks import runs, tables
from benchmarks.__main__ import run


def test_a_stopped_run_goes_on_and_keeps_other_results(tmp_path):
    bench, results, ran = runs.Bench(tmp_path, tmp_path / "run", tmp_path), tmp_path / "r.json", []
    results.write_text(json.dumps({"other": "kept"}))

    def first(bench):
        ran.append("first")
        return {"order": {"Desk": {"Pairs": 7}}}

    def stopped(bench):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run({"a/dinov2": first, "b": stopped}, bench, results)
    run({"a/dinov2": first, "b": lambda bench: {}}, bench, results)
    found = json.loads(results.read_text())
    assert ran == ["first"] and list(found) == ["other", "a/dinov2", "b"]
    assert found["a/dinov2"]["tables"] == first(bench) and found["b"]["processor"]


def test_a_marked_table_gathers_the_rows_of_all_tests():
    results = {
        "a/dinov2": {"tables": {"t": {"Desk": {"Pairs": 1200, "AUC": 0.9, "Target": "met"}}}},
        "b/resnet18": {"tables": {"t": {"Cars": {"Lead": [1.26, -0.5, 3]}}, "u": {"No": {}}}},
    }
    assert tables.filled("A\n<!-- table: t -->\nold\n<!-- end -->\nB", results).split("\n") == [
        *("A", "<!-- table: t -->", ""),
        "| Test | Backbone | Pairs | AUC | Lead |",
        "| --- | --- | --- | --- | --- |",
        "| Desk | DINOv2-S | 1,200 | 0.90 |  |",
        "| Cars | ResNet-18 |  |  | 1.3 (-0.5 to 3.0) |",
        *("", "<!-- end -->", "B"),
    ]


def test_the_interval_is_that_of_a_normal_mean():
    right = np.arange(400) < 300
    margin = 196 * np.sqrt(0.75 * 0.25 / 400)
    assert runs.with_interval(right) == pytest.approx([75, 75 - margin, 75 + margin], abs=0.5)
