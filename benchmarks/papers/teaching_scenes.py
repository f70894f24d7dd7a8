"""The methods of Stone et al., background swapping and our default, on MNIST and ETH-80 scenes.

Finished runs are kept, and an interrupted one resumes, so just run the command again.
"""

import argparse
import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import keras
import numpy as np

from benchmarks import runs
from benchmarks.papers import training
from benchmarks.papers.teaching_methods import METHODS, prepare_method
from benchmarks.pictures import npz_cutouts
from comp_keras.backbones.paper_cnns import paper_cnn
from comp_keras.data.images import read_images
from comp_keras.data.scenes import (
    OBJECTS_PER_SCENE,
    Scenes,
    compose_scenes,
    mnist_cutouts,
    split_backgrounds,
)
from comp_keras.evaluation.context import (
    activation_shift,
    context_precision,
    guided_backpropagation,
    localization_mass,
)
from comp_keras.evaluation.metrics import top_k_accuracy
from comp_keras.evaluation.plots import plot_curves, plot_maps
from comp_keras.models.image_runner import class_scores

SETS = ("eth80-single", "eth80-multi", "mnist-single", "mnist-multi")
MAIN_METHODS = ("COMP-FULL", "BASELINE-SWAP")
SIZE_SET = SETS[0]  # The set that is also trained on fewer scenes.
CHOICE_SET = SETS[2]  # The set on which each method tries training with and without them:
DROPOUT, L2 = 0.5, 1e-4
INSPECTED = 300  # Test scenes for the measures of context, shift and localisation.


@dataclasses.dataclass(frozen=True)
class Scale:
    name: str
    networks: dict[str, dict[str, Any]]  # Arguments of `paper_cnn`, by source.
    counts: tuple[int, int, int]  # Training, validation and test scenes.
    epochs: int
    learning_rate: float
    size_divisors: tuple[int, ...] = (4,)  # Of the training scenes, for the smaller training sets.


