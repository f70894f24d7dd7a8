"""Turning a transformer's tokens into a feature map."""

from typing import Any

import keras
from keras import ops

from comp_keras.core.aliases import Shape, Tensor


@keras.saving.register_keras_serializable("comp_keras")
class TokensToMap(keras.layers.Layer):
    """Lays the patch tokens of (B, tokens, D) out as (B, height, width, D), and drops the others.

    Args:
        height: Rows of patches.
        width: Patches per row.
        first: The number of the first patch token, after any class tokens and registers.

    >>> TokensToMap(2, 3, first=1)(ops.ones((4, 7, 8))).shape
    TensorShape([4, 2, 3, 8])
    """

    def __init__(self, height: int, width: int, first: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.height, self.width, self.first = height, width, first

    def call(self, tokens: Tensor) -> Tensor:
        patches = tokens[:, self.first : self.first + self.height * self.width]
        return ops.reshape(patches, (-1, self.height, self.width, tokens.shape[-1]))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.height, self.width, input_shape[-1])

    def get_config(self) -> dict[str, Any]:
        own = {"height": self.height, "width": self.width, "first": self.first}
        return {**super().get_config(), **own}
