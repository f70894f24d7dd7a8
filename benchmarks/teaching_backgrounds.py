"""Teaching where the background gives the class away, from masks and from boxes.

Finished runs are kept, so after an interruption just run the command again.
"""

import argparse
import dataclasses
import json
import tempfile
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from PIL import Image
from sklearn.linear_model import LogisticRegression

import comp_keras as ck
from benchmarks import runs
from benchmarks.biased_scenes import USUAL_SHARE, Stage, on_landscapes, on_textures
from benchmarks.teaching_methods import prepare_method
from comp_keras.backbones.resnet import RESNET18
from comp_keras.backbones.vgg import VGG16
from comp_keras.core.aliases import Array
from comp_keras.data.scenes import Scenes
from comp_keras.models.image_runner import class_scores

ROWS: dict[str, tuple[str, str, dict[str, Any]]] = {  # The method, its masks, and its options.
    "Plain": ("BASELINE", "true", {}),
    "Swapping 25%": ("BASELINE-SWAP", "true", {"swap_share": 0.25}),
    "Swapping 50%": ("BASELINE-SWAP", "true", {}),
    "COMP-FULL": ("COMP-FULL", "true", {}),
    "Default": ("DEFAULT", "true", {}),
    "Default, masks from boxes": ("DEFAULT", "found", {}),
    "Default, boxes as masks": ("DEFAULT", "box", {}),
}


class Setting(NamedTuple):
    stages: Callable[[Path, int], list[Stage]]
    network: Callable[[Scenes], keras.Model]
    counts: tuple[int, int]  # Scenes for training, and for each figure.
    epochs: int
    batch_size: int
    learning_rate: float


def small_network(scenes: Scenes) -> keras.Model:
    sizes = {"scale": 0.5, "image_size": 32, "max_convolutions": 2}
    return ck.paper_cnn("mnist", len(scenes.class_names), **sizes, dropout=0.5, l2=1e-4)


def pretrained_network(name: str, scenes: Scenes) -> keras.Model:
    """Return a pretrained CNN with any normalisations frozen, and a head fitted to its features."""
    base = ck.pretrained(name, image_size=96)
    for layer in base.layers:
        layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
    pooled = keras.Sequential([base, keras.layers.GlobalAveragePooling2D()])
    features = pooled.predict(scenes.images, verbose=0).astype("float64")
    probe = LogisticRegression(C=0.1, max_iter=500)
    probe.fit(features / features.std(), scenes.object_labels[:, 0])
    head = keras.layers.Dense(len(scenes.class_names), dtype="float32")
    network = keras.Sequential([*pooled.layers, head])
    head.set_weights([probe.coef_.T / features.std(), probe.intercept_])
    return network


SETTINGS = {
    "scratch": Setting(on_textures, small_network, (1280, 1200), 40, 32, 1e-3),
    "resnet": Setting(
        on_landscapes, partial(pretrained_network, RESNET18), (640, 480), 3, 16, 4e-4
    ),
    "vgg16": Setting(on_landscapes, partial(pretrained_network, VGG16), (640, 480), 3, 16, 1e-4),
}


def boxes_of(scenes: Scenes) -> Array:
    """Return the box of each scene's one object."""
    edges = [np.nonzero(mask) for mask in scenes.masks]
    return np.array([(x.min(), y.min(), x.max() + 1, y.max() + 1) for y, x in edges])


def box_masks(scenes: Scenes) -> Array:
    return scenes.masks.any(axis=1, keepdims=True) & scenes.masks.any(axis=2, keepdims=True)


def found_masks(scenes: Scenes, backbone: keras.Model) -> Array:
    """Return what `add_masks` makes of the scenes' boxes."""
    with tempfile.TemporaryDirectory() as folder:
        photos = []
        for row, (image, box) in enumerate(zip(scenes.images, boxes_of(scenes), strict=True)):
            Image.fromarray(image).save(path := Path(folder, f"{row}.png"))
            boxes = box[None].astype("float32")
            photos.append(ck.data.Photo(path, image.shape[:2], boxes, scenes.object_labels[row]))
        found = ck.add_masks(ck.data.Photos(photos, scenes.class_names), backbone, verbose=0)
        return np.stack([photo.masks[0] for photo in found])


