"""The compositional loss Lc of Stone et al. (2017)."""

from keras import ops

from comp_keras.core.aliases import Tensor
from comp_keras.core.distribution import batch_mean
from comp_keras.layers.mask_reapply import shrink_mask

AUTO = "auto"
AUTO_WEIGHT = 3.0


def compositional_loss(
    masked: Tensor, unmasked: Tensor, keep: Tensor, weight: float | str, auto_scale: float
) -> Tensor:
    """Return one layer's term of Lc for each object: lambda times the mean squared difference.

    Args:
        masked: (N, h, w, D) activations of the objects alone.
        unmasked: (N, h, w, D) activations of their scenes.
        keep: (N, H, W) m', where the scene's activations count.
        weight: Lambda. `"auto"` is 3, divided by the scenes' mean squared activation where that
            is above 1, as it is in many pretrained networks.
        auto_scale: Multiplies the `"auto"` lambda, to follow the scale of Ld.
    """
    masked, unmasked = ops.cast(masked, "float32"), ops.cast(unmasked, "float32")
    difference = masked - unmasked * shrink_mask(keep, unmasked)
    error = ops.mean(ops.square(difference), axis=(1, 2, 3))
    if weight == AUTO:
        weight = auto_scale * AUTO_WEIGHT / ops.maximum(batch_mean(ops.square(unmasked)), 1.0)
    return weight * error
