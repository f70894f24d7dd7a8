"""Finding a vision transformer's tokens, and the grid of patches that they stand for.

The step from a map of patches to a vision transformer's tokens.

Turning a transformer's tokens into a feature map.
"""

from collections import Counter
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from comp_keras.backbones.graph import Graph, Slot, Step
from comp_keras.core.aliases import Shape, Size, Tensor
from comp_keras.core.checks import as_size

_MOST_EXTRA_TOKENS = 32  # Class tokens and registers, unless the user names the grid.


class TokenGrid(NamedTuple):
    """Where the patches are among a layer's tokens, in row order."""

    height: int
    width: int
    first: int


def token_steps(graph: Graph) -> list[Step]:
    """Return the steps whose output is (batch, tokens, width)."""
    return [
        step
        for step in graph.steps
        if len(step.outputs) == 1
        and len(step.outputs[0].shape) == 3
        and None not in step.outputs[0].shape[1:]
        and min(step.outputs[0].shape[1:]) > 1
    ]


def is_transformer(graph: Graph) -> bool:
    """Tell a model that works on tokens from a CNN, even one with attention in its head."""
    on_tokens = [s for s in token_steps(graph) if any(len(x.shape) == 3 for x in s.inputs)]
    maps = [step for step in graph.steps if step.outputs[0].stride]
    strides = {step.outputs[0].stride for step in maps} - {1}
    is_deep_cnn = len(strides) > 1 and _count_weights(maps) > _count_weights(on_tokens)
    return _count_weights(on_tokens) > 0 and not is_deep_cnn


def last_tokens(graph: Graph) -> Step:
    """Return the last step of the blocks' own shape, which is usually the final normalisation."""
    steps = token_steps(graph)
    widths = Counter(step.outputs[0].shape[2] for step in steps[::-1])
    width = widths.most_common(1)[0][0]
    counts = [step.outputs[0].shape[1] for step in steps if step.outputs[0].shape[2] == width]
    # Half the tokens or fewer are a selection, such as class tokens, and no longer the patches.
    return next(
        step
        for step in reversed(steps)
        if step.outputs[0].shape[2] == width and 2 * step.outputs[0].shape[1] > max(counts)
    )


