"""The step from a map of patches to a vision transformer's tokens."""

import keras
from keras import ops

from comp_keras.core.aliases import Shape, Tensor


@keras.saving.register_keras_serializable("comp_keras")
class TokenEmbedding(keras.layers.Layer):
    """Maps patches (B, h, w, D) to (B, 1 + h x w, D): a class token first, and positions added.

    The weight `table` holds the class token with its position, then the patches' positions.

    >>> TokenEmbedding()(ops.ones((4, 2, 3, 8))).shape
    TensorShape([4, 7, 8])
    """

    def build(self, input_shape: Shape) -> None:
        self.table = self.add_weight(self.compute_output_shape(input_shape)[1:], name="table")

    def call(self, patches: Tensor) -> Tensor:
        count, depth = self.table.shape
        tokens = ops.reshape(patches, (-1, count - 1, depth))
        return ops.pad(tokens, ((0, 0), (1, 0), (0, 0))) + self.table

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, height, width, depth = input_shape
        return (batch, 1 + height * width, depth)
