"""Running the layers after the backbone on the stored features of `adapt`'s examples."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from comp_keras.compnet.auto.calibration import HeadOutputs
from comp_keras.compnet.examples import HEAD_BATCH_SIZE, Example
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.head import score_heads, summed_logits
from comp_keras.compnet.inference import Sublayers, visible_evidence
from comp_keras.core.aliases import Tensor
from comp_keras.core.tensors import argmax, traced


def run_heads(
    sublayers: Sublayers, store: FeatureStore, examples: Sequence[Example]
) -> HeadOutputs:
    """Compute all that the calibration and the blend are fitted on."""
    heads = sublayers.heads
    columns = range(len(heads) + (sublayers.votes is not None))

    @traced(input_signature=[[store.spec(column) for column in columns]])
    def run(features: list[Tensor]) -> Any:
        head_scores = score_heads(heads, features)
        logits = summed_logits(heads, head_scores)
        evidence = visible_evidence(sublayers, features, head_scores, argmax(logits))
        fields = {"logits": logits, **evidence._asdict()}
        return {name: value for name, value in fields.items() if value is not None}

    by_row = {example.row: example for example in examples}
    batches = store.batches(list(by_row), HEAD_BATCH_SIZE)
    outputs = [run([store.stack(rows, column) for column in columns]) for rows in batches]
    joined = keras.tree.map_structure(lambda *pieces: np.concatenate(pieces), *outputs)
    return HeadOutputs([by_row[row] for rows in batches for row in rows], **joined)