def token_grids(graph: Graph, token_grid: Any = None) -> dict[Slot, TokenGrid]:
    """Return the grid of each token output for which it can be told.

    Args:
        graph: A model. A CNN has no grids, unless `token_grid` is given.
        token_grid: The user's rows and columns of patches, which are then the last tokens.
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
                by_count[count] = _after_leading_tokens(size, count, most=count)
            else:
                size = size or _patch_map_size(graph, slot)
                by_count[count] = _probe(graph, slot) or _after_leading_tokens(size, count)
        if grid := by_count[count]:
            grids[slot], size = grid, (grid.height, grid.width)
    return grids


def unknown_grid(step: Step, token_grid: Any) -> ValueError:
    """Return the error for a step whose tokens have no grid."""
    count = step.outputs[0].shape[1]
    problem = "Their grid cannot be told"
    if token_grid is not None:
        problem = f"They cannot fill a grid of {token_grid}"
    return ValueError(
        f"Layer {step.name!r} puts out {count} tokens. {problem}. Pass the patches' "
        "`token_grid=(rows, columns)`; any further tokens must come before the patches."
    )


def refuse_transformer(graph: Graph) -> None:
    """Refuse a model on which masks have no feature map to act."""
    if is_transformer(graph):
        raise ValueError(
            "The model is a vision transformer (ViT), and teaching needs a convolutional network: "
            "it multiplies masks into feature maps. Use a CNN such as ResNet-18, or put "
            "`compositional_net` (`comp-keras train`) on the transformer."
        )


def _after_leading_tokens(
    size: Size | None, count: int, most: int = _MOST_EXTRA_TOKENS
) -> TokenGrid | None:
    if size is None or not 0 <= count - size[0] * size[1] <= most:
        return None
    return TokenGrid(*size, first=count - size[0] * size[1])


def _patch_map_size(graph: Graph, tokens: Slot) -> Size | None:
    """Return the size of the last feature map on the way to some tokens, if they could be it."""
    maps = [step.outputs[0] for step in graph.steps_for([tokens]) if step.outputs[0].stride]
    size = (maps[-1].shape[1], maps[-1].shape[2]) if maps else None
    return size if _after_leading_tokens(size, tokens.shape[1]) else None


def _probe(graph: Graph, tokens: Slot) -> TokenGrid | None:
    """Change an image's top and left edge, and see if just a row and a column of tokens follow.

    That reads the grid of any patch layer, whatever it is made of, as long as nothing mixes the
    tokens yet.
    """
    rng = np.random.default_rng(0)
    images = np.repeat(rng.uniform(0, 255, (1, *graph.input.shape[1:])), 3, axis=0)
    images[1, 0] = 255 - images[1, 0]
    images[2, :, 0] = 255 - images[2, :, 0]
    outputs = graph.run(keras.ops.convert_to_tensor(images, "float32"), [tokens])[tokens]
    plain, *changed = np.asarray(outputs, "float32")
    moves = [np.abs(other - plain).max(axis=1) for other in changed]
    top_row, left_column = (np.flatnonzero(move > 1e-3 * move.max()) for move in moves)
    height, width = len(left_column), len(top_row)
    if not height or not width or not 0 <= len(plain) - height * width <= _MOST_EXTRA_TOKENS:
        return None
    first = int(top_row[0])
    is_row = np.array_equal(top_row, first + np.arange(width))
    is_column = np.array_equal(left_column, first + width * np.arange(height))
    return TokenGrid(height, width, first) if is_row and is_column else None


def _count_weights(steps: list[Step]) -> int:
    layers = (step.operation for step in steps if isinstance(step.operation, keras.Layer))
    return sum(int(np.prod(weight.shape)) for layer in layers for weight in layer.weights)


@keras.saving.register_keras_serializable("comp_keras")
class TokenEmbedding(keras.layers.Layer):
    """Maps patches (B, h, w, D) to (B, 1 + h x w, D): a class token first, and positions added.

    The weight `table` holds the class token with its position, then the patches' positions.

    >>> TokenEmbedding()(ops.ones((4, 2, 3, 8))).shape
    TensorShape([4, 7, 8])
    """

    def build(self, input_shape: Shape) -> None:
        self.table = self.add_weight(self.compute_output_shape(input_shape)[1:], name="table")

    def call(self, patches: Tensor) -> Tensor:
        count, depth = self.table.shape
        tokens = ops.reshape(patches, (-1, count - 1, depth))
        return ops.pad(tokens, ((0, 0), (1, 0), (0, 0))) + self.table

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, height, width, depth = input_shape
        return (batch, 1 + height * width, depth)


@keras.saving.register_keras_serializable("comp_keras")
class TokensToMap(keras.layers.Layer):
    """Lays the patch tokens of (B, tokens, D) out as (B, height, width, D), and drops the others.

    Args:
        height: Rows of patches.
        width: Patches per row.
        first: The number of the first patch token, after any class tokens and registers.

    >>> TokensToMap(2, 3, first=1)(ops.ones((4, 7, 8))).shape
    TensorShape([4, 2, 3, 8])
    """

    def __init__(self, height: int, width: int, first: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.height, self.width, self.first = height, width, first

    def call(self, tokens: Tensor) -> Tensor:
        patches = tokens[:, self.first : self.first + self.height * self.width]
        return ops.reshape(patches, (-1, self.height, self.width, tokens.shape[-1]))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.height, self.width, input_shape[-1])

    def get_config(self) -> dict[str, Any]:
        own = {"height": self.height, "width": self.width, "first": self.first}
        return {**super().get_config(), **own}