_SMALL_NETWORK = {"name": "mnist", "scale": 0.5, "image_size": 32, "max_convolutions": 2}
SMALL = Scale(
    "small", dict.fromkeys(("eth80", "mnist"), _SMALL_NETWORK), (1280, 400, 1000), 40, 1e-3
)
FULL = Scale(
    "full",
    {
        "eth80": {"name": "objects", "image_size": 128},
        "mnist": {"name": "mnist", "image_size": 120},
    },
    (1280, 400, 1000),
    200,
    1e-4,
    (16, 8, 4, 2),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    data: Path
    out: Path
    scale: Scale = SMALL
    setting: str = "category"
    bfloat16: bool = False

    def folder(
        self, set_name: str, method: str, regularized: bool | None = None, count: int | None = None
    ) -> Path:
        if self.regularizes(method) if regularized is None else regularized:
            method += "-REG"
        size = f"{count or self.scale.counts[0]}-scenes"
        return self.out / f"{self.scale.name}-{self.setting}" / set_name / size / method

    def regularizes(self, method: str) -> bool:
        """Choose dropout and L2, or neither, by the first seed's validation accuracy."""
        neither, both = (max(self.run(CHOICE_SET, method, 0, on)["curve"]) for on in (False, True))
        return both > neither

    def network(self, set_name: str, scenes: Scenes, regularized: bool) -> keras.Model:
        penalties = {"dropout": DROPOUT, "l2": L2} if regularized else {}
        arguments = self.scale.networks[set_name.split("-")[0]]
        return paper_cnn(num_classes=len(scenes.class_names), **arguments, **penalties)

    @functools.lru_cache(1)  # noqa: B019
    def scenes(self, set_name: str, seed: int) -> list[Scenes]:
        """Compose three parts that share neither cut-outs nor backgrounds."""
        source, kind = set_name.split("-")
        if source == "mnist":
            rest, test = mnist_cutouts(self.data / "mnist.npz")
            train, validation = rest.split(0.1)
        else:
            rest, test = npz_cutouts(self.data / "eth80.npz").split(0.2, setting=self.setting)
            train, validation = rest.split(0.25, setting=self.setting)
        backgrounds = (
            *split_backgrounds(read_images(self.data / "backgrounds" / "train")),
            read_images(self.data / "backgrounds" / "test"),
        )
        parts = zip((train, validation, test), backgrounds, self.scale.counts, strict=True)
        side, objects = self.scale.networks[source]["image_size"], OBJECTS_PER_SCENE[kind]
        return [
            compose_scenes(*part, image_size=side, objects=objects, seed=3 * seed + number)
            for number, part in enumerate(parts)
        ]

    def run(
        self, set_name: str, method: str, seed: int, regularized: bool, count: int | None = None
    ) -> dict[str, Any]:
        folder = self.folder(set_name, method, regularized, count) / f"seed-{seed}"
        if (folder / "result.json").exists():
            return json.loads((folder / "result.json").read_bytes())
        training.start_run(self.bfloat16)
        train, validation, test = self.scenes(set_name, seed)
        repeats = len(train) // (count or len(train))  # Every size gets the same number of steps.
        model, batches = prepare_method(
            method,
            functools.partial(self.network, set_name, train, regularized),
            train[:count].dataset(32, shuffle=True, seed=seed).repeat(repeats),
            learning_rate=self.scale.learning_rate,
            seed=seed,
        )

        def accuracy(scenes: Scenes) -> float:
            return top_k_accuracy(scenes.labels, class_scores(model, scenes.images, 100))

        def measure(best: bool) -> dict[str, float]:
            result, some = {"accuracy": accuracy(test)}, test[:INSPECTED]
            if best:
                result |= context_precision(model, some)
                shifts = activation_shift(model, some.images, some.masks == 1)["shift"]
                result |= {"shift": float(shifts.mean()), "mass": localization_mass(model, some)}
            return result

        result = training.train_and_measure(
            folder, model, batches, self.scale.epochs, lambda: accuracy(validation), measure
        )
        print(f"{folder}: validation {max(result['curve']):.3f}", flush=True)
        return result

    def smaller_counts(self) -> list[int]:
        return [self.scale.counts[0] // share for share in self.scale.size_divisors]

    def run_all(self, sets: list[str], seeds: int, minor_seeds: int) -> None:
        for seed in range(max(seeds, minor_seeds)):
            for set_name in sets:
                for method in METHODS:
                    if seed < (seeds if method in MAIN_METHODS else minor_seeds):
                        self.run(set_name, method, seed, self.regularizes(method))
        for count in self.smaller_counts() if SIZE_SET in sets else ():
            for method in MAIN_METHODS:
                self.run(SIZE_SET, method, 0, self.regularizes(method), count)

    def report(self, sets: list[str]) -> str:
        results = {(s, m): training.read_results(self.folder(s, m)) for s in sets for m in METHODS}
        measures = {
            "Top-k accuracy at the epoch chosen on validation": ("best", "accuracy"),
            "Top-k accuracy at the last epoch": ("last", "accuracy"),
            "mAP in context": ("best", "in_context"),
            "mAP out of context": ("best", "out_of_context"),
            "Activation shift": ("best", "shift"),
            "Back-trace mass inside the mask": ("best", "mass"),
        }
        plain = [method for method in METHODS if not self.regularizes(method)]
        text = f"Without dropout and L2: {', '.join(plain) or 'none'}\n\n"
        for title, (when, key) in measures.items():
            rows = [
                [m, *(training.spread([run[when][key] for run in results[s, m]]) for s in sets)]
                for m in METHODS
            ]
            text += f"## {title}\n\n{runs.markdown_table(['%', *sets], rows)}\n"
        epochs = np.arange(self.scale.epochs) + 1
        curves = {
            s: {m: (epochs, [run["curve"] for run in results[s, m]]) for m in METHODS} for s in sets
        }
        self._save(plot_curves(curves, "epoch", "top-k accuracy, validation"), "learning_curves")
        for set_name in sets:
            self._draw_maps(set_name)
        if SIZE_SET in sets:
            text += self._report_sizes()
        (self.out / "report.md").write_text(text, encoding="utf-8")
        return text

    def _report_sizes(self) -> str:
        counts = [*self.smaller_counts(), self.scale.counts[0]]
        lines = {
            m: [
                training.read_results(self.folder(SIZE_SET, m, count=n))[0]["best"]["accuracy"]
                for n in counts
            ]
            for m in MAIN_METHODS
        }
        panel = {SIZE_SET: {method: (counts, line) for method, line in lines.items()}}
        self._save(plot_curves(panel, "training scenes", "top-k accuracy"), "training_set_size")
        rows = [[method, *(training.spread([v]) for v in line)] for method, line in lines.items()]
        table = runs.markdown_table(["%", *map(str, counts)], rows)
        return f"## Accuracy on {SIZE_SET} by training scenes, first seed\n\n{table}"

    def _draw_maps(self, set_name: str) -> None:
        shown = self.scenes(set_name, 0)[2][:8]
        shifts, traces = {}, {}
        for method in MAIN_METHODS:
            folder = self.folder(set_name, method) / "seed-0"
            network = training.load_best(
                folder, self.network(set_name, shown, self.regularizes(method))
            )
            shift = activation_shift(network, shown.images, shown.masks == 1)
            # Each network has its own scale, so show each map as a share of its activations.
            totals = np.maximum(shift["maps"].sum(axis=(1, 2)), 1e-12)
            shifts[method] = shift["maps"] * (shift["shift"] / totals)[:, None, None]
            traces[method] = guided_backpropagation(
                network, shown.images, shown.object_labels[:, 0]
            )
        self._save(plot_maps(shown.images, shifts, shared_scale=True), f"{set_name}_shifts")
        self._save(plot_maps(shown.images, traces), f"{set_name}_back_traces")

    def _save(self, figure: Any, name: str) -> None:
        figure.savefig(self.out / f"{name}.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="folder with eth80.npz, mnist.npz and backgrounds/")
    parser.add_argument("--out", type=Path, default=Path("runs/scenes"))
    parser.add_argument("--full-scale", action="store_true", help="the paper's networks and sizes")
    parser.add_argument("--setting", choices=("category", "inst"), default="category")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", type=int, default=3, help=f"for {', '.join(MAIN_METHODS)}")
    parser.add_argument("--minor-seeds", type=int, default=1, help="for the other methods")
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--bfloat16", action="store_true", help="twice as fast on some processors")
    args = parser.parse_args()
    runs.limit_threads(args.threads)
    experiment = Experiment(
        args.data, args.out, FULL if args.full_scale else SMALL, args.setting, args.bfloat16
    )
    experiment.run_all(args.sets, args.seeds, args.minor_seeds)
    print(experiment.report(args.sets))


if __name__ == "__main__":
    main()
