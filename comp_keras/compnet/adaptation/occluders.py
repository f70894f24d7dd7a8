"""Estimating beta: which kernels each kind of occluder shows, wherever it is."""

from collections.abc import Sequence

import numpy as np

from comp_keras.compnet.adaptation.vocabulary import Vocabulary, cluster
from comp_keras.compnet.clustering import directions, normalized, posteriors
from comp_keras.compnet.recipe import Recipe
from comp_keras.core.aliases import Array
from comp_keras.core.progress import Progress


def group_backgrounds(
    vectors: Array, center: Array, recipe: Recipe, rng: np.random.Generator, progress: Progress
) -> list[Array]:
    """Split (N, D) background vectors into one group per occluder model. Too few repeat."""
    centred = directions(vectors, center)
    nearest = (centred @ cluster(centred, recipe.num_occluders, recipe, rng, progress).T).argmax(1)
    numbers = np.resize(np.unique(nearest), recipe.num_occluders)
    return [vectors[nearest == number] for number in numbers]


def fit_occluders(groups: Sequence[Array], vocabulary: Vocabulary, concentration: float) -> Array:
    """Return (groups, K) coefficients: the mean kernel posterior of each group's (N, D) vectors."""
    means = [posteriors(vocabulary.cosines(group), concentration).mean(axis=0) for group in groups]
    return normalized(np.stack(means))
