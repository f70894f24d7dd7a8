"""Telling whether a model returns features, logits or probabilities, and converting logits."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.backbones.graph import GLOBAL_POOLS, Graph, Slot, Step, Values, has_kernel
from comp_keras.core.aliases import Tensor

# At inference, these layers leave the values as they are.
_PASS_THROUGH = (
    keras.layers.Flatten,
    keras.layers.Reshape,
    keras.layers.Identity,
    keras.layers.Dropout,
)
RECTIFIERS = (keras.layers.ReLU, keras.layers.LeakyReLU, keras.layers.PReLU, keras.layers.ELU)
# The last layer is tried on noise of this size. It was set by hand, so large that logits fall far
# outside the range from 0 to 1.
_NOISE_DEVIATION = 1000.0


def output_activation(graph: Graph) -> str | None:
    """Return `"softmax"` or `"sigmoid"` if the model ends in one, or None if it returns logits."""
    return activation_of(last_step(graph))


def head_width(graph: Graph) -> int | None:
    """Return how many outputs a classifier's head has, or None if the model returns features.

    A head ends in a softmax or a sigmoid, in a dense layer of logits, or in a linear convolution
    that is only pooled. A backbone may be pooled too, but its features are rectified or normalised.
    A model that was compiled with a loss is always taken to have a head.
    """
    output, steps = graph.outputs[0], graph.steps_for(graph.outputs[:1])
    with_kernel = [number for number, step in enumerate(steps) if has_kernel(step)]
    if len(output.shape) != 2 or not with_kernel:
        return None
    if output_activation(graph) or getattr(graph.model, "loss", None):
        return output.shape[-1]
    last, *after = steps[with_kernel[-1] :]
    if any(_is_nonlinear(step.operation) for step in (last, *after)):
        return None
    has_positions = any(side != 1 for side in last.outputs[0].shape[1:-1])
    is_only_pooled = (
        isinstance(last.operation, keras.layers.Conv2D)
        and all(isinstance(step.operation, _PASS_THROUGH + GLOBAL_POOLS) for step in after)
        and any(isinstance(step.operation, GLOBAL_POOLS) for step in after)
    )
    return output.shape[-1] if is_only_pooled or not has_positions else None


def _is_nonlinear(layer: Any) -> bool:
    keeps_logits = (None, keras.activations.linear, keras.activations.log_softmax)
    is_plain = isinstance(layer, keras.layers.Dense | keras.layers.Conv2D | keras.layers.Activation)
    return isinstance(layer, RECTIFIERS) or (is_plain and layer.activation not in keeps_logits)


def last_step(graph: Graph) -> Step:
    """Return the last step that changes the values of the model's first output."""
    steps = graph.steps_for(graph.outputs[:1])
    for step in reversed(steps):
        layer = step.operation
        is_linear = getattr(layer, "activation", None) is keras.activations.linear
        only_casts = isinstance(layer, keras.layers.Activation) and is_linear
        if not only_casts and not isinstance(layer, _PASS_THROUGH):
            return step
    return steps[0]


def activation_of(step: Step) -> str | None:
    """Return `"softmax"` or `"sigmoid"` if a step ends in one, or else None.

    There are too many ways to write these functions to recognise them by name. So we run the step
    on noise, and look whether its outputs lie between 0 and 1, and whether they sum to 1.
    """
    rng, activation = np.random.default_rng(0), getattr(step.operation, "activation", None)

    def noise(leaf: Any) -> Any:
        if not isinstance(leaf, Slot):
            return leaf
        values = rng.normal(0, _NOISE_DEVIATION, (8, *(side or 1 for side in leaf.shape[1:])))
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


def logits_in(graph: Graph, values: Values, activation: str | None) -> Tensor:
    """Return float32 (B, classes) logits from the values of a run, given the `output_activation`.

    A single output stands for the second of two classes.
    """
    last, outputs = last_step(graph), ops.cast(values[graph.outputs[0]], "float32")
    layer = last.operation
    if activation is None:
        logits = outputs
    elif isinstance(layer, keras.layers.Dense):
        logits = ops.matmul(ops.cast(values[last.inputs[0]], "float32"), layer.kernel)
        logits += layer.bias if layer.use_bias else 0
    elif isinstance(layer, keras.layers.Activation | keras.layers.Softmax):
        logits = values[last.inputs[0]]
    else:  # The layer keeps its logits inside.
        logits = ops.log(outputs + 1e-30)
        logits -= ops.log(1 - outputs + 1e-7) if activation == "sigmoid" else 0
    logits = ops.reshape(ops.cast(logits, "float32"), (-1, outputs.shape[-1]))
    return ops.concatenate([-logits, logits], -1) / 2 if outputs.shape[-1] == 1 else logits


def from_logits(logits: Tensor, activation: str | None, outputs: int) -> Tensor:
    """Undo `logits_in`, for a model with that many outputs."""
    logits = logits[:, 1:] - logits[:, :1] if outputs == 1 else logits
    return keras.activations.get(activation)(logits)


def to_probabilities(outputs: Tensor, activation: str | None, multi_label: bool) -> Tensor:
    """Return one float32 probability per class, given the model's `output_activation`.

    Unless the model is multi-label, a single output stands for the second of two classes.
    """
    outputs = ops.cast(outputs, "float32")
    single_output = outputs.shape[-1] == 1
    if activation is None:
        outputs = ops.sigmoid(outputs) if multi_label or single_output else ops.softmax(outputs)
    return (
        ops.concatenate([1 - outputs, outputs], -1)
        if single_output and not multi_label
        else outputs
    )
