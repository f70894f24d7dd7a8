"""The clustering initialisation of one layer's head: vocabulary, then classes, then occluders."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from comp_keras.compnet.adaptation.classes import MIXTURE_ROUNDS, ClassModel, fit_class
from comp_keras.compnet.adaptation.corpus import Example, FeatureDataset
from comp_keras.compnet.adaptation.occluders import fit_occluders, group_backgrounds
from comp_keras.compnet.adaptation.vocabulary import Vocabulary, learn_vocabulary, sample_vectors
from comp_keras.compnet.clustering import smooth_mixtures
from comp_keras.compnet.head import CompositionalHead, fit_to_grid
from comp_keras.compnet.recipe import Recipe, Settings
from comp_keras.core.aliases import Array
from comp_keras.core.progress import Progress

_KEPT_COSINES = 2**25  # 128 MB.


class Initializer:
    """Sets a head's weights under one choice of settings after another.

    It remembers whatever the next choice can use again, which is what makes the search quick.

    Args:
        head: A built head, which is changed in place.
        corpus: The features.
        layer: Which of its layers.
        recipe: The settings that no choice changes.
        rng: The source of all randomness.
        progress: Shows the clustering.
    """

    def __init__(
        self,
        head: CompositionalHead,
        corpus: FeatureDataset,
        layer: int,
        recipe: Recipe,
        rng: np.random.Generator,
        progress: Progress,
    ) -> None:
        self.head, self.corpus, self.layer = head, corpus, layer
        self._recipe, self._rng, self._progress = recipe, rng, progress
        self._vectors = sample_vectors(corpus, layer, recipe, rng)
        self._grid = corpus.store.grid([example.row for example in corpus.clean], layer)
        self._vocabularies: dict[bool, tuple[Vocabulary, list[Array]]] = {}  # By centring.
        self._viewpoints: dict[Any, Array] = {}
        self._last_fits: dict[int, tuple[Any, ClassModel]] = {}  # By class, with what each was for.
        self._cosines: dict[int, Array] = {}  # By row, to the centred kernels.

    def initialize(self, examples: Sequence[Example], settings: Settings) -> None:
        """Set all weights but the temperature, with the classes learned from these clean images."""
        head, concentration = self.head, settings["concentration"]
        vocabulary, occluder_groups = self._vocabulary(settings["centered"])
        head.vmf.kernels.assign(vocabulary.kernels)
        head.vmf.concentration.assign(concentration)
        if head.vmf.centered:
            head.vmf.center.assign(vocabulary.center)
        head.mixture.set_mixtures(self._alpha(examples, vocabulary, settings))
        head.competition.occluders.assign(fit_occluders(occluder_groups, vocabulary, concentration))
        head.set_occlusion_prior(settings["occlusion_prior"])

    def _vocabulary(self, centered: bool) -> tuple[Vocabulary, list[Array]]:
        """Return the kernels, and the (N, D) vectors of each occluder model."""
        if centered not in self._vocabularies:
            shared = (self._recipe, self._rng, self._progress)
            vocabulary = learn_vocabulary(self._vectors, centered, *shared)
            groups = group_backgrounds(self._vectors.backgrounds, vocabulary.center, *shared)
            for rows in self.corpus.white_and_noise if self._recipe.white_and_noise else ():
                maps = self.corpus.store.stack(rows, self.layer)
                groups.append(maps.reshape(-1, maps.shape[-1]))
            self._vocabularies[centered] = vocabulary, groups
        return self._vocabularies[centered]

    def _alpha(
        self, examples: Sequence[Example], vocabulary: Vocabulary, settings: Settings
    ) -> Array:
        """Return (classes, mixtures, h, w, K). An unused mixture stays zero, and never wins."""
        mixture = self.head.mixture
        shape = (mixture.num_classes, mixture.num_mixtures, *mixture.grid, len(vocabulary.kernels))
        alpha = np.zeros(shape, "float32")
        smoothing = (settings["spatial_smoothing"], settings["class_smoothing"])
        # EM sharpens alpha around each image's own kernels, which is what smoothing works against.
        rounds = 0 if any(smoothing) else MIXTURE_ROUNDS
        for label in range(mixture.num_classes):
            rows = tuple(example.row for example in examples if example.label == label)
            model = self._class_model(label, rows, settings, rounds)
            smoothed = smooth_mixtures(model.alpha, model.sizes, *smoothing)
            alpha[label, : len(smoothed)] = fit_to_grid(smoothed, mixture.grid, first_axis=1)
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
        """Keep as many as fit for the centred kernels, which nearly all of the search uses."""
        if centered and row in self._cosines:
            return self._cosines[row]
        cosines = self._vocabulary(centered)[0].cosines(self.corpus.store.read(row, self.layer))
        if centered and len(self._cosines) * cosines.size < _KEPT_COSINES:
            self._cosines[row] = cosines
        return cosines
