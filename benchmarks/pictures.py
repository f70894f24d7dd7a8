"""The images that the speed benchmarks run on: real ones if there are any, else drawn ones."""

from pathlib import Path

import numpy as np

import comp_keras as ck
from comp_keras.core.aliases import Array, PathLike
from comp_keras.data.folders import LabelledImages
from comp_keras.data.scenes import Cutouts


def crops(data: Path | None) -> LabelledImages:
    if data:
        return ck.data.ImageFolder(data / "vehicles" / "train")
    scenes = ck.data.toy_scenes(1047, image_size=96, object_scale=(0.9, 1))
    return ck.data.ImageArrays(scenes.images, scenes.object_labels[:, 0], scenes.class_names)


def some_crops(data: Path | None, count: int, side: int) -> Array:
    images, _ = next(iter(crops(data).dataset((side, side), count, shuffle=True, seed=0)))
    return np.asarray(images)


def npz_cutouts(path: PathLike) -> Cutouts:
    """Read a file with `images`, boolean `masks`, `labels`, `instances` and `class_names`."""
    with np.load(path) as file:
        alpha = 255 * file["masks"][..., None].astype("uint8")
        images = np.concatenate([file["images"], alpha], axis=-1)
        return Cutouts(images, file["labels"], file["class_names"].tolist(), file["instances"])
