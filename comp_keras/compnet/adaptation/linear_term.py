"""Fitting the linear term, and how much say it gets."""

import numpy as np
import scipy.optimize
from sklearn.linear_model import LogisticRegression

from comp_keras.compnet.adaptation.corpus import CLEAN
from comp_keras.compnet.adaptation.observe import Observed
from comp_keras.compnet.adaptation.temperatures import cross_entropy
from comp_keras.compnet.auto.calibration import Calibrator
from comp_keras.compnet.auto.linear_term import LinearTerm, blend
from comp_keras.core.aliases import Array

_PENALTY = 0.01  # On the squared weights, against the mean loss, for features of unit spread.
_USUAL_SHARES = np.array([0.75, 1.0, 1.0])  # Few held-out images leave the shares near these.
_PULL_TO_USUAL = np.array([0.05, 0.05, 0.002])


def fit_linear_weights(term: LinearTerm, unoccluded: Observed) -> None:
    """Fit a logistic regression to clean images, which count twice, and their reframed copies."""
    weights = np.where(unoccluded.column("kind") == CLEAN, 2.0, 1.0)
    kernel, bias = logistic_regression(
        unoccluded.sighting.pooled, unoccluded.column("label"), weights
    )
    term.kernel.assign(kernel)
    term.bias.assign(bias)


def logistic_regression(features: Array, labels: Array, weights: Array) -> tuple[Array, Array]:
    """Return the (D, classes) kernel and the bias for (N, D) features of weighted examples."""
    features = features.astype("float64")
    mean = features.mean(axis=0)
    spread = max(np.std(features - mean), 1e-6)
    regression = LogisticRegression(C=1 / (2 * _PENALTY * weights.sum()), max_iter=1000)
    regression.fit((features - mean) / spread, labels, weights)
    kernel, bias = regression.coef_.T / spread, regression.intercept_
    if len(bias) == 1:  # For two classes, scikit-learn gives the second one's logit alone.
        kernel, bias = kernel * [-0.5, 0.5], bias * [-0.5, 0.5]
    return kernel, bias - mean @ kernel


def fit_linear_shares(term: LinearTerm, gauges: Calibrator, unseen: Observed, images: int) -> None:
    """Choose the blend of least cross-entropy on examples that show `images` held-out images."""
    linear = unseen.sighting.pooled @ term.kernel.numpy() + term.bias.numpy()
    hidden, labels = np.asarray(gauges.hidden_share(unseen.sighting)), unseen.column("label")

    def loss(shares: Array) -> float:
        logits = blend(unseen.logits.astype("float64"), linear, hidden, shares)
        pull = _PULL_TO_USUAL @ np.square(shares - _USUAL_SHARES)
        return cross_entropy(logits, labels, images) + pull

    term.shares.assign(
        scipy.optimize.minimize(loss, _USUAL_SHARES, bounds=[(0, 1), (0, 4), (0, 4)]).x
    )
