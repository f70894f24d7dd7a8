"""The CompositionalNets paper's experiments on its own backbone, VGG16 with ImageNet weights.

Finished systems and all features are kept, so an interrupted command goes on where it was.
"""

import argparse
import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import comp_keras as ck
from benchmarks import runs, scenarios
from benchmarks.papers import dense_head, vgg16_scenarios
from benchmarks.papers.vgg16_scenarios import OF_CROP, OF_OBJECT, Picture
from benchmarks.scenarios import Scenario
from benchmarks.systems import CLEAN as CLEAN_IMAGES
from benchmarks.systems import CUT_OUT, CUT_PASTE, System, Systems
from comp_keras.backbones.vgg import VGG16
from comp_keras.compnet.examples import batches_of_one_shape
from comp_keras.core.aliases import Array
from comp_keras.data.occluders import KINDS, LEVELS
from comp_keras.evaluation.occlusion import CLEAN

DENSE, DENSE_CUT_PASTE = "Dense head", "Dense head, CutPaste"
DESK = "desk"
TITLES = {
    OF_OBJECT: "Vehicles, with levels as shares of the object",
    OF_CROP: "Vehicles, with levels as shares of the crop",
    DESK: "The desk, under real occlusion",
}
# For each of a scenario's tests: maps whether a system keeps the aspect ratio to the pictures.
Tests = dict[str, Callable[[bool], Iterable[Picture]]]
Result = dict[str, Any]


class PaperSystems(Systems):
    """Adds the paper's baseline."""

    def dense_head(self, name: str, augmentation: str = CLEAN_IMAGES) -> System:
        """Give VGG16's dense head, and a regression that first scales each position as we do."""
        data, validation = self.tuning_data(augmentation, dense_head.flatten)
        heads = {
            name: dense_head.tuned_dense_head(data, validation),
            f"{name}, unit vectors": dense_head.tuned_regression(data, validation, dense_head.UNIT)[
                0
            ],
        }
        return lambda images: {
            row: {"probabilities": head(dense_head.flatten(self.features(images)))}
            for row, head in heads.items()
        }


def plan(systems: PaperSystems, epochs: dict[str, int]) -> dict[str, Callable[[], System]]:
    """Name all that a run trains. `epochs` are those of the two published recipes."""

    def published(recipe: str, count: int) -> System:
        name = f"{recipe}, epochs: {count}"
        return systems.compositional(name, recipe, epochs=count, suffix=f"-{count}")

    return {
        "dense": lambda: systems.dense_head(DENSE),
        "cut-out": lambda: systems.dense_head("Dense head, CutOut", CUT_OUT),
        "cut-paste": lambda: systems.dense_head(DENSE_CUT_PASTE, CUT_PASTE),
        **{
            f"{recipe}-{count}": functools.partial(published, recipe, count)
            for recipe, most in epochs.items()
            for count in (0, most)
        },
        "auto": lambda: systems.compositional("auto", "auto"),
    }


def measure(system: System, pictures: Iterable[Picture]) -> dict[str, Result]:
    """Return for each of a system's rows which pictures it got right, and its maps' AUC."""
    correct: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    reports: dict[str, Any] = defaultdict(ck.evaluation.OcclusionReport)
    for batch in batches_of_one_shape(
        pictures, lambda picture: (picture.cell, picture.image.shape)
    ):
        rows, (cell, *_), images, masks, labels = zip(*batch, strict=True)
        for name, outputs in system(np.stack(images)).items():
            probabilities = outputs["probabilities"]
            right = (probabilities.argmax(axis=1) == labels).tolist()
            correct[name][cell.split("/")[0]].update(zip(rows, right, strict=True))
            maps = None if masks[0] is None else outputs.get("occlusion")
            reports[name].add(cell, np.array(labels), probabilities, maps, masks)
    return {
        name: {
            "correct": {level: [own[row] for row in sorted(own)] for level, own in levels.items()},
            "map_auc": reports[name].localization_auc(),
        }
        for name, levels in correct.items()
    }


