"""What a classifier's output means: logits, or probabilities already."""

import keras
from keras import ops

from comp_keras.backbones.graph import Graph
from comp_keras.core.aliases import Tensor

_TRANSPARENT = (keras.layers.Flatten, keras.layers.Reshape, keras.layers.Identity)


def output_activation(graph: Graph) -> str | None:
    """Return `"softmax"` or `"sigmoid"` if the model ends in one, else None for logits."""
    for step in reversed(graph.steps_for(graph.outputs[:1])):
        operation = step.operation
        activation = getattr(operation, "activation", None)
        name = getattr(activation, "__name__", type(operation).__name__).lower()
        if name in ("softmax", "sigmoid"):
            return name
        only_casts = isinstance(operation, keras.layers.Activation) and name == "linear"
        if not only_casts and not isinstance(operation, _TRANSPARENT):
            break
    return None


def to_probabilities(outputs: Tensor, activation: str | None, multi_label: bool) -> Tensor:
    """Return one float32 probability per class. A lone exclusive output stands for two classes."""
    outputs = ops.cast(outputs, "float32")
    lone = outputs.shape[-1] == 1
    if activation is None:
        outputs = ops.sigmoid(outputs) if multi_label or lone else ops.softmax(outputs)
    return ops.concatenate([1 - outputs, outputs], -1) if lone and not multi_label else outputs
