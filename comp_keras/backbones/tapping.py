"""Making the backbone of a CompositionalNet: a copy of a model up to its maps or token grids."""

from collections.abc import Sequence
from typing import Any

import keras

from comp_keras.backbones.copying import copy_up_to
from comp_keras.backbones.features import find_slots, layer_list, stage_outputs
from comp_keras.backbones.graph import Graph
from comp_keras.backbones.tokens import (
    is_transformer,
    last_tokens,
    token_grids,
    token_steps,
    unknown_grid,
)
from comp_keras.core.aliases import Size
from comp_keras.layers.tokens_to_map import TokensToMap


def tap(
    base: keras.Model, layers: str | Sequence[str] | None, size: Size | None, token_grid: Any
) -> tuple[keras.Model, list[str]]:
    """Return a copy of `base` that puts out one (B, h, w, D) map per layer, and the layers' names.

    Args:
        base: A CNN or a vision transformer.
        layers: Defaults to a CNN's last two stages, and to a transformer's last tokens.
        size: The images' size, if that is known. A grid of tokens holds for one size only.
        token_grid: As for `compositional_net`.
    """
    graph = Graph(base, size)
    if layers is not None:
        names = layer_list(layers)
    elif token_steps(graph) and (token_grid is not None or is_transformer(graph)):
        names = [last_tokens(graph).name]
    else:
        names = stage_outputs(graph)
    grids = token_grids(graph, token_grid)
    for step in token_steps(graph):
        if (step.name in names or step.path in names) and step.outputs[0] not in grids:
            raise unknown_grid(step, token_grid)
    slots = find_slots(graph, names, grids)
    to_maps = {
        slot: TokensToMap(*grids[slot], name=f"token_map_{number}")
        for number, slot in enumerate(slots)
        if slot in grids
    }
    if to_maps and size is None:
        raise ValueError("The transformer takes images of any size. Pass `image_size` to fix one.")
    shape = graph.input.shape[1:] if to_maps else graph.input_shape
    return copy_up_to(graph, slots, shape, to_maps), names
