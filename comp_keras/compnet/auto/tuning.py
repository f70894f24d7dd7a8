"""The held-out examples, and the fitting of temperatures on them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from comp_keras.compnet.examples import (
    Example,
    FeatureDataset,
    example_batches,
)
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.head import CompositionalHead
from comp_keras.compnet.recipe import Recipe
from comp_keras.core.aliases import Array
from comp_keras.core.sequences import read_ahead
from comp_keras.core.tensors import traced

# This was chosen on held-out vehicle crops from PASCAL VOC, with ResNet-18.
_PULL_TO_EQUAL = 0.02  # The penalty on squared differences between the layers' log temperatures.
_MOST_VALIDATION_EXAMPLES = 1000  # This bounds the time.


class Split(NamedTuple):
    """The examples for training and for validation. An augmented image follows its original."""

    training: list[Example]  # Both clean and augmented.
    clean_training: list[Example]
    validation: list[Example]  # Empty if nothing is held out, or if nothing needs validation.
    held_out_images: int  # How many distinct images the validation examples were made from.


class Scored(NamedTuple):
    """One head's scores. The examples' order is the same for every layer."""

    scores: Array  # (N, classes), before any temperature.
    labels: Array  # (N,)


def split_examples(dataset: FeatureDataset, recipe: Recipe, rng: np.random.Generator) -> Split:
    """Separate the examples that are marked as held out, and keep at most 1,000 of them.

    If there are more, the augmented ones get up to two thirds of those places.
    """
    held_out_images = sum(example.held_out for example in dataset.clean)
    needed = held_out_images and recipe.is_validated
    held_out = [example for example in dataset.examples if example.held_out and needed]
    order = rng.permutation(len(held_out))
    is_augmented = np.array([held_out[index].original is not None for index in order], bool)
    comes_first = is_augmented & (np.cumsum(is_augmented) <= 2 * _MOST_VALIDATION_EXAMPLES // 3)
    turns = np.concatenate(
        [order[comes_first], order[~is_augmented], order[is_augmented & ~comes_first]]
    )
    kept = np.sort(turns[:_MOST_VALIDATION_EXAMPLES])
    return Split(
        training=[example for example in dataset.examples if not example.held_out],
        clean_training=[example for example in dataset.clean if not example.held_out],
        validation=[held_out[index] for index in kept],
        held_out_images=held_out_images,
    )


def score_examples(
    head: CompositionalHead, store: FeatureStore, layer: int, examples: Sequence[Example]
) -> Scored:
    score = traced(lambda maps: head.score(maps).scores, input_signature=[store.spec(layer)])
    batches = read_ahead(example_batches(store, examples, layer))
    scores, labels = zip(*((score(x.features), x.labels) for x in batches), strict=True)
    return Scored(np.concatenate(scores), np.concatenate(labels))


def fit_temperatures(layers: Sequence[Scored], num_images: int) -> tuple[Array, float]:
    """Return the temperature for each layer that minimises the cross-entropy, and that loss.

    A layer's temperature is also its weight against the others. `num_images` is as for
    `cross_entropy`.
    """
    stacked = np.stack([layer.scores for layer in layers], axis=-1).astype("float64")
    stacked -= stacked.mean(axis=1, keepdims=True)

    def loss(logs: Array) -> float:
        penalty = _PULL_TO_EQUAL * np.sum(np.square(logs - logs.mean()))
        return cross_entropy(stacked @ np.exp(logs), layers[0].labels, num_images) + penalty

    found = scipy.optimize.minimize(loss, np.ones(len(layers)), bounds=[(-5, 7)] * len(layers))
    return np.exp(found.x), float(found.fun)


def fit_scale(logits: Array, labels: Array, num_images: int) -> tuple[float, float]:
    """Return the factor on some logits that gives the least `cross_entropy`, and that loss."""
    spread = max(np.std(logits - logits.mean(axis=1, keepdims=True)), 1e-9)
    factors, loss = fit_temperatures([Scored(logits / spread, labels)], num_images)
    return factors[0] / spread, loss


def best_layers(
    loss: Callable[[tuple[int, ...]], float], num_layers: int, num_images: int
) -> tuple[int, ...]:
    """Choose between all layers and each one alone, by a loss on that many held-out images.

    One layer alone must win by more than chance, which shrinks with more images.
    """
    choices = dict.fromkeys([tuple(range(num_layers)), *((n,) for n in range(num_layers))])
    return min(choices, key=lambda own: loss(own) + (len(own) < num_layers) / np.sqrt(num_images))


def cross_entropy(logits: Array, labels: Array, num_images: int) -> float:
    """Return the mean loss of (N, classes) logits, for examples made from `num_images` images.

    The labels are smoothed, the more so the fewer images there are. Otherwise a validation set
    without any error would ask for infinite logits.
    """
    smoothing = 1 / (4 * num_images + 2)
    logs = scipy.special.log_softmax(logits, axis=1)
    return -(1 - smoothing) * logs[np.arange(len(labels)), labels].mean() - smoothing * logs.mean()
