"""Fitting a recipe's open settings on held-out images, both clean and augmented."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from comp_keras.compnet.examples import (
    Example,
    FeatureDataset,
    example_batches,
    some_of_each_class,
)
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.head import CompositionalHead
from comp_keras.compnet.initialize import Initializer
from comp_keras.compnet.recipe import FITTED, Recipe, Settings, starting_settings
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import at_most, read_ahead
from comp_keras.core.tensors import traced

PUBLISHED = {name: getattr(Recipe(), name) for name in FITTED}
# The search tries each of these changes in turn, on top of the best settings so far. They and the
# next two constants were chosen on held-out vehicle crops from PASCAL VOC, with ResNet-18.
_MOVES: tuple[Settings, ...] = (
    PUBLISHED,
    {"centered": False, "concentration": 60.0},
    {"concentration": 45.0},
    {"concentration": 20.0},
    {"spatial_smoothing": 1.0, "class_smoothing": 0.7},
    {"spatial_smoothing": 0.3, "class_smoothing": 0.1},
    {"num_mixtures": 2},
    {"num_mixtures": 4},
    {"occlusion_prior": 0.2},
    {"occlusion_prior": 0.6},
)
_REQUIRED_GAIN = 0.03  # A change must lower the loss by this fraction, so that noise does not win.
_PULL_TO_EQUAL = 0.02  # The penalty on squared differences between the layers' log temperatures.
# These bound the time. The search uses about this many training images, but ten of each class.
_SEARCH_IMAGES, _FEWEST_PER_CLASS, _SEARCH_VALIDATION_EXAMPLES = 400, 10, 400
_MOST_VALIDATION_EXAMPLES = 1000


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


Scorer = Callable[[Sequence[Example]], Scored]


def split_examples(dataset: FeatureDataset, recipe: Recipe, rng: np.random.Generator) -> Split:
    """Separate the examples that are marked as held out, and keep at most 1,000 of them.

    If there are more, the augmented ones get up to two thirds of those places.
    """
    held_out_images = sum(example.held_out for example in dataset.clean)
    needed = held_out_images and (recipe.open_settings or recipe.calibrated)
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


def search_settings(
    initializer: Initializer, score: Scorer, split: Split, recipe: Recipe, progress: Progress
) -> Settings:
    """Return the settings under which an initialised head does best on the validation examples."""
    if (classes := initializer.head.mixture.num_classes) == 1:  # Every setting has a loss of 0.
        return starting_settings(recipe)
    per_class = max(_FEWEST_PER_CLASS, _SEARCH_IMAGES // classes)
    examples = some_of_each_class(split.clean_training, per_class)
    validation = at_most(_SEARCH_VALIDATION_EXAMPLES, split.validation)

    def loss(settings: Settings) -> float:
        initializer.initialize(examples, settings)
        return fit_temperatures([score(validation)], split.held_out_images)[1]

    return search(recipe, loss, lambda moves: progress.track(moves, len(_MOVES)))


def count_trials(recipe: Recipe) -> int:
    """Return about how many settings the search tries."""
    return 1 + sum(bool(set(move) & set(recipe.open_settings)) for move in _MOVES)


def search(
    recipe: Recipe,
    loss: Callable[[Settings], float],
    progress: Callable[[Iterable[Settings]], Iterable[Settings]] = iter,
) -> Settings:
    """Return the best settings found by changing the recipe's open ones, a few at a time."""
    searched = set(recipe.open_settings) - {"temperature"}
    best = starting_settings(recipe)
    if not searched:
        return best
    lowest, tried = loss(best), [best]
    for move in progress(_MOVES):
        candidate = {**best, **{name: value for name, value in move.items() if name in searched}}
        if candidate in tried:
            continue
        tried.append(candidate)
        value = loss(candidate)
        if value < (1 - _REQUIRED_GAIN) * lowest:
            best, lowest = candidate, value
    return best


def make_scorer(head: CompositionalHead, store: FeatureStore, layer: int) -> Scorer:
    """Return a function that scores examples with the head's current weights. It is traced once."""

    @traced(input_signature=[store.spec(layer)])
    def class_scores(features: Tensor) -> Tensor:
        return head.score(features).scores

    def score(examples: Sequence[Example]) -> Scored:
        scores, labels = [], []
        for batch in read_ahead(example_batches(store, examples, layer)):
            scores.append(class_scores(batch.features))
            labels.append(batch.labels)
        return Scored(np.concatenate(scores), np.concatenate(labels))

    return score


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


def cross_entropy(logits: Array, labels: Array, num_images: int) -> float:
    """Return the mean loss of (N, classes) logits, for examples made from `num_images` images.

    The labels are smoothed, the more so the fewer images there are. Otherwise a validation set
    without any error would ask for infinite logits.
    """
    smoothing = 1 / (4 * num_images + 2)
    logs = scipy.special.log_softmax(logits, axis=1)
    return -(1 - smoothing) * logs[np.arange(len(labels)), labels].mean() - smoothing * logs.mean()
