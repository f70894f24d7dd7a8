"""Reading and checking the arguments that several public functions share.

Photos as an argument of `adapt` or `fit`: their split, and their classes under a model's.
"""

import inspect
import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from comp_keras.core.class_names import checked_class_names, match_classes
from comp_keras.data.photos import Photos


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


def refuse_beside_photos(**arguments: Any) -> None:
    for name in (name for name, value in arguments.items() if value is not None):
        raise ValueError(f"Leave `{name}` out: photos bring their labels, and are read whole.")


def split_photos(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """Return `fit`'s training and validation data. Photos take `validation_split` away."""
    x, validation = arguments.get("x"), arguments.get("validation_data")
    share = arguments.pop("validation_split", 0) if isinstance(x, Photos) else 0
    if isinstance(x, Photos) and share and validation is None:
        end = math.floor(len(x) * (1 - share))
        if not 0 < end < len(x):
            raise ValueError(f"`validation_split={share}` leaves a part of the photos empty.")
        return x[:end], x[end:]
    return x, validation


def adopted_names(class_names: Sequence[str], photos: Photos) -> list[str]:
    """Return a model's class names, or the photos' if it has none yet."""
    unnamed = list(class_names) == checked_class_names(None, len(class_names))
    if not unnamed or set(class_names) <= set(photos.class_names):
        return list(class_names)
    if len(photos.class_names) != len(class_names):
        raise ValueError(
            f"The model has {len(class_names)} classes without names, but the photos have "
            f"{len(photos.class_names)}. Make it with `class_names=photos.class_names`."
        )
    return list(photos.class_names)


def matched_photos(photos: Photos, names: list[str], needs_all: bool = False) -> Photos:
    """Number the objects as a model does, and report those that it has no class for."""
    matched = photos.with_classes(names)
    missing = [name for name, count in matched.counts().items() if not count]
    if len(missing) == len(names) or (missing and needs_all):
        found = [name for name, count in photos.counts().items() if count]
        raise ValueError(
            f"{photos.source} has no box of the model's classes {missing}. Classes are matched by "
            f"name: make the model with `class_names` from {found}."
        )
    counts = zip(photos.counts().items(), match_classes(photos.class_names, names), strict=True)
    if others := {name: count for (name, count), number in counts if count and number < 0}:
        warnings.warn(
            f"Left out the boxes of classes that the model lacks: {others}.", stacklevel=4
        )
    return matched
