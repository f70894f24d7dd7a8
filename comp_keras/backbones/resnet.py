"""ResNets that timm or `transformers` saved, as plain Keras models, read without PyTorch."""

import re
from pathlib import Path
from typing import Any

import keras
import safetensors
import safetensors.numpy
from keras import layers

from comp_keras.backbones.hub import WEIGHTS_FILE, download, input_scaling, refuse_unused
from comp_keras.core.aliases import Array, PathLike, Size, Tensor

RESNET18 = "timm/resnet18.a1_in1k"
RESNET50 = "timm/resnet50.a1_in1k"
_OPTIONAL_WEIGHTS = r"^fc\.|\.num_batches_tracked$"  # The feature maps do not depend on these.
# These replacements turn the names that `transformers` gives the weights into timm's.
_RENAMINGS: dict[str, Any] = {
    r"^(timm_model|resnet)\.": "",
    r"^embedder\.embedder\.": "layer.0.",
    r"^encoder\.stages\.(\d+)\.layers": lambda match: f"layer{int(match[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
    r"^classifier\.1": "fc",
}


def pretrained_resnet(
    source: PathLike = RESNET18, *, image_size: int | Size | None = None, include_top: bool = False
) -> keras.Model:
    """Load a timm ResNet. It takes RGB pixels from 0 to 255, so wrap it with `preprocess="raw"`.

    Args:
        source: `"timm/resnet18.a1_in1k"`, `"timm/resnet50.a1_in1k"`, or a folder that holds the
            `model.safetensors` of such a ResNet. The mean and deviation that the folder's
            `preprocessor_config.json` or `config.json` states replace ImageNet's.
        image_size: A fixed side, or (height, width). By default the model takes any size.
        include_top: Whether to end in the 1,000 ImageNet logits instead of the last feature map.

    Returns:
        A plain Keras model.

    Examples:
        >>> base = ck.pretrained_resnet(image_size=160)
    """
    path = _weights_path(source)
    size = (image_size, image_size) if isinstance(image_size, int) else image_size
    try:
        state = {_timm_name(key): x for key, x in safetensors.numpy.load_file(path).items()}
        model = _Builder(state).model(size, input_scaling(path.parent), include_top)
    except (KeyError, safetensors.SafetensorError) as error:
        raise ValueError(
            f"{path} does not hold the weights of a timm ResNet ({error}). "
            f"Use the {WEIGHTS_FILE} of {RESNET18} or {RESNET50}."
        ) from error
    refuse_unused((key for key in state if not re.search(_OPTIONAL_WEIGHTS, key)), path)
    return model


def _weights_path(source: PathLike) -> Path:
    local = Path(source) / WEIGHTS_FILE
    if local.is_file():
        return local
    if source not in (RESNET18, RESNET50):
        raise ValueError(
            f"{str(source)!r} is not {RESNET18}, {RESNET50} or a folder with a {WEIGHTS_FILE}."
        )
    return download(source, WEIGHTS_FILE)


def _timm_name(key: str) -> str:
    for pattern, replacement in _RENAMINGS.items():
        key = re.sub(pattern, replacement, key)
    return key


class _Builder:
    """Builds the layers of a PyTorch state dictionary, and takes their weights out of it."""

    def __init__(self, state: dict[str, Array]) -> None:
        self.state = state

    def model(
        self, image_size: Size | None, scaling: keras.Layer, include_top: bool
    ) -> keras.Model:
        images = keras.Input((*(image_size or (None, None)), 3), name="images")
        x = scaling(images)
        x = layers.ReLU(name="relu1")(self.convolve(x, "conv1", "bn1", stride=2))
        # PyTorch pads with minus infinity. Zeros do the same, since no value is negative here.
        x = layers.ZeroPadding2D(1, name="pool_pad")(x)
        x = layers.MaxPooling2D(3, 2, name="pool")(x)
        for stage in range(1, 5):
            index = 0
            while f"layer{stage}.{index}.conv1.weight" in self.state:
                x = self.block(x, f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1)
                index += 1
        if include_top:
            x = layers.GlobalAveragePooling2D(name="average")(x)
            dense = layers.Dense(len(self.state["fc.bias"]), name="fc")
            x = dense(x)
            dense.set_weights([self.state["fc.weight"].T, self.state["fc.bias"]])
        return keras.Model(images, x, name="resnet")

    def block(self, inputs: Tensor, key: str, stride: int) -> Tensor:
        """Build a bottleneck block if the weights have three convolutions, or else a basic one."""
        name = key.replace(".", "_")
        strides = [1, stride, 1] if f"{key}.conv3.weight" in self.state else [stride, 1]
        x = inputs
        for number, step in enumerate(strides, start=1):
            x = self.convolve(x, f"{key}.conv{number}", f"{key}.bn{number}", step)
            if number < len(strides):
                x = layers.ReLU(name=f"{name}_relu{number}")(x)
        if f"{key}.downsample.0.weight" in self.state:
            inputs = self.convolve(inputs, f"{key}.downsample.0", f"{key}.downsample.1", stride)
        return layers.ReLU(name=f"{name}_out")(layers.Add(name=f"{name}_add")([inputs, x]))

    def convolve(self, x: Tensor, key: str, norm_key: str, stride: int) -> Tensor:
        """Build a convolution and its batch normalization."""
        kernel = self.state.pop(f"{key}.weight").transpose(2, 3, 1, 0)
        name, side = key.replace(".", "_"), kernel.shape[0]
        if stride > 1 and side > 1:  # PyTorch pads both sides equally, but "same" would not.
            x = layers.ZeroPadding2D(side // 2, name=f"{name}_pad")(x)
        padding = "same" if stride == 1 else "valid"
        conv = layers.Conv2D(kernel.shape[-1], side, stride, padding, use_bias=False, name=name)
        norm = layers.BatchNormalization(
            momentum=0.9, epsilon=1e-5, name=norm_key.replace(".", "_")
        )
        x = norm(conv(x))
        conv.set_weights([kernel])
        names = ("weight", "bias", "running_mean", "running_var")
        norm.set_weights([self.state.pop(f"{norm_key}.{suffix}") for suffix in names])
        return x
