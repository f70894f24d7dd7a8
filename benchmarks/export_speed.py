"""An exported ResNet-18 CompNet-Multi, against the same backbone exported with a dense head."""

import functools
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import comp_keras as ck
from benchmarks import pictures, runs, timing

CLASSES, TARGET = 6, 1.2


def report(data: Path | None) -> str:
    base, images = ck.pretrained_resnet(image_size=(224, 224)), pictures.some_crops(data, 48, 224)
    top = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(CLASSES, "softmax")]
    models = {"dense": keras.Sequential([base, *top])}
    for recipe in ("auto", "paper"):
        # The parts' sizes, and so their speed, do not depend on how long they were trained.
        short = {"occluded_copies": 48, "thin_occluder_steps": 1} if recipe == "auto" else {}
        model = ck.compositional_net(base, CLASSES, recipe=recipe, seed=0, **short)
        model.adapt(images, np.arange(len(images)) % CLASSES, verbose=0)
        if model.thin_filter is not None:  # As for an image without a thin occluder.
            model.thin_filter.biases["alarm"].assign([-1e6])
        models[recipe] = model
    with tempfile.TemporaryDirectory() as folder:
        served = {
            name: tf.saved_model.load(ck.export(model, Path(folder, name), preprocess="raw"))
            for name, model in models.items()
        }
    rows = []
    for batch, rounds in ((1, 200), (32, 10)):
        x = tf.constant(images[:batch])
        work = {n: functools.partial(m.signatures["serve_pixels"], x) for n, m in served.items()}
        times = timing.median_milliseconds(work, rounds)
        dense = times.pop("dense")
        for recipe, own in times.items():
            figures = f"{own:.0f}", f"{dense:.0f}", f"{own / dense:.2f}"
            rows.append(
                [recipe, str(batch), *figures, timing.verdict(own <= TARGET * dense, TARGET)]
            )
    header = ["Recipe", "Batch", "CompNet-Multi (ms)", "Dense head (ms)", "Ratio", "Target"]
    return runs.markdown_table(header, rows)
