"""What a classifier's output means: logits, or probabilities already."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.backbones.graph import Graph, Slot, Step
from comp_keras.core.aliases import Tensor

_TRANSPARENT = (
    keras.layers.Flatten,
    keras.layers.Reshape,
    keras.layers.Identity,
    keras.layers.Dropout,
)
_WIDE = 1000.0  # Inputs of this size push any sigmoid to both of its ends.


def output_activation(graph: Graph) -> str | None:
    """Return `"softmax"` or `"sigmoid"` if the model ends in one, else None for logits."""
    return squash_of(last_step(graph))


def last_step(graph: Graph) -> Step:
    """Return the last step that changes the values of the model's first output."""
    steps = graph.steps_for(graph.outputs[:1])
    for step in reversed(steps):
        layer = step.operation
        is_linear = getattr(layer, "activation", None) is keras.activations.linear
        only_casts = isinstance(layer, keras.layers.Activation) and is_linear
        if not only_casts and not isinstance(layer, _TRANSPARENT):
            return step
    return steps[0]


def squash_of(step: Step) -> str | None:
    """Tell by trial whether a step ends in a softmax or a sigmoid, however that is written."""
    rng, activation = np.random.default_rng(0), getattr(step.operation, "activation", None)

    def noise(leaf: Any) -> Any:
        if not isinstance(leaf, Slot):
            return leaf
        values = rng.normal(0, _WIDE, (8, *(side or 1 for side in leaf.shape[1:])))
        return ops.convert_to_tensor(values, "float32")

    if activation is keras.activations.linear:
        return None
    with tf.init_scope():
        if callable(activation) and not getattr(activation, "weights", None):
            outputs = activation(noise(Slot(0, (None, 3), None)))
        else:
            args, kwargs = keras.tree.map_structure(noise, step.arguments)
            outputs = keras.tree.flatten(step.operation(*args, **kwargs))[0]
        values = np.asarray(ops.cast(outputs, "float32"))
    if not (values.min() >= 0 and values.max() <= 1.001 and values.any()):
        return None
    sums_to_one = values.shape[-1] > 1 and np.allclose(values.sum(axis=-1), 1, atol=0.01)
    return "softmax" if sums_to_one else "sigmoid"


def to_probabilities(outputs: Tensor, activation: str | None, multi_label: bool) -> Tensor:
    """Return one float32 probability per class. A lone exclusive output stands for two classes."""
    outputs = ops.cast(outputs, "float32")
    lone = outputs.shape[-1] == 1
    if activation is None:
        outputs = ops.sigmoid(outputs) if multi_label or lone else ops.softmax(outputs)
    return ops.concatenate([1 - outputs, outputs], -1) if lone and not multi_label else outputs
