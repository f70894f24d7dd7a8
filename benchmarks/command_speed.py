"""`comp-keras train` and `predict`, against the backbone's own time on the same images."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import pictures, runs, timing
from comp_keras.backbones.dinov2 import DINOV2_SMALL
from comp_keras.backbones.resnet import RESNET18
from comp_keras.cli.predict import predict_files
from comp_keras.core.tensors import BATCH_SIZE
from comp_keras.models.image_runner import ImageRunner

TRAIN_TARGETS, PREDICT_TARGET, FILES = {RESNET18: 6, DINOV2_SMALL: 4}, 1.15, 1000
TURN = 8 * BATCH_SIZE


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def traced_backbone(model: keras.Model) -> Callable[[np.ndarray], Any]:
    run = tf.function(model.backbone, input_signature=[tf.TensorSpec((None, *model.image_shape))])
    run(np.zeros((BATCH_SIZE, *model.image_shape), "float32"))
    return run


def backbone_pass(run: Callable[[np.ndarray], Any], images: np.ndarray) -> float:
    starts = range(0, len(images), BATCH_SIZE)
    return sum(seconds(lambda s=s: run(images[s : s + BATCH_SIZE])) for s in starts)


def train(data: Path, backbone: str, recipe: str, out: Path) -> tuple[float, str]:
    """Return the command's seconds, and what it says of its steps."""
    command = [sys.executable, "-m", "comp_keras_main", "train", data / "vehicles" / "train"]
    for folder in ("backgrounds", "textures", "occluders"):
        command += ["--backgrounds", data / folder / "train"]
    command += ["--backbone", backbone, "--recipe", recipe, "--out", out]
    start = time.perf_counter()
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    steps = (f"{recipe}: {line}\n" for line in log.splitlines() if " took " in line)
    return time.perf_counter() - start, "".join(steps)


def predict(model: keras.Model, data: Path, paths: list[Path], images: np.ndarray) -> np.ndarray:
    """Return the seconds for the files, and the backbone's for as many arrays. They take turns."""
    classifier, run = ImageRunner(model), traced_backbone(model)
    classifier.classify(images[:BATCH_SIZE])
    times = np.zeros(2)
    for start in range(0, len(paths), TURN):
        some = paths[start : start + TURN]
        times[0] += seconds(lambda some=some: list(predict_files(classifier, [(data, some)])))
        times[1] += backbone_pass(run, images[start : start + len(some)])
    return times


def measure(data: Path, backbone: str, out: Path) -> str:
    """Train each recipe into the folder `out`. A backbone pass follows each, and those average."""
    folder, times, passes, notes = pictures.crops(data), {}, [], ""
    images = pictures.some_crops(data, len(folder), 224)
    for recipe in ("quick", "auto"):
        times[f"train, {recipe}"], steps = train(data, backbone, recipe, out / f"{recipe}.keras")
        model, notes = keras.saving.load_model(out / f"{recipe}.keras"), notes + steps
        passes.append(backbone_pass(traced_backbone(model), images))
    works = [(work, own, np.mean(passes), TRAIN_TARGETS[backbone]) for work, own in times.items()]
    paths = folder.paths[:: len(folder) // FILES][:FILES]
    works.append(("predict", *predict(model, data, paths, images), PREDICT_TARGET))
    rows = []
    for work, own, against, target in works:
        figures = f"{own:.0f}", f"{against:.1f}", f"{own / against:.2f}"
        rows.append([work, backbone, *figures, timing.verdict(own <= target * against, target)])
    header = ["Work", "Backbone", "Command (s)", "Backbone (s)", "Ratio", "Target"]
    return f"{runs.markdown_table(header, rows)}\n{notes}"


def report(data: Path | None, backbone: str) -> str:
    if data is None:
        return "This needs the real data.\n"
    with tempfile.TemporaryDirectory() as folder:
        return measure(data, backbone, Path(folder))
