"""Masking of feature maps, for Stone et al. (2017)."""

from typing import Any

import keras
from keras import ops

from comp_keras.core.aliases import Shape, Tensor
from comp_keras.layers.base import check_choice

SHRINKS = ("area", "any")


def shrink_mask(mask: Tensor, features: Tensor, shrink: str = "area") -> Tensor:
    """Bring a (B, H, W) mask to the (B, h, w, 1) grid of the features, in float32."""
    mask = ops.cast(mask, "float32")
    for axis in (2, 1):  # Each round shrinks the last axis, and swaps the two.
        shares = _overlaps(ops.shape(mask)[2], ops.shape(features)[axis])
        mask = ops.transpose(ops.matmul(mask, ops.transpose(shares)), (0, 2, 1))
    shrunk = mask[..., None]
    return ops.cast(shrunk > 0, "float32") if shrink == "any" else shrunk


def _overlaps(pixels: Any, cells: Any) -> Tensor:
    """Return the (cells, pixels) share that each pixel has in each cell.

    Edges are whole numbers here, so that no rounding makes a cell touch its neighbour's pixel.
    """
    starts = ops.arange(cells, dtype="int32")[:, None] * pixels
    edges = ops.arange(pixels, dtype="int32")[None, :] * cells
    shared = ops.minimum(starts + pixels, edges + cells) - ops.maximum(starts, edges)
    return ops.relu(ops.cast(shared, "float32")) / ops.cast(pixels, "float32")


@keras.saving.register_keras_serializable("comp_keras")
class MaskReapply(keras.layers.Layer):
    """Multiplies features by a mask that is shrunk to their size.

    Takes features (B, h, w, D) and a mask (B, H, W), as two arguments or as one list.
    Returns (B, h, w, D).

    Args:
        shrink: `"area"` averages the mask over each cell. `"any"` is 1 wherever a cell touches it.

    >>> mask = ops.convert_to_tensor([[[1.0, 1.0], [1.0, 0.0]]])
    >>> float(MaskReapply()(ops.ones((1, 1, 1, 1)), mask)[0, 0, 0, 0])
    0.75
    >>> float(MaskReapply("any")(ops.ones((1, 1, 1, 1)), mask)[0, 0, 0, 0])
    1.0
    """

    def __init__(self, shrink: str = "area", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shrink = check_choice("shrink", shrink, SHRINKS)
        self.supports_masking = True  # `mask` is also the name of Keras's sequence masks.

    def call(self, features: Tensor, mask: Tensor = None) -> Tensor:
        features, mask = _unpack(features, mask)
        return features * ops.cast(shrink_mask(mask, features, self.shrink), features.dtype)

    def compute_output_spec(self, features: Tensor, mask: Tensor = None) -> Tensor:
        features, _ = _unpack(features, mask)
        return keras.KerasTensor(features.shape, self.compute_dtype)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> None:
        return None

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "shrink": self.shrink}


def _unpack(features: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(features, list | tuple):
        features, mask = features
    mask_shape: Shape = () if mask is None else tuple(mask.shape)
    if len(features.shape) != 4 or len(mask_shape) != 3:
        raise ValueError(
            "MaskReapply expects features (batch, h, w, channels) and a mask (batch, H, W), but "
            f"got {tuple(features.shape)} and {mask_shape or 'no mask'}."
        )
    return features, mask
