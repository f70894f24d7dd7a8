"""The base of the layers that we add to the paper's heads, and their place in saved files."""

from typing import Any, ClassVar

import keras
from keras import ops

from comp_keras.compnet.head import HeadLayer
from comp_keras.core.aliases import Shape


class OptionalLayer(HeadLayer):
    """A layer whose weights `adapt` sets and `fit` leaves alone. With zero weights it does nothing.

    A weights file from a model without the layer therefore loads, and gives that model's answers.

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
            for weight in self.weights:
                weight.assign(ops.zeros_like(weight))
        self.required_in_file = False
