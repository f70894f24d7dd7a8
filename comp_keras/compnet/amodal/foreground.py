"""Parting an object from its surroundings, by what one crop shows."""

import numpy as np
import tensorflow as tf

from comp_keras.compnet.amodal.grid import (
    FINE,
    GRID,
    IN_BOX,
    MASK_SIDE,
    RADII,
    CellLayout,
    box_part,
    without_margin,
)
from comp_keras.core.aliases import Tensor

_PENALTY = 0.5
_BOX_WEIGHT = 0.2  # Of a guess about a cell in the box, against the certainty of the margin.
_SHARED_WEIGHT = 0.05  # Of a guess about a cell that another box claims too.
_FIRST_RADIUS, _ROUNDS = 1.1, 4
_CUT, _STEEPNESS = 0.55, 8.0
_CLASS_SHARE_OF_GUESS, _CLASS_SHARE_OF_MASK = 0.5, 0.25
_MASK_CUT, _MASK_STEEPNESS = 0.45, 6.0
_VOTE_SHARPNESS, _VOTE_WEIGHT, _LIKENESS_WEIGHT = 8.0, 0.1, 0.8
_BOX_CELLS = np.flatnonzero(IN_BOX)
_STEPS = [(y * d, x * d) for d in (1, 3) for y in (-1, 0, 1) for x in (-1, 0, 1) if x or y]
_SNAP_ROUNDS, _SNAP_SOFTNESS = 14, 0.1


class ForegroundSegmenter:
    """A ridge regression per crop, from the features of its cells to "object or not".

    The margin is surely not the object, and the box is a guess that each round improves. So what
    reaches into the box from outside is found, even if it is of the object's own class.

    Args:
        cells: (B, cells, D) unit features.
        layout: Of the same crops.
    """

    def __init__(self, cells: Tensor, layout: CellLayout) -> None:
        self.layout = layout
        self._gram = tf.matmul(cells, cells, transpose_b=True) + 1
        weights = 1 - IN_BOX + IN_BOX * _BOX_WEIGHT * (1 - (1 - _SHARED_WEIGHT) * layout.shared)
        penalties = tf.linalg.diag(_PENALTY / (weights * layout.in_photo + 1e-4))
        self._factor = tf.linalg.cholesky(self._gram + penalties)
        guess = tf.zeros_like(layout.shared) + IN_BOX * (RADII < _FIRST_RADIUS)
        for _ in range(_ROUNDS):
            self.scores = self._regress(guess)
            guess = _as_guess(self.scores)
        self.figure = guess  # (B, cells) probabilities, for an object of any class.

    def mask(self, crops: Tensor, class_scores: Tensor = None) -> Tensor:
        """Return the (B, side, side) probabilities that a place of the box shows the object.

        Args:
            crops: The pixels, whose edges the mask follows.
            class_scores: (B, cells), how much each cell looks like the object's class.
        """
        scores = self.scores
        if class_scores is not None:
            known = self._stretched(class_scores)
            scores = self._regress(_as_guess(_mixed(scores, known, _CLASS_SHARE_OF_GUESS)))
            scores = _mixed(scores, known, _CLASS_SHARE_OF_MASK)
        return snap_to_edges(tf.sigmoid(box_part(_MASK_STEEPNESS * (scores - _MASK_CUT))), crops)

    def claims(self) -> Tensor:
        """Return (B, cells) scores for settling whose a place is that two boxes share.

        A cell loses by its best likeness to one of the margin. A plain vote of like cells mostly
        tells how near it lies to the unshared part, so that is taken out of the regression.
        """
        cosines, margin = self._gram - 1, (1 - IN_BOX) * self.layout.in_photo
        kernel = tf.exp(_VOTE_SHARPNESS * (cosines - 1)) * (1 - tf.eye(GRID * GRID))

        def density(weights: Tensor) -> Tensor:
            total = tf.reduce_sum(weights, axis=1, keepdims=True) + 1
            return tf.math.log(tf.linalg.matvec(kernel, weights) / total + 1e-4)

        vote = density(self.figure * (1 - self.layout.shared)) - density(margin)
        likeness = tf.reduce_max(cosines * margin[:, None], axis=-1)
        return self.scores - _VOTE_WEIGHT * vote - _LIKENESS_WEIGHT * likeness

    def _regress(self, guess: Tensor) -> Tensor:
        weights = tf.linalg.cholesky_solve(self._factor, 2 * guess[..., None] - 1)
        return self._stretched(tf.matmul(self._gram, weights)[..., 0])

    def _stretched(self, scores: Tensor) -> Tensor:
        """Put the free margin's mean at 0, and the box's high values, which are object, at 1."""
        ranked = tf.sort(tf.gather(scores, _BOX_CELLS, axis=1), axis=1)
        low, high = (ranked[:, int(share * len(_BOX_CELLS)), None] for share in (0.1, 0.85))
        margin = (1 - IN_BOX) * self.layout.in_photo * (1 - self.layout.shared)
        # The box's low values count as three cells, since a photo may end at the box.
        total, count = (tf.reduce_sum(x, axis=1, keepdims=True) for x in (margin * scores, margin))
        low = (total + 3 * low) / (count + 3)
        return (scores - low) / tf.maximum(high - low, 1e-3)


def snap_to_edges(masks: Tensor, crops: Tensor) -> Tensor:
    """Average each place of (B, side, side) masks, again and again, with neighbours of its colour.

    This is the pixel-adaptive refinement of Araslanov and Roth (2020).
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
    reach = max(max(_STEPS))
    padded = tf.pad(maps, [[0, 0], [reach] * 2, [reach] * 2, [0, 0]], "SYMMETRIC")
    starts = [(reach + y, reach + x) for y, x in _STEPS]
    return [padded[:, y : y + MASK_SIDE, x : x + MASK_SIDE] for y, x in starts]


def _as_guess(scores: Tensor) -> Tensor:
    return IN_BOX * tf.sigmoid(_STEEPNESS * (scores - _CUT))


def _mixed(own: Tensor, other: Tensor, share: float) -> Tensor:
    return (1 - share) * own + share * other
