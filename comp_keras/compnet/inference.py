"""From a batch's features to its answers.

`predict`, the training steps, `explain`, `serve`, and through `serve` the commands, measures and
exports, all come through `judge`. An output that `answer` returns reaches them all.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from comp_keras.core.aliases import Tensor
from comp_keras.layers.compositional_head import CompositionalHead
from comp_keras.layers.contest import Contest, view_of_class

NOT_SERVED = ("class_id", "mixture")  # Exports name the class themselves, for any kind of model.


class Judgement(NamedTuple):
    """What the heads make of a batch."""

    probabilities: Tensor  # (B, classes)
    contests: list[Contest]  # One per tapped layer.


def judge(heads: Sequence[CompositionalHead], features: Sequence[Tensor]) -> Judgement:
    """Classify from one batch of (B, h, w, D) maps per head."""
    contests = [head.contest(maps) for head, maps in zip(heads, features, strict=True)]
    logits = sum(
        head.temperature * contest.scores for head, contest in zip(heads, contests, strict=True)
    )
    return Judgement(ops.softmax(logits), contests)


def finest_layer(heads: Sequence[CompositionalHead]) -> int:
    """Return the number of the head with the most positions, whose map is the one shown."""
    return int(np.argmax([np.prod(head.mixture.grid) for head in heads]))


def answer(judgement: Judgement, layer: int, class_id: Tensor = None) -> dict[str, Tensor]:
    """Return the outputs that `CompositionalNet.explain` describes, with the maps of one layer."""
    explained = ops.argmax(judgement.probabilities, axis=-1)
    if class_id is not None:
        explained = ops.cast(class_id, explained.dtype)
    view = view_of_class(judgement.contests[layer], explained)
    return {
        "probabilities": judgement.probabilities,
        "class_id": explained,
        "occlusion": view.occlusion,
        "mixture": view.mixture,
    }
