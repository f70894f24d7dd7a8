"""Fine-tuning a pretrained ResNet-18 on real photos, with and without teaching.

Finished runs are kept, and an interrupted one resumes, so just run the command again.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import keras
import numpy as np

from benchmarks import runs
from benchmarks.papers import training
from benchmarks.papers.teaching_methods import prepare_method
from comp_keras.backbones.resnet import pretrained_resnet
from comp_keras.data.coco import CocoInstances
from comp_keras.evaluation.context import (
    context_precision,
    guided_backpropagation,
    localization_mass,
)
from comp_keras.evaluation.metrics import average_precision_by_size, average_precisions
from comp_keras.evaluation.plots import plot_maps
from comp_keras.models.image_runner import class_scores
from comp_keras.teaching.classifier import fitted_classifier

METHODS = ("DEFAULT", "BASELINE")
SIZE, EPOCHS, BATCH_SIZE, LEARNING_RATE = (160, 160), 6, 16, 1e-4
COLUMNS = {
    "mAP": "map",
    "In context": "in_context",
    "Out of context": "out_of_context",
    "Mass in mask": "mass",
    "Small": "small",
    "Medium": "medium",
    "Large": "large",
}


def run(data: Path, folder: Path, method: str, seed: int) -> None:
    train, test = (CocoInstances(data / f"{part}.json", data / part) for part in ("train", "test"))
    held_out = copy.copy(train)
    held_out.records = train.records[::5]
    train.records = train.records.replace(x for row, x in enumerate(train.records) if row % 5)
    validation, scenes = held_out.scenes(SIZE), test.scenes(SIZE)
    batches = train.dataset(SIZE, BATCH_SIZE, shuffle=True, flip=True, seed=seed)
    model, pairs = prepare_method(
        method,
        lambda: fitted_classifier(
            pretrained_resnet(), len(train.class_names), SIZE, batches, "raw", multi_label=True
        ),
        batches,
        multi_label=True,
        learning_rate=keras.optimizers.schedules.CosineDecay(LEARNING_RATE, EPOCHS * len(batches)),
        seed=seed,
    )

    def mean_precision(part: Any) -> float:
        return float(np.nanmean(average_precisions(part.labels, class_scores(model, part.images))))

    def measure(best: bool) -> dict[str, float]:
        result = {"map": mean_precision(scenes)}
        if best:
            result |= average_precision_by_size(test.areas, class_scores(model, scenes.images))
            result |= context_precision(model, scenes) | {"mass": localization_mass(model, scenes)}
            shown = scenes[:8]
            traces = guided_backpropagation(model, shown.images, shown.object_labels[:, 0])
            np.savez(folder / "traces.npz", images=shown.images, traces=traces)
        return result

    result = training.train_and_measure(
        folder, model, pairs, EPOCHS, lambda: mean_precision(validation), measure
    )
    print(f"{folder}: validation {np.round(result['curve'], 3)}", flush=True)


def report(out: Path) -> str:
    rows = []
    for method in METHODS:
        results = training.read_results(out / method)
        best = (training.spread([r["best"][key] for r in results]) for key in COLUMNS.values())
        rows.append([method, *best, training.spread([r["last"]["map"] for r in results])])
    saved = {method: np.load(out / method / "seed-0" / "traces.npz") for method in METHODS}
    traces = {method: file["traces"] for method, file in saved.items()}
    plot_maps(saved[METHODS[0]]["images"], traces).savefig(out / "back_traces.png")
    return runs.markdown_table(["%", *COLUMNS, "mAP, last epoch"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="folder with train.json, test.json and their images"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/voc"))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--bfloat16", action="store_true", help="twice as fast on some processors")
    args = parser.parse_args()
    runs.limit_threads(args.threads)
    for seed in range(args.seeds):
        for method in METHODS:
            folder = args.out / method / f"seed-{seed}"
            if not (folder / "result.json").exists():
                training.start_run(args.bfloat16)
                run(args.data, folder, method, seed)
    print(report(args.out))


if __name__ == "__main__":
    main()
