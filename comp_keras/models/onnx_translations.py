"""Our own translations of the operations that the ONNX converter lacks or gets wrong."""

import importlib
import logging
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from comp_keras.core.aliases import Array
from comp_keras.models.runtimes import HISTOGRAM, ONNX, import_extra

ONNX_OPSET = 18  # The version of ONNX's operators that we write. `_segment_sum` needs 16 or later.
_RESIZES = ["ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor", "ResizeArea"]


def onnx_converter() -> ModuleType:
    """Return `tf2onnx`, after registering our own translations of some operations."""
    tf2onnx = import_extra("tf2onnx", ONNX)
    logging.getLogger("tf2onnx.tf_loader").addFilter(_is_not_about_thin_filter)
    import_extra("tf2onnx.onnx_opset", ONNX)  # Imported later, it would replace our translations.
    register = import_extra("tf2onnx.handler", ONNX).tf_op.register_handler
    register(_erfc, 9, ["Erfc"], "", {})
    register(_segment_sum, 16, ["UnsortedSegmentSum"], "", {})
    register(_resize, 11, [*_RESIZES, "ScaleAndTranslate"], "", {})
    return tf2onnx


def _erfc(graph: Any, node: Any, **_: Any) -> None:
    """Translate erfc(x), which GELU uses and ONNX lacks, as 1 - erf(x)."""
    one = graph.make_const(f"{node.name}/one", np.ones((), "float32")).output[0]
    one = graph.make_node("Cast", [one], attr={"to": graph.get_dtype(node.input[0])}).output[0]
    node.type = "Sub"
    graph.replace_inputs(node, [one, graph.make_node("Erf", [node.input[0]]).output[0]])


def _segment_sum(graph: Any, node: Any, **options: Any) -> None:
    """Translate the thin filter's colour histogram as a single scatter.

    The converter's default translation sorts all pixels first. Other segment sums still get that.
    """
    if HISTOGRAM not in node.name:
        default = importlib.import_module("tf2onnx.onnx_opset.reduction").SegmentSum
        default.version_13(graph, node, **options)
        return
    ones, bins, count = node.input
    first = graph.make_const(f"{node.name}/first", np.zeros(1, "int64")).output[0]
    count = graph.make_node("Cast", [count], attr={"to": graph.get_dtype(first)}).output[0]
    zeros = graph.make_node("ConstantOfShape", graph.make_node("Unsqueeze", [count, first]).output)
    node.type = "ScatterElements"
    graph.replace_inputs(node, [zeros.output[0], bins, ones])
    node.set_attr("reduction", "add")


def _resize(graph: Any, node: Any, **options: Any) -> None:
    """Translate a resize, so that it gives TensorFlow's values at any size.

    The converter's default translation states a float32 factor, and ONNX rounds 3 x (5 / 3) down
    to 4. It also takes an area for the nearest pixel, and has no antialiasing.
    """
    sides = (graph.get_shape(node.input[0]) or [-1] * 4)[1:3]
    is_fixed = min(sides) > 0 and node.inputs[1].is_const()
    if node.type == "ScaleAndTranslate":  # Only in `tf.image.resize` is its scale that of the size.
        is_fixed = is_fixed and "resize" in node.name
    if is_fixed and node.type != "ResizeBilinear":
        _resize_by_weights(graph, node, sides)
    elif node.type in ("ResizeArea", "ScaleAndTranslate"):
        raise ValueError(f"No Op registered for {node.type}")
    else:  # The default translation states the size if that is not a constant.
        size = graph.make_node("Identity", node.input[1:]).output[0]
        graph.replace_input(node, node.input[1], size, 1)
        importlib.import_module("tf2onnx.onnx_opset.nn").Resize.version_11(graph, node, **options)


def _resize_by_weights(graph: Any, node: Any, sides: list[int]) -> None:
    """Translate a resize as weighted sums of rows, and then of columns."""

    def constant(values: Array) -> str:
        return graph.make_const(
            import_extra("tf2onnx.utils", ONNX).make_name("resize"), values
        ).output[0]

    def apply(kind: str, *inputs: str, **attributes: int) -> str:
        return graph.make_node(kind, list(inputs), attr=attributes).output[0]

    x = apply("Cast", node.input[0], to=import_extra("onnx", ONNX).TensorProto.FLOAT)
    for axis, side in enumerate(sides, start=1):
        weights = _resize_weights(node, axis, side)
        count = np.count_nonzero(weights, axis=1).max()
        sources = np.argsort(weights == 0, axis=1, kind="stable")[:, :count]
        factors = np.take_along_axis(weights, sources, axis=1)[(..., *[None] * (3 - axis))]
        terms = apply("Mul", apply("Gather", x, constant(sources), axis=axis), constant(factors))
        x = apply("ReduceSum", terms, constant(np.array([axis + 1], "int64")), keepdims=0)
    shapes, dtypes = node.output_shapes, node.output_dtypes
    graph.remove_node(node.name)
    graph.make_node(
        "Cast", [x], {"to": dtypes[0]}, outputs=node.output, shapes=shapes, dtypes=dtypes
    )


def _resize_weights(node: Any, axis: int, side: int) -> Array:
    """Return the (new, old) matrix of a resize along one axis, by resizing an identity matrix."""
    operation = getattr(tf.raw_ops, node.type)
    names = ("align_corners", "half_pixel_centers", "antialias", "kernel_type")
    settings = {name: node.get_attr_value(name) for name in names if name in node.attr}
    settings = {name: bool(x) if isinstance(x, int) else x for name, x in settings.items()}
    length = node.inputs[1].get_tensor_value()[axis - 1]
    settings["size"] = [length, 1]
    if node.type == "ScaleAndTranslate":
        settings |= {"scale": [length / side, 1.0], "translation": [0.0, 0.0]}
    identity = np.eye(side, dtype="float32")[None, :, None]  # Each row has a channel of its own.
    # The converter has switched eager execution off.
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        return session.run(operation(images=identity, **settings))[0, :, 0]


def _is_not_about_thin_filter(record: logging.LogRecord) -> bool:
    """Filter out a needless warning about the thin filter's shapes, which it sets itself."""
    return "thin_filter" not in record.getMessage()
