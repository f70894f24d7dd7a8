"""CoD, the dictionary model that CompositionalNets are compared with."""

import numpy as np
import scipy.special
from sklearn.preprocessing import normalize

from comp_keras.compnet.clustering import (
    code_distances,
    directions,
    fit_vmf_mixture,
    kernel_cosines,
    seed_centers,
    split_viewpoints,
)
from comp_keras.core.aliases import Array

_SAMPLES = 20_000
_PSEUDO_IMAGES = 5  # How many images' worth of the class's mean each coefficient starts with.


class PartDictionary:
    """Kernels clustered from (N, h, w, D) features, centred as under the `"auto"` recipe."""

    def __init__(self, features: Array, size: int, rng: np.random.Generator) -> None:
        vectors = features.reshape(-1, features.shape[-1])
        sample = normalize(vectors[rng.permutation(len(vectors))[:_SAMPLES]].astype("float32"))
        self.center = sample.mean(axis=0)
        sample = directions(sample, self.center)
        seeds = seed_centers(sample, size, rng)
        self.kernels = fit_vmf_mixture(sample, seeds, 30, max_steps=15).centers

    def cosines(self, features: Array) -> Array:
        unit = directions(features, np.zeros_like(self.center)).reshape(features.shape)
        return kernel_cosines(unit, self.center, self.kernels)


class DictionaryModel:
    """Bernoulli mixtures of binary part codes, against one Bernoulli occluder model.

    Args:
        codes: (N, h, w, K) codes of the training images.
        labels: Their classes.
        backgrounds: Codes of images without the classes.
        num_mixtures: Viewpoints per class.
        rng: Seeds the viewpoint clustering.
    """

    def __init__(
        self,
        codes: Array,
        labels: Array,
        backgrounds: Array,
        num_mixtures: int,
        rng: np.random.Generator,
    ) -> None:
        self.alpha = np.stack(
            [
                _class_mixtures(codes[labels == label], num_mixtures, rng)
                for label in range(labels.max() + 1)
            ]
        )
        self.beta = _bounded(backgrounds.mean(axis=(0, 1, 2)))

    def __call__(self, codes: Array) -> tuple[Array, Array]:
        """Return class probabilities, and the winning class's occlusion map."""
        codes = codes.astype("float32")
        objects = np.einsum(
            "bhwk,cmhwk->bcmhw", codes, scipy.special.logit(self.alpha), optimize=True
        )
        objects += np.log1p(-self.alpha).sum(axis=-1)
        occluder = codes @ scipy.special.logit(self.beta) + np.log1p(-self.beta).sum()
        scores = np.maximum(objects, occluder[:, None, None]).mean(axis=(3, 4))
        label, mixture = np.unravel_index(
            scores.reshape(len(codes), -1).argmax(axis=1), scores.shape[1:]
        )
        occlusion = occluder - objects[np.arange(len(codes)), label, mixture]
        return scipy.special.softmax(scores.max(axis=2), axis=1), occlusion


def unless_unsure(dense: Array, fallback: Array, threshold: float) -> Array:
    """Combine two models' probabilities as VGG+CoD does: the dense head's, if it is confident."""
    return np.where(dense.max(axis=1, keepdims=True) >= threshold, dense, fallback)


def _class_mixtures(codes: Array, count: int, rng: np.random.Generator) -> Array:
    groups = np.zeros(len(codes), int)
    if count > 1:
        groups = split_viewpoints(code_distances(codes, codes.shape[1:3]), count, rng)
    start = _PSEUDO_IMAGES * codes.mean(axis=(0, 1, 2))
    members = [codes[groups == group] for group in range(count)]
    return _bounded(
        np.stack([(m.sum(axis=0) + start) / (len(m) + _PSEUDO_IMAGES) for m in members])
    )


def _bounded(shares: Array) -> Array:
    return np.clip(shares, 1e-3, 1 - 1e-3).astype("float32")
