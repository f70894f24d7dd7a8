"""The export formats, the optional packages that they need, and help for their converters.

This is not in `serving/`, because the models' own Keras method `export` and the thin filter need it
too.
"""

import contextlib
import importlib
import importlib.metadata
import logging
import re
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from comp_keras.backbones.graph import all_layers
from comp_keras.core.aliases import Array, PathLike

SAVED_MODEL, LITERT, ONNX = "tf_saved_model", "litert", "onnx"
SUFFIXES = {LITERT: ".tflite", ONNX: ".onnx"}  # These formats are one file, not a folder.
RUNTIME_MODULES = {LITERT: "ai_edge_litert.interpreter", ONNX: "onnxruntime"}
_PACKAGES = {LITERT: "ai-edge-litert", ONNX: "tf2onnx onnxruntime"}
ONNX_OPSET = 18  # The version of ONNX's operators that we write. `_segment_sum` needs 16 or later.

# This is true while a model is traced for LiteRT or ONNX. The thin filter then avoids its loop.
CONVERTING = ContextVar("converting", default=False)
# The thin filter gives its colour histogram this name, so that `_segment_sum` can recognise it.
HISTOGRAM = "colour_histogram"
# The converters and ONNX Runtime name the operations that they lack in these words.
_MISSING_OPS = re.compile(
    r"(?:TF Select ops|Custom ops): .*"
    r"|(?:No Op registered|Could not find an implementation) for \w+"
)
_RESIZES = ["ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor", "ResizeArea"]


class MissingExtraError(ImportError, ValueError):
    """A format was asked for whose packages are not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module of an optional extra, or raise an error that says what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"An export to {extra} needs a package that cannot be imported ({error}). Run "
            f"`pip install {_PACKAGES[extra]}`, which is comp_keras's extra `{extra}`."
        ) from error


def format_for(path: PathLike, format: str | None) -> str:
    """Return the format that a path's suffix names, or else the given one, or a SavedModel."""
    suffix = Path(path).suffix.lower()
    named = next((name for name, own in SUFFIXES.items() if own == suffix), None)
    if named and format not in (None, named):
        raise ValueError(
            f"{path} is the name of a file for {named}, but the format is {format}. Leave the "
            "format out, or choose another name."
        )
    if suffix in (".keras", ".h5"):
        raise ValueError(
            f"{path} is the name of a Keras file, which `model.save` writes. Export to a folder, "
            f"or to a file that ends in {' or '.join(SUFFIXES.values())}."
        )
    return named or format or SAVED_MODEL


@contextlib.contextmanager
def in_float32(*models: keras.Layer | None) -> Iterator[None]:
    """Let mixed-precision layers compute in float32 during a block, as LiteRT and ONNX need."""
    layers = [layer for model in models if model is not None for layer in all_layers(model)]
    mixed = [(x, x.dtype_policy) for x in layers if x.dtype_policy.name.startswith("mixed_")]
    try:
        for layer, _ in mixed:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in mixed:
            layer.dtype_policy = policy


@contextlib.contextmanager
def converting(format: str) -> Iterator[None]:
    """Mark a block as a conversion to LiteRT or ONNX, and shorten the error if that fails.

    A converter's message can fill pages, so only the missing operations or its first line are kept.
    """
    token, was_inlining = CONVERTING.set(True), tf.config.functions_run_eagerly()
    # Keras wraps a grouped convolution in a function for XLA, which the ONNX converter cannot look
    # into. With this switch, such a function's operations go straight into the traced graph.
    tf.config.run_functions_eagerly(was_inlining or format == ONNX)
    try:
        yield
    except (OSError, ImportError):
        raise
    except Exception as error:  # The converters' errors have no narrower base class.
        if missing_ops := _MISSING_OPS.search(str(error)):
            cause = missing_ops[0]
            remedy = f"Build its backbone and preprocessing from layers that {format} has"
        else:
            cause = str(error).strip().partition("\n")[0][:300]
            remedy = f"The converter or the runtime failed. Upgrade {_PACKAGES[format]}"
        raise ValueError(
            f"The model cannot be exported to {format} ({cause}). {remedy}, or export a SavedModel."
        ) from error
    finally:
        CONVERTING.reset(token)
        tf.config.run_functions_eagerly(was_inlining)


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


def warn_of_two_tensorflows() -> None:
    """Warn if two builds of TensorFlow are installed.

    We depend on `tensorflow`. pip does not know that a user's `tensorflow-cpu` is the same package,
    and so installs ours over its files.
    """
    versions = {}
    for name in ("tensorflow", "tensorflow-cpu", "tensorflow-rocm", "tf-nightly"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    if len(versions) > 1:
        chosen, version = list(versions.items())[1]
        warnings.warn(
            f"{' and '.join(versions)} are both installed, and overwrite each other's files. Run "
            f"`pip uninstall {' '.join(versions)}`, and then `pip install {chosen}=={version}`.",
            stacklevel=3,
        )
