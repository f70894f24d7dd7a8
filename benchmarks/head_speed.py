"""The head's time, against one matrix product of the same arithmetic and against broadcasting."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import comp_keras as ck
from benchmarks import pictures, runs, timing
from comp_keras.core.aliases import Array, Tensor

BATCH, SIDE, DEPTH, CLASSES = 32, 14, 512, 12
FORWARD_TARGET, STEP_TARGET, BROADCAST_TARGET = 1.5, 4, 35
MODES = {"XLA": True, "plain graph": False}
BASELINES = {"all classes at once": 1, "one class at a time": 100}


def broadcast_scores(head: ck.layers.CompositionalHead, pieces: int, features: Tensor) -> Tensor:
    """The baseline: multiply all of L by all of alpha and sum, for the classes in some pieces."""
    likelihoods, prior = tf.exp(head.vmf(features))[:, :, :, None], head.mixture.occlusion_prior

    def log_mixture(coefficients: Tensor, weight: Tensor) -> Tensor:
        clipped = tf.clip_by_value(coefficients, 0, 1)
        shares = clipped / tf.reduce_sum(clipped, -1, keepdims=True)
        return tf.math.log(weight * tf.reduce_sum(likelihoods * shares, -1) + 1e-10)

    occluder = tf.reduce_max(log_mixture(head.competition.occluders, prior), -1, keepdims=True)
    height, width, classes, mixtures, kernels = head.mixture.mixtures.shape
    alpha = tf.reshape(head.mixture.mixtures, (height, width, -1, kernels))
    objects = tf.concat([log_mixture(part, 1 - prior) for part in tf.split(alpha, pieces, 2)], -1)
    scores = tf.reduce_mean(tf.maximum(objects, occluder), (1, 2))
    return tf.reduce_max(tf.reshape(scores, (-1, classes, mixtures)), -1)


def _compiled(function: Callable[..., Any], xla: bool, *arguments: Any) -> Callable[[], Any]:
    return functools.partial(tf.function(function, jit_compile=xla, autograph=False), *arguments)


def _adapted(features: Array, backgrounds: Array) -> ck.CompositionalNet:
    """Return a model whose weights are as sharp as real ones, most of them tiny."""
    base = keras.Sequential([keras.Input(features.shape[1:]), keras.layers.ReLU()])
    model = ck.compositional_net(base, CLASSES, recipe="paper", seed=0)
    model.adapt(features, np.arange(len(features)) % CLASSES, backgrounds=backgrounds, verbose=0)
    model.optimizer.build(model.trainable_variables)
    return model


def _against_product(source: str, features: Array) -> list[list[str]]:
    forward, trained = (_adapted(features[8:], features[:8]) for _ in range(2))
    x, y = tf.constant(features[:BATCH]), tf.range(BATCH) % CLASSES
    factors = tf.reshape(x, (-1, DEPTH)), tf.random.normal((DEPTH, 512 + 4 * CLASSES + 5))
    work = {}
    for mode, xla in MODES.items():
        work[f"product {mode}"] = _compiled(tf.matmul, xla, *factors)
        work[f"Forward {mode}"] = _compiled(forward.heads[0], xla, x)
        work[f"Training step {mode}"] = _compiled(trained.train_step, xla, ({"features": [x]}, y))
    times, rows = timing.median_milliseconds(work, 40), []
    for name, target in (("Forward", FORWARD_TARGET), ("Training step", STEP_TARGET)):
        for mode in MODES:
            own, product = times[f"{name} {mode}"], times[f"product {mode}"]
            figures = f"{own:.0f}", f"{product:.0f}", f"{own / product:.2f}"
            rows.append(
                [name, source, mode, *figures, timing.verdict(own <= target * product, target)]
            )
    return rows


def _against_broadcast(features: Array) -> list[list[str]]:
    head, x = ck.layers.CompositionalHead(100), tf.constant(features[:8])
    expected, work = (
        head(x)["scores"],
        {mode: _compiled(head, xla, x) for mode, xla in MODES.items()},
    )
    for name, pieces in BASELINES.items():
        work[name] = _compiled(functools.partial(broadcast_scores, head, pieces), False, x)
        np.testing.assert_allclose(work[name](), expected, atol=1e-3)
    work["floor"] = _compiled(lambda: tf.reduce_sum(head.mixture.mixtures, -1), False)
    times, rows = timing.median_milliseconds(work, 10), []
    for baseline, mode in itertools.product(BASELINES, MODES):
        gain = times[baseline] / times[mode]
        figures = (
            f"{times[mode]:.0f}",
            f"{times[baseline]:.0f}",
            f"{times['floor']:.0f}",
            f"{gain:.0f}",
        )
        rows.append(
            [baseline, mode, *figures, timing.verdict(gain >= BROADCAST_TARGET, BROADCAST_TARGET)]
        )
    return rows


def report(data: Path | None) -> str:
    # At 448 px, ResNet-18's last map is 14 x 14 x 512.
    images = pictures.some_crops(data, 8 + 6 * CLASSES, 32 * SIDE)
    real = ck.pretrained_resnet().predict(images, batch_size=8, verbose=0)
    random = np.maximum(np.random.default_rng(0).standard_normal(real.shape, "float32"), 0)
    rows = [*_against_product("ResNet-18", real), *_against_product("random", random)]
    first = ["Work", "Features", "Mode", "Head (ms)", "Product (ms)", "Ratio", "Target"]
    second = [
        "Broadcast over 100 classes",
        "Mode",
        "Head (ms)",
        "Broadcast (ms)",
        "Reading alpha (ms)",
        "Times faster",
        "Target",
    ]
    tables = runs.markdown_table(first, rows), runs.markdown_table(second, _against_broadcast(real))
    return "\n".join(tables)
