"""What the layers of the compositional head share."""

import numbers
from typing import Any

import keras
import numpy as np

from comp_keras.core.aliases import Shape, Size


class HeadLayer(keras.layers.Layer):
    """A layer that computes in float32 under any policy, since likelihoods overflow float16."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        # Models use these layers' methods inside their own `call`, where float16 may be in force.
        return super().add_weight(*args, **{"autocast": False, **kwargs})

    def add_setting(self, name: str, value: float) -> keras.Variable:
        """Keep a number among the weights, so that adapting can set it and checkpoints hold it."""
        initializer = keras.initializers.Constant(value)
        return self.add_weight(shape=(), initializer=initializer, trainable=False, name=name)

    def check_map(self, shape: Shape, what: str) -> None:
        if len(shape) != 4 or shape[-1] is None:
            raise ValueError(
                f"{type(self).__name__} expects {what} of shape (batch, height, width, channels) "
                f"with known channels, but got {tuple(shape)}."
            )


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
