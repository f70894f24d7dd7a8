"""The paper's initialisation of one head, from the features of one layer.

    mu     Cluster feature vectors of the training images with a vMF mixture.
    alpha  Split each class's images into viewpoints. At each position, average the kernel
           posteriors of a viewpoint's images, and improve that with a few rounds of EM.
    beta   Cluster feature vectors of the backgrounds. Average the kernel posteriors of each group.

`clustering.py` has the algorithms. This file chooses their data, and sets the head's weights.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from comp_keras.compnet import clustering
from comp_keras.compnet.examples import Example, FeatureDataset
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.head import CompositionalHead
from comp_keras.compnet.likelihoods import fit_to_grid
from comp_keras.compnet.recipe import Recipe, starting_settings
from comp_keras.core.aliases import Array, Size
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import at_most

# These three follow the authors' code.
POSITIONS_PER_IMAGE = 20  # Feature vectors that each image gives to the clustering of kernels.
BORDER = 3  # Cells at the edge of a map of 14 x 14 that give none. A smaller map loses fewer.
MIXTURE_ROUNDS = 10  # The most rounds of EM for alpha.

# These were set by hand, to bound time and memory.
_VECTORS_PER_KERNEL = 20  # With few images, each gives more vectors, to reach this many.
_OBJECT_VECTORS, _BACKGROUND_VECTORS = 40_000, 10_000  # The most vectors that are clustered.
CLUSTERED_IMAGES = 250  # Per class. Further images join the viewpoints that these have formed.
# These are enough for kernels that refinement will move anyway.
_ROUGH_EM_STEPS = 15
_FEWEST_ROUGH, _ROUGH_VECTORS = 500, 20  # Vectors to cluster, and further ones for each kernel.


class Vectors(NamedTuple):
    """Unit feature vectors from random positions, as (N, D) rows."""

    objects: Array
    labels: Array  # (N,): the class of each of the objects' vectors.
    backgrounds: Array


class Vocabulary(NamedTuple):
    """The weights of a `VMFActivation`."""

    center: Array  # (D,). It is zero unless the features are centred.
    kernels: Array  # mu: (K, D)

    def cosines(self, features: Array) -> Array:
        """Map unit features (..., D) to their cosines to the kernels (..., K)."""
        return clustering.kernel_cosines(features, self.center, self.kernels)


class ClassModel(NamedTuple):
    """One class's mixtures, before any smoothing."""

    alpha: Array  # (mixtures, h, w, K)
    sizes: Array  # (mixtures,): how many images each has.
    viewpoints: Array  # The mixture in which each of the clustered images started.


class Initializer:
    """Sets the weights of a built head, from the features of its layer.

    The kernels and occluder models are clustered once, and serve each call of `initialize`.
    `viewpoints` receives the split of each class's rows. Another layer's initializer that is given
    the same dict starts from the same splits.
    """

    def __init__(
        self,
        head: CompositionalHead,
        dataset: FeatureDataset,
        layer: int,
        recipe: Recipe,
        rng: np.random.Generator,
        progress: Progress,
        viewpoints: dict[Any, Array] | None = None,
    ) -> None:
        self.head, self.dataset, self.layer = head, dataset, layer
        self._recipe, self._rng, self._progress = recipe, rng, progress
        self._settings = starting_settings(recipe)
        self._viewpoints = {} if viewpoints is None else viewpoints
        self._grid = dataset.store.grid([example.row for example in dataset.clean], layer)
        vectors = sample_vectors(dataset, layer, recipe, rng)
        self._vocabulary = self._learn_vocabulary(vectors)
        groups = self._group_backgrounds(vectors.backgrounds)
        self._beta = fit_occluders(groups, self._vocabulary, self._settings["concentration"])

    def initialize(self, examples: Sequence[Example]) -> None:
        """Set all of the head's weights. Alpha is learned from the given clean images."""
        head, settings = self.head, self._settings
        head.vmf.kernels.assign(self._vocabulary.kernels)
        head.vmf.concentration.assign(settings["concentration"])
        if head.vmf.centered:
            head.vmf.center.assign(self._vocabulary.center)
        head.mixture.set_mixtures(self._alpha(examples))
        head.competition.occluders.assign(self._beta)
        head.set_occlusion_prior(settings["occlusion_prior"])
        head.temperature.assign(settings["temperature"])

    def _learn_vocabulary(self, vectors: Vectors) -> Vocabulary:
        """Cluster the objects' kernels, and after them any that the backgrounds get."""
        (objects, labels, backgrounds), recipe = vectors, self._recipe
        center, classes = objects.mean(axis=0) * self._settings["centered"], np.unique(labels)
        groups = [(objects, recipe.num_kernels)]
        if recipe.kernels_by_class and len(classes) <= recipe.num_kernels:
            counts = map(len, np.array_split(range(recipe.num_kernels), len(classes)))
            groups = list(zip((objects[labels == label] for label in classes), counts, strict=True))
        groups.append((backgrounds, recipe.background_kernels))
        kernels = [
            self._centers(clustering.directions(group, center), count)
            for group, count in groups
            if count
        ]
        return Vocabulary(center, np.concatenate(kernels))

    def _group_backgrounds(self, vectors: Array) -> list[Array]:
        """Cluster the background vectors. If that gives too few groups, some are used twice."""
        count = self._recipe.num_occluders
        directions = clustering.directions(vectors, self._vocabulary.center)
        nearest = (directions @ self._centers(directions, count).T).argmax(axis=1)
        groups = [vectors[nearest == number] for number in np.resize(np.unique(nearest), count)]
        for rows in self.dataset.white_and_noise:
            maps = self.dataset.store.stack(rows, self.layer)
            groups.append(maps.reshape(-1, maps.shape[-1]))
        return groups

    def _centers(self, directions: Array, count: int) -> Array:
        """Return the (count, D) centres of a vMF mixture on (N, D) unit vectors."""
        concentration, limit = self._settings["concentration"], {}
        if self._recipe.refinement_epochs:
            limit, most = {"max_steps": _ROUGH_EM_STEPS}, _ROUGH_VECTORS * count + _FEWEST_ROUGH
            directions = directions[self._rng.permutation(len(directions))[:most]]
        seeds = clustering.seed_centers(directions, count, self._rng)
        return clustering.fit_vmf_mixture(
            directions, seeds, concentration, on_step=self._progress.refresh, **limit
        ).centers

    def _alpha(self, examples: Sequence[Example]) -> Array:
        """Return (classes, mixtures, h, w, K). An unused mixture stays zero, and never wins."""
        mixture, settings = self.head.mixture, self._settings
        shape = (mixture.num_classes, mixture.num_mixtures, *mixture.grid, self._beta.shape[1])
        alpha = np.zeros(shape, "float32")
        smoothing = (settings["spatial_smoothing"], settings["class_smoothing"])
        # EM makes alpha sharper and smoothing makes it flatter, so only one of them is done.
        rounds = 0 if any(smoothing) else MIXTURE_ROUNDS
        for label in range(mixture.num_classes):
            rows = tuple(example.row for example in examples if example.label == label)
            model = fit_class(
                lambda row: self._vocabulary.cosines(self.dataset.store.read(row, self.layer)),
                rows,
                self._grid,
                settings["num_mixtures"],
                settings["concentration"],
                rounds,
                self._rng,
                self._viewpoints.get(rows),
            )
            self._viewpoints[rows] = model.viewpoints
            smoothed = clustering.smooth_mixtures(model.alpha, model.sizes, *smoothing)
            alpha[label, : len(smoothed)] = fit_to_grid(smoothed, mixture.grid, first_axis=1)
            self._progress.refresh()
        return alpha


