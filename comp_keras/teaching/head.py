"""A classifier's head: which layers it is, whether it alone trains, and fitting it at once."""

import re
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from comp_keras.backbones.graph import Graph, Slot, Step, all_layers, has_kernel
from comp_keras.backbones.outputs import last_step
from comp_keras.core.aliases import Array, Shape
from comp_keras.core.tensors import traced
from comp_keras.teaching.regression import softmax_regression

FEWEST_PER_CLASS = 20  # A head that is fitted to fewer may be worse than the user's. Set by hand.
_PENALTY = 0.03  # Chosen with the constants of `backgrounds.py`.
_RANDOM_OPERATION = re.compile("Random|TruncatedNormal|Multinomial|PyFunc")


def trains(steps: Iterable[Step]) -> bool:
    """Tell whether any of the steps has a trainable weight."""
    return any(getattr(step.operation, "trainable_weights", None) for step in steps)


def passes_through(graph: Graph, slot: Slot) -> bool:
    """Tell whether the model's output depends on the images only by way of one slot."""
    return not any(graph.input in step.inputs for step in graph.steps_for(graph.outputs, slot))


def fixed_features(graph: Graph, last_map: Slot, image_shape: Shape) -> Slot | None:
    """Return the head's input if it is the same in every epoch, or else None."""
    head = graph.steps_for(graph.outputs, last_map)
    first = next((step for step in head if trains([step]) or _has_seed(step)), None)
    if (
        first is None
        or len(first.inputs) != 1
        or not passes_through(graph, slot := first.inputs[0])
    ):
        return None
    if trains(graph.steps_for([slot])):
        return None

    def in_training(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mode = {"training": True} if isinstance(step.operation, keras.Layer) else {}
        return step.operation(*args, **mode | kwargs)

    # A user's layer may draw in any way, so only the traced operations can tell.
    run = traced(lambda images: graph.run(images, [slot], in_training)[slot])
    traces = run.get_concrete_function(tf.TensorSpec((None, *image_shape))).graph.as_graph_def()
    nodes = [*traces.node, *(node for f in traces.library.function for node in f.node_def)]
    return None if any(_RANDOM_OPERATION.search(node.op) for node in nodes) else slot


def _has_seed(step: Step) -> bool:
    layers = all_layers(step.operation) if isinstance(step.operation, keras.Layer) else ()
    values = (value for layer in layers for value in vars(layer).values())
    return any(isinstance(value, keras.random.SeedGenerator) for value in values)


def dense_on_pooled(graph: Graph, last_map: Slot) -> Step | None:
    """Return the head's step if it is one plain, trainable dense layer on pooled features."""
    head, last = graph.steps_for(graph.outputs, last_map), last_step(graph)
    weighted = [step for step in head if has_kernel(step)]
    if [type(step.operation) for step in weighted] != [keras.layers.Dense]:
        return None
    dense, layer = weighted[0], weighted[0].operation
    is_last = dense is last or (last.inputs == dense.outputs and not last.operation.weights)
    gives_logits = layer.activation.__name__ in ("linear", "softmax", "log_softmax", "sigmoid")
    is_plain = layer.use_bias and not (layer.kernel_constraint or layer.lora_enabled)
    # A transformer's head may take the class token beside the mean, but a flat map is wider.
    is_pooled = len(shape := dense.inputs[0].shape) == 2 and shape[1] <= 2 * last_map.shape[-1]
    fits = is_last and gives_logits and is_plain and is_pooled and trains([dense])
    return dense if fits and not any(map(_lacks_statistics, graph.steps)) else None


def _lacks_statistics(step: Step) -> bool:
    """Recognise a new normalisation, which gives other features than it will in training."""
    layer = step.operation
    is_normalisation = isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    return is_normalisation and not np.any(layer.moving_mean.numpy())


def fit_dense(
    layer: keras.layers.Dense,
    features: Array,
    targets: Array,
    weights: Array,
    offsets: Array,
    quiet: Array | None,
) -> None:
    """Set a dense layer's weights by `softmax_regression`, whose arguments the others are."""
    kernel, bias = softmax_regression(features, targets, weights, _PENALTY, offsets, quiet)
    if layer.units == 1:  # Its one logit is the second class's lead.
        kernel, bias = np.diff(kernel), np.diff(bias)
    layer.set_weights([kernel, bias])
