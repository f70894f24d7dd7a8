"""Teaching compositionality to CNNs (Stone et al. 2017): the two streams and their losses.

One set of weights runs twice. The unmasked stream sees a scene X. The masked stream sees one of its
objects alone on black, m X, and the mask is multiplied in again after some layers. With phi_n for
the activations of such a layer, and p(m) for the mask shrunk to that layer's size:

    masked phi_n = phi_n(m X) p(m)                                   `MaskReapply`, `run_masked`
    Lc   = sum_n lambda_n mean((masked phi_n - phi_n(X) m')^2)       `compositional_loss`
    Ld   = gamma L(masked stream, object's label) + (1 - gamma) L(scene, scene's labels)
    loss = Ld + Lc                                                   `TaughtModel.compute_loss`

So an object must give the same activations in its scene as alone. m' says which of the scene's
activations count, and `counted_cells` computes it for each of the paper's variants.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from comp_keras.backbones.graph import Graph, Slot, Step, Values
from comp_keras.core.aliases import Shape, Tensor
from comp_keras.core.checks import check_choice
from comp_keras.core.distribution import batch_mean
from comp_keras.core.tensors import shrink_mask

SHRINKS = ("area", "any")
AUTO = "auto"
# The default lambda for each way of shrinking the mask, chosen on validation scenes. It is lower
# for "area", whose averaged mask asks for activations that the scene cannot give.
AUTO_WEIGHTS = {"any": 10.0, "area": 3.0}


@keras.saving.register_keras_serializable("comp_keras")
class MaskReapply(keras.layers.Layer):
    """Multiplies features by a mask that is shrunk to their size.

    Takes features (B, h, w, D) and a mask (B, H, W), as two arguments or as one list.
    Returns (B, h, w, D).

    Args:
        shrink: `"area"` averages the mask over each cell. `"any"` is 1 wherever a cell touches it.
        **kwargs: As for any Keras layer.

    Examples:
        >>> mask = ops.convert_to_tensor([[[1.0, 1.0], [1.0, 0.0]]])
        >>> float(MaskReapply()(ops.ones((1, 1, 1, 1)), mask)[0, 0, 0, 0])
        0.75
        >>> float(MaskReapply("any")(ops.ones((1, 1, 1, 1)), mask)[0, 0, 0, 0])
        1.0
    """

    def __init__(self, shrink: str = "area", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shrink = check_choice("shrink", shrink, SHRINKS)
        self.supports_masking = True  # `mask` is also the name of Keras's sequence masks.

    def call(self, features: Tensor, mask: Tensor = None) -> Tensor:
        features, mask = _unpack(features, mask)
        return features * ops.cast(shrink_mask(mask, features, self.shrink), features.dtype)

    def compute_output_spec(self, features: Tensor, mask: Tensor = None) -> Tensor:
        features, _ = _unpack(features, mask)
        return keras.KerasTensor(features.shape, self.compute_dtype)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> None:
        return None

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "shrink": self.shrink}


def _unpack(features: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(features, list | tuple):
        features, mask = features
    mask_shape: Shape = () if mask is None else tuple(mask.shape)
    if len(features.shape) != 4 or len(mask_shape) != 3:
        raise ValueError(
            "MaskReapply expects features (batch, h, w, channels) and a mask (batch, H, W), but "
            f"got {tuple(features.shape)} and {mask_shape or 'no mask'}."
        )
    return features, mask


def run_masked(
    graph: Graph,
    taps: Sequence[Slot],
    start: Slot,
    objects: Tensor,
    masks: Tensor,
    unmasked: Values,
    reapply: MaskReapply | None,
    training: bool,
    end: Slot,
) -> Values:
    """Run the masked stream: objects on black, with their masks multiplied in at the `taps`.

    The objects are the value of the slot `start`, and the run stops at `end`.

    No variable changes. BatchNormalization uses the
    statistics of the `unmasked` stream, so that both compute the same function, as at inference.
    """

    def call(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer, state = step.operation, []
        normalizes = isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        if normalizes and kwargs.get("training", training):
            state = _batch_statistics(layer, unmasked[step.inputs[0]])
            kwargs = {**kwargs, "training": False}
        with keras.StatelessScope(state):
            outputs = layer(*args, **kwargs)
        if reapply is not None and step.outputs[0] in taps:
            return ops.cast(reapply(outputs, masks), outputs.dtype)
        return outputs

    return graph.run(objects, [end, *taps], call, start)


def _batch_statistics(layer: keras.Layer, inputs: Tensor) -> list[tuple[Any, Tensor]]:
    rank = len(inputs.shape)
    axes = [axis for axis in range(rank) if axis != layer.axis % rank]
    mean, variance = ops.moments(ops.cast(inputs, "float32"), axes, synchronized=layer.synchronized)
    return [(layer.moving_mean, mean), (layer.moving_variance, variance)]


def counted_cells(own: Tensor, others: Tensor, maps: Tensor, variant: str, shrink: str) -> Tensor:
    """Return m' on the grid of `maps`, from the (N, H, W) masks of an object and of the others.

    The variant `"object_only"` counts the object's own cells. The other two count every cell that
    does not belong to another object. Under `"any"`, a cell that the object shares counts too.
    """
    own, others = (shrink_mask(mask, maps, shrink) for mask in (own, others))
    return own if variant == "object_only" else ops.maximum(own, 1 - others)


def capped(terms: Tensor, discriminative: Tensor) -> Tensor:
    """Scale the objects' Lc down to half of Ld, if it is larger. The factor has no gradient.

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
        auto_weight: One of `AUTO_WEIGHTS`, scaled to suit Ld.
    """
    masked, unmasked = ops.cast(masked, "float32"), ops.cast(unmasked, "float32")
    difference = masked - unmasked * keep
    error = ops.mean(ops.square(difference), axis=(1, 2, 3))
    if weight == AUTO:
        weight = auto_weight / ops.maximum(batch_mean(ops.square(unmasked)), 1.0)
    return weight * error
