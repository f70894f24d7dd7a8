"""timm's VGG16 as a plain Keras model, with the layer names of `keras.applications.VGG16`."""

from pathlib import Path

import keras
import safetensors
from keras import layers

from comp_keras.backbones.hub import input_scaling, refuse_unused
from comp_keras.core.aliases import Array, Size, Tensor

VGG16 = "timm/vgg16.tv_in1k"  # torchvision's weights, which the CompositionalNets paper uses.
# For each block, the numbers that PyTorch gives its convolutions.
_BLOCKS = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
_DENSE_LAYERS = {"fc1": "pre_logits.fc1", "fc2": "pre_logits.fc2", "predictions": "head.fc"}


def load_vgg16(path: Path, image_size: Size | None, include_top: bool = False) -> keras.Model:
    """Build the network of a safetensors file. It takes RGB pixels from 0 to 255.

    Args:
        path: The file. Only the weights that the network needs are read.
        image_size: A fixed height and width, or None for any size.
        include_top: Whether to end in the 1,000 ImageNet logits instead of `block5_pool`. This
            needs images of 224 px.
    """
    images = keras.Input((*(image_size or (None, None)), 3), name="images")
    x = input_scaling(path.parent)(images)
    try:
        with safetensors.safe_open(path, "numpy") as file:

            def weights_of(key: str) -> tuple[Array, Array]:
                return file.get_tensor(f"{key}.weight"), file.get_tensor(f"{key}.bias")

            for block, numbers in enumerate(_BLOCKS, start=1):
                for place, number in enumerate(numbers, start=1):
                    x = _convolve(x, f"block{block}_conv{place}", *weights_of(f"features.{number}"))
                x = layers.MaxPooling2D(name=f"block{block}_pool")(x)
            known = {f"features.{number}" for numbers in _BLOCKS for number in numbers}
            features = (key for key in list(file.keys()) if key.startswith("features."))
            refuse_unused((key for key in features if key.rpartition(".")[0] not in known), path)
            if include_top:
                x = layers.Flatten(name="flatten")(x)
                for name, key in _DENSE_LAYERS.items():
                    x = _connect(x, name, *weights_of(key))
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} does not hold the weights of timm's VGG16 ({error}). Use those of {VGG16}."
        ) from error
    return keras.Model(images, x, name="vgg16")


def _convolve(x: Tensor, name: str, kernel: Array, bias: Array) -> Tensor:
    layer = layers.Conv2D(len(bias), 3, padding="same", activation="relu", name=name)
    x = layer(x)
    layer.set_weights([kernel.transpose(2, 3, 1, 0), bias])
    return x


def _connect(x: Tensor, name: str, kernel: Array, bias: Array) -> Tensor:
    """Add a dense layer. timm stores the first two as convolutions, with the channels first."""
    is_hidden = kernel.ndim == 4
    layer = layers.Dense(len(bias), "relu" if is_hidden else None, name=name)
    x = layer(x)
    kernel = kernel.transpose(2, 3, 1, 0).reshape(-1, len(bias)) if is_hidden else kernel.T
    layer.set_weights([kernel, bias])
    return x
