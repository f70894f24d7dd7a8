"""CompositionalNets against linear probes and others, under synthetic and real occlusion.

Finished systems and all features are kept, so an interrupted command goes on where it was.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import comp_keras as ck
from benchmarks import occlusion_systems, runs
from benchmarks.occlusion_report import AUTO, CUT_PASTE, PROBE, Result, report
from benchmarks.occlusion_scenarios import SCENARIOS, Scenario, load_scenario
from benchmarks.occlusion_systems import System, Systems
from comp_keras.backbones.dinov2 import DINOV2_SMALL
from comp_keras.backbones.resnet import RESNET18, RESNET50
from comp_keras.compnet.inference import CALIBRATED_OUTPUTS
from comp_keras.evaluation.occlusion import CELLS

BACKBONES = {"resnet18": RESNET18, "dinov2": DINOV2_SMALL, "resnet50": RESNET50}


def plan(systems: Systems, all_systems: bool, epochs: int) -> dict[str, Callable[[], System]]:
    """Name what a run trains: the main systems, or all. `epochs` are the reference's."""
    steps = {
        "auto": lambda: systems.compositional(AUTO, "auto"),
        "quick": lambda: systems.compositional("quick", "quick"),
        "probe": lambda: systems.probe(PROBE),
        "cut-paste": lambda: systems.probe(CUT_PASTE, occlusion_systems.CUT_PASTE),
    }
    others = {
        "no-backgrounds": lambda: systems.compositional(
            "auto, no backgrounds", "auto", occlusion_systems.NO_BACKGROUNDS
        ),
        "cut-out": lambda: systems.probe("Probe, CutOut", occlusion_systems.CUT_OUT),
        "fine-tuned": lambda: systems.fine_tuned("Fine-tuned backbone, CutPaste"),
        "dictionary": lambda: systems.dictionary("CoD"),
        "tdapnet": lambda: systems.tdapnet("TDAPNet"),
        "paper": lambda: systems.compositional("paper", "paper"),
        "reference": lambda: systems.compositional("reference", "reference", epochs=epochs),
    }
    return steps | others if all_systems else steps


def measure(system: System, scenario: Scenario) -> dict[str, Result]:
    """Run a system on all test pictures, and return each of its rows' figures."""
    results: dict[str, Any] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    reports: dict[str, Any] = defaultdict(ck.evaluation.OcclusionReport)
    for cell, images, masks, labels in scenario.pictures():
        for row, outputs in system(np.stack(images)).items():
            probabilities = outputs["probabilities"]
            figures = {
                "correct": probabilities.argmax(axis=1) == labels,
                "confidence": probabilities.max(axis=1),
                "truly_hidden": np.array([mask.mean() for mask in masks]),
                **{
                    key: outputs[key]
                    for key in (*CALIBRATED_OUTPUTS, "inpainted")
                    if key in outputs
                },
            }
            for key, values in figures.items():
                results[row][key][cell] += values.tolist()
            if cell in CELLS and set(CELLS) <= set(scenario.cells):
                reports[row].add(cell, labels, probabilities, outputs.get("occlusion"), masks)
    for row, cells in reports.items():
        results[row]["calibration_error"] = cells.calibration_error
        results[row]["map_auc"] = cells.localization_auc()
    return results


def run(args: argparse.Namespace, name: str, scenario: Scenario, seed: int) -> dict[str, Result]:
    """Train and measure the systems of one seed that have no result yet, and return all results."""
    shared = args.out / args.backbone
    folder = shared / name / f"seed-{seed}{'-bfloat16' if args.bfloat16 else ''}"
    folder.mkdir(parents=True, exist_ok=True)
    cache, results = shared / f"features-{scenario.size[0]}.sqlite", {}
    systems = Systems(BACKBONES[args.backbone], scenario, folder, cache, args.bfloat16, seed)
    all_systems = (name, args.backbone) == ("vehicles", "resnet18")
    for key, train in plan(systems, all_systems, args.reference_epochs).items():
        path = folder / f"{key}.json"
        if not path.exists() and (args.systems is None or key in args.systems):
            runs.write_json(path, measure(train(), scenario))
        if path.exists():
            results |= json.loads(path.read_text())
    return results


def mean_of_seeds(seeds: list[dict[str, Result]]) -> dict[str, Result]:
    """Average how often each picture was right. All other figures are the first seed's."""
    for row, result in seeds[0].items():
        for cell in result["correct"]:
            right = [results[row]["correct"][cell] for results in seeds if row in results]
            result["correct"][cell] = np.mean(right, axis=0)
    return seeds[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/results.md describes")
    parser.add_argument("--out", type=Path, default=Path("runs/occlusion"))
    parser.add_argument("--backbone", choices=BACKBONES, default="resnet18")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS[:2])
    parser.add_argument("--systems", nargs="*", help="train only these, such as auto probe")
    parser.add_argument(
        "--reference-epochs", type=int, default=10, help="the authors run 50, at batch size 1"
    )
    parser.add_argument("--seeds", type=int, default=1, help="accuracies are their mean")
    parser.add_argument("--bfloat16", action="store_true", help="run the backbone in that type")
    parser.add_argument("--threads", type=int, default=0)
    args = parser.parse_args()
    runs.limit_threads(args.threads)
    for name in args.scenarios:
        scenario = load_scenario(name, args.data)
        results = mean_of_seeds([run(args, name, scenario, seed) for seed in range(args.seeds)])
        print(f"## {name}, {args.backbone}\n\n{report(results) if results else ''}", flush=True)


if __name__ == "__main__":
    main()
