"""`pretrained`, which loads a ready-made backbone by its Hugging Face name or from a folder."""

import json
from pathlib import Path
from typing import Any

import keras
import safetensors
import safetensors.numpy

from comp_keras.backbones.dinov2 import DEFAULT_SIDE, DINOV2_BASE, DINOV2_SMALL, build_dinov2
from comp_keras.backbones.hub import CONFIG_FILE, WEIGHTS_FILE, download
from comp_keras.backbones.resnet import RESNET18, RESNET50, pretrained_resnet
from comp_keras.core.aliases import PathLike, Size
from comp_keras.core.checks import as_size

# Error messages end with this sentence.
LOADABLE = (
    f"{DINOV2_SMALL}, {DINOV2_BASE}, {RESNET18} and {RESNET50} can be loaded, by that name or from "
    f"a folder with their {CONFIG_FILE} and {WEIGHTS_FILE}."
)


def pretrained(source: PathLike, *, image_size: int | Size | None = None) -> keras.Model:
    """Load DINOv2 or a ResNet. It takes RGB from 0 to 255, so wrap it with `preprocess="raw"`.

    DINOv2 returns its final tokens, with the class token first. A ResNet returns its last feature
    map.

    Args:
        source: `"facebook/dinov2-small"`, `"facebook/dinov2-base"`, `"timm/resnet18.a1_in1k"`,
            `"timm/resnet50.a1_in1k"`, or a folder with the `config.json` and `model.safetensors`
            of such a model. Only safetensors are read, so no file can run code.
        image_size: A side, or (height, width). By default DINOv2 takes 224, and a ResNet any size.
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
    config = _read_config(_find_file(source, CONFIG_FILE))
    architecture = str(config.get("model_type") or config.get("architecture") or "unnamed")
    if "pretrained_cfg" in config and architecture.startswith("resnet"):  # This is timm's config.
        if architecture.removeprefix("resnet") in ("18", "34", "50", "101", "152"):
            return pretrained_resnet(_find_file(source, WEIGHTS_FILE).parent, image_size=size)
    elif architecture == "dinov2":
        if not config.get("use_swiglu_ffn") and config.get("hidden_act", "gelu") == "gelu":
            return _load_dinov2(config, _find_file(source, WEIGHTS_FILE), size)
        architecture = "dinov2 without a plain GELU"
    raise ValueError(
        f"{source} has the architecture {architecture!r}. {LOADABLE} Build any other network in "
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


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is not a JSON object ({error}). Download it again.") from error


def _load_dinov2(config: dict[str, Any], path: Path, size: Size | None) -> keras.Model:
    try:
        state = safetensors.numpy.load_file(path)
        return build_dinov2(config, state, size or (DEFAULT_SIDE, DEFAULT_SIDE))
    except (KeyError, TypeError, safetensors.SafetensorError) as error:
        raise ValueError(
            f"{path} and its {CONFIG_FILE} are not one whole DINOv2 model ({error!r}). Download "
            "both again."
        ) from error
