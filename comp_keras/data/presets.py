"""The scene sets of Stone et al. (2017), from MNIST, ETH-80 or any cut-outs."""

from collections.abc import Sequence

import keras
import numpy as np

from comp_keras.core.aliases import Array, PathLike
from comp_keras.data.scenes import Cutouts, Scenes, compose_scenes

OBJECTS_PER_SCENE = {"single": 1, "multi": 2}


def digit_cutouts(digits: Array, labels: Array) -> Cutouts:
    """Turn grey uint8 digits on black into white cut-outs."""
    images = np.full((*digits.shape, 4), 255, "uint8")
    images[..., 3] = digits
    return Cutouts(images, labels.astype("int32"), [str(digit) for digit in range(10)])


def mnist_cutouts(path: PathLike | None = None) -> tuple[Cutouts, Cutouts]:
    """Return MNIST's training and test digits, from an `mnist.npz` or Keras's download."""
    if path is None:
        train, test = keras.datasets.mnist.load_data()
    else:
        with np.load(path) as file:
            train, test = ((file[f"x_{part}"], file[f"y_{part}"]) for part in ("train", "test"))
    return digit_cutouts(*train), digit_cutouts(*test)


def npz_cutouts(path: PathLike) -> Cutouts:
    """Read a file with `images`, boolean `masks`, `labels`, `instances` and `class_names`."""
    with np.load(path) as file:
        alpha = 255 * file["masks"][..., None].astype("uint8")
        images = np.concatenate([file["images"], alpha], axis=-1)
        return Cutouts(images, file["labels"], file["class_names"].tolist(), file["instances"])


def mnist_scenes(
    kind: str,
    backgrounds: Sequence[Array],
    *,
    path: PathLike | None = None,
    counts: tuple[int, int] = (1280, 320),
    image_size: int = 120,
    seed: int = 0,
) -> tuple[Scenes, Scenes]:
    """Compose MNIST-Single (`kind="single"`) or MNIST-Multi (`"multi"`): training and test scenes.

    The test scenes have MNIST's test digits, on a fifth of the backgrounds that is kept for them.
    """
    if kind not in OBJECTS_PER_SCENE:
        raise ValueError(f'`kind` must be "single" or "multi", but got {kind!r}.')
    train, test = (
        compose_scenes(
            digits, photos, count, image_size=image_size, objects=OBJECTS_PER_SCENE[kind], seed=part
        )
        for digits, photos, count, part in zip(
            mnist_cutouts(path),
            split_backgrounds(backgrounds, seed),
            counts,
            (2 * seed, 2 * seed + 1),
            strict=True,
        )
    )
    return train, test


def split_backgrounds(
    backgrounds: Sequence[Array], seed: int = 0
) -> tuple[list[Array], list[Array]]:
    """Hold out a fifth of the backgrounds."""
    if len(backgrounds) < 2:
        raise ValueError("At least two `backgrounds` are needed, since test scenes get their own.")
    shuffled = [
        backgrounds[row] for row in np.random.default_rng(seed).permutation(len(backgrounds))
    ]
    held_out = max(1, len(shuffled) // 5)
    return shuffled[held_out:], shuffled[:held_out]
