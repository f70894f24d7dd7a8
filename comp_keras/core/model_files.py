"""Opening a model file that a user names."""

import re
import zipfile
from pathlib import Path

import keras

from comp_keras.core.wrapper import FORMAT_VERSION


def load_model(path: Path) -> keras.Model:
    """Open a `.keras` file in safe mode."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file. Give the path of a .keras model.")
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise ValueError(
            f"{path} is not a whole .keras file. Save it with `model.save('name.keras')`."
        )
    try:
        return keras.saving.load_model(path, compile=False)
    except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
        # Keras's message holds the model's whole configuration; its last line names the cause.
        cause = re.sub(r"(?s)Full object config.*", "", str(error)).strip().splitlines()[-1][:300]
        raise ValueError(
            f"Cannot open {path}: {cause} (It must be a Keras 3 model without Lambda or custom "
            f"layers, or a comp_keras model up to format version {FORMAT_VERSION}.)"
        ) from error
