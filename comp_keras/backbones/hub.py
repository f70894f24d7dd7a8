"""What the pretrained networks share: their files at Hugging Face, and their input scaling."""

from pathlib import Path

import huggingface_hub
import numpy as np
from keras import layers

from comp_keras.core.aliases import PathLike

WEIGHTS_FILE, CONFIG_FILE = "model.safetensors", "config.json"
# The networks were trained on pixels standardised with these statistics of ImageNet's channels.
_MEAN = 255 * np.array([0.485, 0.456, 0.406])
_STD = 255 * np.array([0.229, 0.224, 0.225])


def download(name: PathLike, file: str) -> Path:
    """Return one file of a Hugging Face model, from the local cache if it is there."""
    try:
        return Path(huggingface_hub.hf_hub_download(str(name), file))
    except Exception as error:  # The hub's error types change from version to version.
        raise OSError(
            f"Could not download {file} of {name} ({type(error).__name__}). Check the connection "
            f"and the name, or save {CONFIG_FILE} and {WEIGHTS_FILE} from "
            f"https://huggingface.co/{name}/tree/main in a folder and pass it."
        ) from error


def imagenet_scaling() -> layers.Layer:
    """Return the layer that standardises RGB pixels from 0 to 255 as ImageNet models expect."""
    return layers.Rescaling((1 / _STD).tolist(), (-_MEAN / _STD).tolist(), name="scale")
