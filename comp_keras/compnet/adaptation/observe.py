"""Running all heads over stored examples, for the steps that calibrate."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from comp_keras.compnet import inference
from comp_keras.compnet.adaptation.corpus import Example
from comp_keras.compnet.auto.calibration import OcclusionStats
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.head import CompositionalHead
from comp_keras.compnet.parts import Sublayers
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.tensors import traced


class Observed(NamedTuple):
    """What the heads made of N examples."""

    examples: list[Example]
    logits: Array  # (N, classes)
    sighting: OcclusionStats  # Of each one's leading class, as arrays.

    def column(self, field: str) -> Array:
        """Return one field of the examples, as (N,)."""
        return np.array([getattr(example, field) for example in self.examples])

    def where(self, chosen: Array) -> "Observed":
        """Keep the examples that (N,) booleans mark."""
        examples = [self.examples[number] for number in np.flatnonzero(chosen)]
        return Observed(
            examples, self.logits[chosen], OcclusionStats(*(x[chosen] for x in self.sighting))
        )


def observe(
    heads: list[CompositionalHead], store: FeatureStore, examples: Sequence[Example]
) -> Observed:
    parts, layers = Sublayers(heads), range(len(heads))

    @traced(input_signature=[[store.spec(layer) for layer in layers]])
    def look(features: list[Tensor]) -> Any:
        _, contests, logits = inference.classify(parts, features)
        return logits, inference.sighting_of(parts, features, contests, tf.argmax(logits, -1))

    by_row = {example.row: example for example in examples}
    batches = store.batches(list(by_row), 32)
    outputs = [look([store.stack(rows, layer) for layer in layers]) for rows in batches]
    joined = keras.tree.map_structure(lambda *pieces: np.concatenate(pieces), *outputs)
    return Observed([by_row[row] for rows in batches for row in rows], *joined)
