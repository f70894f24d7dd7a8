"""Reading and checking the arguments that several public functions share."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from comp_keras.core.aliases import Shape, Size
from comp_keras.core.labels import printable
from comp_keras.core.photos import Photos
from comp_keras.layers.base import as_size


def fit_arguments(model: keras.Model, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return the arguments of a call to Keras's `fit` by name."""
    arguments = inspect.signature(keras.Model.fit).bind(model, *args, **kwargs).arguments
    return {name: value for name, value in arguments.items() if name != "self"}


def callbacks_of(arguments: dict[str, Any]) -> list[keras.callbacks.Callback]:
    callbacks = arguments.get("callbacks")
    return keras.tree.flatten(getattr(callbacks, "callbacks", callbacks) or [])


def check_is_data(x: Any) -> None:
    """Refuse a path, or one of the package's readers, where images or batches are needed."""
    if isinstance(x, str | os.PathLike):
        raise TypeError(
            f"Expected images, but got the path {os.fspath(x)!r}. Read it with `comp_keras.data`: "
            "`read_image(file)[None]`, or `ImageFolder(folder).dataset(image_size)`."
        )
    if isinstance(x, Photos):
        raise TypeError(
            "Expected images or batches, but got photos with boxes. Pass each photo's `read()` and "
            "`boxes` to `explain_photo`."
        )
    if callable(getattr(x, "dataset", None)):
        raise TypeError(
            f"Expected images or batches. Pass this {type(x).__name__}'s `.dataset(...)`."
        )


def stacked(x: Any) -> Any:
    """Turn a list of images into an array. Keras would take each for an input of its own."""
    if isinstance(x, dict):
        return {key: stacked(value) for key, value in x.items()}
    if not isinstance(x, list | tuple):
        return x
    if len(x) == 1 and np.ndim(x[0]) == 4:  # As Keras takes a list of one input.
        return x[0]
    if len(shapes := {np.shape(row) for row in x}) > 1:
        raise ValueError(
            f"The list holds arrays of several shapes, such as {sorted(shapes)[:2]}. Resize or pad "
            "them to one."
        )
    return np.asarray(x)


def checked_class_names(class_names: Sequence[str] | None, num_classes: int) -> list[str]:
    """Return one name per class. Without names, classes are called by their number."""
    if class_names is None:
        return [str(index) for index in range(num_classes)]
    if isinstance(class_names, str) or len(class_names) != num_classes:
        raise ValueError(
            f"`class_names` must list {num_classes} names, one per class, but got {class_names!r}."
        )
    return [printable(str(name)) for name in class_names]


def checked_size(image_size: Any, shape: Shape) -> Size | None:
    """Return `image_size` as (height, width), or else the fixed size in a model's input shape."""
    if image_size is None:
        return None if None in shape[:2] else (shape[0], shape[1])
    height, width = as_size(image_size)
    if shape[0] not in (None, height) or shape[1] not in (None, width):
        raise ValueError(
            f"`image_size` is {(height, width)}, but the model takes only {tuple(shape[:2])}. "
            "Leave it out, or build the model for that size."
        )
    return height, width
