"""Streaming images with object masks, in the form that teaching takes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from comp_keras.core.aliases import Array, Size
from comp_keras.pixels.resizing import resize_array

SceneArrays = tuple[Array, Array, Array]  # An image, its map of object numbers, and their labels.


def resized_scene(pixels: Array, numbers: Array, labels: Any, size: Size) -> SceneArrays:
    shrunk = Image.fromarray(numbers).resize(size[::-1], Image.Resampling.NEAREST)
    return resize_array(pixels, size), np.asarray(shrunk), np.array(list(labels) or [-1], "int32")


def scene_batches(
    read: Callable[[int], SceneArrays],
    labels: Array,
    size: Size,
    batch_size: int,
    *,
    shuffle: bool,
    flip: bool,
    seed: int | None,
) -> tf.data.Dataset:
    """Stream `({"images", "masks", "object_labels"}, labels)`, reading each row when it is due."""

    def load(row: Any, label: Any) -> Any:
        image, mask, objects = tf.numpy_function(read, [row], ("float32", "int32", "int32"))
        x = {
            "images": tf.ensure_shape(image, (*size, 3)),
            "masks": tf.ensure_shape(mask, size),
            "object_labels": tf.ensure_shape(objects, (None,)),
        }
        return x, label

    rows = tf.data.Dataset.from_tensor_slices((np.arange(len(labels)), labels))
    rows = rows.shuffle(len(labels), seed) if shuffle else rows
    scenes = rows.map(load, num_parallel_calls=tf.data.AUTOTUNE)
    scenes = _flip_half(scenes, seed) if flip else scenes
    padding = ({"images": 0.0, "masks": 0, "object_labels": -1}, 0.0)
    return scenes.padded_batch(batch_size, padding_values=padding).prefetch(2)


def stacked_scenes(read: Callable[[int], SceneArrays], count: int) -> SceneArrays:
    """Load all rows into memory, with uint8 pixels."""
    images, masks, labels = zip(*map(read, range(count)), strict=True)
    width = max(map(len, labels))
    padded = [np.pad(row, (0, width - len(row)), constant_values=-1) for row in labels]
    pixels = np.stack([image.round().astype("uint8") for image in images])
    return pixels, np.stack(masks), np.stack(padded)


def _flip_half(scenes: tf.data.Dataset, seed: int | None) -> tf.data.Dataset:
    """Mirror half of some unbatched scenes, each with its mask."""

    def mirror(scene: Any, coin: Any) -> Any:
        x, labels = scene
        axes = tf.ones([coin % 2], "int32")  # The width's, or none.
        return {**x, **{key: tf.reverse(x[key], axes) for key in ("images", "masks")}}, labels

    coins = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
    return tf.data.Dataset.zip(scenes, coins).map(mirror)
