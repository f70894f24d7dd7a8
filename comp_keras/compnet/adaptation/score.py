"""Scoring stored examples with one layer's head."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from comp_keras.compnet.adaptation.corpus import Example, example_batches
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.head import CompositionalHead
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.sequences import read_ahead
from comp_keras.core.tensors import traced


class Scored(NamedTuple):
    """Examples in the order of `example_batches`, which is the same for every layer."""

    scores: Array  # (N, classes), before any temperature.
    labels: Array  # (N,)


Scorer = Callable[[Sequence[Example]], Scored]


def make_scorer(head: CompositionalHead, store: FeatureStore, layer: int) -> Scorer:
    """Return a function that scores with the weights that the head has then. It is traced once."""

    @traced(input_signature=[store.spec(layer)])
    def class_scores(features: Tensor) -> Tensor:
        return head.score(features).scores

    def score(examples: Sequence[Example]) -> Scored:
        scores, labels = [], []
        for batch in read_ahead(example_batches(store, examples, layer)):
            scores.append(class_scores(batch.features))
            labels.append(batch.labels)
        return Scored(np.concatenate(scores), np.concatenate(labels))

    return score
