"""What all commands print."""

import contextlib
import io
import json
import logging
import math
import sys
import warnings
from typing import Any

import keras
import tensorflow as tf


def start_quietly() -> None:
    """Start TensorFlow's runtime now, and keep libraries' chatter out of the output."""
    for name in ("tensorflow", "absl", "huggingface_hub", "tf2onnx"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.formatwarning = lambda message, *_, **__: f"comp-keras: warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name may not fit its encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    tf.zeros(1)


def note(text: str) -> None:
    """Report progress on standard error, which leaves standard output to the results."""
    print(text, file=sys.stderr, flush=True)


def print_json(content: Any) -> None:
    """Print one line of strict JSON, in which a figure that does not exist is null."""
    finite = keras.tree.map_structure(
        lambda value: None if isinstance(value, float) and not math.isfinite(value) else value,
        content,
    )
    print(json.dumps(finite), flush=True)


def progress_to_stderr() -> contextlib.AbstractContextManager[Any]:
    """Keep what Keras prints, such as its progress bars, apart from the results."""
    return contextlib.redirect_stdout(sys.stderr)


def progress_mode() -> int:
    """Return Keras's `verbose`: a bar on a terminal, and one line per epoch in a log."""
    return 1 if sys.stderr.isatty() else 2
