"""Separating an object from its surroundings, by what its own crop shows.

Each crop gets a ridge regression from its cells' features to "object or not". The margin is surely
not the object. The box is a guess, which each round improves. So whatever reaches into the box from
outside is found, even if it is of the object's own class.
"""

import numpy as np
import tensorflow as tf

from comp_keras.compnet.amodal.grid import (
    FINE,
    GRID,
    IN_BOX,
    MASK_SIDE,
    RADII,
    CellLayout,
    mask_of_cells,
    without_margin,
)
from comp_keras.core.aliases import Tensor

# The constants of this file were chosen with DINOv2-S on PASCAL VOC's training photos.

# The regression. A cell of the margin has the weight 1.
_RIDGE_PENALTY = 0.5
_BOX_WEIGHT = 0.2  # The weight of a cell in the box, whose target is only a guess.
_OVERLAP_WEIGHT = 0.05  # Multiplies that weight where another box covers the cell too.
_FIRST_RADIUS = 1.1  # The first guess is the ellipse that fits the box, scaled by this.
_ROUNDS = 4  # How often the regression is run on its own last result.
_CUT, _STEEPNESS = 0.55, 8.0  # The sigmoid that turns scores into the next guess.

# The mask.
_CLASS_IN_GUESS, _CLASS_IN_MASK = 0.5, 0.25  # The weight of the class's scores in each of the two.
_MASK_CUT, _MASK_STEEPNESS = 0.45, 6.0  # The sigmoid that turns scores into the mask.
_SNAP_ROUNDS = 14  # How often a point of the mask is averaged with neighbours of its colour.
_SNAP_SOFTNESS = 0.1  # Colours count as alike within this fraction of their local spread.
_SNAP_OFFSETS = [(y * d, x * d) for d in (1, 3) for y in (-1, 0, 1) for x in (-1, 0, 1) if x or y]

# The ownership scores: the sharpness of the kernel density, and the weights of the two corrections.
_DENSITY_SHARPNESS, _DENSITY_WEIGHT, _SIMILARITY_WEIGHT = 8.0, 0.1, 0.8

# The pooling: the least weight of a cell in the box, and the factor for a cell in another box too.
_LEAST_POOLING_WEIGHT, _OVERLAP_POOLING_WEIGHT = 0.02, 0.3

_BOX_INDICES = np.flatnonzero(IN_BOX)


