"""The export formats, the optional packages that they need, and help for their converters.

This is not in `serving/`, because the models' own Keras method `export` and the thin filter need it
too.
"""

import contextlib
import importlib
import importlib.metadata
import re
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType

import keras
import tensorflow as tf

from comp_keras.backbones.graph import all_layers
from comp_keras.core.aliases import PathLike

SAVED_MODEL, LITERT, ONNX = "tf_saved_model", "litert", "onnx"
SUFFIXES = {LITERT: ".tflite", ONNX: ".onnx"}  # These formats are one file, not a folder.
RUNTIME_MODULES = {LITERT: "ai_edge_litert.interpreter", ONNX: "onnxruntime"}
_PACKAGES = {LITERT: "ai-edge-litert", ONNX: "tf2onnx onnxruntime"}

# This is true while a model is traced for LiteRT or ONNX. The thin filter then avoids its loop.
CONVERTING = ContextVar("converting", default=False)
# The thin filter gives its colour histogram this name, so that its translation can recognise it.
HISTOGRAM = "colour_histogram"
# The converters and ONNX Runtime name the operations that they lack in these words.
_MISSING_OPS = re.compile(
    r"(?:TF Select ops|Custom ops): .*"
    r"|(?:No Op registered|Could not find an implementation) for \w+"
)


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
