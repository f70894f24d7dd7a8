"""The loss with which `fit` trains a CompositionalNet. `head.py` explains the symbols.

    loss  = cross-entropy + g1 sum(backbone weights^2) + g2 L_vmf + g3 L_mix
    L_vmf = mean_p (1 - max_k mu[k].f[p])
    L_mix = -mean_p visible[p] log sum_k alpha[y,m,p,k] L[p,k], for the label y and its best m

L_vmf keeps the kernels at the centres of their clusters, and L_mix keeps alpha a model of its
class. The authors' code takes L_mix = -s[y] instead. With several heads, each adds its two terms.
"""

from collections.abc import Sequence

from keras import ops

from comp_keras.compnet.head import CompositionalHead, HeadScores, view_of_class
from comp_keras.compnet.recipe import Recipe
from comp_keras.core.aliases import Tensor

LOSS_NAMES = ("classification_loss", "weight_loss", "vmf_loss", "mixture_loss")


def loss_weights(recipe: Recipe) -> dict[str, float]:
    """Return the weight of each term by its name, without those whose weight is zero."""
    weights = (1, recipe.weight_decay, recipe.vmf_weight, recipe.mixture_weight)
    return {name: weight for name, weight in zip(LOSS_NAMES, weights, strict=True) if weight}


def total_loss(terms: Sequence[Tensor], recipe: Recipe) -> Tensor:
    """Weigh and add the four terms, which come in the order of `LOSS_NAMES`."""
    return sum(w * terms[LOSS_NAMES.index(name)] for name, w in loss_weights(recipe).items())


def weight_loss(weights: Sequence[Tensor]) -> Tensor:
    return sum((ops.sum(ops.square(weight)) for weight in weights), ops.zeros(()))


def vmf_loss(head_scores: HeadScores) -> Tensor:
    """Return L_vmf for each image."""
    return ops.mean(1 - head_scores.nearest_cosine, axis=(1, 2))


def mixture_loss(
    head: CompositionalHead, head_scores: HeadScores, labels: Tensor, form: str
) -> Tensor:
    """Return L_mix for each image, in the paper's `"visible"` form or the code's `"score"` form."""
    if form == "score":
        return -ops.sum(head_scores.scores * ops.one_hot(labels, head.mixture.num_classes), axis=-1)
    view = view_of_class(head_scores, labels)
    likelihood = view.likelihood - ops.log(1 - head.mixture.occlusion_prior)
    return -ops.mean(ops.where(view.occlusion <= 0, likelihood, 0.0), axis=(1, 2))
