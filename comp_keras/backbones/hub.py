"""What the pretrained networks share: their files at Hugging Face, and their input scaling."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.errors
import numpy as np
from keras import layers

from comp_keras.core.aliases import PathLike

WEIGHTS_FILE, CONFIG_FILE = "model.safetensors", "config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
# Unless its files say otherwise, a network takes pixels standardised with ImageNet's statistics.
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def download(name: PathLike, file: str) -> Path:
    """Return one file of a Hugging Face model, from the local cache if it is there."""
    try:
        return Path(huggingface_hub.hf_hub_download(str(name), file))
    except Exception as error:  # The hub's error types change from version to version.
        remedy = "Check the connection and the name"
        if isinstance(error, huggingface_hub.errors.GatedRepoError):
            remedy = "It is gated: accept its terms on its page, and log in with `hf auth login`"
        elif isinstance(error, huggingface_hub.errors.RepositoryNotFoundError):
            remedy = "Check the name. If the model is private, log in with `hf auth login`"
        raise OSError(
            f"Could not download {file} of {name} ({type(error).__name__}). {remedy}, or save "
            f"{CONFIG_FILE} and {WEIGHTS_FILE} from "
            f"https://huggingface.co/{name}/tree/main in a folder and pass it."
        ) from error


def download_preprocessor(name: PathLike) -> None:
    """Fetch the file that states a model's input scaling, to lie beside its other files."""
    try:
        download(name, PREPROCESSOR_FILE)
    except OSError as error:
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) != 404:
            raise OSError(
                f"Could not download {PREPROCESSOR_FILE} of {name}, which says how it scales "
                "pixels. Check the connection, or pass the folder that has the model's files."
            ) from error


def read_config(path: Path) -> dict[str, Any]:
    """Read one of a model's JSON files."""
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is not a JSON object ({error}). Download it again.") from error


def input_scaling(folder: Path) -> layers.Layer:
    """Return the layer that turns RGB from 0 to 255 into what the model in a folder expects.

    `transformers` states that in its preprocessor's file, and timm in the model's config.
    """
    paths = (folder / PREPROCESSOR_FILE, folder / CONFIG_FILE)
    path = next(filter(Path.is_file, paths), None)
    try:
        scale, offset = _scale_and_offset(read_config(path) if path else {})
    except (ValueError, TypeError, FloatingPointError) as error:
        raise ValueError(
            f"{path} must give one or three numbers as the mean and as the deviation, and a "
            f"number as `rescale_factor` ({error}). Correct it, or download it again."
        ) from error
    return layers.Rescaling(scale, offset, name="scale")


def refuse_unused(keys: Iterable[str], path: Path) -> None:
    """Refuse a file with weights that the network has no place for. It would be another network."""
    if unused := sorted(keys):
        raise ValueError(
            f"{path} has {len(unused)} weights that this architecture lacks, such as {unused[0]}. "
            "Build that network in Keras, and pass the model."
        )


def _scale_and_offset(config: dict[str, Any]) -> tuple[list[float], list[float]]:
    timm = config.get("pretrained_cfg") or {}
    stated = {f"image_{key}": timm[key] for key in ("mean", "std") if key in timm}
    stated = _IMAGENET | stated | {key: x for key, x in config.items() if x is not None}
    factor = float(stated.get("rescale_factor", 1 / 255)) if stated.get("do_rescale", True) else 1
    values = [stated[key] for key in _IMAGENET] if stated.get("do_normalize", True) else [0, 1]
    mean, deviation = (np.broadcast_to(np.array(value, "float64"), 3) for value in values)
    with np.errstate(all="raise"):
        return (factor / deviation).tolist(), (-mean / deviation).tolist()
