"""The linear term: a classifier on the visible positions' features, and the gate that blends it in.

The heads expect each part in its usual place, and round every feature to a kernel. So they do badly
on a crop that holds only a piece of its object, and on classes that are much alike. A linear
classifier on pooled features copes with both, but occluders mislead it.

So the heads, the classifier and any votes each have one weight for a clear image and one for an
occluded image. The gate moves from the first weights to the second as the hidden share rises.
"""

import functools
from collections.abc import Sequence

import numpy as np
import scipy.optimize
from keras import ops

from comp_keras.compnet.auto.calibration import HeadOutputs
from comp_keras.compnet.auto.linear_models import Linear, discriminant_analysis
from comp_keras.compnet.auto.tuning import best_layers, cross_entropy, fit_scale
from comp_keras.compnet.auto.votes import Votes
from comp_keras.compnet.base_layers import Addition
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.tensors import never_zero

# These were chosen on held-out images of five data sets, with ResNet-18 and DINOv2-S.
_GATE = (0.4, 0.4, 1.0)  # An image counts as occluded from this hidden share on; see `clear_share`.
_AUGMENTED_WEIGHT = 0.3  # The weight of all augmented images together, against all given ones.
_PULL_TO_USUAL = 5.0  # Keeps the blend near its usual weights, the more so the fewer are held out.
# The loss for each unit of the heads' weight on a clear image. They help on painted images that
# count as clear, but cost accuracy on clean ones whose classes are much alike.
_COST_OF_HEADS = 0.1


class LinearTerm(Addition):
    """Blends the heads' logits with those of the linear classifier.

    `depth` is the sum of the heads' depths.
    """

    def __init__(self, num_classes: int, depth: int) -> None:
        super().__init__(name="linear_term")
        # The columns for a clear image, and then those for an occluded one. `adapt` fills both from
        # one classifier, but a model of format 5 has two.
        self.kernel = self.add_table("kernel", (2 * depth, 2 * num_classes))
        self.bias = self.add_table("bias", (2 * num_classes,))
        # The fractions of their logits that the heads lose on a clear and on an occluded image, and
        # what earlier formats give back for each unit of the squared hidden share.
        self.blend_weights = self.add_table("blend_weights", (3,))
        self.gate = self.add_table("gate", (3,))
        self.built = True

    def clear_share(self, hidden: Tensor) -> Tensor:
        """Return (B, 1): how far images of those (B,) hidden shares count as clear."""
        end, width, power = ops.unstack(never_zero(self.gate))
        return ops.clip((end - hidden[:, None]) / width, 0, 1) ** power

    def call(self, logits: Tensor, moments: Tensor, hidden: Tensor) -> Tensor:
        """Map (B, classes) logits, `pooling.moments` and (B,) hidden shares to logits."""
        clear, occluded = ops.split(ops.matmul(moments, self.kernel) + self.bias, 2, axis=-1)
        share, weights = self.clear_share(hidden), never_zero(self.blend_weights)
        lost = share * weights[0] + (1 - share) * weights[1] - hidden[:, None] ** 2 * weights[2]
        return (1 - lost) * logits + share * clear + (1 - share) * occluded


def fit_linear_term(
    term: LinearTerm,
    votes: Votes | None,
    depths: Sequence[int],
    outputs: HeadOutputs,
    held_out: HeadOutputs,
    hidden: Array,
) -> Array:
    """Fit the classifier without the held-out images, the blend on those, and then refit on all.

    Args:
        term: Receives the weights.
        votes: Receives its weights in the blend.
        depths: Those of the heads.
        outputs: What the classifier learns from, held out or not, as the final heads see it.
        held_out: The held-out examples, as the validation heads and votes see them.
        hidden: Their (N,) hidden shares.

    Returns:
        The blended logits of the held-out examples, from before the refit.
    """
    labels, training = held_out.column("label"), outputs.where(~outputs.column("held_out"))
    images = len({e.row if e.original is None else e.original for e in held_out.examples})
    judged = _is_given(held_out) | ~_is_given(held_out).any()

    @functools.cache
    def trial(layers: tuple[int, ...]) -> Array:
        return _fit_classifier(training, depths, layers).logits(held_out.moments)

    def loss(layers: tuple[int, ...]) -> float:
        return fit_scale(trial(layers)[judged], labels[judged], images)[1]

    layers = best_layers(loss, len(depths), images)
    members = [held_out.logits, trial(layers)]
    members += [] if votes is None else [held_out.votes]
    term.gate.assign(_GATE)
    clear = np.asarray(term.clear_share(hidden.astype("float32")))
    weights, logits = _fit_blend(members, clear, labels, images)
    kernel, bias = _fit_classifier(outputs, depths, layers)
    term.kernel.assign(np.kron(weights[:, 1], kernel))
    term.bias.assign(np.kron(weights[:, 1], bias))
    term.blend_weights.assign([*(1 - weights[:, 0]), 0])
    if votes is not None:
        votes.blend_weights.assign(weights[:, 2])
    return logits


def _is_given(outputs: HeadOutputs) -> Array:
    return np.array([example.original is None for example in outputs.examples])


def _fit_classifier(outputs: HeadOutputs, depths: Sequence[int], layers: Sequence[int]) -> Linear:
    """Fit on the moments of some layers. The result takes all, and gives the rest no weight."""
    is_given = _is_given(outputs)
    augmented_weight = _AUGMENTED_WEIGHT * is_given.sum() / max(np.sum(~is_given), 1)
    weights = np.where(is_given, 1, min(augmented_weight, 1))
    rows = np.split(np.arange(2 * sum(depths)), np.cumsum([*depths, *depths])[:-1])
    rows = [own for block, own in enumerate(rows) if block % len(depths) in layers]
    blocks = [outputs.moments[:, own] for own in rows]
    model = discriminant_analysis(blocks, outputs.column("label"), weights)
    kernel = np.zeros((2 * sum(depths), len(model.bias)))
    kernel[np.concatenate(rows)] = model.kernel
    return Linear(kernel, model.bias)


def _fit_blend(
    members: Sequence[Array], clear: Array, labels: Array, num_images: int
) -> tuple[Array, Array]:
    """Return the members' weights for clear and for occluded images, and the blended logits.

    Args:
        members: The (N, classes) logits of the heads, of the classifier and of any votes.
        clear: (N, 1), the gate's share of the first weights.
        labels: (N,) class numbers.
        num_images: How many images the examples were made from.
    """
    scales = np.array([fit_scale(logits, labels, num_images)[0] for logits in members])
    scaled = scales * np.stack(members, axis=-1)
    # Usually the classifier decides a clear image alone, and all have an equal say in the others.
    usual = np.stack([np.eye(len(members))[1], np.full(len(members), 1 / len(members))]).ravel()

    def blended(values: Array) -> Array:
        if_clear, if_occluded = values.reshape(2, -1)
        return clear * (scaled @ if_clear) + (1 - clear) * (scaled @ if_occluded)

    def loss(values: Array) -> float:
        penalty = _PULL_TO_USUAL / num_images * np.sum(np.square(values - usual))
        penalty += _COST_OF_HEADS * values[0]
        return cross_entropy(blended(values), labels, num_images) + penalty

    values = scipy.optimize.minimize(loss, usual, bounds=[(0, None)] * len(usual)).x
    return scales * values.reshape(2, -1), blended(values)
