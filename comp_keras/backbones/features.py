"""Listing a model's feature maps, finding them by name, and choosing the default ones.

The defaults are taken from the trunk: the feature maps that all information passes through. In a
ResNet those are the outputs of the blocks, but not the maps inside them, which a shortcut bypasses.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from comp_keras.backbones.graph import Graph, Slot, Step, image_shape
from comp_keras.backbones.outputs import RECTIFIERS
from comp_keras.backbones.tokens import (
    TokenGrid,
    is_transformer,
    last_tokens,
    token_grids,
    token_steps,
    unknown_grid,
)
from comp_keras.core.aliases import Size

# By default a CompositionalNet reads these strides, which are those of VGG16's pool4 and pool5.
_DEFAULT_STRIDES = (16, 32)
_VOTING_STRIDE = 8  # With ResNet-18, votes at this stride were far better than at 16.
# The two default layers for teaching may differ in stride by this factor. It was set by hand.
_MAX_STRIDE_RATIO = 8
# An early map has at least this many cells along a side. In trials on tight crops, the border of a
# coarser map told the class by the object that it saw.
_EARLY_SIDE = 16

_POOLS = (keras.layers.MaxPooling2D, keras.layers.AveragePooling2D)
_ACTIVATIONS = (keras.layers.Activation, *RECTIFIERS)
_NORMALIZATIONS = (
    keras.layers.BatchNormalization,
    keras.layers.LayerNormalization,
    keras.layers.GroupNormalization,
)
_NOISE = (keras.layers.Dropout, keras.layers.GaussianNoise, keras.layers.GaussianDropout)


class FeatureLayer(NamedTuple):
    """A layer whose output is a feature map, or tokens that lie on a grid."""

    name: str
    stride: float
    channels: int


def feature_layers(model: keras.Model, *, token_grid: Any = None) -> list[FeatureLayer]:
    """List the layers that can be named in `layers=`, including nested ones, in running order.

    Args:
        model: A CNN or a vision transformer.
        token_grid: As for `compositional_net`.

    Returns:
        Each layer's name, stride and channels.

    Examples:
        >>> layer = keras.layers.Conv2D(4, 2, 2, name="a")
        >>> feature_layers(keras.Sequential([keras.Input((8, 8, 3)), layer]))
        [FeatureLayer(name='a', stride=2, channels=4)]
    """
    graph = Graph(model)
    grids = token_grids(graph, token_grid)
    if is_transformer(graph) and last_tokens(graph).outputs[0] not in grids:
        raise unknown_grid(last_tokens(graph), token_grid)
    return _describe(graph, grids)


def layer_list(layers: Any) -> list[str]:
    """Turn a `layers` argument, which is one name or several, into a list."""
    return (
        list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    )


def find_slots(
    graph: Graph, layers: str | Sequence[str], grids: Mapping[Slot, TokenGrid] = {}
) -> list[Slot]:
    """Return the outputs of the named layers.

    Each must be a feature map, or tokens that have an entry in `grids`. For any other name, the
    error lists the layers that can be used.
    """
    known = {n: slot for n, slot in graph.nested_outputs.items() if slot.stride or slot in grids}
    for step in _map_steps(graph, grids):
        known[step.path] = known[step.name] = step.outputs[0]
    names = layer_list(layers)
    unknown = [name for name in names if name not in known]
    if unknown or not names or len(set(names)) < len(names):
        problem = f"{unknown[0]!r} is not one" if unknown else f"got {names}"
        choices = "\n".join(
            f"  {layer.name}  (stride {layer.stride:g}, {layer.channels} channels)"
            for layer in _describe(graph, grids)
        )
        raise ValueError(
            f"`layers` must name distinct feature maps of the model, but {problem}. "
            f"Choose from:\n{choices}"
        )
    return [known[name] for name in names]


def stage_outputs(graph: Graph) -> list[str]:
    """Name the default layers of a CompositionalNet: the last stages at strides 16 and 32.

    A stage ends in a pooling layer or a block's output, or else in the last map of its stride. If
    the network lacks one of these strides, its two largest strides are used.
    """
    steps = _candidates(graph)
    strides = sorted({step.outputs[0].stride or 0 for step in steps})
    chosen = _DEFAULT_STRIDES if set(_DEFAULT_STRIDES) <= set(strides) else strides[-2:]
    return [_stage_end(graph, steps, stride).name for stride in chosen]


def voting_map(graph: Graph, slots: Sequence[Slot]) -> Slot | None:
    """Return the end of the last stage that leads to some maps, is finer, and has a stride up to 8.

    Tokens have no such stage.
    """
    finest = min(slot.stride or 0 for slot in slots)
    steps = [step for step in graph.steps_for(slots) if len(step.outputs) == 1]
    steps = [step for step in steps if step.outputs[0].stride and step.outputs[0].learned]
    strides = {x.outputs[0].stride or 0 for x in steps if _has_stride(x, x.outputs[0].stride or 0)}
    if early := [stride for stride in strides if stride < finest and stride <= _VOTING_STRIDE]:
        return _stage_end(graph, steps, max(early)).outputs[0]
    return None


def _stage_end(graph: Graph, steps: list[Step], stride: float) -> Step:
    trunk = _trunk(graph, steps)
    block_ends = [
        after if isinstance(after.operation, _ACTIVATIONS) and _is_residual_sum(step) else step
        for step, after in itertools.pairwise([*trunk, trunk[-1]])
        if isinstance(step.operation, _POOLS) or _is_residual_sum(step) or _is_concatenation(step)
    ]
    # The last candidate is taken, so block ends are preferred to other maps of the trunk, those to
    # concatenations, and those to the maps of side branches.
    ranked = (*steps, *filter(_is_concatenation, steps), *trunk, *block_ends)
    return [step for step in ranked if _has_stride(step, stride)][-1]


def topmost_outputs(graph: Graph) -> list[str]:
    """Name the default layers for teaching: the last two convolutions, blocks or pooling layers.

    Each is taken after the normalization and activation that follow it.
    """
    trunk = _trunk(graph, _candidates(graph))
    trunk = [step for step in trunk if not isinstance(step.operation, _NOISE)]
    continuations = _ACTIVATIONS + _NORMALIZATIONS
    ends = [
        step
        for step, after in itertools.pairwise(trunk)
        if not isinstance(after.operation, continuations)
    ]
    # In NASNet every block is bypassed by a shortcut, so the trunk jumps from the stem to the last
    # map. A map as early as the stem is left out.
    min_stride = (trunk[-1].outputs[0].stride or 0) / _MAX_STRIDE_RATIO
    second_last = [step for step in ends[-1:] if (step.outputs[0].stride or 0) >= min_stride]
    return [step.name for step in (*second_last, trunk[-1])]


def last_map(graph: Graph) -> tuple[Slot, TokenGrid | None]:
    """Return the map that a head pools, or a transformer's last tokens with their grid."""
    if is_transformer(graph):
        return _with_grid(graph, last_tokens(graph))
    used = {id(step) for step in graph.steps_for(graph.outputs)}
    maps = [step for step in _map_steps(graph) if id(step) in used]
    steps = [step for step in maps if not isinstance(step.operation, _NOISE)] or maps
    return _trunk(graph, steps)[-1].outputs[0], None


