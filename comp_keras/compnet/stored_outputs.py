"""Running the layers after the backbone on the stored features of `adapt`'s examples."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from comp_keras.compnet.auto.calibration import HeadOutputs, occlusion_stats
from comp_keras.compnet.auto.pooling import moments
from comp_keras.compnet.examples import HEAD_BATCH_SIZE, Example
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.head import score_heads, summed_logits
from comp_keras.compnet.inference import Sublayers, occlusion_maps
from comp_keras.core.aliases import Tensor
from comp_keras.core.tensors import argmax, traced


def run_heads(
    sublayers: Sublayers, store: FeatureStore, examples: Sequence[Example]
) -> HeadOutputs:
    """Compute all that the calibration and the blend are fitted on."""
    heads, votes = sublayers.heads, sublayers.votes
    columns = range(len(heads) + (votes is not None))

    @traced(input_signature=[[store.spec(column) for column in columns]])
    def run(features: list[Tensor]) -> Any:
        head_scores = score_heads(heads, features)
        logits = summed_logits(heads, head_scores)
        maps = occlusion_maps(sublayers, head_scores, leader := argmax(logits))
        outputs = [logits, occlusion_stats(heads, features, maps, leader)]
        if sublayers.pooling is not None:
            weights = [sublayers.pooling.weights_of(own, sublayers.view) for own in maps]
            outputs.append(moments(features, weights))
            if votes is not None:
                outputs.append(votes(features[-1], weights[sublayers.finest_first[0]]))
        return outputs

    by_row = {example.row: example for example in examples}
    batches = store.batches(list(by_row), HEAD_BATCH_SIZE)
    outputs = [run([store.stack(rows, column) for column in columns]) for rows in batches]
    joined = keras.tree.map_structure(lambda *pieces: np.concatenate(pieces), *outputs)
    return HeadOutputs([by_row[row] for rows in batches for row in rows], *joined)
