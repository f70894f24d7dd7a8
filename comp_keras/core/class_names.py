"""Class names: checking them, and matching those of some data to those of a model."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from comp_keras.core.aliases import Array, Tensor


def match_classes(names: Sequence[str], known: Sequence[str]) -> Array:
    """Return the position of each of `names` among the `known` names, or -1 if it is not there.

    Letter case may differ, as between KITTI's `Car` and VOC's `car`. If either list has two names
    that differ only in case, those must match exactly.

    >>> match_classes(["Car", "tram"], ["bus", "car"]).tolist()
    [1, -1]
    """
    names, known = list(map(str, names)), list(map(str, known))
    exact = {canonical_name(name): number for number, name in enumerate(known)}
    ours, theirs = (Counter(map(folded_name, group)) for group in (names, known))
    loose = {
        key: number
        for number, key in enumerate(map(folded_name, known))
        if ours[key] == theirs[key] == 1
    }
    numbers = [exact.get(canonical_name(name), loose.get(folded_name(name), -1)) for name in names]
    return np.array(numbers, "int32")


def join_classes(first: Sequence[str], second: Sequence[str]) -> tuple[list[str], Array]:
    """Return the first names and then the new ones, and where each of the second is among them.

    >>> names, numbers = join_classes(["bus", "car"], ["Car", "tram"])
    >>> names, numbers.tolist()
    (['bus', 'car', 'tram'], [1, 2])
    """
    numbers = match_classes(second, first)
    new = np.flatnonzero(numbers < 0)
    numbers[new] = len(first) + np.arange(len(new))
    return [*first, *(second[row] for row in new.tolist())], numbers


def renumbering(data_names: Sequence[str], model_names: Sequence[str]) -> Array | None:
    """Return the model's number for each class of some numbered data, or None to keep the numbers.

    If the names do not match but do not contradict the numbers either, the numbers are kept. A
    warning says so, unless one side simply has no names.
    """
    data, model = ([canonical_name(str(name)) for name in n] for n in (data_names, model_names))
    if data == model:
        return None
    numbers = match_classes(data, model)
    if (numbers >= 0).all():
        return numbers
    if ((numbers >= 0) & (numbers != np.arange(len(data)))).any():
        unknown = sorted(name for name, number in zip(data, numbers, strict=True) if number < 0)
        raise ValueError(
            f"The data has the classes {unknown}, which are not among the model's {model}. Rename "
            "them, or leave them out."
        )
    unnamed = any(names == checked_class_names(None, len(names)) for names in (data, model))
    if not unnamed or len(data) != len(model):
        warnings.warn(
            f"The data's classes {data} cannot be matched by name to the model's {model}, so they "
            "are taken by number. Give both the same `class_names`.",
            stacklevel=2,
        )
    return None


def renumber_dataset(data: Any, model_names: Sequence[str]) -> Any:
    """Renumber the labels of a dataset that has `class_names`. Other data passes unchanged."""
    names = getattr(data, "class_names", None) if isinstance(data, tf.data.Dataset) else None
    has_labels = names is not None and isinstance(data.element_spec, tuple)
    if not has_labels or (numbers := renumbering(names or (), model_names)) is None:
        return data

    def renumbered(labels: Tensor) -> Tensor:
        table = tf.constant([-1, *numbers])  # The padding label -1 stays -1.
        return tf.cast(tf.gather(table, tf.cast(labels, "int32") + 1), labels.dtype)

    def renumber(x: Any, y: Tensor, *weights: Tensor) -> Any:
        if isinstance(x, dict) and "object_labels" in x:
            x = {**x, "object_labels": renumbered(x["object_labels"])}
        if len(y.shape) == 2 and y.shape[1] == len(numbers):
            return x, y @ tf.one_hot(numbers, len(model_names), dtype=y.dtype), *weights
        return x, renumbered(y), *weights

    return with_class_names(data.map(renumber), model_names)


def with_class_names(
    dataset: tf.data.Dataset, class_names: Sequence[str] | None
) -> tf.data.Dataset:
    """Set a dataset's `class_names`, as Keras's `image_dataset_from_directory` does."""
    if class_names is not None:
        dataset.class_names = list(class_names)
    return dataset


def checked_class_names(class_names: Sequence[str] | None, num_classes: int) -> list[str]:
    """Return one name per class. Without names, each class is named by its number."""
    if class_names is None:
        return [str(index) for index in range(num_classes)]
    if isinstance(class_names, str) or len(class_names) != num_classes:
        raise ValueError(
            f"`class_names` must list {num_classes} names, one per class, but got {class_names!r}."
        )
    return [printable(str(name)) for name in class_names]


def printable(name: str) -> str:
    """Spell out the bytes of a file name that are not UTF-8, so that it can be saved and shown."""
    return name.encode("utf-8", "backslashreplace").decode().replace("\\udc", "\\x")


def canonical_name(name: str) -> str:
    """Join each accent with its letter. macOS writes them apart, and other systems do not."""
    return unicodedata.normalize("NFC", printable(name))


def folded_name(name: str) -> str:
    """Return a name without letter case, wide letters and special spaces, for comparisons."""
    return unicodedata.normalize("NFKC", printable(name)).casefold()
