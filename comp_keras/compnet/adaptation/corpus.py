"""The data that the steps of adapting hand on: examples, and where their features are."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from comp_keras.compnet.batches import Framing
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.core.aliases import Array

CLEAN = "clean"  # The kind of an example that is no copy.
DIFFICULT = "difficult"  # Marked so in a photo. It serves as a copy does.


@dataclasses.dataclass(frozen=True)
class Example:
    """A training image, or a painted copy of one."""

    row: int  # In the feature store.
    label: int
    held_out: bool  # A copy is held out if its image is.
    kind: str = CLEAN  # How a copy was made; see `paint.py`.
    hidden_share: float = 0.0  # Of the whole image.
    thin_share: float = 0.0  # What the thin filter took for an occluder, and painted out.
    masks: Sequence[Array] = ()  # For a copy, per layer (h, w): the share of a cell still hidden.
    framing: Framing | None = None  # If it is the crop of a box.


@dataclasses.dataclass(frozen=True)
class FeatureDataset:
    """Everything that adapting looks at. Numbers are rows of the `store`."""

    store: FeatureStore  # Unit features, one column per layer.
    clean: list[Example]
    copies: list[Example]
    backgrounds: list[int]
    white_and_noise: list[list[int]]  # The rows of each of the two.

    @property
    def examples(self) -> list[Example]:
        return self.clean + self.copies


def first_of_each_class(examples: Iterable[Example], count: int) -> list[Example]:
    seen: Counter[int] = Counter()
    first = []
    for example in examples:
        seen[example.label] += 1
        if seen[example.label] <= count:
            first.append(example)
    return first


class ExampleBatch(NamedTuple):
    """Examples of one shape, as one layer sees them."""

    features: Array  # (B, h, w, D) float16
    labels: Array  # (B,) int32
    hidden: Array  # (B, h, w) float32: the share of each cell under an occluder.


def example_batches(
    store: FeatureStore, examples: Sequence[Example], layer: int, size: int = 32
) -> Iterator[ExampleBatch]:
    """Read examples from the store. Those of one shape stay in their order."""
    by_row = {example.row: example for example in examples}
    for rows in store.batches([example.row for example in examples], size):
        features, batch = store.stack(rows, layer), [by_row[row] for row in rows]
        clear = np.zeros(features.shape[1:3], "float32")
        hidden = np.stack([example.masks[layer] if example.masks else clear for example in batch])
        labels = np.array([example.label for example in batch], "int32")
        yield ExampleBatch(features, labels, hidden)
