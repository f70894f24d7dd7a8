"""`hidden_share` and `familiarity`: the layer that gives them, and its calibration.

The hidden share is a rising function of how much of the occlusion map is occluded.

The familiarity tells out-of-distribution images from known ones. It rests on two scores of how
typical an image is of its class. Both fall as more of the image is hidden, so a linear regression
predicts that fall and takes it out. The familiarity is the quantile of what remains, among known
images that the heads were not trained on.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from sklearn.isotonic import IsotonicRegression

from comp_keras.compnet.auto.augment import FROM_SIDE, OTHER_CLASS, PASTED, THIN
from comp_keras.compnet.auto.pooling import mean_and_deviation, visibility
from comp_keras.compnet.base_layers import Addition, is_set
from comp_keras.compnet.examples import CLEAN, Example
from comp_keras.compnet.head import (
    CompositionalHead,
    finest_first,
)
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.tensors import never_zero, unit_length

# The weights in this file were chosen on held-out crops from PASCAL VOC.
# The points at which the two curves are stored. Saved models depend on them and on the next four.
OCCLUDED_STEPS = np.linspace(0, 1, 21, dtype="float32")
QUANTILE_STEPS = np.array([0, 0.005, 0.02, 0.05, *np.arange(1, 10) / 10, 0.95, 0.995, 1], "float32")
_LEAST_EVIDENCE = 0.05  # Added to the evidence, to keep its logarithm finite.
_MOST_INPAINTED = 0.25  # A thin occluder of this fraction touches every cell, so more is no worse.

FEWEST_IMAGES = 15  # Per class. With fewer, under three are held out, and the user is warned.
# The weight of each kind of example in the curve of the hidden share, where it is not 1. Whole
# objects count more, because they are harder to notice than patches and are what photos show.
_KIND_WEIGHTS = {FROM_SIDE: 3, OTHER_CLASS: 3, THIN: 0}
_FAMILIAR_KINDS = (CLEAN, PASTED, FROM_SIDE)  # These show one known class, framed as usual.
_TAIL = 10.0  # Standard deviations by which the quantiles reach past the most extreme known image.


class OcclusionStats(NamedTuple):
    """A summary of what the heads find for one class per image."""

    class_id: Tensor  # (B,)
    occluded: Tensor  # (B,): the mean probability of an occluder, in the finest layer.
    evidence: Tensor  # (B,): the class's mean lead over the occluders, summed over the layers.
    pooled: Tensor  # (B, D): the mean unit feature of the visible positions, in the coarsest layer.


def occlusion_stats(
    heads: Sequence[CompositionalHead],
    features: Sequence[Tensor],
    maps: Sequence[Tensor],
    class_id: Tensor,
) -> OcclusionStats:
    """Summarise all heads' (B, h, w) occlusion maps, which are those of one class per image."""
    layers = finest_first(heads)
    evidence = sum(ops.mean(ops.relu(-maps[layer]), axis=(1, 2)) for layer in layers)
    occluded = ops.mean(ops.sigmoid(maps[layers[0]]), axis=(1, 2))
    pooled, _ = mean_and_deviation(features[layers[-1]], visibility(maps[layers[-1]]))
    return OcclusionStats(class_id, occluded, evidence, pooled)


class Calibrator(Addition):
    """Computes `hidden_share` and `familiarity` from `OcclusionStats`.

    `inpainted` is always the (B,) fraction of each image that the thin filter inpainted.
    """

    def __init__(self, num_classes: int, depth: int) -> None:
        super().__init__(name="calibrator")
        self.flag = self.add_table("calibrated")
        self.hidden_shares = self.add_table("hidden_shares", OCCLUDED_STEPS.shape)
        self.class_directions = self.add_table("class_directions", (num_classes, depth))
        # The upper limit on the hidden share that is used to correct the typicality scores.
        self.most_hidden = self.add_table("most_hidden")
        self.coefficients = self.add_table(
            "coefficients", (3, 2)
        )  # From the covariates to the scores.
        self.score_weights = self.add_table("score_weights", (2,))
        self.quantiles = self.add_table("quantiles", QUANTILE_STEPS.shape)
        self.built = True

    @property
    def switch(self) -> int:
        return is_set(self.flag)

    @property
    def calibrated(self) -> bool:
        return bool(self.switch)

    def hidden_share(self, stats: OcclusionStats, inpainted: Tensor = 0.0) -> Tensor:
        """Return the (B,) hidden share. It is at least `inpainted`, which the heads partly miss."""
        found = interpolate(stats.occluded, OCCLUDED_STEPS, self.hidden_shares)
        return ops.maximum(found, inpainted)

    def familiarity(self, stats: OcclusionStats, inpainted: Tensor) -> Tensor:
        """Return the (B,) quantile of each image's typicality among known images."""
        return interpolate(self.typicality(stats, inpainted), self.quantiles, QUANTILE_STEPS)

    def typicality(self, stats: OcclusionStats, inpainted: Tensor) -> Tensor:
        """Return (B,): how far the two scores exceed what is usual under that much occlusion."""
        expected = ops.matmul(self.covariates(stats, inpainted), self.coefficients)
        return ops.sum((self.scores(stats) - expected) * never_zero(self.score_weights), axis=-1)

    def scores(self, stats: OcclusionStats) -> Tensor:
        """Return (B, 2): the log evidence, and the visible features' cosine to the class's mean."""
        direction = ops.take(self.class_directions, stats.class_id, axis=0)
        cosine = ops.sum(unit_length(stats.pooled) * direction, axis=-1)
        return ops.stack([ops.log(stats.evidence + _LEAST_EVIDENCE), cosine], axis=-1)

    def covariates(self, stats: OcclusionStats, inpainted: Tensor) -> Tensor:
        """Return (B, 3): a constant 1, the hidden share and the inpainted fraction."""
        hidden = ops.minimum(self.hidden_share(stats), self.most_hidden)
        inpainted = ops.reshape(ops.minimum(inpainted, _MOST_INPAINTED), (-1, 1))
        first, second, third = np.eye(3, dtype="float32")
        return first + hidden[:, None] * second + inpainted * third


