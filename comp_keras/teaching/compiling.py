"""What a taught model takes over from a compiled classifier, and the labels that its loss reads."""

from typing import Any

import keras
from keras import ops

from comp_keras.core.aliases import Tensor
from comp_keras.core.labels import has_class_columns, label_columns

# The rate for a classifier that was not compiled. Keras's default for Adam, which is ten times
# this, can take pretrained weights to chance within an epoch.
SAFE_LEARNING_RATE = 1e-4
_MOST_CLASSES_PER_IMAGE = 100  # Under a sparse loss, an image's further classes do not count.


def compile_arguments(classifier: keras.Model) -> dict[str, Any]:
    """Return the arguments that a model was compiled with, with a new optimizer like its own.

    An optimizer that cannot be made anew, as with a schedule that has no config, is shared instead.
    """
    if not classifier.compiled:
        return {}
    # The public `get_compile_config` gives only the names of the user's own functions.
    arguments = dict(classifier._compile_config.config)
    if (optimizer := classifier.optimizer) is not None:
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)  # `compile` wraps it anew.
        try:
            arguments["optimizer"] = type(optimizer).from_config(optimizer.get_config())
        except (NotImplementedError, TypeError, ValueError):
            arguments["optimizer"] = optimizer
    # A model with one output may still name it, or list what belongs to it.
    for key in ("loss", "loss_weights"):
        arguments[key] = next(iter(keras.tree.flatten(arguments.get(key))), None)
    for key in ("metrics", "weighted_metrics"):
        arguments[key] = arguments.get(key) and keras.tree.flatten(arguments[key])
    return {key: x for key, x in arguments.items() if x is not None or key == "metrics"}


def _kind(loss: Any) -> str:
    """Return the name of a loss in any form, without case and underscores."""
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return name.replace("_", "").lower()


def needs_class_numbers(loss: Any, labels: Tensor, num_outputs: int) -> bool:
    """Tell whether a loss is Keras's sparse cross-entropy, and the labels are rows."""
    return _kind(loss) == "sparsecategoricalcrossentropy" and has_class_columns(labels, num_outputs)


def as_loss_reads(loss: Any, labels: Tensor, num_outputs: int) -> Tensor:
    """Rewrite labels for one of Keras's losses, and for the metrics that go with it.

    Folders give class numbers and photos give rows, whichever the user's loss expects.
    """
    if needs_class_numbers(loss, labels, num_outputs):
        return ops.argmax(labels, axis=-1)
    if _kind(loss).startswith(("categorical", "kl")):
        columns = label_columns(labels, num_outputs)  # These losses need rows that sum to 1.
        return columns / ops.maximum(ops.sum(columns, axis=-1, keepdims=True), 1.0)
    return label_columns(labels, num_outputs) if _kind(loss).startswith("binary") else labels


def as_numbered_rows(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Turn (B, classes) rows into (B, K) class numbers and weights, which average to 1 in a row.

    A row without a class gets weights of 0.
    """
    labels = ops.cast(labels, "float32")
    shares, numbers = ops.top_k(labels, min(labels.shape[-1], _MOST_CLASSES_PER_IMAGE))
    return numbers, shares.shape[-1] * shares / ops.maximum(ops.sum(shares, -1, keepdims=True), 1.0)
