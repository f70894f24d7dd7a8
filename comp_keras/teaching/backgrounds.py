"""Our two additions to teaching, which need only the mean feature of each image's background.

    discount   L(logits + log p(class | background)), in training only
    evidence   weight x the variance, over the images, of the logits of their backgrounds alone

With the discount, a model earns nothing by learning what the background already says (Clark et al.
2019). The evidence term asks the background for no class scores. By itself it can do great harm, so
its weight follows how much the backgrounds say, and it never acts without the discount.

The background is what no mask touches. Without a mask, it is the outermost ring of cells.
"""

from typing import NamedTuple

import keras
import numpy as np
import scipy.optimize
import tensorflow as tf
from keras import ops
from scipy.special import log_softmax

from comp_keras.backbones.features import early_map
from comp_keras.backbones.graph import Graph, Slot, infer
from comp_keras.backbones.tokens import TokenGrid
from comp_keras.compnet.auto.linear_models import Linear
from comp_keras.core.aliases import Array, Size, Tensor
from comp_keras.core.distribution import batch_mean
from comp_keras.core.tensors import shrink_mask
from comp_keras.teaching.regression import balanced, softmax_regression

# These were chosen on the training and validation parts of four data sets (Waterbirds, surgical
# tools, chess pieces and vehicles), with frozen ResNet-18 and DINOv2-S.
_COMPONENTS = 4  # The classifier of backgrounds sees this many principal components.
_PENALTY, _FOLDS = 1e-3, 5
_EVIDENCE_WEIGHT = 0.6  # This is multiplied by the classifier's `information`.
_LEAST_PROBABILITY = 0.025  # No discount is larger than its logarithm, up to ten classes.
# These were set by hand.
FEWEST_IMAGES = 40  # Fewer cannot show what the backgrounds say.
_LEAST_INFORMATION = 0.02  # Backgrounds that say less are left alone.
_LEAST_RING_SIDE = 4  # On a smaller grid, the ring is nearly the whole image.


