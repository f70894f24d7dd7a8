"""Integer, one-hot and multi-hot labels: checking them, and a loss and a metric for them all."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.core.aliases import Array, Shape, Tensor


def has_class_columns(labels: Tensor, num_outputs: int) -> bool:
    """Return whether labels are one-hot or multi-hot rows, as opposed to class numbers."""
    return len(labels.shape) == 2 and labels.shape[-1] == num_outputs


def class_numbers(labels: Array, num_outputs: int) -> Array:
    """Return an array of checked labels, in any of their forms, as (N,) class numbers."""
    numbers = labels.argmax(axis=1) if has_class_columns(labels, num_outputs) else labels
    return numbers.reshape(-1).astype(int)


def has_one_class(labels: Array, num_outputs: int) -> Array:
    """Return which labels name exactly one class. A row of zeros, or of several ones, does not."""
    if not has_class_columns(labels, num_outputs):
        return np.ones(len(labels), bool)
    return np.sum(labels == labels.max(axis=1, keepdims=True), axis=1) == 1


def label_columns(labels: Tensor, num_outputs: int) -> Tensor:
    """Return labels with one float32 column per output."""
    if has_class_columns(labels, num_outputs):
        return ops.cast(labels, "float32")
    _check_label_shape(labels.shape, num_outputs)
    if num_outputs == 1:
        return ops.cast(ops.reshape(labels, (-1, 1)), "float32")
    numbers = ops.cast(ops.reshape(labels, (-1,)), "int32")
    assert_in_range(numbers, 0, num_outputs, "Labels")
    return ops.one_hot(numbers, num_outputs, dtype="float32")


def single_class(columns: Tensor) -> Tensor:
    """Return the class that each (B, classes) label row names, or -1 for none or several."""
    largest = ops.max(columns, axis=-1, keepdims=True)
    is_single = ops.sum(ops.cast((columns == largest) & (columns > 0), "int32"), axis=-1) == 1
    return ops.where(is_single, ops.argmax(columns, axis=-1), -1)


def assert_in_range(numbers: Tensor, start: int, stop: int, what: str) -> None:
    """Stop a running graph at a number out of range. XLA drops this check."""
    inside = ops.all((numbers >= start) & (numbers < stop))
    found = ["but range from", ops.min(numbers), "to", ops.max(numbers)]
    tf.debugging.Assert(
        inside, [f"{what} must be class numbers from {start} to {stop - 1}", *found]
    )


def check_labels(
    labels: Any, num_outputs: int, what: str = "Label", *, binary: bool = True
) -> None:
    """Refuse labels that do not fit the classes. If `binary`, a single output stands for two."""
    labels = np.asarray(labels)
    if labels.dtype.kind not in "biuf":
        raise ValueError(
            f"{what} must be a class number or a one-hot row, but has dtype {labels.dtype}. "
            "Number the classes from 0, and pass their names as `class_names`."
        )
    if has_class_columns(labels, num_outputs):
        if not ((labels >= 0) & (labels <= 1)).all():
            raise ValueError(
                f"{what} rows must hold values from 0 to 1, but range from {labels.min()} to "
                f"{labels.max()}. Pass one-hot rows, or one class number per image."
            )
        return
    _check_label_shape(labels.shape, num_outputs)
    last = max(num_outputs - 1, int(binary))
    wrong = labels[(labels < 0) | (labels > last) | (labels % 1 != 0)]
    if wrong.size:
        raise ValueError(
            f"{what} {wrong[0]} is out of range: it must be a class number from 0 to {last}. "
            "Number the classes from 0, or raise `num_classes`."
        )


def _check_label_shape(shape: Shape, num_outputs: int) -> None:
    if len(shape) != 1 and tuple(shape[1:]) != (1,):
        raise ValueError(
            f"Labels must have shape (batch,) or (batch, {num_outputs}), but got {tuple(shape)}. "
            "Check that the labels and the model have the same number of classes."
        )


@keras.saving.register_keras_serializable("comp_keras")
class Crossentropy(keras.losses.Loss):
    """Softmax or sigmoid cross-entropy for integer, one-hot and multi-hot labels alike.

    Under softmax, an image with several classes gets the mean of their losses.
    """

    def __init__(self, from_logits: bool = False, sigmoid: bool = False, **kwargs: Any) -> None:
        super().__init__(**{"name": "crossentropy", **kwargs})
        self.from_logits = from_logits
        self.sigmoid = sigmoid

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        columns = label_columns(y_true, y_pred.shape[-1])
        if self.sigmoid:
            return ops.mean(ops.binary_crossentropy(columns, y_pred, self.from_logits), axis=-1)
        # TensorFlow's gradient is right only for rows that sum to 1. Others make training diverge.
        counts = ops.sum(columns, axis=-1)
        targets = ops.divide_no_nan(columns, counts[:, None])
        return ops.minimum(counts, 1) * ops.categorical_crossentropy(
            targets, y_pred, self.from_logits
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "from_logits": self.from_logits, "sigmoid": self.sigmoid}


@keras.saving.register_keras_serializable("comp_keras")
class Accuracy(keras.metrics.Mean):
    """Accuracy for the labels and outputs that `Crossentropy` takes.

    Under softmax, an image counts as right if the likeliest class is one of its classes. Under
    sigmoid, each class is one yes-or-no decision.
    """

    def __init__(self, from_logits: bool = False, sigmoid: bool = False, **kwargs: Any) -> None:
        super().__init__(**{"name": "accuracy", **kwargs})
        self.from_logits = from_logits
        self.sigmoid = sigmoid

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Any:
        columns = label_columns(y_true, y_pred.shape[-1])
        if self.sigmoid:
            right = (y_pred > (0 if self.from_logits else 0.5)) == (columns > 0.5)
        else:
            chosen = ops.take_along_axis(columns, ops.argmax(y_pred, axis=-1)[:, None], axis=-1)
            right = (chosen > 0) & (chosen == ops.max(columns, axis=-1, keepdims=True))
        return super().update_state(ops.mean(ops.cast(right, "float32"), axis=-1), sample_weight)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "from_logits": self.from_logits, "sigmoid": self.sigmoid}
