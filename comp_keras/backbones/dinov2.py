"""DINOv2 (Oquab et al. 2023) as a plain Keras model, from the weights that `transformers` saves."""

from typing import Any

import keras
import numpy as np
from keras import layers

from comp_keras.backbones.tokens import TokenEmbedding
from comp_keras.core.aliases import Array, Size, Tensor

DINOV2_SMALL, DINOV2_BASE = "facebook/dinov2-small", "facebook/dinov2-base"
DEFAULT_SIDE = 224  # DINOv2's own image processor crops images to this side.
WITH_REGISTERS = "dinov2_with_registers"  # The `model_type` of Darcet et al. (2023).
# Position embeddings are resized as PyTorch does it. Its bicubic kernel has the first coefficient,
# or the second if it antialiases. The wrong one would change them by 2%.
_CUBIC, _ANTIALIASED_CUBIC = -0.75, -0.5


def build_dinov2(
    config: dict[str, Any], state: dict[str, Array], size: Size, scaling: keras.Layer
) -> keras.Model:
    """Return a model from RGB pixels (B, *size, 3) to the final tokens (B, tokens, width).

    The class token comes first, then any registers, and then the patches.

    Args:
        config: The content of `config.json`.
        state: The tensors of `model.safetensors`.
        size: The images' height and width. Pixels beyond the last whole patch are ignored.
        scaling: The layer that standardises the pixels.
    """
    prefix = f"{config['model_type']}."  # A model with a classifier has this before its keys.
    state = {key.removeprefix(prefix): value.astype("float32") for key, value in state.items()}
    builder = _Builder(state, config["num_attention_heads"], config["layer_norm_eps"])
    images = keras.Input((*size, 3), name="images")
    x = builder.embed(scaling(images), config["model_type"] == WITH_REGISTERS)
    for number in range(config["num_hidden_layers"]):
        x = builder.block(x, f"encoder.layer.{number}", f"block{number + 1}")
    return keras.Model(images, builder.normalize(x, "layernorm", "tokens"), name="dinov2")


class _Builder:
    """Builds the layers that a `transformers` state dictionary describes, with its weights.

    DINOv2's LayerScale multiplies each channel by a constant, so it is folded into the weights of
    the dense layer before it.
    """

    def __init__(self, state: dict[str, Array], heads: int, epsilon: float) -> None:
        self.state, self.heads, self.epsilon = state, heads, epsilon

    def embed(self, images: Tensor, has_registers: bool) -> Tensor:
        key = "embeddings.patch_embeddings.projection"
        kernel = self.state[f"{key}.weight"].transpose(2, 3, 1, 0)
        patch, width = kernel.shape[0], kernel.shape[-1]
        if min(images.shape[1:3]) < patch:
            raise ValueError(f"`image_size` must be at least one patch, which is {patch} px.")
        projection = layers.Conv2D(width, patch, patch, name="patches")
        patches = _call_with_weights(projection, [kernel, self.state[f"{key}.bias"]], images)
        positions = self.state["embeddings.position_embeddings"][0]
        class_token = self.state["embeddings.cls_token"][0] + positions[:1]
        registers = self.state["embeddings.register_tokens"][0] if has_registers else positions[:0]
        resized = _resize_positions(positions[1:], patches.shape[1:3], antialias=has_registers)
        embedding = TokenEmbedding(registers=len(registers), name="embedding")
        table = np.concatenate([class_token, registers, resized])
        return _call_with_weights(embedding, [table], patches)

    def block(self, x: Tensor, key: str, name: str) -> Tensor:
        update = self.attend(self.normalize(x, f"{key}.norm1", f"{name}_norm1"), key, name)
        x = layers.Add(name=f"{name}_attended")([x, update])
        update = self.normalize(x, f"{key}.norm2", f"{name}_norm2")
        kernel, bias = self.linear(f"{key}.mlp.fc1")
        expand = layers.Dense(len(bias), "gelu", name=f"{name}_fc1")
        update = _call_with_weights(expand, [kernel, bias], update)
        weights = self.linear(f"{key}.mlp.fc2", f"{key}.layer_scale2")
        update = _call_with_weights(layers.Dense(x.shape[-1], name=f"{name}_fc2"), weights, update)
        return layers.Add(name=f"{name}_out")([x, update])

    def attend(self, x: Tensor, key: str, name: str) -> Tensor:
        width = x.shape[-1]
        by_head = (self.heads, width // self.heads)
        weights = []
        for role in ("query", "key", "value"):
            kernel, bias = self.linear(f"{key}.attention.attention.{role}")
            weights += [kernel.reshape(width, *by_head), bias.reshape(by_head)]
        kernel, bias = self.linear(f"{key}.attention.output.dense", f"{key}.layer_scale1")
        weights += [kernel.reshape(*by_head, width), bias]
        return _call_with_weights(
            layers.MultiHeadAttention(*by_head, name=f"{name}_attention"), weights, x, x
        )

    def normalize(self, x: Tensor, key: str, name: str) -> Tensor:
        weights = [self.state[f"{key}.weight"], self.state[f"{key}.bias"]]
        return _call_with_weights(
            layers.LayerNormalization(epsilon=self.epsilon, name=name), weights, x
        )

    def linear(self, key: str, scale_key: str | None = None) -> list[Array]:
        """Return a dense layer's (in, out) kernel and its bias, times the LayerScale if given."""
        kernel = self.state[f"{key}.weight"].T
        bias = self.state.get(f"{key}.bias", np.zeros(kernel.shape[1]))
        scale = self.state[f"{scale_key}.lambda1"] if scale_key else 1
        return [kernel * scale, bias * scale]


def _call_with_weights(layer: keras.Layer, weights: list[Array], *inputs: Tensor) -> Tensor:
    outputs = layer(*inputs)
    layer.set_weights(weights)
    return outputs


def _resize_positions(table: Array, grid: Size, antialias: bool) -> Array:
    """Resize position embeddings from a square grid to `grid`. Both tables have a row per cell."""
    side = round(len(table) ** 0.5)
    weights_of = _antialiased_weights if antialias else _cubic_weights
    rows, columns = (weights_of(side, length) for length in grid)
    square = table.reshape(side, side, -1)
    resized = np.einsum("hi,wj,ijd->hwd", rows, columns, square, optimize=True)
    return resized.reshape(-1, table.shape[1])


def _cubic_weights(old: int, new: int) -> Array:
    """Return the (new, old) matrix of cubic resizing, with half-pixel centres and clamped edges."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    neighbours = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    values = _cubic(centres[:, None] - neighbours, _CUBIC)
    weights = np.zeros((new, old))
    np.add.at(weights, (np.arange(new)[:, None], neighbours.clip(0, old - 1)), values)
    return weights


def _antialiased_weights(old: int, new: int) -> Array:
    """As `_cubic_weights`, with a kernel that widens as it shrinks, and is cut off at the edges."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    weights = _cubic((centres[:, None] - np.arange(old)) / max(old / new, 1), _ANTIALIASED_CUBIC)
    return weights / weights.sum(axis=1, keepdims=True)


def _cubic(offsets: Array, a: float) -> Array:
    """Return Keys's cubic convolution kernel with the coefficient `a`."""
    d = np.minimum(np.abs(offsets), 2)
    return np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4))
