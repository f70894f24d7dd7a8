"""The loss terms of CompositionalNets, each with one value per image of a contest."""

from keras import ops

from comp_keras.compnet.head import HeadScores, view_of_class
from comp_keras.core.aliases import Tensor


def vmf_loss(contest: HeadScores) -> Tensor:
    """Return the mean distance from each feature vector to its nearest kernel."""
    return ops.mean(1 - contest.nearest_cosine, axis=(1, 2))


def score_loss(contest: HeadScores, labels: Tensor) -> Tensor:
    """Return L_mix as the authors' code has it: minus the labelled class's score."""
    return -ops.sum(contest.scores * ops.one_hot(labels, contest.scores.shape[-1]), axis=-1)


def visible_loss(contest: HeadScores, labels: Tensor, prior: Tensor) -> Tensor:
    """Return L_mix as the paper has it: minus the log likelihood where the object is visible."""
    view = view_of_class(contest, labels)
    likelihood = view.likelihood - ops.log(1 - prior)
    return -ops.mean(ops.where(view.occlusion <= 0, likelihood, 0.0), axis=(1, 2))
