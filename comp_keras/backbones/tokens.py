"""Using a vision transformer's tokens as a feature map.

A transformer cuts the image into a grid of patches, and makes one token of each. It may add other
tokens, such as a class token. This module finds which tokens are patches and what their grid is,
and has the layers that convert between a map and tokens.
"""

from collections import Counter
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from comp_keras.backbones.graph import Graph, Slot, Step, infer
from comp_keras.core.aliases import Shape, Size, Tensor
from comp_keras.core.checks import as_size

# A grid is only accepted if at most this many tokens are left over, as class tokens and registers.
# It is a limit set by hand, and does not apply to a `token_grid` that the user gives.
_MAX_EXTRA_TOKENS = 32


class TokenGrid(NamedTuple):
    """The patches among a layer's tokens: `height` rows of `width`, from the index `first` on."""

    height: int
    width: int
    first: int

    def as_map(self, tokens: Tensor) -> Tensor:
        """Lay the patches of (B, tokens, D) out as (B, height, width, D)."""
        patches = tokens[:, self.first : self.first + self.height * self.width]
        return ops.reshape(patches, (-1, self.height, self.width, tokens.shape[-1]))


def token_steps(graph: Graph) -> list[Step]:
    """Return the steps whose output is (batch, tokens, width)."""
    return [step for step in graph.steps if len(step.outputs) == 1 and _are_tokens(step.outputs[0])]


def _are_tokens(slot: Slot) -> bool:
    sides = slot.shape[1:]
    return slot.learned and len(sides) == 2 and None not in sides and min(sides) > 1


def is_transformer(graph: Graph) -> bool:
    """Tell whether a model is a vision transformer.

    A CNN may have attention in its head. It still counts as a CNN if it has maps at several
    strides, and more of its weights work on maps than on tokens.
    """
    on_tokens = [
        step
        for step in graph.steps
        if any(map(_are_tokens, step.outputs)) and any(len(x.shape) == 3 for x in step.inputs)
    ]
    maps = [step for step in graph.steps if step.outputs[0].stride]
    strides = {step.outputs[0].stride for step in maps} - {1}
    is_deep_cnn = len(strides) > 1 and _count_weights(maps) > _count_weights(on_tokens)
    return _count_weights(on_tokens) > 0 and not is_deep_cnn


def last_tokens(graph: Graph) -> Step:
    """Return the last step whose tokens are shaped as in the blocks: usually the final norm."""
    used = set(map(id, graph.steps_for(graph.outputs)))  # A layer may return tokens for nothing.
    steps = [step for step in token_steps(graph) if id(step) in used] or token_steps(graph)
    widths = Counter(step.outputs[0].shape[2] for step in steps[::-1])
    width = widths.most_common(1)[0][0]
    counts = [step.outputs[0].shape[1] for step in steps if step.outputs[0].shape[2] == width]
    # A step with half the tokens or fewer has dropped the patches, and kept only class tokens.
    return next(
        step
        for step in reversed(steps)
        if step.outputs[0].shape[2] == width and 2 * step.outputs[0].shape[1] > max(counts)
    )


def token_grids(graph: Graph, token_grid: Any = None) -> dict[Slot, TokenGrid]:
    """Return the grid of each output that holds tokens, leaving out those with an unknown grid.

    Args:
        graph: The model. A CNN has no grids, unless `token_grid` is given.
        token_grid: The rows and columns of patches, if the user gave them. The patches must then
            be the last tokens.
    """
    if token_grid is None and not is_transformer(graph):
        return {}
    size = None if token_grid is None else as_size(token_grid, "token_grid")
    by_count: dict[int, TokenGrid | None] = {}
    grids = {}
    for step in token_steps(graph):
        slot = step.outputs[0]
        count = slot.shape[1]
        if count not in by_count:
            if token_grid is not None:
                by_count[count] = _grid_at_end(size, count, max_extra=count)
            else:
                size = size or _patch_map_size(graph, slot)
                by_count[count] = _measure_grid(graph, slot) or _grid_at_end(size, count)
        if grid := by_count[count]:
            grids[slot], size = grid, (grid.height, grid.width)
    return grids


def unknown_grid(step: Step, token_grid: Any) -> ValueError:
    """Return the error to raise for a step whose tokens fit no known grid."""
    count = step.outputs[0].shape[1]
    problem = "Their grid cannot be told"
    if token_grid is not None:
        problem = f"They cannot fill a grid of {token_grid}"
    return ValueError(
        f"Layer {step.name!r} puts out {count} tokens. {problem}. Pass the patches' "
        "`token_grid=(rows, columns)`; any further tokens must come before the patches."
    )


