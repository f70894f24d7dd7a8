"""The likelihood of each feature vector under each vMF kernel."""

import math
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from comp_keras.core.aliases import Shape, Tensor
from comp_keras.layers.base import HeadLayer, check_between, check_count
from comp_keras.layers.numerics import LOG_FLOOR, Likelihoods, by_position, safe_shift, unit_length


@keras.saving.register_keras_serializable("comp_keras")
class VMFActivation(HeadLayer):
    """Maps features (B, h, w, D) to log L = concentration x cosine, (B, h, w, K).

    Where the cosine is not positive L is zero, and the output is a large negative floor.

    Args:
        num_kernels: K.
        concentration: Kappa.
        centered: Whether to subtract the weight `center` from the unit features and normalise
            them again, which spreads features that sit in a narrow cone.

    >>> VMFActivation(8)(ops.ones((2, 5, 5, 16))).shape
    TensorShape([2, 5, 5, 8])
    """

    def __init__(
        self,
        num_kernels: int = 512,
        concentration: float = 30.0,
        *,
        centered: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_kernels = check_count("num_kernels", num_kernels)
        self.centered = centered
        self.initial_concentration = check_between("concentration", concentration, 0, math.inf)

    def build(self, input_shape: Shape) -> None:
        self.check_map(input_shape, "features")
        depth = input_shape[-1]
        self.input_spec = keras.InputSpec(ndim=4, axes={-1: depth})
        self.kernels = self.add_weight((self.num_kernels, depth), "random_normal", name="kernels")
        self.concentration = self.add_setting("concentration", self.initial_concentration)
        if self.centered:
            self.center = self.add_weight((depth,), "zeros", trainable=False, name="center")

    def call(self, features: Tensor) -> Tensor:
        exponents = self._exponents(features)
        return ops.where(exponents > 0, exponents, LOG_FLOOR)

    def likelihoods(self, features: Tensor) -> tuple[Likelihoods, Tensor]:
        """Return L, and each position's cosine to its nearest kernel."""
        exponents, shift = self._exponents(by_position(features)), safe_shift(self.concentration)
        # A steep slope from zero down makes the cut there, in place and with a plain gradient.
        scaled = ops.exp(tf.nn.leaky_relu(exponents - 1e-20, 1e30) - shift)
        nearest = ops.transpose(ops.max(exponents, axis=-1), (2, 0, 1)) / self.concentration
        return Likelihoods(scaled, shift), nearest

    def _exponents(self, features: Tensor) -> Tensor:
        directions = unit_length(ops.cast(features, "float32"))
        if self.centered:
            directions = unit_length(directions - self.center)
        kernels = ops.transpose(self.concentration * unit_length(self.kernels))
        rows = ops.matmul(ops.reshape(directions, (-1, kernels.shape[0])), kernels)
        return ops.reshape(rows, (*ops.shape(features)[:-1], self.num_kernels))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.num_kernels)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_kernels": self.num_kernels,
            "concentration": self.initial_concentration,
            "centered": self.centered,
        }
