"""How much each position counts for the linear term and the votes."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from comp_keras.backbones.view import View
from comp_keras.compnet.base_layers import Addition, is_set
from comp_keras.core.aliases import Tensor
from comp_keras.core.tensors import shrink_mask, unit_length
from comp_keras.data.resizing import MARGIN

# Saved models depend on these two.
_LEAST_WEIGHT = 0.05  # Added to each position's weight, so a wholly hidden image has a mean too.
_LEAST_VARIANCE = 1e-8  # Added before a square root, to keep its gradient finite.
# Both are below 1, so that some weight is always left.
MARGIN_DISCOUNT, NEIGHBOUR_DISCOUNT = 0.95, 0.99
_IN_MARGIN = 1 - np.pad(np.ones((12, 12), "float32"), round(12 * MARGIN))[None]  # Of a box's crop.


class Pooling(Addition):
    """Weighs positions by their visibility, and discounts those that show other things.

    Those are the margin around a box, and the cells that show a neighbour in a photo.
    """

    def __init__(self) -> None:
        super().__init__(name="pooling")
        self.margin_discount = self.add_table("margin_discount")
        self.neighbour_discount = self.add_table("neighbour_discount")
        self.built = True

    @property
    def switch(self) -> int:
        return is_set(self.neighbour_discount)

    def frame(self, view: View) -> Tensor:
        """Return the (1, h, w) weights that the positions of any image start from."""
        return 1 - self.margin_discount * ops.convert_to_tensor(view.cut(_IN_MARGIN))

    def weights_of(self, occlusion: Tensor, view: View, lost: Tensor = None) -> Tensor:
        """Map a (B, h, w) occlusion map to weights on the same grid.

        `lost` is (B, h, w) on any grid, the fraction of each cell that shows a neighbour.
        """
        grid = occlusion[..., None]
        weights = visibility(grid) * shrink_mask(self.frame(view), grid)
        if lost is not None:
            weights *= 1 - self.neighbour_discount * shrink_mask(view.cut(lost), grid)
        return weights[..., 0]


def visibility(occlusion: Tensor) -> Tensor:
    return ops.stop_gradient(ops.sigmoid(-occlusion)) + _LEAST_WEIGHT


def mean_and_deviation(features: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return those two (B, D) moments of the unit features, under (B, h, w) weights."""
    weights = (weights / ops.sum(weights, axis=(1, 2), keepdims=True))[..., None]
    units = unit_length(ops.cast(features, "float32"))
    mean = ops.sum(weights * units, axis=(1, 2))
    variance = ops.sum(weights * ops.square(units - mean[:, None, None]), axis=(1, 2))
    return mean, ops.sqrt(variance + _LEAST_VARIANCE)


def moments(features: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """Return (B, 2 x depths): the mean of each layer that has weights, and then the deviations."""
    means, deviations = zip(*map(mean_and_deviation, features, weights), strict=True)
    return ops.concatenate([*means, *deviations], axis=-1)
