"""What all benchmarks share: their folders, their backbones, and figures with intervals."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from comp_keras.backbones.dinov2 import DINOV2_SMALL
from comp_keras.backbones.resnet import RESNET18
from comp_keras.backbones.vgg import VGG16
from comp_keras.core.aliases import Array
from comp_keras.core.files import atomic_write

BACKBONES = {"resnet18": RESNET18, "dinov2": DINOV2_SMALL, "vgg16": VGG16}
OURS = "comp_keras"
_RESAMPLES = 2000

Tables = dict[str, dict[str, dict[str, Any]]]  # A test's figures, by table, row and column.


@dataclasses.dataclass(frozen=True)
class Bench:
    """Where a run finds its data, and where it keeps what a later run can go on from."""

    data: Path
    folder: Path  # For results and models, which depend on the code.
    features: Path  # For the backbones' features, which do not.

    def models(self, name: str, backbone: str) -> Path:
        (path := self.folder / "models" / f"{name}-{backbone}").mkdir(parents=True, exist_ok=True)
        return path

    def feature_file(self, name: str, backbone: str) -> Path:
        self.features.mkdir(parents=True, exist_ok=True)
        return self.features / f"{name}-{backbone}.sqlite"


def percent(values: Any) -> float:
    return round(100 * float(np.mean(values)), 2)


def with_interval(values: Array) -> list[float]:
    """Return a mean over images and the ends of its 95% bootstrap interval, in percent."""
    means = np.random.default_rng(0).choice(values, (_RESAMPLES, len(values))).mean(axis=1)
    return [percent(x) for x in (values, *np.quantile(means, (0.025, 0.975)))]


def write_json(path: Path, content: Any) -> None:
    """Write a file whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as draft:
        draft.write_text(json.dumps(content, indent=1) + "\n")


def limit_threads(count: int) -> None:
    """Let several runs share a machine; 0 leaves it to TensorFlow."""
    tf.config.threading.set_intra_op_parallelism_threads(count)
    tf.config.threading.set_inter_op_parallelism_threads(count)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
