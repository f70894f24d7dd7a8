"""Helpers for graphs and tensors. Those for tensors all convert to LiteRT and ONNX."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.core.aliases import Shape, Tensor

BATCH_SIZE = 16  # Images that go through a backbone at once, where the user gives no number.
ON_TENSORFLOW = keras.config.backend() == "tensorflow"


def traced(function: Any = None, **options: Any) -> Any:
    """As `tf.function`, but without AutoGraph, which takes seconds and which we never need."""
    if function is None:
        return functools.partial(traced, **options)
    # This also keeps `tf.map_fn` and the like from converting the functions that they are given.
    unconverted = tf.autograph.experimental.do_not_convert(function)
    # Without `partial`, TensorFlow would count all these functions as one, and warn of retracing.
    own = functools.update_wrapper(functools.partial(unconverted), unconverted)
    return tf.function(own, autograph=False, **options)


def computation_digest(
    function: Callable[[Tensor], Any], input_shape: Shape, weights: Sequence[Any]
) -> str:
    """Return a hash of all that a function's result depends on: operations, constants and weights.

    It is taken from the traced graph, so it covers the code of custom layers too. Names are left
    out, because they differ between runs. `weights` are the variables that the function reads, in
    an order that does not.
    """
    concrete = traced(function).get_concrete_function(tf.TensorSpec(input_shape))
    graph, digest = concrete.graph.as_graph_def(), hashlib.sha256()
    library = {entry.signature.name: entry for entry in graph.library.function}

    def add_nodes(nodes: Sequence[Any], arguments: Sequence[Any] = ()) -> None:
        number = {node.name: str(index) for index, node in enumerate([*arguments, *nodes])}
        for node in nodes:
            inputs = [name.lstrip("^").partition(":") for name in node.input]
            digest.update(
                repr([node.op, *(number[name] + ":" + rest for name, _, rest in inputs)]).encode()
            )
            for key, value in sorted(node.attr.items()):
                if value.HasField("func"):
                    called = library[value.func.name]
                    add_nodes(called.node_def, called.signature.input_arg)
                elif not key.startswith("_"):
                    digest.update(key.encode() + value.SerializeToString(deterministic=True))

    add_nodes(graph.node)
    constants = [tensor for tensor in concrete.captured_inputs if tensor.dtype != tf.resource]
    for values in (*constants, *weights):
        digest.update(values.numpy().tobytes())
    return digest.hexdigest()


def unit_length(vectors: Tensor) -> Tensor:
    """Scale the last axis to length 1. A zero vector stays zero, and gets a zero gradient."""
    squares = ops.sum(ops.square(vectors), axis=-1, keepdims=True)
    return vectors * ops.where(squares > 1e-24, ops.rsqrt(ops.maximum(squares, 1e-24)), 0.0)


def argmax(values: Tensor) -> Tensor:
    """Return the last axis's argmax as int32. Keras's own uses operations that LiteRT lacks."""
    if ON_TENSORFLOW:
        return tf.argmax(values, axis=len(values.shape) - 1, output_type="int32")
    return ops.argmax(values, axis=-1)


def matmul_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Multiply by the transpose of `right`. TensorFlow would copy it, if asked through Keras."""
    if ON_TENSORFLOW:
        return tf.matmul(left, right, transpose_b=True)
    return ops.matmul(left, ops.swapaxes(right, -1, -2))


def never_zero(factors: Tensor) -> Tensor:
    """Add a negligible amount to factors that may be exactly 0.

    LiteRT's converter replaces a product with a constant 0 by a constant whose batch has no rows.
    """
    return ops.convert_to_tensor(factors) + 1e-20


def shrink_mask(mask: Tensor, features: Tensor, shrink: str = "area") -> Tensor:
    """Shrink a (B, H, W) mask to the (B, h, w, 1) grid of the features, as `MaskReapply` does."""
    mask = ops.cast(mask, "float32")
    for axis in (2, 1):  # Each round shrinks the last axis, and swaps the two.
        fractions = _overlaps(ops.shape(mask)[2], ops.shape(features)[axis])
        mask = ops.transpose(ops.matmul(mask, fractions), (0, 2, 1))
    shrunk = mask[..., None]
    return ops.cast(shrunk > 0, "float32") if shrink == "any" else shrunk


def _overlaps(pixels: Any, cells: Any) -> Tensor:
    """Return (pixels, cells): the fraction of each cell that each pixel fills, along one axis.

    The edges are computed in whole numbers, so rounding never adds a neighbour's pixel to a cell.
    """
    # With known sizes the result is a constant, which makes a graph much quicker to trace.
    library: Any = np if isinstance(pixels, int) and isinstance(cells, int) else ops
    starts = library.arange(cells, dtype="int32")[None, :] * pixels
    edges = library.arange(pixels, dtype="int32")[:, None] * cells
    shared = library.minimum(starts + pixels, edges + cells) - library.maximum(starts, edges)
    return ops.cast(library.maximum(shared, 0), "float32") / ops.cast(pixels, "float32")
