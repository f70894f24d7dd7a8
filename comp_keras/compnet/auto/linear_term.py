"""The linear term: a linear classifier that is blended in while little is hidden, and its fitting.

The heads expect each part in its usual place, so they do badly on a crop that holds only a piece of
its object. A linear classifier on pooled features copes with that, but occluders mislead it.
"""

import numpy as np
import scipy.optimize
from keras import ops
from sklearn.linear_model import LogisticRegression

from comp_keras.compnet.auto.calibration import Calibrator, HeadOutputs
from comp_keras.compnet.auto.search import cross_entropy
from comp_keras.compnet.base_layers import OptionalLayer
from comp_keras.compnet.examples import CLEAN
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.tensors import never_zero

# These were chosen on held-out crops from PASCAL VOC, with ResNet-18 and DINOv2-S.
_FADING = 4  # The term fades as (1 - hidden share)^4, so a third is left with a quarter hidden.
_PENALTY = 0.01  # On the squared kernel, against the mean loss, for features of unit spread.
# The blend's weights start from these usual values. A penalty on the squared distance keeps them
# near those values when few images are held out.
_USUAL_BLEND, _PULL_TO_USUAL = np.array([0.75, 1.0, 1.0]), np.array([0.05, 0.05, 0.002])


class LinearTerm(OptionalLayer, saved_as="linear_term", since_format=2):
    """Blends the heads' logits with those of a linear classifier on the visible features."""

    def __init__(self, num_classes: int, depth: int) -> None:
        super().__init__()
        self.kernel = self.add_table("kernel", (depth, num_classes))
        self.bias = self.add_table("bias", (num_classes,))
        self.blend_weights = self.add_table("shares", (3,))
        self.built = True

    def call(self, logits: Tensor, pooled: Tensor, hidden: Tensor) -> Tensor:
        """Map (B, classes) logits, (B, D) features and the (B,) hidden share to new logits."""
        linear = ops.matmul(pooled, self.kernel) + self.bias
        return blend(logits, linear, ops.stop_gradient(hidden), never_zero(self.blend_weights))


def blend(logits: Tensor, linear: Tensor, hidden: Tensor, weights: Tensor) -> Tensor:
    """Mix the heads' (B, classes) logits with linear ones, according to the (B,) hidden share.

    With nothing hidden, the heads lose the fraction `weights[0]`, and the linear logits count
    `weights[1]` times. With much hidden, the heads' logits shrink although they still point to the
    right class, and `weights[2]` scales them up again.
    """
    visible, boost = (1 - hidden[:, None]) ** _FADING, hidden[:, None] ** 2
    return (1 - visible * weights[0] + boost * weights[2]) * logits + visible * weights[1] * linear


def fit_linear_term(
    term: LinearTerm,
    calibrator: Calibrator,
    unoccluded: HeadOutputs,
    held_out: HeadOutputs,
    held_out_images: int,
) -> HeadOutputs:
    """Fit the classifier without the held-out images, the blend on those, and then refit on all.

    Returns `held_out` with the blended logits from before the refit.
    """
    fit_classifier(term, unoccluded.where(~unoccluded.column("held_out")))
    fit_blend(term, calibrator, held_out, held_out_images)
    logits = term.call(
        held_out.logits, held_out.stats.pooled, calibrator.hidden_share(held_out.stats)
    )
    fit_classifier(term, unoccluded)
    return held_out._replace(logits=np.asarray(logits))


def fit_classifier(term: LinearTerm, unoccluded: HeadOutputs) -> None:
    """Fit a logistic regression. Clean images count twice as much as truncated or distant ones."""
    weights = np.where(unoccluded.column("kind") == CLEAN, 2.0, 1.0)
    kernel, bias = logistic_regression(unoccluded.stats.pooled, unoccluded.column("label"), weights)
    term.kernel.assign(kernel)
    term.bias.assign(bias)


def fit_blend(
    term: LinearTerm, calibrator: Calibrator, held_out: HeadOutputs, held_out_images: int
) -> None:
    """Choose the blend's weights that give the least cross-entropy on the held-out examples."""
    linear = held_out.stats.pooled @ term.kernel.numpy() + term.bias.numpy()
    hidden, labels = np.asarray(calibrator.hidden_share(held_out.stats)), held_out.column("label")

    def loss(weights: Array) -> float:
        logits = blend(held_out.logits.astype("float64"), linear, hidden, weights)
        penalty = _PULL_TO_USUAL @ np.square(weights - _USUAL_BLEND)
        return cross_entropy(logits, labels, held_out_images) + penalty

    found = scipy.optimize.minimize(loss, _USUAL_BLEND, bounds=[(0, 1), (0, 4), (0, 4)])
    term.blend_weights.assign(found.x)


def logistic_regression(
    features: Array, labels: Array, weights: Array, penalty: float = _PENALTY
) -> tuple[Array, Array]:
    """Return the (D, classes) kernel and the bias for (N, D) features of weighted examples."""
    if not np.ptp(labels):
        return np.zeros((features.shape[1], 1)), np.zeros(1)
    features = features.astype("float64")
    mean = features.mean(axis=0)
    spread = max(np.std(features - mean), 1e-6)
    regression = LogisticRegression(C=1 / (2 * penalty * weights.sum()), max_iter=1000)
    regression.fit((features - mean) / spread, labels, weights)
    kernel, bias = regression.coef_.T / spread, regression.intercept_
    if len(bias) == 1:  # For two classes, scikit-learn gives the second one's logit alone.
        kernel, bias = kernel * [-0.5, 0.5], bias * [-0.5, 0.5]
    return kernel, bias - mean @ kernel
