"""The layers of a CompositionalNet whose weights `adapt` sets."""

from typing import NamedTuple

import keras
import numpy as np

from comp_keras.compnet.amodal.segmentation_head import SegmentationHead
from comp_keras.compnet.auto.calibration import Calibrator
from comp_keras.compnet.auto.linear_term import LinearTerm
from comp_keras.compnet.auto.thin_filter import TILE, ThinFilter
from comp_keras.compnet.base_layers import OptionalLayer
from comp_keras.compnet.head import CompositionalHead
from comp_keras.compnet.recipe import Recipe
from comp_keras.core.aliases import Size

SMALLEST_FILTERED_SIDE = 96  # Below it, a slat is no wider than a pixel or two.
_LARGEST_FILTER_SIDE = 224


class Sublayers(NamedTuple):
    """One built head per tapped layer, and whichever other layers the recipe asks for."""

    heads: list[CompositionalHead]
    thin_filter: ThinFilter | None = None
    linear_term: LinearTerm | None = None
    gauges: Calibrator | None = None
    outliner: SegmentationHead | None = None

    @property
    def optional(self) -> list[OptionalLayer]:
        return [layer for layer in self[1:] if layer is not None]

    @property
    def layers(self) -> list[keras.Layer]:
        return [*self.heads, *self.optional]

    @property
    def finest_first(self) -> list[int]:
        """Number the heads by their positions, most first. The first one's map is shown."""
        positions = np.array([np.prod(head.mixture.grid) for head in self.heads])
        return np.argsort(-positions, kind="stable").tolist()


def make_parts(
    heads: list[CompositionalHead], recipe: Recipe, size: Size, channels: int
) -> Sublayers:
    """Give built heads the recipe's other layers, for images of that size."""
    depth = sum(head.vmf.kernels.shape[-1] for head in heads)
    parts = Sublayers(heads, outliner=SegmentationHead(heads[0].mixture.num_classes, depth))
    if recipe.thin_occluder_steps and min(size) >= SMALLEST_FILTERED_SIDE:
        side = min(_LARGEST_FILTER_SIDE, max(size) // TILE * TILE)
        parts = parts._replace(thin_filter=ThinFilter(channels, side))
    if recipe.calibrated:
        coarsest = heads[parts.finest_first[-1]]
        sizes = coarsest.mixture.num_classes, coarsest.vmf.kernels.shape[-1]
        linear_term = LinearTerm(*sizes) if recipe.linear_term else None
        parts = parts._replace(linear_term=linear_term, gauges=Calibrator(*sizes))
    return parts


def blank_head(head: CompositionalHead, grid: Size, depth: int) -> CompositionalHead:
    """Return a built, trainable head with another's settings."""
    blank = CompositionalHead.from_config({**head.get_config(), "trainable": True})
    blank.build((None, *grid, depth))
    return blank


def copy_head(head: CompositionalHead) -> CompositionalHead:
    copy = blank_head(head, head.mixture.grid, head.vmf.kernels.shape[-1])
    copy.set_weights(head.get_weights())
    return copy
