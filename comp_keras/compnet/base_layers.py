"""The base classes of a CompositionalNet's layers, and their place in saved files."""

from typing import Any, ClassVar

import keras
import tensorflow as tf
from keras import ops

from comp_keras.core.aliases import Shape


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


class OptionalLayer(Float32Layer):
    """A layer that we add to the paper's heads. `adapt` sets its weights, and `fit` leaves them.

    While its weights are zero it does nothing. A weights file from a model without the layer
    therefore loads, and gives that model's answers.

    A subclass states two facts of the saved format, which must never change:
    `saved_as` is the name of its group of weights, and `since_format` is the first format version
    that has the group.
    """

    saved_as: ClassVar[str]
    since_format: ClassVar[int]

    def __init_subclass__(cls, saved_as: str, since_format: int) -> None:
        super().__init_subclass__()
        cls.saved_as, cls.since_format = saved_as, since_format
        cls.__name__ = saved_as  # Keras names a group after the class, so this pins the name.

    def __init__(self) -> None:
        super().__init__(name=self.saved_as)
        self.required_in_file = False  # True while a `.keras` file that must have it is loading.

    def add_table(self, name: str, shape: Shape = ()) -> keras.Variable:
        """Add a weight that starts at zero and is not trainable."""
        return self.add_weight(shape, "zeros", trainable=False, name=name)

    def load_own_variables(self, store: Any) -> None:
        if len(store.keys()):
            super().load_own_variables(store)
        elif self.required_in_file:
            raise ValueError(
                f"The file lacks the weights of `{self.saved_as}`, which its format version has. "
                "It is damaged: restore it from a copy, or train the model again."
            )
        else:
            self.switch_off()
        self.required_in_file = False

    def switch_off(self) -> None:
        for weight in self.weights:
            weight.assign(ops.zeros_like(weight))


def is_set(flag: keras.Variable) -> bool:
    """Read a weight of 0 or 1 now, even while a graph is being traced."""
    with tf.init_scope():
        return bool(flag.numpy())
