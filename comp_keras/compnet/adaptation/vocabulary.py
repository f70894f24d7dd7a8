"""Clustering one layer's feature vectors into vMF kernels: the parts that all classes share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from comp_keras.compnet.adaptation.corpus import FeatureDataset
from comp_keras.compnet.clustering import directions, fit_vmf_mixture, kernel_cosines, seed_centers
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.recipe import Recipe
from comp_keras.core.aliases import Array
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import at_most

POSITIONS_PER_IMAGE = 20
BORDER = 3  # Cells left out when sampling a map of 14; smaller maps get a smaller border.
_VECTORS_PER_KERNEL = 20  # Few images give more positions each, to reach this.
_OBJECT_VECTORS, _BACKGROUND_VECTORS = 40_000, 10_000
_SEARCH_CONCENTRATION, _ROUGH_EM_STEPS = 30.0, 15


class Vectors(NamedTuple):
    """Unit feature vectors from random positions, as (N, D) rows."""

    objects: Array
    backgrounds: Array


class Vocabulary(NamedTuple):
    """The weights of a `VMFActivation`."""

    center: Array  # (D,), zero unless centred.
    kernels: Array  # (K, D)

    def cosines(self, features: Array) -> Array:
        """Map unit features (..., D) to their cosines to the kernels (..., K)."""
        return kernel_cosines(features, self.center, self.kernels)


def sample_vectors(
    corpus: FeatureDataset, layer: int, recipe: Recipe, rng: np.random.Generator
) -> Vectors:
    """Draw the vectors to cluster, from the clean images and from the backgrounds."""
    count = len(corpus.clean)
    wanted = max(POSITIONS_PER_IMAGE, _VECTORS_PER_KERNEL * recipe.num_kernels // count)
    per_image = max(1, min(wanted, _OBJECT_VECTORS // count))
    rows = at_most(_OBJECT_VECTORS, [example.row for example in corpus.clean])
    border = 0 if recipe.refinement_epochs else BORDER  # Refining trains every position.
    objects = _sample(corpus.store, layer, rows, per_image, border, rng)
    per_image = _BACKGROUND_VECTORS // len(corpus.backgrounds)
    return Vectors(objects, _sample(corpus.store, layer, corpus.backgrounds, per_image, 0, rng))


def learn_vocabulary(
    vectors: Vectors, centered: bool, recipe: Recipe, rng: np.random.Generator, progress: Progress
) -> Vocabulary:
    """Cluster the objects' kernels, and after them those of the backgrounds."""
    center = vectors.objects.mean(axis=0) * centered
    groups = (vectors.objects, recipe.num_kernels), (vectors.backgrounds, recipe.background_kernels)
    kernels = [
        cluster(directions(rows, center), count, recipe, rng, progress)
        for rows, count in groups
        if count
    ]
    return Vocabulary(center, np.concatenate(kernels))


def cluster(
    vectors: Array, count: int, recipe: Recipe, rng: np.random.Generator, progress: Progress
) -> Array:
    """Return (count, D) centres of (N, D) unit vectors; rough ones if refining will move them."""
    concentration = recipe.concentration or _SEARCH_CONCENTRATION
    limit = {"max_steps": _ROUGH_EM_STEPS} if recipe.refinement_epochs else {}
    with progress(None, f"vMF EM, {count} centres", unit=" steps", leave=False) as bar:
        seeds = seed_centers(vectors, count, rng)
        return fit_vmf_mixture(vectors, seeds, concentration, on_step=bar.update, **limit).centers


def _sample(
    store: FeatureStore,
    layer: int,
    rows: Sequence[int],
    per_image: int,
    border: int,
    rng: np.random.Generator,
) -> Array:
    """Return (N, D) vectors from inside the rows' borders. Zero vectors have no direction."""
    samples = []
    for row in rows:
        features = store.read(row, layer)
        height, width, depth = features.shape
        top, left = (min(border, border * side // 14) for side in (height, width))
        inner = features[top : height - top, left : width - left].reshape(-1, depth)
        samples.append(inner[rng.permutation(len(inner))[:per_image]])
    sample = np.concatenate(samples).astype("float32")
    return sample[sample.any(axis=1)] if sample.any() else sample
