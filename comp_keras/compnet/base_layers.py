"""The base classes of a CompositionalNet's layers."""

from typing import Any

import keras
import tensorflow as tf
from keras import ops

from comp_keras.core.aliases import Array, Shape


class Float32Layer(keras.layers.Layer):
    """A layer that computes in float32 under any policy, because likelihoods overflow float16."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        # A model reads some weights in its own `call`, where Keras would cast them to float16.
        return super().add_weight(*args, **{"autocast": False, **kwargs})

    def add_setting(self, name: str, value: float) -> keras.Variable:
        """Keep a number among the weights, so that `adapt` can set it and checkpoints hold it."""
        initializer = keras.initializers.Constant(value)
        return self.add_weight(shape=(), initializer=initializer, trainable=False, name=name)

    def check_map(self, shape: Shape, what: str) -> None:
        if len(shape) != 4 or shape[-1] is None:
            raise ValueError(
                f"{type(self).__name__} expects {what} of shape (batch, height, width, channels) "
                f"with known channels, but got {tuple(shape)}."
            )


class Addition(Float32Layer):
    """A layer that we add to the paper's heads. `adapt` sets its weights, and `fit` leaves them.

    While its weights are zero it does nothing. The model saves them by their names, so those are
    part of the saved format, and their order is not.
    """

    def add_table(self, name: str, shape: Shape = ()) -> keras.Variable:
        """Add a weight that starts at zero and is not trainable."""
        return self.add_weight(shape, "zeros", trainable=False, name=name)

    @property
    def switch(self) -> int:
        """The value of the one weight that decides which operations a traced graph holds."""
        return 0

    def switch_off(self) -> None:
        for weight in self.weights:
            weight.assign(ops.zeros_like(weight))

    def save_own_variables(self, store: Any) -> None:
        """The model does this."""

    def load_own_variables(self, store: Any) -> None:
        """The model does this."""


def value_now(weight: keras.Variable) -> Array:
    """Read a weight, even while a graph is being traced."""
    with tf.init_scope():
        return weight.numpy()


def is_set(weight: keras.Variable) -> bool:
    """Tell whether a weight has any value but zero."""
    return bool(value_now(weight).any())