def measure(model: keras.Model, stage: Stage, count: int, seed: int) -> dict[str, float]:
    result = {}
    for name, share in (("usual", 1), ("unusual", 0)):
        scenes = stage.scenes(count, share, seed)
        labels = scenes.object_labels[:, 0]
        right = class_scores(model, scenes.images, 100).argmax(axis=1) == labels
        result[name] = float(right.mean())
    return result | {"worst": float(min(right[labels == label].mean() for label in set(labels)))}


def check_export(model: keras.Model, images: Array, folder: Path) -> None:
    """Export a taught model, and print how far its SavedModel's answers are from its own."""
    exported = tf.saved_model.load(ck.export(model, folder, preprocess="raw"))
    served = exported.signatures["serve_pixels"](tf.cast(images, "float32"))["probabilities"]
    difference = np.abs(served - tf.nn.softmax(class_scores(model, images, 100))).max()
    print(f"{folder}: probabilities differ by at most {difference:.1e}", flush=True)


@dataclasses.dataclass(frozen=True)
class Experiment:
    data: Path
    out: Path
    setting: Setting
    bfloat16: bool
    exports: bool = False  # Whether each taught model is also written as a SavedModel.

    @lru_cache(1)  # noqa: B019
    def stages(self, seed: int) -> list[Stage]:
        return self.setting.stages(self.data, seed)

    def run(self, row: str, seed: int) -> None:
        if not (path := self.out / row / f"seed-{seed}" / "result.json").exists():
            result = self.train(*ROWS[row], seed, path.parent)
            runs.write_json(path, result)
            print(row, seed, json.dumps(result["validation"]), flush=True)

    def train(
        self, method: str, masks: str, options: dict[str, Any], seed: int, folder: Path
    ) -> dict[str, Any]:
        runs.start_run(bfloat16=False)
        keras.utils.set_random_seed(seed)
        training, validation, test = self.stages(seed)
        _, network, (count, measured), epochs, batch_size, rate = self.setting
        scenes = training.scenes(count, USUAL_SHARE, 3 * seed)
        used = true = scenes.masks > 0
        if masks == "box":
            used = box_masks(scenes)
        elif masks == "found":
            used = found_masks(scenes, network(scenes))  # As `fit` does for photos.
        runs.start_run(self.bfloat16)
        scenes = dataclasses.replace(scenes, masks=used.astype("uint8"))
        batches = scenes.dataset(batch_size, shuffle=True, seed=seed)
        schedule = keras.optimizers.schedules.CosineDecay(rate, epochs * len(batches))
        model, batches = prepare_method(
            method, lambda: network(scenes), batches, learning_rate=schedule, seed=seed, **options
        )
        model.fit(batches, epochs=epochs, shuffle=False, verbose=0)
        if self.exports and isinstance(model, ck.TaughtModel):
            check_export(model, test.scenes(96, 0, seed).images, folder / "saved_model")
        return {
            "validation": measure(model, validation, measured, 3 * seed + 1),
            "test": measure(model, test, measured, 3 * seed + 2),
            "iou": float(np.mean((used & true).sum(axis=(1, 2)) / (used | true).sum(axis=(1, 2)))),
        }

    def report(self, part: str) -> str:
        lines = []
        for row in ROWS:
            if results := runs.read_results(self.out / row):
                figures = (runs.spread([r[part][key] for r in results]) for key in results[0][part])
                iou = np.mean([result["iou"] for result in results])
                lines.append([row, *figures, f"{iou:.2f}", str(len(results))])
        header = [f"%, {part}", "Usual", "Unusual", "Worst class", "Mask IoU", "Seeds"]
        return runs.markdown_table(header, lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="folder with eth80.npz, textures/ and backgrounds/")
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("--out", type=Path, default=Path("runs/backgrounds"))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--bfloat16", action="store_true", help="twice as fast on some processors")
    parser.add_argument("--export", action="store_true", help="write and check the taught models")
    parser.add_argument("--learning-rate", type=float, help="default: chosen on validation scenes")
    args = parser.parse_args()
    runs.limit_threads(args.threads)
    setting = SETTINGS[args.setting]
    setting = setting._replace(learning_rate=args.learning_rate or setting.learning_rate)
    experiment = Experiment(args.data, args.out / args.setting, setting, args.bfloat16, args.export)
    for seed in range(args.seeds):
        for row in args.rows:
            experiment.run(row, seed)
    print(experiment.report("validation"), experiment.report("test"), sep="\n")


if __name__ == "__main__":
    main()
