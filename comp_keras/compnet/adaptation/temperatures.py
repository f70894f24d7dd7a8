"""Fitting the temperatures, which make probabilities honest and weigh the layers."""

from collections.abc import Sequence

import numpy as np
import scipy.optimize
import scipy.special

from comp_keras.compnet.adaptation.hold_out import Split
from comp_keras.compnet.adaptation.score import Scored
from comp_keras.compnet.head import CompositionalHead
from comp_keras.compnet.recipe import Recipe, Settings
from comp_keras.core.aliases import Array

_PULL_TO_EQUAL = 0.02  # On the squared differences between the layers' log temperatures.


def set_temperatures(
    heads: Sequence[CompositionalHead],
    chosen: Sequence[Settings],
    trials: Sequence[Scored],
    split: Split,
    recipe: Recipe,
) -> None:
    """Give each head the temperature that suits its trial's scores, or else the chosen one."""
    temperatures = [settings["temperature"] for settings in chosen]
    if trials and recipe.temperature is None:
        scores = [trial.scores for trial in trials]
        temperatures = list(fit_temperatures(scores, trials[0].labels, split.held_out_images)[0])
    for head, temperature in zip(heads, temperatures, strict=True):
        head.temperature.assign(temperature)


def fit_temperatures(scores: Sequence[Array], labels: Array, images: int) -> tuple[Array, float]:
    """Return the factor for each layer's scores that minimises the cross-entropy, and that loss.

    Args:
        scores: Each layer's (N, classes).
        labels: (N,) class numbers.
        images: As for `cross_entropy`.
    """
    stacked = np.stack(scores, axis=-1).astype("float64")
    stacked -= stacked.mean(axis=1, keepdims=True)

    def loss(logs: Array) -> float:
        spread = np.sum(np.square(logs - logs.mean()))
        return cross_entropy(stacked @ np.exp(logs), labels, images) + _PULL_TO_EQUAL * spread

    found = scipy.optimize.minimize(loss, np.ones(len(scores)), bounds=[(-5, 7)] * len(scores))
    return np.exp(found.x), float(found.fun)


def cross_entropy(logits: Array, labels: Array, images: int, weights: Array | None = None) -> float:
    """Return the mean loss of (N, classes) logits, whose examples show `images` distinct images.

    The targets are softened by about one image's worth, so that examples without any error are
    still best served by finite logits.
    """
    classes, doubt = logits.shape[1], 1 / (4 * images + 2)
    targets = (1 - doubt) * np.eye(classes)[labels] + doubt / classes
    losses = -np.sum(targets * scipy.special.log_softmax(logits, axis=1), axis=1)
    return np.average(losses, weights=weights)
