"""The runtimes that a model is exported to, and the packages that they need."""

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
SUFFIXES = {LITERT: ".tflite", ONNX: ".onnx"}  # Of the formats that are one file.
RUNTIMES = {LITERT: "ai_edge_litert.interpreter", ONNX: "onnxruntime"}
ONNX_OPSET = 18
_PACKAGES = {LITERT: "ai-edge-litert", ONNX: "tf2onnx onnxruntime"}


class MissingExtraError(ImportError, ValueError):
    """A format was asked for whose packages are not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that comes with one of the package's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"An export to {extra} needs a package that cannot be imported ({error}). Run "
            f"`pip install {_PACKAGES[extra]}`, which is comp_keras's extra `{extra}`."
        ) from error


def warn_of_two_tensorflows() -> None:
    """pip does not know that these are one package, and lays ours over the user's."""
    versions = {}
    for name in ("tensorflow", "tensorflow-cpu", "tensorflow-rocm", "tf-nightly"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    if len(versions) > 1:
        own, version = list(versions.items())[1]
        warnings.warn(
            f"{' and '.join(versions)} are both installed, and overwrite each other's files. Run "
            f"`pip uninstall {' '.join(versions)}`, and then `pip install {own}=={version}`.",
            stacklevel=3,
        )


@contextlib.contextmanager
def converting(format: str) -> Iterator[None]:
    """Trace for a converter, and cut its error, which may fill pages, down to the cause."""
    token = CONVERTING.set(True)
    try:
        yield
    except (OSError, ImportError):
        raise
    except Exception as error:  # Theirs derive from `Exception` itself.
        lacking = re.search(
            r"(?:TF Select ops|Custom ops): .*|No Op registered for \w+", str(error)
        )
        cause = lacking[0] if lacking else str(error).strip().partition("\n")[0][:300]
        raise ValueError(
            f"The model cannot be exported to {format} ({cause}). Build its backbone in float32 "
            f"from layers that {format} has, or export a SavedModel."
        ) from error
    finally:
        CONVERTING.reset(token)


def onnx_converter() -> ModuleType:
    """Return `tf2onnx`, which has then learned the two operations of ours that it lacked."""
    tf2onnx = import_extra("tf2onnx", ONNX)
    logging.getLogger("tf2onnx.tf_loader").addFilter(_is_news)
    register = import_extra("tf2onnx.handler", ONNX).tf_op.register_handler
    register(_erfc, 9, ["Erfc"], "", {})
    register(_segment_sum, 16, ["UnsortedSegmentSum"], "", {})
    return tf2onnx


def _is_news(record: logging.LogRecord) -> bool:
    """Drop a warning about the thin filter's branch, whose shapes it states itself."""
    return "thin_filter" not in record.getMessage()


def _erfc(graph: Any, node: Any, **_: Any) -> None:
    """Write 1 - erf(x), which is what GELU comes to."""
    one = graph.make_const(f"{node.name}/one", np.ones((), "float32")).output[0]
    one = graph.make_node("Cast", [one], attr={"to": graph.get_dtype(node.input[0])}).output[0]
    node.type = "Sub"
    graph.replace_inputs(node, [one, graph.make_node("Erf", [node.input[0]]).output[0]])


def _segment_sum(graph: Any, node: Any, **options: Any) -> None:
    """Count the thin filter's colours in one pass. The converter's own way sorts them."""
    if HISTOGRAM not in node.name:
        stock = importlib.import_module("tf2onnx.onnx_opset.reduction").SegmentSum
        stock.version_13(graph, node, **options)
        return
    ones, bins, count = node.input
    first = graph.make_const(f"{node.name}/first", np.zeros(1, "int64")).output[0]
    count = graph.make_node("Cast", [count], attr={"to": graph.get_dtype(first)}).output[0]
    zeros = graph.make_node("ConstantOfShape", graph.make_node("Unsqueeze", [count, first]).output)
    node.type = "ScatterElements"
    graph.replace_inputs(node, [zeros.output[0], bins, ones])
    node.set_attr("reduction", "add")


HISTOGRAM = "colour_histogram"  # Names an operation that an export to ONNX rewrites.
CONVERTING = ContextVar("converting", default=False)  # Whether the trace is for LiteRT or ONNX.
