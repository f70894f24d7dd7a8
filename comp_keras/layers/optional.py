"""The base of layers that a saved file may lack."""

from typing import Any

import keras
from keras import ops

from comp_keras.core.aliases import Shape
from comp_keras.layers.base import HeadLayer


class OptionalLayer(HeadLayer):
    """A layer that `adapt` sets and `fit` leaves alone. While its weights are zero it does nothing.

    So a weights file from a model without the layer loads, and answers as that model did.
    """

    def add_table(self, name: str, shape: Shape = ()) -> keras.Variable:
        return self.add_weight(shape, "zeros", trainable=False, name=name)

    def load_own_variables(self, store: Any) -> None:
        if len(store.keys()):
            super().load_own_variables(store)
            return
        for weight in self.weights:
            weight.assign(ops.zeros_like(weight))