class ForegroundSegmenter:
    """Runs the regression for a batch of crops. `scores` and `foreground` are both (B, cells).

    `foreground` is the probability that a cell shows the object, whatever its class.

    Args:
        cells: (B, cells, D) unit features.
        layout: The layout of the same crops.
    """

    def __init__(self, cells: Tensor, layout: CellLayout) -> None:
        self.layout = layout
        self._gram = tf.matmul(cells, cells, transpose_b=True) + 1
        in_box = IN_BOX * _BOX_WEIGHT * (1 - (1 - _OVERLAP_WEIGHT) * layout.in_other_box)
        weights = 1 - IN_BOX + in_box
        penalties = tf.linalg.diag(_RIDGE_PENALTY / (weights * layout.in_photo + 1e-4))
        self._factor = tf.linalg.cholesky(self._gram + penalties)
        guess = tf.zeros_like(layout.in_photo) + IN_BOX * (RADII < _FIRST_RADIUS)
        for _ in range(_ROUNDS):
            self.scores = self._regress(guess)
            guess = _as_guess(self.scores)
        self.foreground = guess

    def mask(self, crops: Tensor, class_scores: Tensor = None) -> Tensor:
        """Return the (B, side, side) probabilities that a point of the box shows the object.

        Args:
            crops: The crops' pixels, whose edges the mask follows.
            class_scores: (B, cells), how much each cell looks like the object's class.
        """
        scores = self.scores
        if class_scores is not None:
            known = self._rescaled(class_scores)
            scores = self._regress(_as_guess(_mixed(scores, known, _CLASS_IN_GUESS)))
            scores = _mixed(scores, known, _CLASS_IN_MASK)
        logits = mask_of_cells(_MASK_STEEPNESS * (scores - _MASK_CUT))
        return snap_to_edges(tf.sigmoid(logits), crops)

    def ownership(self) -> Tensor:
        """Return (B, cells) scores that decide which object owns a cell where two boxes overlap.

        They start from the foreground score. Two terms are subtracted: the cell's highest
        similarity to any cell outside the box, and a kernel density that mostly measures how close
        the cell is to the area that no other box overlaps.
        """
        cosines, margin = self._gram - 1, (1 - IN_BOX) * self.layout.in_photo
        kernel = tf.exp(_DENSITY_SHARPNESS * (cosines - 1)) * (1 - tf.eye(GRID * GRID))

        def log_density(weights: Tensor) -> Tensor:
            total = tf.reduce_sum(weights, axis=1, keepdims=True) + 1
            return tf.math.log(tf.linalg.matvec(kernel, weights) / total + 1e-4)

        undisputed = self.foreground * (1 - self.layout.in_other_box)
        density = log_density(undisputed) - log_density(margin)
        similarity = tf.reduce_max(cosines * margin[:, None], axis=-1)
        return self.scores - _DENSITY_WEIGHT * density - _SIMILARITY_WEIGHT * similarity

    def pooling_weights(self) -> Tensor:
        """Return (B, cells): how much each cell counts in its object's mean feature."""
        certainty = 1 - (1 - _OVERLAP_POOLING_WEIGHT) * self.layout.in_other_box
        return self.foreground * certainty + _LEAST_POOLING_WEIGHT * IN_BOX

    def _regress(self, guess: Tensor) -> Tensor:
        weights = tf.linalg.cholesky_solve(self._factor, 2 * guess[..., None] - 1)
        return self._rescaled(tf.matmul(self._gram, weights)[..., 0])

    def _rescaled(self, scores: Tensor) -> Tensor:
        """Rescale scores, so that the margin's mean is 0 and the box's 85th percentile is 1."""
        ranked = tf.sort(tf.gather(scores, _BOX_INDICES, axis=1), axis=1)
        low, high = (ranked[:, int(rank * len(_BOX_INDICES)), None] for rank in (0.1, 0.85))
        margin = (1 - IN_BOX) * self.layout.in_photo * (1 - self.layout.in_other_box)
        total, count = (tf.reduce_sum(x, axis=1, keepdims=True) for x in (margin * scores, margin))
        # A box that fills its photo has no margin, so its own low value counts as three cells.
        low = (total + 3 * low) / (count + 3)
        return (scores - low) / tf.maximum(high - low, 1e-3)


def snap_to_edges(masks: Tensor, crops: Tensor) -> Tensor:
    """Move the borders of (B, side, side) masks to the edges in their crops.

    Each point is averaged repeatedly with neighbours of its own colour. This is the pixel-adaptive
    refinement of Araslanov and Roth (2020).
    """
    colours = without_margin(tf.image.resize(crops, (FINE * GRID,) * 2, antialias=True))
    around = tf.stack(_shifted(colours))
    spread = _SNAP_SOFTNESS * tf.math.reduce_std(around, axis=0) + 1e-3
    weights = tf.exp(-tf.reduce_mean(tf.abs(around - colours) / spread, axis=-1, keepdims=True))
    weights = tf.unstack((weights + 1e-30) / tf.reduce_sum(weights + 1e-30, axis=0))

    def average(step: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return step + 1, tf.add_n([w * x for w, x in zip(weights, _shifted(values), strict=True)])

    start = (0, masks[..., None])
    return tf.while_loop(lambda step, _: step < _SNAP_ROUNDS, average, start)[1][..., 0]


def _shifted(maps: Tensor) -> list[Tensor]:
    """Return one copy of (B, side, side, channels) maps for each of the neighbours' offsets."""
    reach = max(max(_SNAP_OFFSETS))
    padded = tf.pad(maps, [[0, 0], [reach] * 2, [reach] * 2, [0, 0]], "SYMMETRIC")
    starts = [(reach + y, reach + x) for y, x in _SNAP_OFFSETS]
    return [padded[:, y : y + MASK_SIDE, x : x + MASK_SIDE] for y, x in starts]


def _as_guess(scores: Tensor) -> Tensor:
    return IN_BOX * tf.sigmoid(_STEEPNESS * (scores - _CUT))


def _mixed(own: Tensor, other: Tensor, weight: float) -> Tensor:
    return (1 - weight) * own + weight * other
