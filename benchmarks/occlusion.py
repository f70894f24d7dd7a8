"""CompositionalNets against dense heads with augmentation, under synthetic and real occlusion.

Finished systems are kept, so an interrupted command goes on where it was.
"""

import argparse
import dataclasses
import functools
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import comp_keras as ck
from benchmarks import runs
from benchmarks.occlusion_systems import System, Systems
from comp_keras.backbones.resnet import RESNET18, RESNET50
from comp_keras.compnet.features.store import FeatureStore
from comp_keras.core.aliases import Size
from comp_keras.data.folders import LabelledImages
from comp_keras.data.presets import npz_cutouts
from comp_keras.evaluation.occlusion import CELLS, CLEAN, DIFFUSE_CELLS, occluded_batches
from comp_keras.pixels.occluders import KINDS, LEVELS
from comp_keras.pixels.resizing import resize_array

SCENARIOS = ("vehicles", "20-per-class", "eth80", "resnet50")
DENSE, CUT_PASTE = "Dense head", "Dense head, CutPaste"
TRUNCATED = "truncated"


@dataclasses.dataclass(frozen=True)
class Scenario:
    backbone: str
    size: Size
    train: LabelledImages
    test: LabelledImages
    truncated: LabelledImages | None = None
    test_cache: str = ""  # Scenarios with the same backbone and test images share their features.


def load_scenario(name: str, data: Path) -> Scenario:
    if name == "eth80":
        parts = []
        for cutouts, part, count in zip(
            npz_cutouts(data / "eth80.npz").split(), ("train", "test"), (640, 200), strict=True
        ):
            backgrounds = ck.data.read_images(data / "backgrounds" / part)
            scenes = ck.data.compose_scenes(
                cutouts, backgrounds, count, image_size=128, object_scale=(0.9, 1)
            )
            parts.append(
                ck.data.ImageArrays(
                    scenes.images, scenes.object_labels[:, 0], scenes.class_names, scenes.masks
                )
            )
        return Scenario(RESNET18, (128, 128), parts[0], parts[1], test_cache=name)
    train, test, truncated = (
        ck.data.ImageFolder(data / "vehicles" / part) for part in ("train", "test", TRUNCATED)
    )
    if name == "resnet50":
        return Scenario(RESNET50, (224, 224), train, _some(test, 25), truncated, name)
    return Scenario(
        RESNET18,
        (224, 224),
        train if name == "vehicles" else _some(train, 20),
        test,
        truncated,
        "vehicles",
    )


def _some(data: LabelledImages, per_class: int) -> LabelledImages:
    rng, classes = np.random.default_rng(0), range(len(data.class_names))
    rows = np.concatenate(
        [rng.permutation(np.flatnonzero(data.labels == c))[:per_class] for c in classes]
    )
    return ck.data.ImageArrays(
        [data.read(row) for row in rows], data.labels[rows], data.class_names
    )


def plan(name: str, systems: Systems, reference_epochs: int) -> dict[str, Callable[[], System]]:
    """Name what a scenario trains. The first gets every system, and the others the main three."""
    steps = {
        "dense": lambda: systems.dense(DENSE),
        "cut-paste": lambda: systems.dense(CUT_PASTE, "cut_paste"),
        "auto": lambda: systems.compositional("auto", "auto"),
    }
    return (
        steps
        if name != SCENARIOS[0]
        else steps
        | {
            "no-backgrounds": lambda: systems.compositional("auto, no backgrounds", "auto", False),
            "cut-out": lambda: systems.dense("Dense head, CutOut", "cut_out"),
            "dictionary": lambda: systems.dictionary("CoD"),
            "paper": lambda: systems.compositional("paper", "paper"),
            "reference": lambda: systems.compositional(
                "reference", "reference", epochs=reference_epochs
            ),
            "fine-tuned": lambda: systems.fine_tuned("Fine-tuned backbone, CutPaste"),
        }
    )