def early_map(graph: Graph, start: Slot, size: Size) -> tuple[Slot, TokenGrid | None]:
    """Return a layer after `start` whose cells each see only a small part of images of that size.

    That is the deepest map with a fine grid, or the tokens after a quarter of the blocks.
    """
    later = graph.steps_for(graph.outputs, start)
    if is_transformer(graph):
        shape = last_tokens(graph).outputs[0].shape
        steps = [step for step in token_steps(graph) if step.outputs[0].shape == shape]
        steps = list(filter(_is_residual_sum, steps)) or steps
        return _with_grid(graph, steps[max(len(steps) // 4 - 1, 0)])
    unsuited = (*_NOISE, keras.layers.ZeroPadding2D)
    maps = [x for x in later if x.outputs[0].stride and not isinstance(x.operation, unsuited)]
    maps = _trunk(graph, [step for step in maps if step.outputs[0].learned] or maps)
    is_traced_size = None not in image_shape(graph.model)[:2]
    scale = 1 if is_traced_size else min(size) / min(graph.input.shape[1:3])
    fine = [step for step in maps if scale * min(step.outputs[0].shape[1:3]) >= _EARLY_SIDE]
    return (fine or maps[:1])[-1].outputs[0], None


def _with_grid(graph: Graph, step: Step) -> tuple[Slot, TokenGrid]:
    if (grid := token_grids(graph).get(step.outputs[0])) is None:
        raise ValueError(
            f"The grid of the tokens of layer {step.name!r} cannot be told, so neither can their "
            "background. Make the patches with a convolution, and keep them in row order."
        )
    return step.outputs[0], grid


def _map_steps(graph: Graph, grids: Mapping[Slot, TokenGrid] = {}) -> list[Step]:
    """Return the steps whose output is a feature map, or tokens with an entry in `grids`."""
    for step in graph.steps:
        if getattr(step.operation, "data_format", None) == "channels_first":
            raise ValueError(
                f"Layer {step.name!r} is `channels_first`, but feature maps need their channels "
                'last. Build the model with `data_format="channels_last"`, and copy its weights.'
            )
    single = (step for step in graph.steps if len(step.outputs) == 1)
    steps = [step for step in single if step.outputs[0].stride or step.outputs[0] in grids]
    if not steps:
        raise ValueError(
            "The model has no layer whose output is a (batch, height, width, channels) feature "
            "map or (batch, tokens, width) tokens. Use a convolutional network or a vision "
            "transformer, with its layers in a Sequential or Functional model."
        )
    return steps


def _candidates(graph: Graph) -> list[Step]:
    """Return the feature maps that may be defaults: those that are learned, and that are used."""
    used = {id(step) for step in graph.steps_for(graph.outputs)}
    maps = [step for step in _map_steps(graph) if id(step) in used]
    steps = [step for step in maps if step.outputs[0].learned]
    if not steps:
        raise ValueError(
            "No feature map of the model has a convolution or a dense layer before it, so all are "
            "only pixels. Use a convolutional network or a vision transformer, or name `layers`."
        )
    return steps


def _describe(graph: Graph, grids: Mapping[Slot, TokenGrid]) -> list[FeatureLayer]:
    layers = []
    for step in _map_steps(graph, grids):
        (slot,) = step.outputs
        stride = slot.stride or graph.input.shape[1] // grids[slot].height
        layers.append(FeatureLayer(step.name, stride, slot.shape[-1]))
    return layers


def _trunk(graph: Graph, maps: list[Step]) -> list[Step]:
    """Return those of the maps that no branch bypasses on the way to the last of them."""
    steps, wanted = graph.steps_for(maps[-1].outputs), set(map(id, maps))
    last_use = {slot: index for index, step in enumerate(steps) for slot in step.inputs}
    trunk, needed_until = [], last_use[graph.input]
    for index, step in enumerate(steps):
        if needed_until <= index and id(step) in wanted:
            trunk.append(step)
        needed_until = max(needed_until, *(last_use.get(slot, 0) for slot in step.outputs))
    return trunk or maps[-1:]


def _is_residual_sum(step: Step) -> bool:
    """Recognise an `Add`, and also a custom layer with two inputs of its output's shape."""
    same_shape = [slot for slot in step.inputs if slot.shape == step.outputs[0].shape]
    kind = type(step.operation).__name__
    return (kind == "Add" and len(step.inputs) > 1) or (len(same_shape) > 1 and kind != "Multiply")


def _is_concatenation(step: Step) -> bool:
    return isinstance(step.operation, keras.layers.Concatenate)


def _has_stride(step: Step, stride: float) -> bool:
    """Tell whether a step's map has a stride. Padding does not count: it starts the next stage."""
    padded = isinstance(step.operation, keras.layers.ZeroPadding2D)
    return step.outputs[0].stride == stride and not padded
