"""CutOut and CutPaste, for batches of `(images, labels)` with RGB pixels from 0 to 255."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from comp_keras.core.aliases import Array
from comp_keras.core.classes import named
from comp_keras.layers.base import check_between, check_count
from comp_keras.pixels.occluders import Occluders, cut_out


def with_cut_out(
    batches: tf.data.Dataset, side: int = 70, *, probability: float = 1.0, seed: int | None = None
) -> tf.data.Dataset:
    """Blacken one random square of each image, anew in every epoch."""
    check_count("side", side)

    def erase(image: Array, rng: np.random.Generator) -> Array:
        row, column = rng.integers(image.shape[:2])
        return cut_out(image, (row, column), side)

    return _augmented(batches, erase, probability, seed)


def with_cut_paste(
    batches: tf.data.Dataset,
    occluders: Sequence[Array] = (),
    *,
    probability: float = 0.8,
    seed: int | None = None,
) -> tf.data.Dataset:
    """Hide 20% to 80% of each image behind white, noise, textures or objects, anew in every epoch.

    `occluders` are RGB textures and RGBA cut-outs; generated ones stand in for what is missing.
    """
    painter = Occluders(occluders)
    return _augmented(
        batches, lambda image, rng: painter.cut_paste(image, rng)[0], probability, seed
    )


def _augmented(
    batches: tf.data.Dataset,
    change: Callable[[Array, np.random.Generator], Array],
    probability: float,
    seed: int | None,
) -> tf.data.Dataset:
    check_between("probability", probability, 0, 1, closed=True)

    def change_batch(images: Array, state: Any) -> Array:
        rng = np.random.default_rng(abs(int(state)))
        return np.stack([change(x, rng) if rng.random() < probability else x for x in images])

    def augment(batch: Any, state: Any) -> Any:
        images, *rest = batch
        changed = tf.numpy_function(change_batch, [images, state], images.dtype)
        return (tf.ensure_shape(changed, images.shape), *rest)

    states = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
    augmented = tf.data.Dataset.zip(batches, states).map(augment)
    return named(augmented, getattr(batches, "class_names", None))
