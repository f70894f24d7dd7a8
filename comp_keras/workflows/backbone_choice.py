"""From the name of a backbone to the model, its preprocessing and its image size."""

import inspect
from pathlib import Path
from typing import Any, NamedTuple

import keras

from comp_keras.backbones.graph import image_shape
from comp_keras.backbones.preprocessing import RAW
from comp_keras.backbones.pretrained import LOADABLE, pretrained
from comp_keras.core.aliases import Size
from comp_keras.core.arguments import checked_size
from comp_keras.core.model_files import load_model
from comp_keras.core.wrapper import Wrapper

DEFAULT_SIZE = (224, 224)


class Backbone(NamedTuple):
    model: keras.Model
    preprocess: str
    image_size: Size


def choose_backbone(name: str, preprocess: str | None, image_size: int | None) -> Backbone:
    """Open a `.keras` file, a pretrained network or a `keras.applications` one."""
    applications = {
        key.lower(): value
        for key, value in vars(keras.applications).items()
        if inspect.isfunction(value)
    }
    if name.endswith(".keras"):
        base = load_model(Path(name))
        if isinstance(base, Wrapper):
            raise ValueError(
                f"--backbone {name} is a trained comp_keras model. Pass the network that it was "
                "made from, or a taught model's `base_model`, saved by itself."
            )
    elif "/" in name or Path(name).is_dir():
        base = pretrained(name)  # A ResNet's size stays free, so that aspect ratios can be kept.
        if image_size and None not in image_shape(base):
            base = pretrained(name, image_size=image_size)
    elif name.lower() in applications:
        base = _download(name, applications[name.lower()])
        preprocess = preprocess or _family(applications[name.lower()])
    else:
        raise ValueError(
            f"--backbone {name} is unknown. {LOADABLE} So can a keras.applications name such as "
            "VGG16, and a .keras file."
        )
    shape = image_shape(base)
    if shape[2] != 3:
        raise ValueError(f"--backbone {name} takes {shape[2]} channels. Use one that takes RGB.")
    return Backbone(base, preprocess or RAW, checked_size(image_size, shape) or DEFAULT_SIZE)


def _download(name: str, application: Any) -> keras.Model:
    try:
        return application(include_top=False, weights="imagenet")
    except Exception as error:  # Keras raises a bare Exception for a failed download.
        raise OSError(
            f"Could not get the ImageNet weights of {name} ({str(error).splitlines()[0]}). "
            "Check the connection, or pass a saved .keras file as --backbone."
        ) from error


def _family(application: Any) -> str:
    """Name the module of `keras.applications` that holds a network, and so its preprocessing."""
    return next(
        name
        for name, module in vars(keras.applications).items()
        if inspect.ismodule(module) and application in vars(module).values()
    )
