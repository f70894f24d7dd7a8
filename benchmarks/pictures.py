"""Pictures that several benchmarks use."""

from pathlib import Path

import numpy as np

import comp_keras as ck
from comp_keras.core.aliases import Array, PathLike
from comp_keras.data.scenes import Cutouts


def some_crops(data: Path, count: int, side: int) -> Array:
    crops = ck.data.ImageFolder(data / "vehicles" / "train")
    images, _ = next(iter(crops.dataset((side, side), count, shuffle=True, seed=0)))
    return np.asarray(images)


def npz_cutouts(path: PathLike) -> Cutouts:
    """Read a file with `images`, boolean `masks`, `labels`, `instances` and `class_names`."""
    with np.load(path) as file:
        alpha = 255 * file["masks"][..., None].astype("uint8")
        images = np.concatenate([file["images"], alpha], axis=-1)
        return Cutouts(images, file["labels"], file["class_names"].tolist(), file["instances"])
