"""Softmax regression with teaching's additions: offsets on the logits, and the evidence term."""

from typing import Any

import numpy as np
import scipy.optimize
from scipy.special import log_softmax

from comp_keras.compnet.auto.linear_models import Linear
from comp_keras.core.aliases import Array

_MOST_STEPS, _TOLERANCE = 300, 1e-7
_LEAST_SPREAD = 1e-6  # Keeps a division finite where features never vary.


def balanced(targets: Array) -> Array:
    """Return (N,) weights under which each class of (N, classes) rows counts the same."""
    return targets @ (1 / np.maximum(targets.sum(axis=0), 1e-9))


def softmax_regression(
    features: Array,
    targets: Array,
    weights: Array,
    penalty: float,
    offsets: Any = 0.0,
    quiet: Array | None = None,
) -> Linear:
    """Fit a linear classifier to convergence.

    Args:
        features: (N, D).
        targets: (N, classes) rows that sum to 1.
        weights: (N,) weights of the examples.
        penalty: On the squared kernel, against the mean loss, once the features have unit spread.
        offsets: (N, classes), which are added to the logits.
        quiet: (M, D) rows. The sum of their squared logits, without the bias, is added to the loss.
    """
    centre, spread = features.mean(axis=0), max(np.sqrt(features.var(axis=0).mean()), _LEAST_SPREAD)
    inputs = np.asarray((features - centre) / spread, "float32")
    quiet = np.asarray(inputs[:0] if quiet is None else quiet / spread, "float32")
    shares, shape = (weights / weights.sum())[:, None], (inputs.shape[1] + 1, targets.shape[1])

    def loss_and_gradient(values: Array) -> tuple[float, Array]:
        kernel, bias = np.split(values.reshape(shape), [-1])
        single = kernel.astype("float32")
        log_probabilities, silenced = (
            log_softmax(inputs @ single + bias + offsets, 1),
            quiet @ single,
        )
        errors = shares * (np.exp(log_probabilities) - targets)
        loss = penalty * np.sum(kernel**2) - np.sum(shares * targets * log_probabilities)
        slope = inputs.T @ errors.astype("float32") + 2 * (penalty * kernel + quiet.T @ silenced)
        return loss + np.sum(silenced**2, dtype=float), np.vstack([slope, errors.sum(0)]).ravel()

    options = {"maxiter": _MOST_STEPS, "ftol": _TOLERANCE}
    start = np.zeros(shape).ravel()
    found = scipy.optimize.minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options
    ).x.reshape(shape)
    return Linear(found[:-1] / spread, found[-1] - centre / spread @ found[:-1])
