"""The version of our saved files, and the entries that we add to a model's own weights."""

import json
import zipfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from comp_keras.core.aliases import Array, PathLike

FORMAT_VERSION = 6
# These two entries are JSON.
FEEDING = "feeding"  # `Wrapper.feeding`
ADDITIONS = "additions"  # The names of a CompositionalNet's. Their weights are `<name>.<weight>`.


def encoded(content: Any) -> Array:
    return np.frombuffer(json.dumps(content).encode(), "uint8")


def decoded(entry: Any) -> Any:
    return json.loads(np.asarray(entry).tobytes())


def read_feeding(path: PathLike) -> dict[str, Any]:
    """Return the `feeding` of a weights file or a `.keras` file, or nothing if it has none."""
    if not (path := Path(path)).is_file():  # Keras says so, or reads a folder or a remote file.
        return {}
    if path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("config.json"))["config"]
    if path.suffix == ".json":  # It lists the shards of a weights file. The first has the entry.
        path = path.with_name(json.loads(path.read_bytes())["weight_map"]["/vars"][0])
    with h5py.File(path) as file:
        return decoded(file["vars"][FEEDING]) if f"vars/{FEEDING}" in file else {}
