"""An exported ResNet-18 CompNet-Multi, against the same backbone exported with a dense head."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import comp_keras as ck
from benchmarks import pictures
from benchmarks.runs import Bench, Tables
from benchmarks.speed import timing
from comp_keras.core.aliases import Array
from comp_keras.models.runtimes import LITERT, ONNX, SAVED_MODEL
from comp_keras.serving.single_file import open_content

CLASSES, TARGET, THREADS = 6, 1.15, len(os.sched_getaffinity(0))


def open_export(path: Path, format: str) -> Callable[[Array], dict[str, Array]]:
    if format != SAVED_MODEL:
        return open_content(path.read_bytes(), format, THREADS)
    loaded = tf.saved_model.load(path)
    return lambda images: loaded.signatures["serve_pixels"](tf.constant(images))


def report(bench: Bench) -> Tables:
    base, images = (
        ck.pretrained_resnet(image_size=(224, 224)),
        pictures.some_crops(bench.data, 48, 224),
    )
    top = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(CLASSES, "softmax")]
    models = {"dense": keras.Sequential([base, *top])}
    # The parts' sizes, and so their speed, do not depend on how long they were trained.
    short = {"occluded_copies": 48, "refinement_epochs": 0}
    model = ck.compositional_net(base, CLASSES, num_mixtures=2, seed=0, **short)
    model.adapt(images, np.arange(len(images)) % CLASSES, verbose=0)
    model.thin_filter.biases["alarm"].assign([-1e6])  # As for an image without a thin occluder.
    models["own"], rows = model, {}
    for runtime, format in (("SavedModel", SAVED_MODEL), ("ONNX", ONNX), ("LiteRT", LITERT)):
        served = {}
        with tempfile.TemporaryDirectory() as folder:
            for name, model in models.items():
                path = ck.export(model, folder, format=format, preprocess="raw")
                served[name] = open_export(path, format)
        for batch, rounds in ((1, 60), (32, 5)):
            work = {name: functools.partial(run, images[:batch]) for name, run in served.items()}
            dense, own = timing.median_milliseconds(work, rounds).values()
            titles = "CompositionalNet (ms)", "Dense head (ms)"
            rows[f"{runtime}, batch of {batch}"] = timing.ratio_row(own, dense, titles, TARGET)
    return {"exports": rows}
