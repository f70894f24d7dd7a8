"""Matching the classes of data to those of a model, by name."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.labels import canonical_name


def renumbering(data_names: Sequence[str], model_names: Sequence[str]) -> Array | None:
    """Return the model's number for each class of the data, or None to keep the numbers.

    Numbers are kept where names cannot help, with a warning if they may be wrong.
    """
    data, model = ([canonical_name(str(name)) for name in n] for n in (data_names, model_names))
    if data == model:
        return None
    if set(data) <= set(model):
        return np.array([model.index(name) for name in data], "int32")
    if any(name in model and model.index(name) != place for place, name in enumerate(data)):
        raise ValueError(
            f"The data has the classes {sorted(set(data) - set(model))}, which are not among the "
            f"model's {model}. Rename them, or leave them out."
        )
    unnamed = any(names == list(map(str, range(len(names)))) for names in (data, model))
    if not unnamed or len(data) != len(model):
        warnings.warn(
            f"The data's classes {data} cannot be matched by name to the model's {model}, so they "
            "are taken by number. Give both the same `class_names`.",
            stacklevel=2,
        )
    return None


def named(dataset: tf.data.Dataset, class_names: Sequence[str] | None) -> tf.data.Dataset:
    """Note the class names on a dataset, as Keras's `image_dataset_from_directory` does."""
    if class_names is not None:
        dataset.class_names = list(class_names)
    return dataset


def by_name(data: Any, model_names: Sequence[str]) -> Any:
    """Renumber the labels of a dataset that has `class_names`. Other data passes as it is."""
    names = getattr(data, "class_names", None) if isinstance(data, tf.data.Dataset) else None
    has_labels = names is not None and isinstance(data.element_spec, tuple)
    if not has_labels or (numbers := renumbering(names or (), model_names)) is None:
        return data

    def renumbered(labels: Tensor) -> Tensor:  # -1 stays -1.
        table = tf.constant([-1, *numbers])
        return tf.cast(tf.gather(table, tf.cast(labels, "int32") + 1), labels.dtype)

    def renumber(x: Any, y: Tensor, *weights: Tensor) -> Any:
        if isinstance(x, dict) and "object_labels" in x:
            x = {**x, "object_labels": renumbered(x["object_labels"])}
        if len(y.shape) == 2 and y.shape[1] == len(numbers):
            return x, y @ tf.one_hot(numbers, len(model_names), dtype=y.dtype), *weights
        return x, renumbered(y), *weights

    return named(data.map(renumber), model_names)
