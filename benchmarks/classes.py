"""Models that are trained from class folders, against linear probes, under occlusion."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks import scenarios
from benchmarks.runs import BACKBONES, OURS, Bench, Tables, percent, with_interval
from benchmarks.scenarios import HIDDEN, L2_CELLS, TRUNCATED, UNKNOWN, Scenario
from benchmarks.systems import CUT_PASTE, NO_BACKGROUNDS, System, Systems
from comp_keras.compnet.inference import CALIBRATED_OUTPUTS
from comp_keras.core.aliases import Array
from comp_keras.evaluation.occlusion import CELLS, CLEAN, DIFFUSE_CELLS

PROBE, AUGMENTED = "Probe", "Augmented probe"
_UNFAMILIAR = 0.05  # An image with a lower familiarity is flagged as unknown.
_VEHICLE_TESTS = {
    "clean": [CLEAN],
    "mean of 13": CELLS,
    "people": ["people"],
    "other vehicles": ["other_vehicles"],
    "slats": ["slats"],
    "wire": ["wire"],
    "diffuse": DIFFUSE_CELLS,
    "truncated": [TRUNCATED],
}

Result = dict[str, dict[str, list[float]]]  # For each figure and cell, one value per picture.


def chess(bench: Bench, backbone: str) -> Tables:
    tests = {"Chess pieces, clean": [CLEAN], "Chess pieces behind others": [HIDDEN]}
    scenario = scenarios.chess(bench.data)
    return {"real occlusion": _against_probes(_systems(bench, "chess", scenario, backbone), tests)}


def desk_crops(bench: Bench, backbone: str) -> Tables:
    tests = {"Desk objects, clean": [CLEAN], "Desk objects, 25-80% hidden": [HIDDEN]}
    scenario = scenarios.desk(bench.data, {HIDDEN: (0.25, 0.8)})
    return {"real occlusion": _against_probes(_systems(bench, "desk", scenario, backbone), tests)}


def grocery(bench: Bench, backbone: str) -> Tables:
    tests = {"81 groceries, clean": [CLEAN], "81 groceries, 40-60% hidden": L2_CELLS}
    systems = _systems(bench, "grocery", scenarios.grocery(bench.data), backbone)
    return {"pasted occlusion": _against_probes(systems, tests)}


def eth80(bench: Bench, backbone: str) -> Tables:
    tests = {"80 objects, clean": [CLEAN], "80 objects, 40-60% hidden": L2_CELLS}
    systems = _systems(bench, "eth80", scenarios.eth80_objects(bench.data), backbone)
    return {"pasted occlusion": _against_probes(systems, tests)}


def vehicles(bench: Bench, backbone: str) -> Tables:
    scenario = scenarios.vehicles(bench.data)
    systems = _systems(bench, "vehicles", scenario, backbone)
    results = _main_results(systems)
    tests = {f"Vehicles, {name}": cells for name, cells in _VEHICLE_TESTS.items()}
    tables = {"pasted occlusion": _accuracies(results, tests)}
    recipes = {
        "auto": results[OURS],
        "auto, without backgrounds": measure(
            systems.compositional(OURS, "auto", NO_BACKGROUNDS), scenario
        ),
        "quick": measure(systems.compositional(OURS, "quick"), scenario),
    }
    shown = list(_VEHICLE_TESTS.items())[:4]
    tables["recipes"] = {
        name: {title.capitalize(): percent(_per_image(result, cells)) for title, cells in shown}
        for name, result in recipes.items()
    }
    return tables | {"hidden or unknown": {"Vehicles": _trust(results[OURS], results[PROBE])}}


def measure(system: System, scenario: Scenario) -> Result:
    """Run a system of one row on all test pictures."""
    result: Any = defaultdict(lambda: defaultdict(list))
    for cell, images, masks, labels in scenario.pictures():
        (outputs,) = system(np.stack(images)).values()
        figures = {
            "correct": outputs["probabilities"].argmax(axis=1) == labels,
            "confidence": outputs["probabilities"].max(axis=1),
            "truly_hidden": np.array([mask.mean() for mask in masks]),
            **{key: outputs[key] for key in CALIBRATED_OUTPUTS if key in outputs},
        }
        for key, values in figures.items():
            result[key][cell] += values.tolist()
    for cell, groups in scenario.groups.items():
        sums = np.bincount(groups, result["correct"][cell])
        result["correct"][cell] = (sums / np.bincount(groups)).tolist()
    return result


def _systems(bench: Bench, name: str, scenario: Scenario, backbone: str) -> Systems:
    folder = bench.models(f"{name}-crops", backbone)
    cache = bench.feature_file(f"crops-{scenario.size[0]}", backbone)
    return Systems(BACKBONES[backbone], scenario, folder, cache)


def _main_results(systems: Systems) -> dict[str, Result]:
    trained = {
        OURS: systems.compositional(OURS, "auto"),
        PROBE: systems.probe(PROBE),
        AUGMENTED: systems.probe(AUGMENTED, CUT_PASTE),
    }
    return {name: measure(system, systems.scenario) for name, system in trained.items()}


def _against_probes(systems: Systems, tests: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    return _accuracies(_main_results(systems), tests)


def _accuracies(results: dict[str, Result], tests: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    rows = {}
    for test, cells in tests.items():
        right = {name: _per_image(results[name], cells) for name in (PROBE, AUGMENTED, OURS)}
        rows[test] = {name: percent(values) for name, values in right.items()} | {
            f"Lead over the {name.lower()}": with_interval(right[OURS] - right[name])
            for name in (PROBE, AUGMENTED)
        }
    return rows


def _per_image(result: Result, cells: Sequence[str]) -> Array:
    """Return each image's accuracy over some cells: the unit to resample."""
    return np.mean([result["correct"][cell] for cell in cells], axis=0)


def _trust(ours: Result, probe: Result) -> dict[str, float]:
    shares, familiarity = ours["hidden_share"], ours["familiarity"]

    def error(cell: str) -> float:
        return float(np.abs(np.subtract(shares[cell], ours["truly_hidden"][cell])).mean())

    return {
        "Error of the share, people": error("people"),
        "Error of the share, other vehicles": error("other_vehicles"),
        "AUC of the familiarity": _known_auc(familiarity),
        "AUC of the probe's top probability": _known_auc(probe["confidence"]),
        "Clean images flagged": percent(np.less(familiarity[CLEAN], _UNFAMILIAR)),
        "Unknown images flagged": percent(np.less(familiarity[UNKNOWN], _UNFAMILIAR)),
    }


def _known_auc(values: dict[str, list[float]]) -> float:
    """Tell unknown classes from the known images, of which every second is 20-60% hidden."""
    known = [
        values[CELLS[1 + row // 2 % 8] if row % 2 else CLEAN][row]
        for row in range(len(values[CLEAN]))
    ]
    scores = np.array([*known, *values[UNKNOWN]])
    return float(roc_auc_score(np.arange(len(scores)) < len(known), scores))