def fit_class(
    read_cosines: Callable[[int], Array],
    rows: Sequence[int],
    grid: Size,
    num_mixtures: int,
    concentration: float,
    rounds: int,
    rng: np.random.Generator,
    known_viewpoints: Array | None = None,
) -> ClassModel:
    """Split one class's images into viewpoints, and fit alpha to each viewpoint.

    Args:
        read_cosines: Maps an image's row to its (h, w, K) cosines to the kernels.
        rows: The rows of the class's clean images.
        grid: The height and width of alpha.
        num_mixtures: The most viewpoints.
        concentration: Kappa.
        rounds: The most rounds of EM. With 0, a mixture is the mean of its images.
        rng: Seeds the split into viewpoints.
        known_viewpoints: The split from an earlier fit with the same rows and `num_mixtures`,
            which is then used instead of a new one.
    """
    clustered = at_most(CLUSTERED_IMAGES, rows)
    maps = [read_cosines(row) for row in clustered]
    viewpoints = known_viewpoints
    if viewpoints is None:
        viewpoints = clustering.find_viewpoints(maps, grid, num_mixtures, rng)
    for index, cosines in enumerate(maps):  # In place, so that only one list is in memory.
        maps[index] = clustering.posteriors(cosines, concentration)
    further = (
        clustering.posteriors(read_cosines(row), concentration)
        for row in sorted(set(rows) - set(clustered))
    )
    alpha, groups = clustering.fit_mixtures(maps, viewpoints, grid, rounds, further)
    return ClassModel(alpha, np.bincount(groups, minlength=len(alpha)), viewpoints)


def fit_occluders(groups: Sequence[Array], vocabulary: Vocabulary, concentration: float) -> Array:
    """Return beta as (groups, K): the mean kernel posterior of each group's (N, D) vectors."""
    means = [
        clustering.posteriors(vocabulary.cosines(group), concentration).mean(axis=0)
        for group in groups
    ]
    return clustering.normalized(np.stack(means))


def sample_vectors(
    dataset: FeatureDataset, layer: int, recipe: Recipe, rng: np.random.Generator
) -> Vectors:
    """Draw the feature vectors to cluster, from the clean images and from the backgrounds."""
    count = len(dataset.clean)
    wanted = max(POSITIONS_PER_IMAGE, _VECTORS_PER_KERNEL * recipe.num_kernels // count)
    per_image = max(1, min(wanted, _OBJECT_VECTORS // count))
    examples = at_most(_OBJECT_VECTORS, dataset.clean)
    border = 0 if recipe.refinement_epochs else BORDER  # Refinement trains on every position.
    rows = [example.row for example in examples]
    objects, sources = _sample(dataset.store, layer, rows, per_image, border, rng)
    labels = np.array([example.label for example in examples])[sources]
    per_image = _BACKGROUND_VECTORS // len(dataset.backgrounds)
    backgrounds, _ = _sample(dataset.store, layer, dataset.backgrounds, per_image, 0, rng)
    return Vectors(objects, labels, backgrounds)


def _sample(
    store: FeatureStore,
    layer: int,
    rows: Sequence[int],
    per_image: int,
    border: int,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Return (N, D) vectors from inside the images' borders, and the index in `rows` of each.

    Vectors that are all zero are left out.
    """
    samples = []
    for row in rows:
        features = store.read(row, layer)
        height, width, depth = features.shape
        top, left = (min(border, border * side // 14) for side in (height, width))
        inner = features[top : height - top, left : width - left].reshape(-1, depth)
        samples.append(inner[rng.permutation(len(inner))[:per_image]])
    sample = np.concatenate(samples).astype("float32")
    sources = np.repeat(np.arange(len(rows)), list(map(len, samples)))
    kept = sample.any(axis=1) | ~sample.any()
    return sample[kept], sources[kept]
