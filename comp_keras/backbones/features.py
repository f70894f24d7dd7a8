"""Finding and choosing the feature maps of a model."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from comp_keras.backbones.graph import Graph, Slot, Step
from comp_keras.backbones.tokens import (
    TokenGrid,
    is_transformer,
    last_tokens,
    token_grids,
    unknown_grid,
)

_POOLS = (keras.layers.MaxPooling2D, keras.layers.AveragePooling2D)
_ACTIVATIONS = (
    keras.layers.Activation,
    keras.layers.ReLU,
    keras.layers.LeakyReLU,
    keras.layers.PReLU,
    keras.layers.ELU,
)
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
    """List the layers that can be named in `layers=`, nested ones too, in running order.

    `token_grid` is as for `compositional_net`.

    >>> model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(4, 2, 2, name="a")])
    >>> feature_layers(model)
    [FeatureLayer(name='a', stride=2, channels=4)]
    """
    graph = Graph(model)
    grids = token_grids(graph, token_grid)
    if is_transformer(graph) and last_tokens(graph).outputs[0] not in grids:
        raise unknown_grid(last_tokens(graph), token_grid)
    return _describe(graph, grids)


def layer_list(layers: Any) -> list[str]:
    """Take one name or several."""
    return (
        list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    )


def find_slots(
    graph: Graph, layers: str | Sequence[str], grids: Mapping[Slot, TokenGrid] = {}
) -> list[Slot]:
    """Return the outputs of the named layers: feature maps, or tokens that have one of the `grids`.

    A wrong name is refused with the good ones.
    """
    known = {n: slot for n, slot in graph.nested_outputs.items() if slot.stride or slot in grids}
    for step in _map_steps(graph, grids):
        known[step.path] = known[step.name] = step.outputs[0]
    names = layer_list(layers)
    wrong = [name for name in names if name not in known]
    if wrong or not names or len(set(names)) < len(names):
        problem = f"{wrong[0]!r} is not one" if wrong else f"got {names}"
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
    """Name the last pooling or block output at strides 16 and 32.

    A stride without one gives its last map. A shallow network gives its two deepest strides.
    """
    steps = _map_steps(graph)
    strides = sorted({step.outputs[0].stride or 0 for step in steps})
    chosen = [16, 32] if {16, 32} <= set(strides) else strides[-2:]
    trunk = _trunk(graph)
    block_ends = [
        after if isinstance(after.operation, _ACTIVATIONS) and _is_sum(step) else step
        for step, after in itertools.pairwise([*trunk, trunk[-1]])
        if isinstance(step.operation, _POOLS) or _is_sum(step) or _is_join(step)
    ]
    joins = list(filter(_is_join, steps))
    names = []
    for stride in chosen:
        # Later entries win: block ends, then other trunk maps, then joins, then side branches.
        ranked = [step for step in (*steps, *joins, *trunk, *block_ends) if _is_stage(step, stride)]
        names.append(ranked[-1].name)
    return names


def topmost_outputs(graph: Graph) -> list[str]:
    """Name the last two convolution, block or pooling outputs, each after its activation."""
    trunk = [step for step in _trunk(graph) if not isinstance(step.operation, _NOISE)]
    finishers = _ACTIVATIONS + _NORMALIZATIONS
    ends = [
        step
        for step, after in itertools.pairwise(trunk)
        if not isinstance(after.operation, finishers)
    ]
    # Where every block reaches back over the one before, as in NASNet, the trunk is just the stem.
    least = (trunk[-1].outputs[0].stride or 0) / 8
    near = [step for step in ends[-1:] if (step.outputs[0].stride or 0) >= least]
    return [step.name for step in (*near, trunk[-1])]


def _map_steps(graph: Graph, grids: Mapping[Slot, TokenGrid] = {}) -> list[Step]:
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


def _describe(graph: Graph, grids: Mapping[Slot, TokenGrid]) -> list[FeatureLayer]:
    layers = []
    for step in _map_steps(graph, grids):
        (slot,) = step.outputs
        stride = slot.stride or graph.input.shape[1] // grids[slot].height
        layers.append(FeatureLayer(step.name, stride, slot.shape[-1]))
    return layers


def _trunk(graph: Graph) -> list[Step]:
    """Return the feature maps that no branch bypasses on the way to the last one."""
    maps = _map_steps(graph)
    steps = graph.steps_for(maps[-1].outputs)
    last_use = {slot: index for index, step in enumerate(steps) for slot in step.inputs}
    trunk, reach = [], last_use[graph.input]
    for index, step in enumerate(steps):
        if reach <= index and len(step.outputs) == 1 and step.outputs[0].stride:
            trunk.append(step)
        reach = max(reach, *(last_use.get(slot, 0) for slot in step.outputs))
    return trunk or maps[-1:]


def _is_sum(step: Step) -> bool:
    """Tell a block's residual sum, also where a layer of the author's own takes it."""
    alike = [slot for slot in step.inputs if slot.shape == step.outputs[0].shape]
    kind = type(step.operation).__name__
    return (kind == "Add" and len(step.inputs) > 1) or (len(alike) > 1 and kind != "Multiply")


def _is_join(step: Step) -> bool:
    return isinstance(step.operation, keras.layers.Concatenate)


def _is_stage(step: Step, stride: float) -> bool:
    padded = isinstance(step.operation, keras.layers.ZeroPadding2D)
    return step.outputs[0].stride == stride and not padded
