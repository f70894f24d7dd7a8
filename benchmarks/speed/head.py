"""The head's time, against one matrix product of the same arithmetic."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import comp_keras as ck
from benchmarks import pictures
from benchmarks.runs import Bench, Tables
from benchmarks.speed import timing
from comp_keras.core.aliases import Array

BATCH, SIDE, DEPTH, CLASSES = 32, 14, 512, 12
FORWARD_TARGET, STEP_TARGET = 1.5, 4
MODES = {"XLA": True, "plain graph": False}


def _compiled(function: Callable[..., Any], xla: bool, *arguments: Any) -> Callable[[], Any]:
    return functools.partial(tf.function(function, jit_compile=xla, autograph=False), *arguments)


def _adapted(features: Array, backgrounds: Array) -> ck.CompositionalNet:
    """Return a model whose weights are as sharp as real ones, most of them tiny."""
    base = keras.Sequential([keras.Input(features.shape[1:]), keras.layers.ReLU()])
    model = ck.compositional_net(base, CLASSES, layers=base.layers[-1].name, recipe="paper", seed=0)
    model.adapt(features, np.arange(len(features)) % CLASSES, backgrounds=backgrounds, verbose=0)
    model.optimizer.build(model.trainable_variables)
    return model


def report(bench: Bench) -> Tables:
    # At 448 px, ResNet-18's last map is 14 x 14 x 512.
    images = pictures.some_crops(bench.data, 8 + 6 * CLASSES, 32 * SIDE)
    features = ck.pretrained_resnet().predict(images, batch_size=8, verbose=0)
    forward, trained = (_adapted(features[8:], features[:8]) for _ in range(2))
    x, y = tf.constant(features[:BATCH]), tf.range(BATCH) % CLASSES
    factors = tf.reshape(x, (-1, DEPTH)), tf.random.normal((DEPTH, 512 + 4 * CLASSES + 5))
    work = {}
    for mode, xla in MODES.items():
        work[f"product {mode}"] = _compiled(tf.matmul, xla, *factors)
        work[f"Forward {mode}"] = _compiled(forward.heads[0], xla, x)
        work[f"Training step {mode}"] = _compiled(trained.train_step, xla, ({"features": [x]}, y))
    times, rows = timing.median_milliseconds(work, 40), {}
    for name, target in (("Forward", FORWARD_TARGET), ("Training step", STEP_TARGET)):
        for mode in MODES:
            own, product = times[f"{name} {mode}"], times[f"product {mode}"]
            titles = "Head (ms)", "Product (ms)"
            rows[f"{name}, {mode}"] = timing.ratio_row(own, product, titles, target)
    return {"head": rows}
