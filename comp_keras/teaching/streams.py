"""The unmasked and the masked pass through one set of weights."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from comp_keras.backbones.graph import Graph, Slot, Step, Values
from comp_keras.core.aliases import Tensor
from comp_keras.layers.mask_reapply import MaskReapply

_GEOMETRIC_LAYERS = (
    keras.layers.AugMix,
    keras.layers.CenterCrop,
    keras.layers.CutMix,
    keras.layers.MixUp,
    keras.layers.RandAugment,
    keras.layers.RandomCrop,
    keras.layers.RandomElasticTransform,
    keras.layers.RandomFlip,
    keras.layers.RandomPerspective,
    keras.layers.RandomRotation,
    keras.layers.RandomShear,
    keras.layers.RandomTranslation,
    keras.layers.RandomZoom,
)


def refuse_geometric_layers(layer: Any) -> None:
    """Refuse layers that would move the two streams and the masks apart."""
    if isinstance(layer, _GEOMETRIC_LAYERS):
        raise ValueError(
            f"Layer {layer.name!r} ({type(layer).__name__}) moves the image but not its masks. "
            "Take it out of the model, and augment images and masks together in the data pipeline."
        )
    for inner in getattr(layer, "layers", ()):
        refuse_geometric_layers(inner)


def run_masked(
    graph: Graph,
    taps: Sequence[Slot],
    objects: Tensor,
    masks: Tensor,
    unmasked: Values,
    reapply: MaskReapply | None,
    training: bool,
) -> Values:
    """Run objects on black through the graph, with their masks multiplied in at the taps.

    No variable changes. BatchNormalization uses the statistics of the unmasked batch, so that
    both streams compute one function, as they do at inference.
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

    return graph.run(objects, [*graph.outputs, *taps], call)


def _batch_statistics(layer: keras.Layer, inputs: Tensor) -> list[tuple[Any, Tensor]]:
    rank = len(inputs.shape)
    axes = [axis for axis in range(rank) if axis != layer.axis % rank]
    mean, variance = ops.moments(ops.cast(inputs, "float32"), axes, synchronized=layer.synchronized)
    return [(layer.moving_mean, mean), (layer.moving_variance, variance)]
