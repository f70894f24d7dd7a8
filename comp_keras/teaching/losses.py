"""The compositional loss Lc of Stone et al. (2017)."""

from keras import ops

from comp_keras.core.aliases import Tensor
from comp_keras.core.distribution import batch_mean
from comp_keras.layers.mask_reapply import shrink_mask

AUTO = "auto"
# By how the mask is shrunk. An averaged one asks for activations that the scene cannot give.
AUTO_WEIGHTS = {"any": 10.0, "area": 3.0}


def counted_cells(own: Tensor, others: Tensor, maps: Tensor, variant: str, shrink: str) -> Tensor:
    """Return m' on the grid of some maps, from the (N, H, W) masks of an object and of the others.

    Under `"any"`, a cell belongs to every object that it touches. It is left out only if the
    object itself is not among those.
    """
    own, others = (shrink_mask(mask, maps, shrink) for mask in (own, others))
    return own if variant == "object_only" else ops.maximum(own, 1 - others)


def capped(terms: Tensor, discriminative: Tensor) -> Tensor:
    """Scale the objects' Lc down to half of Ld, if it is more. The factor has no gradient.

    A pretrained network cannot make its activations small, and a larger Lc would ruin its features.
    """
    ceiling = batch_mean(discriminative * ops.ones_like(terms)) / 2
    return terms * ops.minimum(1.0, ops.divide_no_nan(ceiling, batch_mean(terms)))


def compositional_loss(
    masked: Tensor, unmasked: Tensor, keep: Tensor, weight: float | str, auto_weight: float
) -> Tensor:
    """Return one layer's term of Lc for each object: lambda times the mean squared difference.

    Args:
        masked: (N, h, w, D) activations of the objects alone.
        unmasked: (N, h, w, D) activations of their scenes.
        keep: (N, h, w, 1) m', where the scene's activations count.
        weight: Lambda. `"auto"` is `auto_weight`, divided by the scenes' mean squared activation
            where that is above 1, as it is in many pretrained networks.
        auto_weight: One of `AUTO_WEIGHTS`, on the scale of Ld.
    """
    masked, unmasked = ops.cast(masked, "float32"), ops.cast(unmasked, "float32")
    difference = masked - unmasked * keep
    error = ops.mean(ops.square(difference), axis=(1, 2, 3))
    if weight == AUTO:
        weight = auto_weight / ops.maximum(batch_mean(ops.square(unmasked)), 1.0)
    return weight * error
