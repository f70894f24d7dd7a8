"""Rounded mixtures against exact ones: size, time, memory and agreement.

Each photo is a class, and its images are noisy 14 x 14 windows of its ResNet-18 map. A test window
has half its cells from another photo. The models have no backbone.
"""

import functools
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import comp_keras as ck
from benchmarks import pictures
from benchmarks.runs import Bench, Tables, percent
from benchmarks.speed import timing
from comp_keras.compnet.packing import round_mixtures
from comp_keras.core.aliases import Array
from comp_keras.models.runtimes import SAVED_MODEL
from comp_keras.serving.saved_model import save_signatures
from comp_keras.serving.small_mixtures import small_mixtures

CLASSES, VIEWS, TESTS, SIDE = (200, 1000), 8, 200, 14
SETTINGS = {"num_kernels": 384, "centered": True, "spatial_smoothing": 0.7, "class_smoothing": 0.3}


def windows(maps: Array, labels: Array, rng: np.random.Generator) -> Array:
    corners = rng.integers(maps.shape[1] - SIDE + 1, size=(len(labels), 2))
    views = np.stack(
        [maps[n, y : y + SIDE, x : x + SIDE] for n, (y, x) in zip(labels, corners, strict=True)]
    )
    return views * (rng.random((len(labels), 1, 1, maps.shape[-1])) < 0.6)


def serving_time(folder: Path, features: Array) -> float:
    loaded = tf.saved_model.load(folder)
    work = functools.partial(loaded.signatures["serving_default"], tf.constant(features))
    return timing.median_milliseconds({"": work}, 9)[""]


def measure(model: ck.CompositionalNet, tests: Array) -> tuple[dict[str, Any], Array]:
    with tempfile.TemporaryDirectory() as folder:
        model.save(saved := Path(folder, "m.keras"))
        with small_mixtures(model, SAVED_MODEL):
            serve = tf.function(lambda x: model.serve(x)).get_concrete_function(tests[:1])
            save_signatures({"serving_default": serve}, exported := Path(folder, "exported"))
        milliseconds, peak = timing.in_new_process(serving_time, exported, tests[:1])
        row = {
            "File (MB)": round(timing.megabytes(saved)),
            "One image (ms)": round(milliseconds),
            "Peak (GB)": peak,
        }
    return row, model.explain(tests)["class_id"]


def report(bench: Bench) -> Tables:
    base, rng, rows = ck.pretrained_resnet(), np.random.default_rng(0), {}
    tap = keras.Model(base.input, base.get_layer("layer3_1_out").output)
    maps = tap.predict(pictures.some_crops(bench.data, max(CLASSES), 256), verbose=0)
    for count in CLASSES:
        identity = keras.Sequential(
            [keras.Input((SIDE, SIDE, maps.shape[-1])), keras.layers.ReLU()]
        )
        options = {"layers": identity.layers[-1].name, "recipe": "paper", "seed": 0, **SETTINGS}
        model = ck.compositional_net(identity, count, **options)
        batches = (
            (windows(maps, y, rng), y) for y in np.arange(count).repeat(VIEWS).reshape(-1, VIEWS)
        )
        model.adapt(batches, backgrounds=list(maps[-20:, :SIDE, :SIDE]), verbose=0)
        labels = rng.integers(count, size=TESTS)
        tests = windows(maps, labels, rng)
        tests[:, :, : SIDE // 2] = windows(maps, rng.permutation(len(maps))[:TESTS], rng)[
            :, :, : SIDE // 2
        ]
        answers = []
        for form in ("exact", "rounded"):
            if form == "rounded":
                round_mixtures([head.mixture.mixtures for head in model.heads])
            figures, found = measure(model, tests)
            answers.append(found)
            same = {"Same class (%)": percent(found == answers[0])}
            rows[f"{count:,} classes, {form}"] = figures | same
    return {"many classes": rows}
