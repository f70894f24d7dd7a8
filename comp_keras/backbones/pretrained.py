"""`pretrained`, which loads a ready-made backbone by its Hugging Face name or from a folder."""

from pathlib import Path
from typing import Any

import keras
import safetensors
import safetensors.numpy

from comp_keras.backbones.dinov2 import (
    DEFAULT_SIDE,
    DINOV2_BASE,
    DINOV2_SMALL,
    WITH_REGISTERS,
    build_dinov2,
)
from comp_keras.backbones.hub import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    download,
    download_preprocessor,
    input_scaling,
    read_config,
)
from comp_keras.backbones.resnet import RESNET18, RESNET50, pretrained_resnet
from comp_keras.backbones.vgg import VGG16, load_vgg16
from comp_keras.core.aliases import PathLike, Size
from comp_keras.core.checks import as_size

# Error messages end with this sentence.
LOADABLE = (
    f"{DINOV2_SMALL}, {DINOV2_BASE}, {RESNET18}, {RESNET50} and {VGG16} can be loaded, by that "
    f"name or from a folder with their {CONFIG_FILE} and {WEIGHTS_FILE}. So can other weights of "
    "these architectures, and DINOv2 with registers."
)
_TIMM_RESNETS = [f"resnet{depth}" for depth in (18, 34, 50, 101, 152)]
# The networks are built for these settings. Any other value changes what a network computes, though
# its weights may look the same.
_USUAL_SETTINGS = {
    "dinov2": {"use_swiglu_ffn": False, "hidden_act": "gelu"},
    "resnet": {
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
        "output_stride": 32,
        "act_layer": "relu",
        "norm_layer": None,
        "aa_layer": None,
        "avg_down": False,
        "block_args": None,
    },
    "vgg16": {"output_stride": 32, "act_layer": "relu", "norm_layer": None},
}


def pretrained(source: PathLike, *, image_size: int | Size | None = None) -> keras.Model:
    """Load DINOv2, a ResNet or VGG16. Each takes RGB from 0 to 255, so use `preprocess="raw"`.

    DINOv2 returns its final tokens, with the class token first and any registers next. The other
    two return their last feature map, and VGG16 has the layer names of `keras.applications`. Pixels
    are scaled as the model's `preprocessor_config.json` or timm's config says, or else with
    ImageNet's mean and deviation.

    Args:
        source: `"facebook/dinov2-small"`, `"facebook/dinov2-base"`, `"timm/resnet18.a1_in1k"`,
            `"timm/resnet50.a1_in1k"`, `"timm/vgg16.tv_in1k"`, the name of another model of these
            architectures, or a folder with its `config.json` and `model.safetensors`. Only
            safetensors are read, so no file can run code.
        image_size: A side, or (height, width). By default DINOv2 takes 224, and the others any.

    Returns:
        A plain Keras model without a head.

    Examples:
        >>> base = ck.pretrained("facebook/dinov2-small")
    """
    size = None if image_size is None else as_size(image_size)
    has_only_weights = (
        Path(source, WEIGHTS_FILE).is_file() and not Path(source, CONFIG_FILE).exists()
    )
    if source in (RESNET18, RESNET50) or has_only_weights:
        try:
            return pretrained_resnet(source, image_size=size)
        except (ValueError, OSError) as error:
            raise type(error)(f"{error} {LOADABLE}") from error
    config = read_config(_find_file(source, CONFIG_FILE))
    family = _family(source, config)
    weights = _find_file(source, WEIGHTS_FILE)
    # timm has no such file, and that of the two named models holds ImageNet's statistics.
    is_known = "pretrained_cfg" in config or source in (DINOV2_SMALL, DINOV2_BASE)
    if not is_known and not Path(source).is_dir():
        download_preprocessor(source)
    if family == "resnet":
        return pretrained_resnet(weights.parent, image_size=size)
    return load_vgg16(weights, size) if family == "vgg16" else _load_dinov2(config, weights, size)


def _family(source: PathLike, config: dict[str, Any]) -> str:
    """Return "dinov2", "resnet" or "vgg16" for a model's config, and refuse any other network."""
    architecture = config.get("model_type")
    if architecture in (None, "timm_wrapper"):
        architecture = config.get("architecture") or "unnamed"
    described = repr(architecture)
    if architecture in ("dinov2", WITH_REGISTERS, "resnet", *_TIMM_RESNETS, "vgg16"):
        family = next(name for name in _USUAL_SETTINGS if architecture.startswith(name))
        settings = config | (config.get("model_args") or {})
        usual = _USUAL_SETTINGS[family]
        unusual = [key for key, value in usual.items() if settings.get(key) not in (None, value)]
        if not unusual:
            return family
        described += " without a plain GELU," * (family == "dinov2")
        described += f" with `{unusual[0]}` set to {settings[unusual[0]]}"
    raise ValueError(
        f"{source} has the architecture {described}. {LOADABLE} Build any other network in "
        "Keras, and pass the model, or its .keras file as --backbone."
    )


def _find_file(source: PathLike, file: str) -> Path:
    """Return the path of one of a model's files, which is downloaded unless it is in a folder."""
    if Path(source).is_dir():
        if not Path(source, file).is_file():
            raise FileNotFoundError(f"{source} has no {file}. {LOADABLE}")
        return Path(source, file)
    if not isinstance(source, str) or source.count("/") != 1 or source.startswith((".", "/", "~")):
        raise ValueError(f"{source} is neither a folder nor a Hugging Face name. {LOADABLE}")
    try:
        return download(source, file)
    except OSError as error:
        raise OSError(f"{error} {LOADABLE}") from error


def _load_dinov2(config: dict[str, Any], path: Path, size: Size | None) -> keras.Model:
    scaling = input_scaling(path.parent)
    try:
        state = safetensors.numpy.load_file(path)
        return build_dinov2(config, state, size or (DEFAULT_SIDE, DEFAULT_SIDE), scaling)
    except (KeyError, TypeError, safetensors.SafetensorError) as error:
        raise ValueError(
            f"{path} and its {CONFIG_FILE} are not one whole DINOv2 model ({error!r}). Download "
            "both again."
        ) from error