def vehicle_table(results: dict[str, Result]) -> str:
    """The mean of 13 cells weighs each level by its four kinds of occluder, and L0 by one."""

    def per_image(result: Result) -> Array:
        levels = [result["correct"][level] for level in (CLEAN, *LEVELS)]
        return np.average(levels, axis=0, weights=[1, *[len(KINDS)] * len(LEVELS)])

    rows = []
    for name, result in results.items():
        areas = " ".join(f"{result['map_auc'][kind]:.2f}" for kind in KINDS if result["map_auc"])
        mean, leads = f"{100 * per_image(result).mean():.1f}", _leads(name, results, per_image)
        rows.append([name, *_by_level(result), mean, *leads, areas])
    header = ["System", CLEAN, *LEVELS, "Mean of 13", "Over the dense head", "Over CutPaste"]
    return runs.markdown_table([*header, f"Map AUC: {', '.join(KINDS)}"], rows)


def desk_table(results: dict[str, Result]) -> str:
    def occluded(result: Result) -> Array:
        return np.concatenate([result["correct"][level] for level in LEVELS]).astype(float)

    rows = [
        [
            name,
            *_by_level(own),
            f"{100 * occluded(own).mean():.1f}",
            *_leads(name, results, occluded),
        ]
        for name, own in results.items()
    ]
    counts = next(iter(results.values()))["correct"]
    levels = [f"{level} ({len(counts[level])})" for level in (CLEAN, *LEVELS)]
    return runs.markdown_table(
        ["System", *levels, "L1 to L3", "Over the dense head", "Over CutPaste"], rows
    )


def _by_level(result: Result) -> list[str]:
    return [f"{100 * np.mean(result['correct'][level]):.1f}" for level in (CLEAN, *LEVELS)]


def _leads(name: str, results: dict[str, Result], scores: Callable[[Result], Array]) -> list[str]:
    return [
        "{:+.1f} ({:.1f} to {:.1f})".format(
            *runs.with_interval(scores(results[name]) - scores(results[other]))
        )
        if other in results and other != name
        else ""
        for other in (DENSE, DENSE_CUT_PASTE)
    ]


def run(scenario: Scenario, tests: Tests, folder: Path, args: argparse.Namespace) -> None:
    """Train the systems that have no result yet, and print a table for each test."""
    folder.mkdir(exist_ok=True)
    systems = PaperSystems(VGG16, scenario, folder, args.out / "features.sqlite", args.bfloat16)
    epochs = {"paper": args.paper_epochs, "reference": args.reference_epochs}
    results: dict[str, dict[str, Result]] = {test: {} for test in tests}
    for key, train in plan(systems, epochs).items():
        path, keeps_aspect_ratio = folder / f"{key}.json", key.startswith("reference")
        is_usual = DESK not in tests or key != "cut-out"
        if not path.exists() and (key in args.systems if args.systems else is_usual):
            system = train()
            found = {test: measure(system, tests[test](keeps_aspect_ratio)) for test in tests}
            runs.write_json(path, found)
        for test, rows in (json.loads(path.read_text()) if path.exists() else {}).items():
            results[test] |= rows
    for test, rows in results.items():
        if rows:
            table = desk_table(rows) if test == DESK else vehicle_table(rows)
            print(f"## {TITLES[test]}\n\n{table}", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/results.md describes")
    parser.add_argument("--out", type=Path, default=Path("runs/vgg16"))
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=("test", DESK, "validation"),
        default=("test", DESK),
        help="the vehicles' test part, the desk, or a held-out fifth of the training vehicles",
    )
    parser.add_argument("--systems", nargs="*", help="train only these, such as dense reference-0")
    parser.add_argument("--paper-epochs", type=int, default=60)
    parser.add_argument("--reference-epochs", type=int, default=1, help="the authors run 50")
    parser.add_argument(
        "--bfloat16", action="store_true", help="VGG16 is several times as fast on some processors"
    )
    parser.add_argument("--threads", type=int, default=0)
    args = parser.parse_args(arguments)
    runs.limit_threads(args.threads)
    args.out.mkdir(parents=True, exist_ok=True)
    for part in args.parts:
        if part == DESK:
            scenario = scenarios.desk(args.data, LEVELS)
            tests: Tests = {DESK: functools.partial(vgg16_scenarios.desk_pictures, scenario)}
        else:
            scenario = vgg16_scenarios.vehicles(args.data, args.out, part)
            tests = {
                protocol: functools.partial(vgg16_scenarios.painted_pictures, scenario, protocol)
                for protocol in (OF_OBJECT, OF_CROP)
            }
        run(scenario, tests, args.out / part, args)


if __name__ == "__main__":
    main()
