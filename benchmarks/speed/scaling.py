"""The time and peak memory of `adapt` on more and more data, each run in a new process."""

import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import comp_keras as ck
from benchmarks.runs import Bench, Tables
from benchmarks.speed import timing
from comp_keras.data.drawings import toy_photos

IMAGE_COUNTS, CLASS_COUNTS = (1_000, 10_000), (10, 100)


def report(bench: Bench) -> Tables:
    rows = {
        f"{recipe}, {classes} classes": _at_both_sizes(_adapt, recipe, classes)
        for recipe, classes in itertools.product(("auto", "paper"), CLASS_COUNTS)
    }
    return {"more data": rows | {"auto, photos of three boxes": _at_both_sizes(_adapt_to_photos)}}


def _at_both_sizes(function: Any, *arguments: Any) -> dict[str, Any]:
    row = {}
    for count in IMAGE_COUNTS:
        seconds, peak = timing.in_new_process(function, count, *arguments)
        row |= {f"{count:,} images (s)": round(seconds), f"{count:,} images (GB)": peak}
    return row


def _instant_net(recipe: str, classes: int) -> ck.CompositionalNet:
    """One convolution gives ResNet-18's last map, 7 x 7 x 512, in no time."""
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Rescaling(1 / 128, -1), keras.layers.Conv2D(512, 8, 8, activation="relu")]
    base = keras.Sequential([keras.Input((56, 56, 3)), *stack])
    return ck.compositional_net(
        base, classes, layers=stack[-1].name, recipe=recipe, preprocess="raw", seed=0
    )


def _adapt(count: int, recipe: str, classes: int) -> float:
    """Adapt to noisy class patterns."""
    model = _instant_net(recipe, classes)
    patterns = tf.random.uniform((classes, 56, 56, 3), 0, 155)

    def draw(row: Any) -> Any:
        noise = tf.random.stateless_uniform((56, 56, 3), [row, 0], 0, 100)
        return patterns[row % classes] + noise, row % classes

    start = time.perf_counter()
    model.adapt(tf.data.Dataset.range(count).map(draw).batch(32), verbose=0)
    return time.perf_counter() - start


def _adapt_to_photos(count: int) -> float:
    """Read the boxes of drawn photos, and adapt to them."""
    with tempfile.TemporaryDirectory() as folder:
        labels = toy_photos(Path(folder), count, seed=0)
        start = time.perf_counter()
        photos = ck.data.read_boxes(labels)
        _instant_net("auto", len(photos.class_names)).adapt(photos, verbose=0)
        return time.perf_counter() - start
