"""The time and peak memory of clustering, `adapt` and the COCO reader, each in a new process."""

import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

import comp_keras as ck
from benchmarks import pictures, runs, timing
from comp_keras.compnet import adapt
from comp_keras.data.drawings import toy_photos

CLUSTERING_SECONDS, CLUSTERING_GB = 25, 1.5
IMAGE_COUNTS, CLASS_COUNTS = (1_000, 10_000), (10, 100)


def report_clustering(data: Path | None) -> str:
    (count, seconds), peak = timing.in_new_process(_cluster, data)
    met = seconds < CLUSTERING_SECONDS and peak < CLUSTERING_GB
    target = timing.verdict(met, f"{CLUSTERING_SECONDS} s and {CLUSTERING_GB} GB")
    row = [f"{count:,}", f"{seconds:.1f}", f"{peak:.2f}", target]
    return runs.markdown_table(["Images", "Seconds", "Peak (GB)", "Target"], [row])


def report_adapt(data: Path | None) -> str:
    rows = [
        [recipe, str(classes), *_at_both_sizes(_adapt, recipe, classes)]
        for recipe, classes in itertools.product(("auto", "paper"), CLASS_COUNTS)
    ]
    return runs.markdown_table(["Recipe", "Classes", *_SIZE_HEADER], rows)


def report_photos(data: Path | None) -> str:
    return runs.markdown_table(_SIZE_HEADER, [_at_both_sizes(_adapt_to_photos)])


def report_coco(data: Path | None) -> str:
    return runs.markdown_table(_SIZE_HEADER, [_at_both_sizes(_read_coco)])


_SIZE_HEADER = [*(f"{count:,} images" for count in IMAGE_COUNTS), "Time ratio", "Memory ratio"]


def _at_both_sizes(function: Any, *arguments: Any) -> list[str]:
    results = [timing.in_new_process(function, count, *arguments) for count in IMAGE_COUNTS]
    ratios = np.divide(results[1], results[0])
    return [
        *(f"{s:.0f} s, {gb:.2f} GB" for s, gb in results),
        f"{ratios[0]:.1f}",
        f"{ratios[1]:.2f}",
    ]


def _cluster(data: Path | None) -> tuple[int, float]:
    """Time all that follows feature extraction: kernels, viewpoints, mixtures and occluders."""
    train, base = pictures.crops(data), ck.pretrained_resnet(image_size=(224, 224))
    model = ck.compositional_net(
        base,
        len(train.class_names),
        layers="layer3_1_out",
        recipe="paper",
        preprocess="raw",
        seed=0,
    )
    original, moments = adapt.add_backgrounds, []

    def extract_and_note_the_end(*arguments: Any) -> Any:
        dataset = original(*arguments)
        moments.append(time.perf_counter())
        return dataset

    with mock.patch.object(adapt, "add_backgrounds", extract_and_note_the_end):
        model.adapt(train.dataset((224, 224), 16), verbose=0)
    return len(train), time.perf_counter() - moments[0]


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


def _read_coco(count: int) -> float:
    """Open a file of 320 x 240 images with three polygons each, and stream it once at 128 px."""
    with tempfile.TemporaryDirectory() as folder:
        Image.radial_gradient("L").resize((320, 240)).convert("RGB").save(Path(folder, "one.jpg"))
        image = {"file_name": "one.jpg", "width": 320, "height": 240}
        outlines = np.random.default_rng(0).integers(240, size=(count, 3, 1, 8))
        content = {
            "categories": [{"id": label, "name": str(label)} for label in range(3)],
            "images": [{"id": row, **image} for row in range(count)],
            "annotations": [
                {
                    "image_id": row,
                    "category_id": label,
                    "segmentation": outlines[row, label].tolist(),
                }
                for row, label in np.ndindex(count, 3)
            ],
        }
        Path(folder, "coco.json").write_text(json.dumps(content))
        del content
        start = time.perf_counter()
        for _ in ck.data.CocoInstances(Path(folder, "coco.json")).dataset((128, 128)):
            pass
        return time.perf_counter() - start
