"""From a batch's features to its answers.

`predict`, the training steps, `explain`, `serve`, and through `serve` the commands, measures and
exports, all come through `judge`. An output that `answer` returns reaches them all.
"""

from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from comp_keras.compnet.auto.calibration import OcclusionStats, occlusion_stats
from comp_keras.compnet.head import HeadScores, compete, view_of_class
from comp_keras.compnet.parts import Sublayers
from comp_keras.core.aliases import Tensor
from comp_keras.core.tensors import argmax, shrink_mask

NOT_SERVED = ("class_id", "mixture")  # Exports name the class themselves, for any kind of model.
CALIBRATED_OUTPUTS = ("hidden_share", "familiarity")  # The outputs that need a calibrated model.


class Prediction(NamedTuple):
    """What the model makes of a batch."""

    probabilities: Tensor  # (B, classes)
    contests: list[HeadScores]  # One per tapped layer.
    head_logits: Tensor  # (B, classes): the heads' scores times their temperatures, summed.


class BoxContext(NamedTuple):
    """What a photo adds to the crops of its boxes."""

    own_mean: Tensor  # (B, depth): the outliner's mean feature of each object's own cells.
    lost: Tensor = None  # (B, h, w) on any grid: the share of a place that shows a neighbour.


def classify(
    parts: Sublayers, features: Sequence[Tensor], clues: BoxContext | None = None
) -> Prediction:
    """Classify from one batch of (B, h, w, D) maps per head."""
    contests = whole = [head.score(x) for head, x in zip(parts.heads, features, strict=True)]
    if clues is not None and clues.lost is not None:
        shares = (shrink_mask(clues.lost, maps)[..., 0] for maps in features)
        contests = list(map(without_places, whole, shares))
    logits = head_logits = sum(
        head.temperature * contest.scores
        for head, contest in zip(parts.heads, contests, strict=True)
    )
    if parts.linear_term is not None and parts.gauges is not None:
        leader = sighting_of(parts, features, whole, argmax(head_logits))
        if clues is not None and parts.outliner is not None and parts.outliner.knows_boxes:
            logits = parts.outliner.logits(head_logits, clues.own_mean, leader.occluded)
        else:
            logits = parts.linear_term(
                head_logits, leader.pooled, parts.gauges.hidden_share(leader)
            )
    return Prediction(ops.softmax(logits), contests, head_logits)


def explain_batch(
    parts: Sublayers,
    features: Sequence[Tensor],
    thin: Tensor = None,
    class_id: Tensor = None,
    clues: BoxContext | None = None,
) -> dict[str, Tensor]:
    """Return the outputs that `CompositionalNet.explain` describes, as far as the model has them.

    Args:
        parts: The model's.
        features: One batch of (B, h, w, D) maps per head.
        thin: (B, H, W), where the thin filter has painted an occluder out.
        class_id: (B,) classes to explain, instead of the winners. -1 leaves a row to its winner.
        clues: If the images are the crops of a photo's boxes.
    """
    judgement, finest = classify(parts, features, clues), parts.finest_first[0]
    explained = argmax(judgement.probabilities)
    if class_id is not None:
        explained = ops.where(class_id < 0, explained, ops.cast(class_id, explained.dtype))
    view = view_of_class(judgement.contests[finest], explained)
    outputs = {
        "probabilities": judgement.probabilities,
        "class_id": explained,
        "occlusion": view.occlusion,
        "mixture": view.mixture,
    }
    thin_share = 0.0
    if thin is not None:
        thin_cells = shrink_mask(thin, features[finest])[..., 0]
        outputs["occlusion"] = _either(view.occlusion, thin_cells)
        thin_share = ops.mean(thin_cells, axis=(1, 2))
    if parts.gauges is not None and parts.gauges.calibrated:
        sighting = sighting_of(parts, features, judgement.contests, explained)
        outputs["hidden_share"] = parts.gauges.hidden_share(sighting, thin_share)
        outputs["familiarity"] = parts.gauges.familiarity(sighting, thin_share)
    return outputs


def sighting_of(
    parts: Sublayers, features: Sequence[Tensor], contests: Sequence[HeadScores], class_id: Tensor
) -> OcclusionStats:
    """Sum up what the heads see of one class per image."""
    layers = parts.finest_first
    occlusions = [view_of_class(contests[layer], class_id).occlusion for layer in layers]
    return occlusion_stats(class_id, occlusions, features[layers[-1]])


def _either(occlusion: Tensor, thin_cells: Tensor) -> Tensor:
    """Turn a cell's log odds of a solid occluder into those of a solid or a thin one."""
    share = ops.clip(thin_cells, 1e-12, 0.999)
    thin = ops.log(share)  # Then `logaddexp`, in operations that every runtime has.
    both = ops.maximum(occlusion, thin) + ops.log(
        (1 + ops.exp(-abs(occlusion - thin))) / (1 - share)
    )
    return ops.where(thin_cells > 0, both, occlusion)


def without_places(contest: HeadScores, lost: Tensor) -> HeadScores:
    """Score anew, as if occluders had won the (B, h, w) shares `lost`."""
    best = ops.max(contest.occluders, axis=-1)[..., None, None]
    lead = ops.relu(contest.objects - best)
    return compete(contest.objects - lost[..., None, None] * lead, contest.occluders)
