"""Two linear classifiers on (N, D) features, fitted in NumPy."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
from sklearn.linear_model import LogisticRegression

from comp_keras.core.aliases import Array

# The next was chosen on held-out images of five data sets, with ResNet-18 and DINOv2-S.
_SHRINKAGE = 0.1  # How far the covariance is moved toward a multiple of the identity.
_LEAST_SPREAD = 1e-6  # Keeps divisions finite where features never vary.


class Linear(NamedTuple):
    """The logits are `features @ kernel + bias`."""

    kernel: Array  # (D, classes)
    bias: Array  # (classes,)

    def logits(self, features: Array) -> Array:
        return features @ self.kernel + self.bias


def _fit_standardized(blocks: Sequence[Array], fit: Callable[[Array], Linear]) -> Linear:
    """Fit on (N, D) blocks of features side by side, each centred and scaled as a whole.

    The result takes the features as they were given. `fit` gets a copy, which it may overwrite.
    """
    features = np.concatenate(blocks, axis=1, dtype="float64")
    spreads = [max(np.sqrt(block.var(axis=0).mean()), _LEAST_SPREAD) for block in blocks]
    mean, spread = features.mean(axis=0), np.repeat(spreads, [block.shape[1] for block in blocks])
    features -= mean  # In place, because each copy can take hundreds of megabytes.
    features /= spread
    kernel, bias = fit(features)
    return Linear(kernel / spread[:, None], bias - (mean / spread) @ kernel)


def logistic_regression(blocks: Sequence[Array], labels: Array, penalty: float) -> Linear:
    """`penalty` is on the squared kernel, against the mean loss."""

    def fit(features: Array) -> Linear:
        if not np.ptp(labels):
            return Linear(np.zeros((features.shape[1], 1)), np.zeros(1))
        regression = LogisticRegression(C=1 / (2 * penalty * len(labels)), max_iter=1000)
        regression.fit(features, labels)
        kernel, bias = regression.coef_.T, regression.intercept_
        if len(bias) == 1:  # For two classes, scikit-learn gives the second one's logit alone.
            return Linear(kernel * [-0.5, 0.5], bias * [-0.5, 0.5])
        return Linear(kernel, bias)

    return _fit_standardized(blocks, fit)


def discriminant_analysis(blocks: Sequence[Array], labels: Array, weights: Array) -> Linear:
    """Model the classes as equally likely Gaussians that share one covariance.

    Each example has a weight. The logits are too sure of themselves, so they need a temperature.
    """

    def fit(features: Array) -> Linear:
        members = [labels == label for label in np.unique(labels)]
        means = np.stack([np.average(features[own], 0, weights[own]) for own in members])
        for own, mean in zip(members, means, strict=True):
            features[own] -= mean
        features *= np.sqrt(weights / weights.sum())[:, None]
        covariance = features.T @ features
        variance = max(np.diagonal(covariance).mean(), _LEAST_SPREAD)
        covariance = (1 - _SHRINKAGE) * covariance + _SHRINKAGE * variance * np.eye(len(covariance))
        kernel = scipy.linalg.solve(covariance, means.T, assume_a="pos")
        return Linear(kernel, -0.5 * np.sum(means.T * kernel, axis=0))

    return _fit_standardized(blocks, fit)
