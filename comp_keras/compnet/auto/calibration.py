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
import tensorflow as tf
from keras import ops
from sklearn.isotonic import IsotonicRegression

from comp_keras.compnet.auto.augment import FROM_SIDE, OTHER_CLASS, PASTED, THIN
from comp_keras.compnet.auto.search import Split
from comp_keras.compnet.base_layers import Addition, value_now
from comp_keras.compnet.examples import (
    CLEAN,
    HEAD_BATCH_SIZE,
    Example,
    FeatureDataset,
    some_of_each_class,
    with_augmented_share,
)
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.head import (
    CompositionalHead,
    HeadScores,
    finest_first,
    summed_logits,
    view_of_class,
)
from comp_keras.compnet.holding_out import HELD_OUT_EVERY
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.tensors import never_zero, traced, unit_length

# The weights in this file were chosen on held-out crops from PASCAL VOC.
# The points at which the two curves are stored. Saved models depend on them and on the next four.
OCCLUDED_STEPS = np.linspace(0, 1, 21, dtype="float32")
QUANTILE_STEPS = np.array([0, 0.005, 0.02, 0.05, *np.arange(1, 10) / 10, 0.95, 0.995, 1], "float32")
_LEAST_WEIGHT = 0.05  # Added to each position's weight, so a wholly hidden image has a mean too.
_LEAST_EVIDENCE = 0.05  # Added to the evidence, to keep its logarithm finite.
LEAST_VARIANCE = 1e-8  # Added before a square root, to keep its gradient finite.
_MOST_INPAINTED = 0.25  # A thin occluder of this fraction touches every cell, so more is no worse.

FEWEST_IMAGES = 15  # Per class. With fewer, under three are held out, and the user is warned.
_MOST_EXAMPLES, _FEWEST_PER_CLASS = 20_000, 50  # These bound `at_most_per_class`.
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
    moments: Tensor = None  # (B, 2 x depths): every layer's such mean, and then their deviations.


def occlusion_stats(
    heads: Sequence[CompositionalHead],
    features: Sequence[Tensor],
    head_scores: Sequence[HeadScores],
    class_id: Tensor,
) -> OcclusionStats:
    """Summarise the occlusion maps of one class per image, over all heads."""
    layers = finest_first(heads)
    maps = [view_of_class(scores, class_id).occlusion for scores in head_scores]
    evidence = sum(ops.mean(ops.relu(-maps[layer]), axis=(1, 2)) for layer in layers)
    occluded = ops.mean(ops.sigmoid(maps[layers[0]]), axis=(1, 2))
    means, deviations = zip(*map(_visible_moments, features, maps), strict=True)
    moments = ops.concatenate([*means, *deviations], axis=-1)
    return OcclusionStats(class_id, occluded, evidence, means[layers[-1]], moments)


def _visible_moments(features: Tensor, occlusion: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (B, D) mean and standard deviation of the unit features that are not occluded."""
    weights = ops.stop_gradient(ops.sigmoid(-occlusion))[..., None] + _LEAST_WEIGHT
    weights = weights / ops.sum(weights, axis=(1, 2), keepdims=True)
    units = unit_length(ops.cast(features, "float32"))
    mean = ops.sum(weights * units, axis=(1, 2))
    variance = ops.sum(weights * ops.square(units - mean[:, None, None]), axis=(1, 2))
    return mean, ops.sqrt(variance + LEAST_VARIANCE)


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
        return value_now(self.flag)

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

    def column(self, field: str) -> Array:
        """Return one field of the examples, as (N,)."""
        return np.array([getattr(example, field) for example in self.examples])

    def where(self, chosen: Array) -> "HeadOutputs":
        """Keep the examples that (N,) booleans mark."""
        examples = [self.examples[number] for number in np.flatnonzero(chosen)]
        stats = OcclusionStats(*(values[chosen] for values in self.stats))
        return HeadOutputs(examples, self.logits[chosen], stats)


def run_heads(
    heads: Sequence[CompositionalHead], store: FeatureStore, examples: Sequence[Example]
) -> HeadOutputs:
    """Run all heads on the stored features of some examples."""
    layers = range(len(heads))

    @traced(input_signature=[[store.spec(layer) for layer in layers]])
    def run(features: list[Tensor]) -> Any:
        head_scores = [head.score(maps) for head, maps in zip(heads, features, strict=True)]
        logits = summed_logits(heads, head_scores)
        return logits, occlusion_stats(heads, features, head_scores, tf.argmax(logits, -1))

    by_row = {example.row: example for example in examples}
    batches = store.batches(list(by_row), HEAD_BATCH_SIZE)
    outputs = [run([store.stack(rows, layer) for layer in layers]) for rows in batches]
    joined = keras.tree.map_structure(lambda *pieces: np.concatenate(pieces), *outputs)
    return HeadOutputs([by_row[row] for rows in batches for row in rows], *joined)


def calibrate(
    calibrator: Calibrator,
    heads: Sequence[CompositionalHead],
    validation_heads: Sequence[CompositionalHead],
    dataset: FeatureDataset,
    split: Split,
) -> tuple[HeadOutputs, HeadOutputs] | None:
    """Set the calibrator's weights, from a dataset that has augmented images.

    Returns what the linear term needs too: the heads' outputs for the examples, and the validation
    heads' outputs for the held-out ones. If no image could be held out, there are no validation
    heads. Then the training images have to serve, and None is returned.
    """
    _warn_if_rough([example.label for example in dataset.clean])
    examples = with_augmented_share(dataset.examples, np.random.default_rng(0))
    if not validation_heads:
        everything = run_heads(heads, dataset.store, examples)
        _fit_calibrator(calibrator, everything, everything)
        return None
    outputs = run_heads(heads, dataset.store, examples)
    held_out = run_heads(validation_heads, dataset.store, split.validation)
    _fit_calibrator(calibrator, outputs.where(~outputs.column("held_out")), held_out)
    _set_class_directions(calibrator, outputs)  # The final means include the held-out images.
    return outputs, held_out


def at_most_per_class(examples: Sequence[Example], num_classes: int) -> list[Example]:
    """Keep as many examples as the clear classifier needs, held out or not."""
    count = max(_FEWEST_PER_CLASS, _MOST_EXAMPLES // num_classes)
    held_out = some_of_each_class((e for e in examples if e.held_out), count // HELD_OUT_EVERY)
    return some_of_each_class((e for e in examples if not e.held_out), count) + held_out


def _fit_calibrator(calibrator: Calibrator, training: HeadOutputs, held_out: HeadOutputs) -> None:
    _fit_hidden_shares(calibrator, held_out)
    _set_class_directions(calibrator, training)
    _fit_familiarity(calibrator, held_out)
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


def _warn_if_rough(labels: list[int]) -> None:
    if (fewest := np.bincount(labels).min()) < FEWEST_IMAGES:
        warnings.warn(
            f"The smallest class has only {fewest} image(s), so `hidden_share` and `familiarity` "
            f"are rough. Give every class at least {FEWEST_IMAGES}.",
            stacklevel=1,
        )
