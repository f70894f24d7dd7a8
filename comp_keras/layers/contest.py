"""The result of weighing object models against occluder models, and how to read it."""

from typing import NamedTuple

from keras import ops

from comp_keras.core.aliases import Tensor
from comp_keras.layers.numerics import argmax


class Contest(NamedTuple):
    """How well each class, and each occluder model, explains each position of one layer.

    N counts the occluder models. It is 1 if the best one is chosen per position.
    """

    scores: Tensor  # (B, classes): the best of `pair_scores`.
    pair_scores: Tensor  # (B, classes, mixtures, N): the mean over positions of the winner.
    objects: Tensor  # (B, h, w, classes, mixtures): log likelihoods, with 1 - prior.
    occluders: Tensor  # (B, h, w, N): log likelihoods, with the prior.
    nearest_cosine: Tensor = None  # (B, h, w): to the nearest kernel, if features were the input.


class ClassView(NamedTuple):
    """A contest as one class per image sees it."""

    mixture: Tensor  # (B,): its winning mixture.
    likelihood: Tensor  # (B, h, w): that mixture's log likelihood.
    occlusion: Tensor  # (B, h, w): the occluder's lead over it; positive where occluded.


def view_of_class(contest: Contest, class_id: Tensor = None) -> ClassView:
    """Read a contest for one class number, for one per image (B,), or else for the winners."""
    if class_id is None:
        class_id = argmax(contest.scores)
    one_per_image = ops.zeros_like(contest.scores[:, 0], "int32")
    class_id = one_per_image + ops.cast(ops.reshape(class_id, (-1,)), "int32")
    pairs = pick(contest.pair_scores, class_id, axis=1)
    mixture = argmax(ops.max(pairs, axis=-1))
    occluder = argmax(pick(pairs, mixture, axis=1))
    likelihood = pick(pick(contest.objects, class_id, axis=3), mixture, axis=3)
    return ClassView(mixture, likelihood, pick(contest.occluders, occluder, axis=3) - likelihood)


def pick(tensor: Tensor, index: Tensor, axis: int) -> Tensor:
    """Drop an axis of a batch, by taking from each image the entry that `index` (B,) names."""
    shape = [-1] + [1] * (len(tensor.shape) - 1)
    shape[axis] = tensor.shape[axis]
    chosen = ops.reshape(ops.one_hot(index, shape[axis], dtype=tensor.dtype), shape)
    return ops.sum(tensor * chosen, axis=axis)
