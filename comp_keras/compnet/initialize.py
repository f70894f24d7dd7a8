"""The paper's initialisation of one head, from the features of one layer.

    mu     Cluster feature vectors of the training images with a vMF mixture.
    alpha  Split each class's images into viewpoints. At each position, average the kernel
           posteriors of a viewpoint's images, and improve that with a few rounds of EM.
    beta   Cluster feature vectors of the backgrounds. Average the kernel posteriors of each group.

`clustering.py` has the algorithms. This file chooses their data, and sets the head's weights.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from comp_keras.compnet import clustering
from comp_keras.compnet.examples import Example, FeatureDataset
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.head import CompositionalHead
from comp_keras.compnet.likelihoods import fit_to_grid
from comp_keras.compnet.recipe import Recipe, Settings, starting_settings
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
_KEPT_COSINES = 2**25  # The search keeps this many cosines in memory, which is 128 MB.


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

    The search for settings calls `initialize` many times, so each call keeps whatever the next one
    can use again. That includes `viewpoints`, each class's split. Another layer's initializer that
    is given the same dict starts from the same splits.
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
        self._vectors = sample_vectors(dataset, layer, recipe, rng)
        self._grid = dataset.store.grid([example.row for example in dataset.clean], layer)
        self._clusters: dict[bool, tuple[Vocabulary, list[Array]]] = {}  # By `centered`.
        self._viewpoints = {} if viewpoints is None else viewpoints
        self._last_fits: dict[int, tuple[Any, ClassModel]] = {}  # By class, with their settings.
        self._cosines: dict[int, Array] = {}  # By row, to the centred kernels.

    def initialize(self, examples: Sequence[Example], settings: Settings) -> None:
        """Set all weights but the temperature. Alpha is learned from the given clean images."""
        head, concentration = self.head, settings["concentration"]
        vocabulary, occluder_groups = self._cluster_vectors(settings["centered"])
        head.vmf.kernels.assign(vocabulary.kernels)
        head.vmf.concentration.assign(concentration)
        if head.vmf.centered:
            head.vmf.center.assign(vocabulary.center)
        head.mixture.set_mixtures(self._alpha(examples, vocabulary, settings))
        head.competition.occluders.assign(fit_occluders(occluder_groups, vocabulary, concentration))
        head.set_occlusion_prior(settings["occlusion_prior"])

    def _cluster_vectors(self, centered: bool) -> tuple[Vocabulary, list[Array]]:
        """Return the kernels, and a group of (N, D) background vectors for each occluder model."""
        if centered not in self._clusters:
            vocabulary = self._learn_vocabulary(centered)
            self._clusters[centered] = vocabulary, self._group_backgrounds(vocabulary.center)
        return self._clusters[centered]

    def _learn_vocabulary(self, centered: bool) -> Vocabulary:
        """Cluster the objects' kernels, and after them any that the backgrounds get."""
        (objects, labels, backgrounds), recipe = self._vectors, self._recipe
        center, classes = objects.mean(axis=0) * centered, np.unique(labels)
        groups = [(objects, recipe.num_kernels)]
        if recipe.kernels_by_class and len(classes) <= recipe.num_kernels:
            counts = map(len, np.array_split(range(recipe.num_kernels), len(classes)))
            groups = list(zip((objects[labels == label] for label in classes), counts, strict=True))
        groups.append((backgrounds, recipe.background_kernels))
        kernels = [
            self._centers(clustering.directions(vectors, center), count)
            for vectors, count in groups
            if count
        ]
        return Vocabulary(center, np.concatenate(kernels))

    def _group_backgrounds(self, center: Array) -> list[Array]:
        """Cluster the background vectors. If that gives too few groups, some are used twice."""
        vectors, count = self._vectors.backgrounds, self._recipe.num_occluders
        directions = clustering.directions(vectors, center)
        nearest = (directions @ self._centers(directions, count).T).argmax(axis=1)
        groups = [vectors[nearest == number] for number in np.resize(np.unique(nearest), count)]
        for rows in self.dataset.white_and_noise:
            maps = self.dataset.store.stack(rows, self.layer)
            groups.append(maps.reshape(-1, maps.shape[-1]))
        return groups

    def _centers(self, directions: Array, count: int) -> Array:
        """Return the (count, D) centres of a vMF mixture on (N, D) unit vectors."""
        concentration = starting_settings(self._recipe)["concentration"]
        limit = {}
        if self._recipe.refinement_epochs:
            limit, most = {"max_steps": _ROUGH_EM_STEPS}, _ROUGH_VECTORS * count + _FEWEST_ROUGH
            directions = directions[self._rng.permutation(len(directions))[:most]]
        seeds = clustering.seed_centers(directions, count, self._rng)
        return clustering.fit_vmf_mixture(
            directions, seeds, concentration, on_step=self._progress.refresh, **limit
        ).centers

    def _alpha(
        self, examples: Sequence[Example], vocabulary: Vocabulary, settings: Settings
    ) -> Array:
        """Return (classes, mixtures, h, w, K). An unused mixture stays zero, and never wins."""
        mixture = self.head.mixture
        shape = (mixture.num_classes, mixture.num_mixtures, *mixture.grid, len(vocabulary.kernels))
        alpha = np.zeros(shape, "float32")
        smoothing = (settings["spatial_smoothing"], settings["class_smoothing"])
        # EM makes alpha sharper and smoothing makes it flatter, so only one of them is done.
        rounds = 0 if any(smoothing) else MIXTURE_ROUNDS
        for label in range(mixture.num_classes):
            rows = tuple(example.row for example in examples if example.label == label)
            model = self._class_model(label, rows, settings, rounds)
            smoothed = clustering.smooth_mixtures(model.alpha, model.sizes, *smoothing)
            alpha[label, : len(smoothed)] = fit_to_grid(smoothed, mixture.grid, first_axis=1)
            self._progress.refresh()
        return alpha

    def _class_model(
        self, label: int, rows: tuple[int, ...], settings: Settings, rounds: int
    ) -> ClassModel:
        count, concentration = settings["num_mixtures"], settings["concentration"]
        viewpoint_key = (rows, count, settings["centered"])
        fit_key = (viewpoint_key, concentration, rounds)
        if label not in self._last_fits or self._last_fits[label][0] != fit_key:
            model = fit_class(
                functools.partial(self._read_cosines, settings["centered"]),
                rows,
                self._grid,
                count,
                concentration,
                rounds,
                self._rng,
                self._viewpoints.get(viewpoint_key),
            )
            self._viewpoints[viewpoint_key] = model.viewpoints
            self._last_fits[label] = fit_key, model
        return self._last_fits[label][1]

    def _read_cosines(self, centered: bool, row: int) -> Array:
        """Return an image's (h, w, K) cosines. Centred ones are kept, as the search reuses them."""
        if centered and row in self._cosines:
            return self._cosines[row]
        vocabulary, _ = self._cluster_vectors(centered)
        cosines = vocabulary.cosines(self.dataset.store.read(row, self.layer))
        if centered and len(self._cosines) * cosines.size < _KEPT_COSINES:
            self._cosines[row] = cosines
        return cosines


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