def interpolate(x: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    """As `numpy.interp` for (B,) values, where the `ys` rise within 0 to 1."""
    passed = ops.clip((x[:, None] - xs[:-1]) / ops.maximum(xs[1:] - xs[:-1], 1e-6), 0, 1)
    return ops.clip(ys[0] + ops.sum(passed * never_zero(ys[1:] - ys[:-1]), axis=-1), 0, 1)


class HeadOutputs(NamedTuple):
    """What the heads computed for N examples."""

    examples: list[Example]
    logits: Array  # (N, classes)
    stats: OcclusionStats  # For each example's leading class, as arrays.
    moments: Any = None  # (N, 2 x depths) for the linear term, if the model has one.
    votes: Any = None  # (N, classes), likewise.

    def column(self, field: str) -> Array:
        """Return one field of the examples, as (N,)."""
        return np.array([getattr(example, field) for example in self.examples])

    def where(self, chosen: Array) -> "HeadOutputs":
        """Keep the examples that (N,) booleans mark."""
        examples = [self.examples[number] for number in np.flatnonzero(chosen)]
        rest = keras.tree.map_structure(lambda x: x if x is None else x[chosen], self[1:])
        return HeadOutputs(examples, *rest)


def calibrate(calibrator: Calibrator, outputs: HeadOutputs, held_out: HeadOutputs | None) -> None:
    """Set the calibrator's weights, from clean and augmented examples.

    Args:
        calibrator: Receives the weights.
        outputs: Those of the final heads, for examples that are held out or not.
        held_out: Those of the validation heads. Without any, the training images have to serve.
    """
    _warn_if_rough(outputs.column("label")[outputs.column("kind") == CLEAN])
    training = outputs.where(~outputs.column("held_out")) if held_out else outputs
    _fit_hidden_shares(calibrator, held_out or outputs)
    _set_class_directions(calibrator, training)
    _fit_familiarity(calibrator, held_out or outputs)
    _set_class_directions(calibrator, outputs)  # The final means include the held-out images.
    calibrator.flag.assign(1)


def _fit_hidden_shares(calibrator: Calibrator, held_out: HeadOutputs) -> None:
    """Fit a rising curve to the true hidden shares. Two added points fix its ends at 0 and 1."""
    occluded = np.append(held_out.stats.occluded, [0, 1])
    true_shares = np.append(held_out.column("occluded_fraction"), [0, 1])
    # The true share of a marked object is unknown.
    weights = [0 if e.marked else _KIND_WEIGHTS.get(e.kind, 1) for e in held_out.examples]
    curve = IsotonicRegression().fit(occluded, true_shares, [*weights, 1, 1])
    calibrator.hidden_shares.assign(curve.predict(OCCLUDED_STEPS))


def _set_class_directions(calibrator: Calibrator, outputs: HeadOutputs) -> None:
    """Store the direction of each class's mean pooled feature, over its clean images."""
    clean = outputs.where(outputs.column("kind") == CLEAN)
    labels, classes = clean.column("label"), range(calibrator.class_directions.shape[0])
    means = np.stack([clean.stats.pooled[labels == label].mean(axis=0) for label in classes])
    calibrator.class_directions.assign(unit_length(means))


def _fit_familiarity(calibrator: Calibrator, held_out: HeadOutputs) -> None:
    """Fit the quantiles on clean and solidly occluded images.

    Inpainted images serve only to estimate how much a thin occluder lowers the scores.
    """
    stats, inpainted = held_out.stats, held_out.column("inpainted_fraction").astype("float32")
    familiar = np.isin(held_out.column("kind"), _FAMILIAR_KINDS)
    fitted = familiar | ((held_out.column("kind") == THIN) & (inpainted > 0))
    calibrator.most_hidden.assign(np.quantile(calibrator.hidden_share(stats)[familiar], 0.95))
    covariates = np.asarray(calibrator.covariates(stats, inpainted))
    scores = np.asarray(calibrator.scores(stats))
    coefficients = np.linalg.lstsq(covariates[fitted], scores[fitted], rcond=1e-2)[0]
    calibrator.coefficients.assign(coefficients)
    spreads = np.std((scores - covariates @ coefficients)[familiar], axis=0)
    calibrator.score_weights.assign(1 / np.maximum(spreads, 1e-3))
    quantiles = np.quantile(calibrator.typicality(stats, inpainted)[familiar], QUANTILE_STEPS)
    quantiles[[0, -1]] += -_TAIL, _TAIL
    calibrator.quantiles.assign(quantiles)


def _warn_if_rough(labels: Array) -> None:
    if (fewest := np.bincount(labels).min()) < FEWEST_IMAGES:
        warnings.warn(
            f"The smallest class has only {fewest} image(s), so `hidden_share` and `familiarity` "
            f"are rough. Give every class at least {FEWEST_IMAGES}.",
            stacklevel=1,
        )
