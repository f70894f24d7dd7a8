"""Turning our own functions into graphs."""

import functools
from typing import Any

import tensorflow as tf
from keras import ops

from comp_keras.core.aliases import Tensor

BATCH_SIZE = 16  # Images that go through a backbone at once, where the user gives no number.


def traced(function: Any = None, **options: Any) -> Any:
    """As `tf.function`, without AutoGraph: no code of ours needs it, and it takes seconds."""
    if function is None:
        return functools.partial(traced, **options)
    # This also keeps `tf.map_fn` and the like from converting the functions that they are given.
    return tf.function(
        tf.autograph.experimental.do_not_convert(function), autograph=False, **options
    )


def unit_length(vectors: Tensor) -> Tensor:
    """Scale the last axis to length 1. A zero vector stays zero, and gets a zero gradient."""
    squares = ops.sum(ops.square(vectors), axis=-1, keepdims=True)
    return vectors * ops.where(squares > 1e-24, ops.rsqrt(ops.maximum(squares, 1e-24)), 0.0)


def argmax(values: Tensor) -> Tensor:
    """As int32, over the last axis. Keras's own uses bitwise operations that LiteRT lacks."""
    return tf.argmax(values, axis=len(values.shape) - 1, output_type="int32")


def never_zero(factors: Tensor) -> Tensor:
    """Nudge fitted factors. LiteRT's converter folds a product with 0 to a batch of no rows."""
    return ops.convert_to_tensor(factors) + 1e-20


def shrink_mask(mask: Tensor, features: Tensor, shrink: str = "area") -> Tensor:
    """Bring a (B, H, W) mask to the (B, h, w, 1) grid of the features, in float32."""
    mask = ops.cast(mask, "float32")
    for axis in (2, 1):  # Each round shrinks the last axis, and swaps the two.
        shares = _overlaps(ops.shape(mask)[2], ops.shape(features)[axis])
        mask = ops.transpose(ops.matmul(mask, ops.transpose(shares)), (0, 2, 1))
    shrunk = mask[..., None]
    return ops.cast(shrunk > 0, "float32") if shrink == "any" else shrunk


def _overlaps(pixels: Any, cells: Any) -> Tensor:
    """Return the (cells, pixels) share that each pixel has in each cell.

    Edges are whole numbers here, so that no rounding makes a cell touch its neighbour's pixel.
    """
    starts = ops.arange(cells, dtype="int32")[:, None] * pixels
    edges = ops.arange(pixels, dtype="int32")[None, :] * cells
    shared = ops.minimum(starts + pixels, edges + cells) - ops.maximum(starts, edges)
    return ops.relu(ops.cast(shared, "float32")) / ops.cast(pixels, "float32")