def _measure_grid(graph: Graph, tokens: Slot) -> TokenGrid | None:
    """Find the grid by changing an image's top row and left column of pixels.

    Exactly one row and one column of patch tokens should change with them. This works for any kind
    of patch layer, but only before attention has mixed the tokens. Otherwise it returns None.
    """
    rng = np.random.default_rng(0)
    images = np.repeat(rng.uniform(0, 255, (1, *graph.input.shape[1:])), 3, axis=0)
    images[1, 0] = 255 - images[1, 0]
    images[2, :, 0] = 255 - images[2, :, 0]
    with keras.StatelessScope():
        outputs = graph.run(ops.convert_to_tensor(images, "float32"), [tokens], infer)[tokens]
    original, *changed = np.asarray(outputs, "float32")
    changes = [np.abs(other - original).max(axis=1) for other in changed]
    top_row, left_column = (np.flatnonzero(change > 1e-3 * change.max()) for change in changes)
    height, width = len(left_column), len(top_row)
    if not height or not width or not 0 <= len(original) - height * width <= _MAX_EXTRA_TOKENS:
        return None
    first = int(top_row[0])
    is_row = np.array_equal(top_row, first + np.arange(width))
    is_column = np.array_equal(left_column, first + width * np.arange(height))
    return TokenGrid(height, width, first) if is_row and is_column else None


def _patch_map_size(graph: Graph, tokens: Slot) -> Size | None:
    """Return the size of the last feature map before some tokens, if it fits their number."""
    maps = [step.outputs[0] for step in graph.steps_for([tokens]) if step.outputs[0].stride]
    size = (maps[-1].shape[1], maps[-1].shape[2]) if maps else None
    return size if _grid_at_end(size, tokens.shape[1]) else None


def _grid_at_end(
    size: Size | None, count: int, max_extra: int = _MAX_EXTRA_TOKENS
) -> TokenGrid | None:
    """Return the grid if the last of `count` tokens are patches of that size, or else None."""
    if size is None or not 0 <= count - size[0] * size[1] <= max_extra:
        return None
    return TokenGrid(*size, first=count - size[0] * size[1])


def _count_weights(steps: list[Step]) -> int:
    layers = (step.operation for step in steps if isinstance(step.operation, keras.Layer))
    return sum(int(np.prod(weight.shape)) for layer in layers for weight in layer.weights)


@keras.saving.register_keras_serializable("comp_keras")
class TokensToMap(keras.layers.Layer):
    """Lays the patch tokens of (B, tokens, D) out as (B, height, width, D), and drops the others.

    Args:
        height: Rows of patches.
        width: Patches per row.
        first: The index of the first patch token, after any class tokens and registers.

    >>> TokensToMap(2, 3, first=1)(ops.ones((4, 7, 8))).shape
    TensorShape([4, 2, 3, 8])
    """

    def __init__(self, height: int, width: int, first: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.height, self.width, self.first = height, width, first

    def call(self, tokens: Tensor) -> Tensor:
        return TokenGrid(self.height, self.width, self.first).as_map(tokens)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.height, self.width, input_shape[-1])

    def get_config(self) -> dict[str, Any]:
        own = {"height": self.height, "width": self.width, "first": self.first}
        return {**super().get_config(), **own}


@keras.saving.register_keras_serializable("comp_keras")
class TokenEmbedding(keras.layers.Layer):
    """Turns a (B, h, w, D) map of patches into tokens: a class token, registers and the patches.

    The weight `table` is added to the tokens. Its first rows are the class token with its position
    embedding and the registers. The other rows are the position embeddings of the patches.

    Args:
        registers: The number of register tokens.

    >>> TokenEmbedding()(ops.ones((4, 2, 3, 8))).shape
    TensorShape([4, 7, 8])
    """

    def __init__(self, *, registers: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.registers = registers

    def build(self, input_shape: Shape) -> None:
        self.table = self.add_weight(self.compute_output_shape(input_shape)[1:], name="table")

    def call(self, patches: Tensor) -> Tensor:
        (count, depth), leading = self.table.shape, 1 + self.registers
        tokens = ops.reshape(patches, (-1, count - leading, depth))
        return ops.pad(tokens, ((0, 0), (leading, 0), (0, 0))) + self.table

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, height, width, depth = input_shape
        return (batch, 1 + self.registers + height * width, depth)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "registers": self.registers}
