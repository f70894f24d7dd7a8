"""Checks of arguments. Each returns a plain value, or raises an error that names the argument."""

import numbers
from typing import Any

import keras
import numpy as np

from comp_keras.core.aliases import Shape, Size


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be a whole number from {least} up, but got {value!r}.")
    return int(value)


def as_size(value: Any, name: str = "image_size") -> Size:
    """Return a side, or a pair of them, as (height, width)."""
    sides = [value] * 2 if np.ndim(value) == 0 else list(value)
    if len(sides) != 2:
        raise ValueError(f"`{name}` must be a side or (height, width), but got {value!r}.")
    return check_count(name, sides[0]), check_count(name, sides[1])


def check_between(name: str, value: Any, low: float, high: float, *, closed: bool = False) -> float:
    if isinstance(value, numbers.Real):
        number = float(value)
        if low < number < high or (closed and number in (low, high)):
            return number
    interval = f"[{low}, {high}]" if closed else f"({low}, {high})"
    raise ValueError(f"`{name}` must be a number in {interval}, but got {value!r}.")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {choices}, but got {value!r}.")
    return value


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


def check_tensorflow(what: str) -> None:
    """Refuse to go on under another backend of Keras."""
    if (backend := keras.config.backend()) != "tensorflow":
        raise ValueError(
            f"{what} needs Keras's TensorFlow backend, but the backend is {backend!r}. Set "
            "KERAS_BACKEND=tensorflow before importing Keras. `comp_keras.layers` works on all."
        )
