"""The likelihood of each position under each class's spatial mixtures."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.core.aliases import Array, Shape, Tensor
from comp_keras.layers.base import HeadLayer, check_between, check_count
from comp_keras.layers.numerics import Likelihoods, fit_to_grid
from comp_keras.layers.packing import Packed, pack

MAX_COEFFICIENTS = 2**30  # 4 GiB of float32; training needs several times that.
_BELOW_ZERO = -1e-37  # Counts as 0 in any sum.


@keras.saving.register_keras_serializable("comp_keras")
class MixtureLikelihood(HeadLayer):
    """Maps log L (B, h, w, K) to log((1 - prior) x sum_k alpha L), (B, h, w, classes, mixtures).

    The weight `mixtures` holds alpha as the matrix products read it: (height, width, classes,
    mixtures, K), from 0 to 1. `set_mixtures` and training keep it so, and a call never rewrites it.
    For a feature map of another size it is centre-cropped or zero-padded, and padded positions
    count as occluded.

    Args:
        num_classes: Number of classes.
        num_mixtures: Viewpoints per class.
        occlusion_prior: The prior probability that a position is occluded.
        grid_size: Height and width of alpha. Defaults to those of the first input.

    >>> MixtureLikelihood(3, 2)(ops.zeros((1, 5, 5, 8))).shape
    TensorShape([1, 5, 5, 3, 2])
    """

    def __init__(
        self,
        num_classes: int,
        num_mixtures: int = 4,
        occlusion_prior: float = 0.6,
        *,
        grid_size: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_classes = check_count("num_classes", num_classes)
        self.num_mixtures = check_count("num_mixtures", num_mixtures)
        self.initial_prior = check_between("occlusion_prior", occlusion_prior, 0, 1)
        self.grid_size = None if grid_size is None else tuple(grid_size)
        self.stand_in: Callable[[], Tensor] | None = None  # For the weight, while an export traces.

    def build(self, input_shape: Shape) -> None:
        self.check_map(input_shape, "log likelihoods")
        grid, count = self.grid_size or tuple(input_shape[1:3]), input_shape[-1]
        if None in grid:
            raise ValueError(f"The input {input_shape} has no fixed size, so pass `grid_size`.")
        self.input_spec = keras.InputSpec(ndim=4, axes={-1: count})
        shape = (*grid, self.num_classes, self.num_mixtures, count)
        check_head_size(shape)
        spread = keras.initializers.RandomUniform(0.5 / count, 1 / count)
        self.mixtures = self.add_weight(shape, spread, constraint=_Clip(), name="mixtures")
        self.occlusion_prior = self.add_setting("occlusion_prior", self.initial_prior)

    @property
    def grid(self) -> Shape:
        return tuple(self.mixtures.shape[:2])

    def set_mixtures(self, alpha: Array) -> None:
        """Take alpha as (classes, mixtures, height, width, K)."""
        self.mixtures.assign(np.clip(np.transpose(alpha, (2, 3, 0, 1, 4)), _BELOW_ZERO, 1))

    def call(self, log_likelihoods: Tensor) -> Tensor:
        return self.weigh(Likelihoods.from_logarithms(log_likelihoods))

    def weigh(self, likelihoods: Likelihoods, alpha: Tensor = None) -> Tensor:
        """As `call`. `alpha` stands in for the weight."""
        if alpha is None and self.stand_in:
            alpha = self.stand_in()
        elif alpha is None:
            alpha = _as_if_clipped(ops.convert_to_tensor(self.mixtures))
            alpha.set_shape(self.mixtures.shape)
        *_, classes, mixtures, count = alpha.shape
        alpha = ops.reshape(fit_to_grid(alpha, likelihoods.grid), (-1, classes * mixtures, count))
        flat = likelihoods.log_mixture(alpha, 1 - self.occlusion_prior)
        return ops.reshape(flat, (*ops.shape(flat)[:-1], classes, mixtures))

    def save_own_variables(self, store: Any) -> None:
        """Store alpha as codes where that loses nothing."""
        if not self.built or (packed := pack(self.mixtures.numpy())) is None:
            super().save_own_variables(store)
            return
        store["codes"], store["shape"] = packed.codes, np.array(packed.shape)
        store["prior"] = self.occlusion_prior.numpy()

    def load_own_variables(self, store: Any) -> None:
        if "codes" not in store.keys():  # noqa: SIM118
            super().load_own_variables(store)
            return
        used = Packed(np.asarray(store["codes"]), tuple(store["shape"])).array()
        unused = max(0, self.num_mixtures - used.shape[3])
        self.mixtures.assign(np.pad(used, [(0, 0), (0, 0), (0, 0), (0, unused), (0, 0)]))
        self.occlusion_prior.assign(store["prior"])

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.num_classes, self.num_mixtures)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_classes": self.num_classes,
            "num_mixtures": self.num_mixtures,
            "occlusion_prior": self.initial_prior,
            "grid_size": self.grid_size,
        }


def check_head_size(shape: Shape) -> None:
    """Refuse (height, width, classes, mixtures, kernels) that would exhaust the memory."""
    if math.prod(shape) > MAX_COEFFICIENTS:
        height, width, classes, mixtures, kernels = shape
        raise ValueError(
            f"The head would hold {classes} classes x {mixtures} mixtures x {height * width} "
            f"positions x {kernels} kernels, over the limit of {MAX_COEFFICIENTS:,} coefficients. "
            "Lower `num_mixtures`, `num_kernels` or `image_size`, or choose deeper `layers`."
        )


class _Clip(keras.constraints.Constraint):
    """Clips after each training step what the authors' code clips in each call."""

    def __call__(self, alpha: Tensor) -> Tensor:
        return ops.clip(alpha, _BELOW_ZERO, 1.0)


# Traced once: TensorFlow keeps every graph that holds a custom gradient for good.
@tf.function(input_signature=[tf.TensorSpec(None)])
@ops.custom_gradient
def _as_if_clipped(alpha: Tensor) -> Tensor:
    """Give no gradient to a coefficient that training has pushed below zero, as a clip would."""
    return alpha, lambda upstream: ops.where(alpha >= 0, upstream, 0.0)
