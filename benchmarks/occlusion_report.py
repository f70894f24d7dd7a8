"""The tables of the occlusion benchmark, from each system's figures per test picture."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.occlusion_scenarios import (
    DIFFICULT,
    FENCES,
    L2_CELLS,
    REAL_KINDS,
    TRUNCATED,
    UNKNOWN,
)
from benchmarks.runs import markdown_table
from comp_keras.core.aliases import Array
from comp_keras.data.occluders import KINDS, LEVELS
from comp_keras.evaluation.occlusion import CELLS, CLEAN, DIFFUSE_CELLS

PROBE, CUT_PASTE, AUTO = "Probe", "Augmented probe", "auto"
MEAN = "Mean of 13"
GROUPS = {
    "Clean": [CLEAN],
    MEAN: CELLS,
    **{kind.replace("_", " ").capitalize(): [kind] for kind in REAL_KINDS},
    "Diffuse": DIFFUSE_CELLS,
    "Truncated": [TRUNCATED],
    "Difficult": [DIFFICULT],
    "40-60% hidden": L2_CELLS,
}
_RESAMPLES = 2000

Result = dict[str, Any]  # One system's: for each figure and cell, one value per picture.


def report(results: dict[str, Result]) -> str:
    parts = (_against_probes, _by_level, _hidden_share, _familiarity, _thin_filter)
    return "\n".join(markdown_table(*table) for part in parts for table in part(results))


def interval(values: Array, sign: str = "") -> str:
    """Format a mean over images with its 95% bootstrap interval, in points."""
    low, high = np.quantile(_resampled_means(values), (0.025, 0.975))
    return f"{100 * values.mean():{sign}.1f} ({low:.1f} to {high:.1f})"


def _resampled_means(values: Array) -> Array:
    return 100 * np.random.default_rng(0).choice(values, (_RESAMPLES, len(values))).mean(axis=1)


def _per_image(result: Result, cells: Any) -> Array:
    """Return each image's accuracy over some cells: the unit to resample."""
    return np.mean([result["correct"][cell] for cell in cells], axis=0)


def _against_probes(results: dict[str, Result]) -> Iterator[Any]:
    if not {PROBE, CUT_PASTE, AUTO} <= set(results):
        return
    rows = []
    for group, cells in GROUPS.items():
        if set(cells) <= set(results[AUTO]["correct"]):
            *baselines, own = (
                _per_image(results[name], cells) for name in (PROBE, CUT_PASTE, AUTO)
            )
            gains = [interval(own - baseline, "+") for baseline in baselines]
            rows.append(
                [group, *(f"{100 * r.mean():.1f}" for r in baselines), interval(own), *gains]
            )
    yield ["Test", PROBE, CUT_PASTE, AUTO, "Over the probe", "Over CutPaste"], rows


def _by_level(results: dict[str, Result]) -> Iterator[Any]:
    cells = set(next(iter(results.values()))["correct"])
    if not set(CELLS) <= cells:
        return
    groups = {CLEAN: [CLEAN]} | {level: [f"{level}/{kind}" for kind in KINDS] for level in LEVELS}
    groups |= {name: some for name, some in list(GROUPS.items())[2:-1] if set(some) <= cells}
    rows = []
    for name, result in results.items():
        means = [f"{100 * _per_image(result, some).mean():.1f}" for some in groups.values()]
        areas = " ".join(f"{result['map_auc'][kind]:.2f}" for kind in KINDS if result["map_auc"])
        error = f"{result['calibration_error']:.3f}"
        rows.append([name, interval(_per_image(result, CELLS)), *means, error, areas])
    yield ["System", MEAN, *groups, "Calibration error", f"Map AUC: {', '.join(KINDS)}"], rows


def _hidden_share(results: dict[str, Result]) -> Iterator[Any]:
    groups = {
        "12 cells": CELLS[1:],
        **{kind.replace("_", " ").capitalize(): [kind] for kind in REAL_KINDS},
    }
    groups["Diffuse"], rows = DIFFUSE_CELLS, []
    for name, result in results.items():
        if REAL_KINDS[0] in (said := result.get("hidden_share", ())):
            errors = [
                np.mean([np.abs(np.subtract(said[c], result["truly_hidden"][c])) for c in cells])
                for cells in groups.values()
            ]
            rows.append([name, *(f"{x:.3f}" for x in (np.median(said[CLEAN]), *errors))])
    if rows:
        yield ["Hidden share", "Median if clean", *(f"Error: {group}" for group in groups)], rows


def _thin_filter(results: dict[str, Result]) -> Iterator[Any]:
    cells = (CLEAN, FENCES, "wire", "slats")
    rows = [
        [name, *(f"{sum(acted[cell])} of {len(acted[cell])}" for cell in cells)]
        for name, result in results.items()
        if FENCES in (acted := result.get("inpainted", ()))
    ]
    if rows:
        yield ["The thin filter acts on", "Clean", "Photos of fences", "Wire", "Slats"], rows


def _familiarity(results: dict[str, Result]) -> Iterator[Any]:
    rows = []
    for name, result in results.items():
        if UNKNOWN not in result["correct"]:
            continue
        row = [name, _auc(result["confidence"])]
        if found := result.get("familiarity"):
            groups = ([CLEAN], CELLS[1:9], ["slats"], [UNKNOWN])
            shares = [np.mean([np.less(found[cell], 0.05) for cell in cells]) for cells in groups]
            rows.append([*row, _auc(found), *(f"{share:.1%}" for share in shares)])
        elif name in (PROBE, CUT_PASTE):
            rows.append([*row, *[""] * 5])
    if rows:
        under = [f"Under 0.05: {group}" for group in ("clean", "hidden", "slats", "unknown")]
        yield ["Known or unknown", "AUC, top probability", "AUC, familiarity", *under], rows


def _auc(values: dict[str, list[float]]) -> str:
    """Tell unknown classes from the known images, of which every second is 20-60% hidden."""
    known = [
        values[CELLS[1 + row // 2 % 8] if row % 2 else CLEAN][row]
        for row in range(len(values[CLEAN]))
    ]
    scores = np.array([*known, *values[UNKNOWN]])
    truth, rng = np.arange(len(scores)) < len(known), np.random.default_rng(0)
    samples = rng.integers(len(scores), size=(_RESAMPLES // 4, len(scores)))
    areas = [roc_auc_score(truth[rows], scores[rows]) for rows in samples]
    low, high = np.quantile(areas, (0.025, 0.975))
    return f"{roc_auc_score(truth, scores):.3f} ({low:.3f} to {high:.3f})"
