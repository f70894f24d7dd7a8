"""The linear term: two linear classifiers on the visible positions' features, and their fitting.

The heads expect each part in its usual place, and round every feature to a kernel. So they do badly
on a crop that holds only a piece of its object, and on classes that are much alike. A linear
classifier on pooled features copes with both, but occluders mislead it.

The clear classifier learns from whole, unoccluded images, as a linear probe does. It decides while
little is hidden. Past that the heads decide, with as much help as the held-out images justify from
the occluded classifier, which learns from the augmented images too.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import scipy.optimize
from keras import ops

from comp_keras.compnet.auto.calibration import LEAST_VARIANCE, HeadOutputs
from comp_keras.compnet.auto.linear_models import Linear, discriminant_analysis, logistic_regression
from comp_keras.compnet.auto.search import Scored, cross_entropy, fit_temperatures
from comp_keras.compnet.base_layers import Addition
from comp_keras.compnet.examples import CLEAN, Example
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.tensors import never_zero

# These were chosen on held-out images of four data sets, with ResNet-18 and DINOv2-S.
# The clear classifier fades out over this range of hidden shares.
_FADE_WIDTH = 0.2
# The fade starts at the last of these that raises the held-out loss by under that fraction. Later
# is better for truncated objects, which are rare among the held-out images.
_FADE_STARTS, _TOLERATED_LOSS = (0.1, 0.15, 0.2), 0.03
_PENALTIES = (0.01, 0.1, 0.001)  # The probe's choices, usual one first; see `logistic_regression`.
# These penalties keep the weights near their usual values when few images are held out. The heads
# pay for their weight on clean images, because those that resemble training images flatter them.
_COST_OF_HEADS, _PULL_TO_HALVES = 0.3, 0.05
# The heads' loss beside the occluded classifier, their boost, and that classifier's weight.
_USUAL_BLEND, _PULL_TO_USUAL = np.array([0.0, 1.0, 0.0]), np.array([0.05, 0.002, 0.1])


class LinearTerm(Addition):
    """Blends the heads' logits with those of the clear and the occluded classifier.

    `depth` is the sum of the feature layers' depths.
    """

    def __init__(self, num_classes: int, depth: int) -> None:
        super().__init__(name="linear_term")
        # The clear classifier's columns come first.
        self.kernel = self.add_table("kernel", (2 * depth, 2 * num_classes))
        self.bias = self.add_table("bias", (2 * num_classes,))
        self.blend_weights = self.add_table("blend_weights", (3,))
        self.gate = self.add_table("gate", (3,))
        self.built = True

    def call(self, logits: Tensor, moments: Tensor, hidden: Tensor) -> Tensor:
        """Map (B, classes) logits, `OcclusionStats.moments` and (B,) hidden shares to logits."""
        clear, occluded = ops.split(ops.matmul(moments, self.kernel) + self.bias, 2, axis=-1)
        weights, gate = never_zero(self.blend_weights), never_zero(self.gate)
        return blend(logits, clear, occluded, ops.stop_gradient(hidden), weights, gate)


def blend(
    logits: Tensor, clear: Tensor, occluded: Tensor, hidden: Tensor, weights: Tensor, gate: Tensor
) -> Tensor:
    """Mix the heads' (B, classes) logits with the classifiers', by the (B,) hidden share.

    The heads lose the fraction `weights[0]` beside the clear classifier, and `weights[1]` beside
    the occluded one. With much hidden, their logits shrink although they still point to the right
    class, and `weights[2]` scales them up again. The `gate` holds an end, a width and a power, and
    gives the clear classifier the share clip((end - hidden) / width, 0, 1) ^ power.
    """
    hidden = hidden[:, None]
    share = ops.clip((gate[0] - hidden) / gate[1], 0, 1) ** gate[2]
    factor = 1 - share * weights[0] - (1 - share) * weights[1] + hidden**2 * weights[2]
    return factor * logits + share * clear + (1 - share) * occluded


class Pooled(NamedTuple):
    """The moments of N examples' features, over all positions."""

    blocks: list[Array]  # (N, D) for each layer's means, and then for each layer's deviations.
    labels: Array  # (N,)
    held_out: Array  # (N,) booleans

    @property
    def means(self) -> list[Array]:
        return self.blocks[: len(self.blocks) // 2]

    def where(self, rows: Array) -> "Pooled":
        return Pooled([x[rows] for x in self.blocks], self.labels[rows], self.held_out[rows])

    def logits(self, model: Linear) -> Array:
        return _logits(np.hstack(self.blocks), model)


def pool_examples(store: FeatureStore, examples: Sequence[Example]) -> Pooled:
    def moments(row: int, layer: int) -> Array:
        maps = store.read(row, layer).astype("float32")
        return np.stack([maps.mean((0, 1)), np.sqrt(maps.var((0, 1)) + LEAST_VARIANCE)])

    layers = [np.stack([moments(e.row, layer) for e in examples]) for layer in range(store.columns)]
    return Pooled(
        [layer[:, moment] for moment in range(2) for layer in layers],
        np.array([example.label for example in examples]),
        np.array([example.held_out for example in examples]),
    )


class Probe(NamedTuple):
    """A logistic regression on some layers' mean features, as a user would fit one."""

    model: Linear
    layers: Sequence[int]
    penalty: float


def tuned_probe(images: Pooled) -> Probe:
    """Fit probes without the held-out images, and return the best on those.

    It first chooses between all layers and each one alone, and then among the penalties.
    """
    training, held_out = images.where(~images.held_out), images.where(images.held_out)
    every_layer = range(len(images.means))

    def trial(layers: Sequence[int], penalty: float) -> tuple[float, Probe]:
        model = _regression(training, layers, penalty)
        _, loss = _fit_scale(held_out.logits(model), held_out.labels)
        # One layer alone must win by more than chance, which shrinks with more held-out images.
        handicap = (len(layers) < len(every_layer)) / np.sqrt(len(held_out.labels))
        return loss + handicap, Probe(model, layers, penalty)

    choices = dict.fromkeys([tuple(every_layer), *((layer,) for layer in every_layer)])
    first = min((trial(layers, _PENALTIES[0]) for layers in choices), key=itemgetter(0))
    others = (trial(first[1].layers, penalty) for penalty in _PENALTIES[1:])
    return min(first, *others, key=itemgetter(0))[1]


def fit_linear_term(
    term: LinearTerm,
    probe: Probe,
    images: Pooled,
    examples: HeadOutputs,
    validation: HeadOutputs,
    hidden: Array,
) -> Array:
    """Fit both classifiers without the held-out images, the blend on those, and then refit on all.

    Args:
        term: Receives the weights.
        probe: The `tuned_probe` of the images.
        images: What the clear classifier learns from, held out or not.
        examples: The same for the occluded classifier, as the final heads see it.
        validation: The held-out examples, clean and augmented, as the validation heads see them.
        hidden: Their (N,) hidden shares.

    Returns:
        The blended logits of the held-out examples, from before the refit.
    """
    logits, labels = validation.logits.astype("float64"), validation.column("label")
    heads_weight, clear, clear_model = _fit_clear_classifier(probe, images, validation)
    depths = [block.shape[1] for block in images.blocks]
    occluded, occluded_model = _fit_occluded_classifier(examples, validation, depths)

    def blended(values: Array, start: float) -> Array:
        weights, helper = [1 - heads_weight, *values[:2]], values[2] * occluded
        shares = hidden.astype("float64")
        return np.asarray(blend(logits, clear, helper, shares, weights, _gate(start)))

    def loss(values: Array, start: float) -> float:
        penalty = _PULL_TO_USUAL @ np.square(values - _USUAL_BLEND)
        return cross_entropy(blended(values, start), labels, int(images.held_out.sum())) + penalty

    fits = {
        start: scipy.optimize.minimize(loss, _USUAL_BLEND, start, bounds=[(0, 1), (0, 4), (0, 2)])
        for start in _FADE_STARTS
    }
    limit = (1 + _TOLERATED_LOSS) * min(fit.fun for fit in fits.values())
    start = max(start for start, fit in fits.items() if fit.fun <= limit)
    values, pairs = fits[start].x, zip(clear_model, occluded_model, strict=True)
    kernel, bias = (np.hstack([first, values[2] * second]) for first, second in pairs)
    term.set_weights([kernel, bias, np.array([1 - heads_weight, *values[:2]]), _gate(start)])
    return blended(values, start)


def _gate(start: float) -> Array:
    """Return the gate under which the clear classifier starts to fade at that hidden share."""
    return np.array([start + _FADE_WIDTH, _FADE_WIDTH, 1])


def _fit_clear_classifier(
    probe: Probe, images: Pooled, validation: HeadOutputs
) -> tuple[float, Array, Linear]:
    """Add up the probe and a discriminant analysis, with the weights that suit the clean images.

    The first is better for classes that vary much, and the second for classes that are much alike.
    Returns the heads' weight beside them, their validation logits, and their sum after the refit.
    """
    training, held_out = images.where(~images.held_out), images.where(images.held_out)
    models = [probe.model, _discriminant(training, probe.layers)]
    scales = np.array([_fit_scale(held_out.logits(model), held_out.labels)[0] for model in models])
    members = scales * np.stack([_logits(validation.stats.moments, m) for m in models], axis=-1)
    clean = validation.column("kind") == CLEAN
    clean |= ~clean.any()
    logits, labels = validation.logits[clean], validation.column("label")[clean]

    def loss(weights: Array) -> float:
        mixed = weights[0] * logits.astype("float64") + members[clean] @ weights[1:]
        penalty = _COST_OF_HEADS * weights[0] + _PULL_TO_HALVES * np.sum((weights[1:] - 0.5) ** 2)
        return cross_entropy(mixed, labels, len(held_out.labels)) + penalty

    weights = scipy.optimize.minimize(loss, [0.1, 0.5, 0.5], bounds=[(0, 2)] * 3).x
    first, second = scales * weights[1:]
    refits = _regression(images, probe.layers, probe.penalty), _discriminant(images, probe.layers)
    total = Linear(*(first * one + second * other for one, other in zip(*refits, strict=True)))
    return weights[0], members @ weights[1:], total


def _fit_occluded_classifier(
    examples: HeadOutputs, validation: HeadOutputs, depths: Sequence[int]
) -> tuple[Array, Linear]:
    """Return a discriminant analysis's validation logits, and its weights after the refit."""
    blocks = np.hsplit(examples.stats.moments, np.cumsum(depths)[:-1])
    labels, training = examples.column("label"), ~examples.column("held_out")
    trial = discriminant_analysis([block[training] for block in blocks], labels[training])
    logits = _logits(validation.stats.moments, trial)
    scale, _ = _fit_scale(logits, validation.column("label"))
    return scale * logits, Linear(*(scale * part for part in discriminant_analysis(blocks, labels)))


def _logits(moments: Array, model: Linear) -> Array:
    return moments @ model.kernel + model.bias


def _regression(data: Pooled, layers: Sequence[int], penalty: float) -> Linear:
    return _fit_blocks(data, layers, functools.partial(logistic_regression, penalty=penalty))


def _discriminant(data: Pooled, layers: Sequence[int]) -> Linear:
    deviations = [len(data.means) + layer for layer in layers]
    return _fit_blocks(data, [*layers, *deviations], discriminant_analysis)


def _fit_blocks(data: Pooled, chosen: Sequence[int], fit: Callable[..., Linear]) -> Linear:
    """Fit on some blocks, in rising order. The result takes all, and gives the rest no weight."""
    model = fit([data.blocks[block] for block in chosen], data.labels)
    block_of_row = np.repeat(range(len(data.blocks)), [block.shape[1] for block in data.blocks])
    kernel = np.zeros((len(block_of_row), len(model.bias)))
    kernel[np.isin(block_of_row, chosen)] = model.kernel
    return Linear(kernel, model.bias)


def _fit_scale(logits: Array, labels: Array) -> tuple[float, float]:
    """Return the factor on some logits that gives the least cross-entropy, and that loss."""
    spread = max(np.std(logits - logits.mean(axis=1, keepdims=True)), 1e-9)
    factors, loss = fit_temperatures([Scored(logits / spread, labels)], len(logits))
    return factors[0] / spread, loss
