"""An exported ResNet-18 CompNet-Multi, against the same backbone exported with a dense head."""

import functools
import os
import tempfile
from pathlib import Path

import keras
import numpy as np

import comp_keras as ck
from benchmarks import pictures, runs, timing
from benchmarks.runtimes import EXPORTS, open_export

CLASSES, TARGET, THREADS = 6, 1.15, len(os.sched_getaffinity(0))


def report(data: Path | None) -> str:
    base, images = ck.pretrained_resnet(image_size=(224, 224)), pictures.some_crops(data, 48, 224)
    top = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(CLASSES, "softmax")]
    models = {"dense": keras.Sequential([base, *top])}
    # The parts' sizes, and so their speed, do not depend on how long they were trained.
    short = {"occluded_copies": 48, "thin_occluder_steps": 1, "refinement_epochs": 0}
    model = ck.compositional_net(base, CLASSES, num_mixtures=2, seed=0, **short)
    model.adapt(images, np.arange(len(images)) % CLASSES, verbose=0)
    model.thin_filter.biases["alarm"].assign([-1e6])  # As for an image without a thin occluder.
    models["own"], rows = model, []
    for runtime in ("SavedModel", "ONNX", "LiteRT"):
        format, served = EXPORTS[runtime][0], {}
        with tempfile.TemporaryDirectory() as folder:
            for name, model in models.items():
                path = ck.export(model, folder, format=format, preprocess="raw")
                served[name] = open_export(path, format, THREADS)
        for batch, rounds in ((1, 60), (32, 5)):
            work = {name: functools.partial(run, images[:batch]) for name, run in served.items()}
            dense, own = timing.median_milliseconds(work, rounds).values()
            figures = f"{own:.0f}", f"{dense:.0f}", f"{own / dense:.2f}"
            verdict = timing.verdict(own <= TARGET * dense, TARGET)
            rows.append([runtime, str(batch), *figures, verdict])
    header = ["Runtime", "Batch", "CompNet-Multi (ms)", "Dense head (ms)", "Ratio", "Target"]
    return runs.markdown_table(header, rows)
