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
from types import ModuleType
from typing import Any

import numpy as np

SAVED_MODEL, LITERT, ONNX = "tf_saved_model", "litert", "onnx"
SUFFIXES = {LITERT: ".tflite", ONNX: ".onnx"}  # These formats are one file, not a folder.
RUNTIME_MODULES = {LITERT: "ai_edge_litert.interpreter", ONNX: "onnxruntime"}
_PACKAGES = {LITERT: "ai-edge-litert", ONNX: "tf2onnx onnxruntime"}
ONNX_OPSET = 18  # The version of ONNX's operators that we write. `_segment_sum` needs 16 or later.

# This is true while a model is traced for LiteRT or ONNX. The thin filter then avoids its loop.
CONVERTING = ContextVar("converting", default=False)
# The thin filter gives its colour histogram this name, so that `_segment_sum` can recognise it.
HISTOGRAM = "colour_histogram"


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


@contextlib.contextmanager
def converting(format: str) -> Iterator[None]:
    """Mark a block as a conversion to LiteRT or ONNX, and shorten the error if that fails.

    A converter's message can fill pages, so only the missing operations or its first line are kept.
    """
    token = CONVERTING.set(True)
    try:
        yield
    except (OSError, ImportError):
        raise
    except Exception as error:  # The converters' errors have no narrower base class.
        missing_ops = re.search(
            r"(?:TF Select ops|Custom ops): .*|No Op registered for \w+", str(error)
        )
        cause = missing_ops[0] if missing_ops else str(error).strip().partition("\n")[0][:300]
        raise ValueError(
            f"The model cannot be exported to {format} ({cause}). Build its backbone in float32 "
            f"from layers that {format} has, or export a SavedModel."
        ) from error
    finally:
        CONVERTING.reset(token)


def onnx_converter() -> ModuleType:
    """Return `tf2onnx`, after registering our own translations of two operations."""
    tf2onnx = import_extra("tf2onnx", ONNX)
    logging.getLogger("tf2onnx.tf_loader").addFilter(_is_not_about_thin_filter)
    register = import_extra("tf2onnx.handler", ONNX).tf_op.register_handler
    register(_erfc, 9, ["Erfc"], "", {})
    register(_segment_sum, 16, ["UnsortedSegmentSum"], "", {})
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