def measure(
    system: System, systems: Systems, scenario: Scenario, data: Path, out: Path
) -> dict[str, Any]:
    """Score a system on the pictures that `comp-keras evaluate --occlusion` would paint."""
    occluders = ck.data.read_images(data / "textures" / "test", data / "occluders" / "test")
    store = FeatureStore(systems.extract, 2, out / f"test-{scenario.test_cache}.features")
    resize = functools.partial(resize_array, size=scenario.size)
    diffuse = DIFFUSE_CELLS if scenario.test_cache == SCENARIOS[0] else ()
    reports: dict[str, dict[str, Any]] = defaultdict(
        lambda: defaultdict(ck.evaluation.OcclusionReport)
    )
    parts = {"test": (scenario.test, (*CELLS, *diffuse)), TRUNCATED: (scenario.truncated, (CLEAN,))}
    for part, (images_of_part, cells) in parts.items():
        for cell, images, masks, labels in (
            occluded_batches(images_of_part, resize, occluders, cells, 0) if images_of_part else ()
        ):
            rows = store.extend(np.stack(images))
            features = [store.stack(rows, layer) for layer in (0, 1)]
            for row, (probabilities, maps) in system(np.stack(images), features).items():
                reports[row][part].add(cell, labels, probabilities, maps, masks)
    return {
        row: {
            **parts["test"].to_dict(),
            "image_means": parts["test"].image_means.tolist(),
            TRUNCATED: parts[TRUNCATED].accuracy.get(CLEAN),
        }
        for row, parts in reports.items()
    }


def interval(values: Any, sign: str = "") -> str:
    """Format a mean over images with its 95% bootstrap interval, in points."""
    values = 100 * np.asarray(values)
    means = np.random.default_rng(0).choice(values, (5000, len(values))).mean(axis=1)
    low, high = np.quantile(means, (0.025, 0.975))
    return f"{values.mean():{sign}.1f} ({low:.1f} to {high:.1f})"


def report(results: dict[str, Any]) -> str:
    def percent(values: list[Any]) -> str:
        return f"{100 * np.mean(values):.1f}" if values and None not in values else ""

    accuracy, other = [], []
    for name, result in results.items():
        cells, means = result["cells"], np.array(result["image_means"])
        levels = [
            [cells[CLEAN]],
            *([cells[f"{level}/{kind}"] for kind in KINDS] for level in LEVELS),
        ]
        gains = [
            interval(means - results[rival]["image_means"], "+") if rival != name else ""
            for rival in (DENSE, CUT_PASTE)
        ]
        accuracy.append([name, *map(percent, levels), interval(means), *gains])
        areas = result["localization_auc"]["correct_images"]
        other.append(
            [
                name,
                percent([result[TRUNCATED]]),
                percent(list(result["diffuse"].values())),
                f"{result['calibration_error']:.3f}",
                " ".join(f"{areas[kind]:.3f}" for kind in KINDS if areas.get(kind)),
            ]
        )
    first = ["System", CLEAN, *LEVELS, "Mean of 13", "Over dense", "Over CutPaste"]
    second = ["System", "Truncated", "Diffuse", "Calibration error", f"AUC: {', '.join(KINDS)}"]
    return f"{runs.markdown_table(first, accuracy)}\n{runs.markdown_table(second, other)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data",
        type=Path,
        help="folder with vehicles/, backgrounds/, textures/, occluders/ and eth80.npz",
    )
    parser.add_argument("--out", type=Path, default=Path("runs/occlusion"))
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    parser.add_argument(
        "--systems", nargs="+", help="train only these, such as dense cut-paste auto"
    )
    parser.add_argument(
        "--reference-epochs", type=int, default=10, help="the authors run 50, at batch size 1"
    )
    parser.add_argument("--threads", type=int, default=0)
    args = parser.parse_args()
    runs.limit_threads(args.threads)
    occluders = ck.data.read_images(
        *(args.data / name / "train" for name in ("backgrounds", "textures", "occluders"))
    )
    for name in args.scenarios:
        scenario, folder, results = load_scenario(name, args.data), args.out / name, {}
        folder.mkdir(parents=True, exist_ok=True)
        systems = Systems(scenario.backbone, scenario.size, scenario.train, occluders, folder)
        for key, train in plan(name, systems, args.reference_epochs).items():
            path = folder / f"{key}.json"
            if not path.exists() and key in (args.systems or [key]):
                runs.write_json(path, measure(train(), systems, scenario, args.data, args.out))
            if path.exists():
                results |= json.loads(path.read_text())
        if DENSE in results and CUT_PASTE in results:
            print(f"## {name}\n\n{report(results)}", flush=True)


if __name__ == "__main__":
    main()