class BackgroundReader(NamedTuple):
    """Finds the background in one layer's output, which is a map or else tokens on a `grid`."""

    slot: Slot
    grid: TokenGrid | None

    @classmethod
    def early(cls, graph: Graph, start: Slot, size: Size) -> "BackgroundReader":
        """Read a layer whose cells see so little that those of the background miss the object."""
        return cls(*early_map(graph, start, size))

    def mean(self, values: Tensor, masks: Tensor, shrink: str = "any") -> tuple[Tensor, Tensor]:
        """Return the (B, D) mean of each background, and (B,) 1 where an image has any.

        `masks` is (B, H, W) and 1 on all objects, or None. `shrink` is as in `MaskReapply`.
        """
        maps = ops.cast(values if self.grid is None else self.grid.as_map(values), "float32")
        inside = tf.pad(tf.ones_like(maps[:, 1:-1, 1:-1, :1]), [[0, 0], [1, 1], [1, 1], [0, 0]])
        is_large = tf.reduce_min(tf.shape(maps)[1:3]) >= _LEAST_RING_SIDE
        inside = inside[:, : tf.shape(maps)[1], : tf.shape(maps)[2]]  # For a side of one cell.
        cells = (1 - inside) * tf.cast(is_large, "float32")
        if masks is not None:
            touched = shrink_mask(masks, maps, shrink)
            cells = tf.where(tf.reduce_max(touched, (1, 2), keepdims=True) > 0, 1 - touched, cells)
        count = tf.reduce_sum(cells, (1, 2))
        mean = tf.math.divide_no_nan(tf.reduce_sum(cells * maps, (1, 2)), count)
        return mean, tf.sign(count[:, 0])

    def filled(self, values: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """As `mean`, with the mean at every position of the layer's output."""
        mean, has_background = self.mean(values, masks)
        mean = mean[:, None, None] if self.grid is None else mean[:, None]
        return tf.broadcast_to(tf.cast(mean, values.dtype), tf.shape(values)), has_background


class BackgroundClassifier(NamedTuple):
    """A small, class-balanced classifier of the backgrounds' mean features."""

    model: Linear
    held_out_logits: Array  # (N, classes), each from a fit without that image.
    information: float  # The fraction of a guess's cross-entropy that those logits save.

    @classmethod
    def fit(
        cls, means: Array, targets: Array, components: int = _COMPONENTS
    ) -> "BackgroundClassifier":
        """Fit (N, D) features to (N, classes) rows that sum to 1."""
        centre = means.mean(axis=0)
        axes = np.linalg.svd(means - centre, full_matrices=False)[2][:components].T
        reduced, weights = (means - centre) @ axes, balanced(targets)
        folds = np.argsort(np.argsort(targets.argmax(axis=1), kind="stable")) % _FOLDS
        logits = np.zeros(targets.shape)
        for held_out in (folds == fold for fold in range(_FOLDS)):
            rest = targets[~held_out]
            kernel, bias = softmax_regression(reduced[~held_out], rest, balanced(rest), _PENALTY)
            logits[held_out] = reduced[held_out] @ kernel + bias
        present = targets.any(axis=0)

        def loss(scale: float) -> float:
            log_probabilities = log_softmax(scale * logits[:, present], axis=1)
            return -np.average(np.sum(targets[:, present] * log_probabilities, 1), weights=weights)

        # The scale shrinks the classifier to what holds up on images that it has not seen.
        best = scipy.optimize.minimize_scalar(loss, bounds=(0, 1), method="bounded")
        kernel, bias = softmax_regression(reduced, targets, weights, _PENALTY)
        model = Linear(best.x * axes @ kernel, best.x * (bias - centre @ axes @ kernel))
        return cls(model, logits, float(1 - best.fun / loss(0)) if present.sum() > 1 else 0.0)

    @property
    def is_useful(self) -> bool:
        return self.information >= _LEAST_INFORMATION

    @property
    def evidence_weight(self) -> float:
        return _EVIDENCE_WEIGHT * self.information


def discounts(means: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """Return (B, classes): the floored log probabilities that a background gives the classes."""
    floor = np.log(_LEAST_PROBABILITY * min(1, 10 / bias.shape[0]))
    return tf.maximum(tf.nn.log_softmax(tf.matmul(means, kernel) + bias), floor)


def evidence(logits: Tensor, weights: Tensor) -> Tensor:
    """Return each image's part in the variance of (B, classes) logits, as a mean over classes."""
    logits, weights = logits - tf.reduce_mean(logits, 1, keepdims=True), weights[:, None]
    mean = tf.math.divide_no_nan(batch_mean(weights * logits, axis=0), batch_mean(weights))
    return tf.reduce_mean(weights * tf.square(logits - mean), axis=1)


class Discount:
    """What a training step needs of a `BackgroundClassifier`. Each `fit` sets it anew.

    If training changes the layer that the classifier reads, it goes on reading that layer under a
    copy of the weights from when it was fitted.
    """

    def __init__(self, graph: Graph, reader: BackgroundReader, classes: int, follows: bool) -> None:
        def variable(values: Array) -> tf.Variable:
            return tf.Variable(values, trainable=False)

        self._graph, self.reader, self.follows = graph, reader, follows
        self._kernel = variable(np.zeros((reader.slot.shape[-1], classes), "float32"))
        self._bias = variable(np.zeros(classes, "float32"))
        self.evidence_weight = variable(np.zeros((), "float32"))
        layers = (step.operation for step in graph.steps_for([reader.slot]) if follows)
        weights = {id(w): w for layer in layers for w in getattr(layer, "weights", ())}
        self._copies = [(weight, variable(weight.numpy())) for weight in weights.values()]

    @property
    def variables(self) -> list[tf.Variable]:
        return [self._kernel, self._bias, self.evidence_weight, *(c for _, c in self._copies)]

    def take(self, classifier: BackgroundClassifier) -> None:
        fitted = [*classifier.model, classifier.evidence_weight]
        values = [
            *(np.asarray(x, "float32") for x in fitted),
            *(weight.numpy() for weight, _ in self._copies),
        ]
        for variable, value in zip(self.variables, values, strict=True):
            variable.assign(value)

    def __call__(self, scenes: dict[Slot, Tensor], start: Slot, masks: Tensor) -> Tensor:
        """Return the (B, classes) discounts, from a step's values and its (B, H, W) masks."""
        slot = self.reader.slot
        if self.follows:
            with keras.StatelessScope([(w, copy.read_value()) for w, copy in self._copies]):
                scenes = self._graph.run(scenes[start], [slot], infer, start)
        means, has_background = self.reader.mean(tf.stop_gradient(scenes[slot]), masks)
        return has_background[:, None] * discounts(means, self._kernel, self._bias)
