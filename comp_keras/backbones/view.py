"""`View`: the part of an image that a backbone's feature maps span, if the backbone crops it."""

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from comp_keras.backbones.stem import Stem, image_graph
from comp_keras.core.aliases import Array, Size, Tensor


@dataclasses.dataclass(frozen=True)
class View:
    """The edges of the feature maps, as fractions of the image's height and width.

    They lie outside the range from 0 to 1 if the backbone pads the image.
    """

    top: float = 0.0
    bottom: float = 1.0
    left: float = 0.0
    right: float = 1.0

    @property
    def _spans(self) -> tuple[tuple[float, float], tuple[float, float]]:
        return (self.top, self.bottom), (self.left, self.right)

    def in_image(self, y: Any, x: Any) -> list[Any]:
        """Turn fractions of the feature maps' height and width into those of the image."""
        return [a + at * (b - a) for at, (a, b) in zip((y, x), self._spans, strict=True)]

    def cut(self, masks: Tensor) -> Tensor:
        """Return the part of (B, H, W) masks of whole images that is in view, at the same size."""
        if self == WHOLE:
            return masks
        rows, columns = (
            _averaging(np.linspace(*span, count + 1), np.linspace(0, 1, count + 1))
            for span, count in zip(self._spans, masks.shape[1:3], strict=True)
        )
        return tf.matmul(rows, tf.matmul(tf.cast(masks, "float32"), columns.T))

    def place(self, maps: Tensor, outside: float = 0.0) -> Tensor:
        """Put (B, h, w) or (B, h, w, D) maps on a grid that spans the whole image.

        Its cells are about as large as the maps'. Those that are out of view get `outside`.
        """
        if self == WHOLE:
            return maps
        rows, columns = (
            _averaging(
                np.linspace(0, 1, max(1, round(count / (end - start))) + 1),
                np.linspace(start, end, count + 1),
            )
            for (start, end), count in zip(self._spans, maps.shape[1:3], strict=True)
        )
        has_depth = len(maps.shape) == 4
        planes = tf.transpose(maps, (0, 3, 1, 2)) if has_depth else maps
        placed = tf.matmul(rows, tf.matmul(planes - outside, columns.T)) + outside
        return tf.transpose(placed, (0, 2, 3, 1)) if has_depth else placed


WHOLE = View()


def find_view(model: keras.Model, preprocess: keras.Layer | None, size: Size | None) -> View:
    """Find what a model sees at inference, by moving a map of row and column numbers through it."""
    graph = image_graph(model, preprocess, size)
    if (stem := Stem(graph, training=False)).is_empty:
        return WHOLE
    _, height, width, channels = graph.input.shape
    # The numbers are negative, so that they differ from whatever a layer pads with.
    numbers = -1 - np.indices((height, width))
    moved = -np.asarray(stem.run(tf.zeros((2, height, width, channels)), numbers)[1]) - 1
    rows, columns = moved[0, :, moved.shape[2] // 2], moved[1, moved.shape[1] // 2]
    return View(*_edges(rows, height), *_edges(columns, width))


def _edges(sources: Array, length: int) -> tuple[float, float]:
    """Return the ends of a line of pixels, given the number of each one's source pixel."""
    known = np.flatnonzero(sources >= 0)
    if len(known) < 2:
        return 0.0, 1.0
    span, start = np.polyfit((known + 0.5) / len(sources), (sources[known] + 0.5) / length, 1)
    pixel = max(1 / length, 1 / len(sources))
    if span < pixel or max(abs(start), abs(start + span - 1)) < 0.9 * pixel:
        return 0.0, 1.0
    return round(float(start), 4), round(float(start + span), 4)


def _averaging(new: Array, old: Array) -> Array:
    """Return the (new, old) weights that average one row of cells into another, given their edges.

    A new cell that lies mostly outside the old ones gets no weights.
    """
    shared = np.minimum(new[1:, None], old[1:]) - np.maximum(new[:-1, None], old[:-1])
    shared = shared.clip(0) / np.diff(new)[:, None]
    covered = shared.sum(axis=1, keepdims=True)
    return (shared * (covered > 0.49) / np.maximum(covered, 0.49)).astype("float32")
