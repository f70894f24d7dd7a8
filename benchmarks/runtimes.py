"""A trained model's exports: their size, and their answers on clean and occluded images."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import comp_keras as ck
from benchmarks import runs
from comp_keras.core.aliases import Array
from comp_keras.data.folders import PhotoCrops
from comp_keras.data.occluders import Occluders
from comp_keras.data.resizing import MARGIN
from comp_keras.models.runtimes import LITERT, ONNX, SAVED_MODEL
from comp_keras.serving.single_file import open_content

EXPORTS = {
    "SavedModel": (SAVED_MODEL, False),
    "ONNX": (ONNX, False),
    "LiteRT": (LITERT, False),
    "LiteRT, 8 bits": (LITERT, True),
}


def open_export(path: Path, format: str, threads: int) -> Callable[[Array], dict[str, Array]]:
    if format != SAVED_MODEL:
        return open_content(path.read_bytes(), format, threads)
    loaded = tf.saved_model.load(path)
    return lambda images: loaded.signatures["serve_pixels"](tf.constant(images))


def megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/results.md describes")
    parser.add_argument("model", type=Path, help="trained on some or all classes of VOC")
    parser.add_argument("--count", type=int, default=300, help="of the test objects")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    runs.limit_threads(args.threads)
    model, rng = keras.saving.load_model(args.model), np.random.default_rng(0)
    photos = ck.data.read_boxes(args.data / "voc_photos" / "test").with_classes(model.class_names)
    batches = PhotoCrops(photos, MARGIN).dataset(model.image_size, args.count, shuffle=True, seed=0)
    clean, labels = map(np.asarray, next(iter(batches)))
    painter = Occluders(ck.data.read_images(args.data / "textures" / "test"))
    hidden = [painter.paint(image, "texture", "L2", rng)[0] for image in clean]
    images = np.concatenate([clean, hidden], dtype="float32")
    expected, rows = model.explain(images), []
    with tempfile.TemporaryDirectory() as folder:
        for name, (format, quantize) in EXPORTS.items():
            path = ck.export(model, folder, format=format, quantize=quantize)
            run = open_export(path, format, args.threads)
            outputs = [run(batch) for batch in np.array_split(images, len(images) // 16 + 1)]
            served = {key: np.concatenate([out[key] for out in outputs]) for key in outputs[0]}
            right = np.mean(served["class_id"].reshape(2, -1) == labels, axis=1)
            shares = *right, np.mean(served["class_id"] == expected["class_id"])
            gaps = (
                np.abs(served[k] - expected[k]).max() for k in ("probabilities", "hidden_share")
            )
            figures = *(f"{100 * share:.1f}" for share in shares), *(f"{g:.1g}" for g in gaps)
            rows.append([name, f"{megabytes(path):.0f}", *figures])
    header = ["Export", "MB", "Clean (%)", "Occluded (%)", "Same class (%)", "Probability"]
    print(runs.markdown_table([*header, "Hidden share"], rows))


if __name__ == "__main__":
    main()
