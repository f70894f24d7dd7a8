"""`comp-keras train` and `predict`, against the backbone's own time on the same images."""

import shutil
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

from benchmarks import pictures
from benchmarks.runs import BACKBONES, Bench, Tables
from benchmarks.speed import timing
from comp_keras.backbones.dinov2 import DINOV2_SMALL
from comp_keras.backbones.resnet import RESNET18
from comp_keras.cli.predict import predict_files
from comp_keras.core.sequences import at_most
from comp_keras.core.tensors import BATCH_SIZE
from comp_keras.data.folders import ImageFolder
from comp_keras.models.image_runner import ImageRunner

# In passes of the backbone over the training images. Only the recipes named here are run.
TRAIN_TARGETS = {RESNET18: {"quick": 4, "auto": 8}, DINOV2_SMALL: {"auto": 4}}
GROWN_TARGET, MANY_CLASSES_TARGET = 0.5, 1.5  # Against the first run of "auto" on the vehicles.
PREDICT_TARGETS = {"vehicles": 1.15, "grocery": 1.5}
SAMPLE, TURN = 16 * BATCH_SIZE, 4 * BATCH_SIZE  # Images for a timing, and for one turn of it.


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


def train(data: Path, arguments: list[Any]) -> float:
    """Return the command's seconds."""
    command = [sys.executable, "-m", "comp_keras_main", "train", *arguments]
    for folder in ("backgrounds", "textures", "occluders"):
        command += ["--backgrounds", data / folder / "train"]
    return seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def further_photos(data: Path, count: int, folder: Path) -> Path:
    """Copy some vehicles that are not among the training images into class folders."""
    for path in at_most(count, ImageFolder(data / "vehicles" / "truncated").paths):
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / path.parent.name)
    return folder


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


def measure(data: Path, backbone: str, out: Path) -> Tables:
    """Run each `train` into the folder `out`.

    The backbone is timed on a sample after each run, and its mean is scaled to all vehicles.
    """
    vehicles, images = data / "vehicles" / "train", pictures.some_crops(data, SAMPLE, 224)
    count, targets = len(ImageFolder(vehicles)), TRAIN_TARGETS[backbone]
    jobs = {name: [vehicles, "--recipe", name, "--cache", out / name] for name in targets}
    jobs["grown"] = [vehicles, further_photos(data, count // 10, out / "more"), *jobs["auto"][1:]]
    if backbone == RESNET18:
        jobs["grocery"] = [data / "grocery" / "train"]
    times, passes, models = {}, [], {}
    for name, arguments in jobs.items():
        path = out / f"{name}.keras"
        times[name] = train(data, [*arguments, "--backbone", backbone, "--out", path])
        models[name] = keras.saving.load_model(path)
        passes.append(backbone_pass(traced_backbone(models[name]), images) * count / SAMPLE)
    works = [
        (f"train, {name}", "One pass", times[name], np.mean(passes), target)
        for name, target in targets.items()
    ]
    works.append(("train, a tenth more", "First run", times["grown"], times["auto"], GROWN_TARGET))
    predicting = {"vehicles": models["auto"]}
    if "grocery" in jobs:
        own, predicting["grocery"] = times["grocery"], models["grocery"]
        works.append(("train, grocery", "First run", own, times["auto"], MANY_CLASSES_TARGET))
    for name, model in predicting.items():
        paths = at_most(SAMPLE, ImageFolder(data / name / "train").paths)
        figures = *predict(model, data, paths, images), PREDICT_TARGETS[name]
        works.append((f"predict, {name}", "The backbone", *figures))
    titles = "Seconds", "Baseline's seconds"
    rows = {
        work: {"Baseline": baseline} | timing.ratio_row(own, against, titles, target)
        for work, baseline, own, against, target in works
    }
    return {"commands": rows}


def report(bench: Bench, backbone: str) -> Tables:
    with tempfile.TemporaryDirectory() as folder:
        return measure(bench.data, BACKBONES[backbone], Path(folder))
