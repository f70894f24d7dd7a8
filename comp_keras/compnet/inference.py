"""The layers after a CompositionalNet's backbone, and how they turn features into answers.

`predict` and the training steps stop at `classify`. `explain`, the commands and the exports go on
to `describe`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from keras import ops

from comp_keras.backbones.view import View
from comp_keras.compnet.amodal.probes import SceneProbes
from comp_keras.compnet.amodal.segmentation_head import SegmentationHead
from comp_keras.compnet.auto.calibration import Calibrator, OcclusionStats, occlusion_stats
from comp_keras.compnet.auto.linear_term import LinearTerm
from comp_keras.compnet.auto.pooling import Pooling, moments
from comp_keras.compnet.auto.refine import PriorMargin
from comp_keras.compnet.auto.thin_filter import ThinFilter, make_thin_filter, with_thin_occluders
from comp_keras.compnet.auto.votes import Votes
from comp_keras.compnet.base_layers import Addition
from comp_keras.compnet.head import (
    CompositionalHead,
    HeadScores,
    finest_first,
    score_heads,
    summed_logits,
    view_of_class,
)
from comp_keras.compnet.recipe import Recipe
from comp_keras.core.aliases import Shape, Tensor
from comp_keras.core.tensors import argmax, shrink_mask

CALIBRATED_OUTPUTS = ("hidden_share", "familiarity")  # Only a calibrated model gives these.
OUT_OF_VIEW = -4.0  # The occlusion score where the backbone crops the image away: not hidden.


@dataclasses.dataclass(frozen=True)
class Sublayers:
    """The layers whose weights `adapt` sets: the paper's heads, and then our additions."""

    heads: list[CompositionalHead]  # One per feature layer.
    thin_filter: ThinFilter | None
    linear_term: LinearTerm | None
    calibrator: Calibrator | None
    segmentation_head: SegmentationHead
    probes: SceneProbes
    pooling: Pooling | None
    votes: Votes | None
    prior_margin: PriorMargin

    @classmethod
    def around(
        cls,
        heads: list[CompositionalHead],
        recipe: Recipe,
        image: Shape,
        view: View,
        voting: Shape | None,
    ) -> "Sublayers":
        """Give built heads the additions that a recipe asks for.

        `image` is the shape of an image, and `voting` that of its map for the votes, if it has one.
        """
        num_classes, (height, width, channels) = heads[0].mixture.num_classes, image
        depths = [head.vmf.kernels.shape[-1] for head in heads]
        coarsest, has_filter = finest_first(heads)[-1], recipe.thin_occluder_steps
        return cls(
            heads,
            thin_filter=make_thin_filter((height, width), channels) if has_filter else None,
            linear_term=LinearTerm(num_classes, sum(depths)) if recipe.is_blended else None,
            calibrator=Calibrator(num_classes, depths[coarsest]) if recipe.calibrated else None,
            segmentation_head=SegmentationHead(num_classes, depths, view),
            probes=SceneProbes(num_classes, sum(depths)),
            pooling=Pooling() if recipe.is_blended else None,
            votes=Votes(num_classes, (voting[0], voting[1]), voting[2]) if voting else None,
            prior_margin=PriorMargin(),
        )

    @property
    def additions(self) -> dict[str, Addition]:
        """The additions that the model has, by their fields' names, which files hold too."""
        return {name: layer for name, layer in vars(self).items() if isinstance(layer, Addition)}

    @property
    def layers(self) -> list[Any]:
        return [*self.heads, *self.additions.values()]

    @property
    def switches(self) -> tuple[int, ...]:
        """The flags and sizes that a traced graph depends on. If they change, trace it again."""
        return (*(x.switch for x in self.additions.values()), self.heads[0].vmf.num_kernels)

    @property
    def view(self) -> View:
        """The part of an image that the feature maps span."""
        return self.segmentation_head.view

    @property
    def finest_first(self) -> list[int]:
        return finest_first(self.heads)


class Prediction(NamedTuple):
    """The class probabilities of a batch, and the scores that they came from."""

    probabilities: Tensor  # (B, classes)
    head_scores: list[HeadScores]  # One per feature layer.


class Evidence(NamedTuple):
    """What the layers after the heads read of a batch. None stands for a layer that is missing."""

    stats: OcclusionStats  # For the calibrator.
    moments: Tensor = None  # (B, 2 x depths), for the linear term.
    votes: Tensor = None  # (B, classes)


def classify(sublayers: Sublayers, features: Sequence[Tensor]) -> Prediction:
    """Classify a batch, from one batch of (B, h, w, D) maps per head, and one for any votes."""
    head_scores = score_heads(sublayers.heads, features)
    logits = summed_logits(sublayers.heads, head_scores)
    logits = blended(sublayers, features, head_scores, logits, argmax(logits))
    return Prediction(tf.nn.softmax(logits), head_scores)


def blended(
    sublayers: Sublayers,
    features: Sequence[Tensor],
    head_scores: Sequence[HeadScores],
    logits: Tensor,
    class_id: Tensor,
    lost: Tensor = None,
) -> Tensor:
    """Blend the heads' logits with the linear term and the votes, as far as the model has those.

    The arguments but `logits` are those of `visible_evidence`.
    """
    term, calibrator = sublayers.linear_term, sublayers.calibrator
    if term is None or calibrator is None:
        return logits
    votes = sublayers.votes if sublayers.votes is not None and sublayers.votes.switch else None
    in_use = dataclasses.replace(sublayers, votes=votes)
    evidence = visible_evidence(in_use, features, head_scores, class_id, lost)
    hidden = ops.stop_gradient(calibrator.hidden_share(evidence.stats))
    logits = term(logits, evidence.moments, hidden)
    if votes is None:
        return logits
    return logits + votes.logits(evidence.votes, term.clear_share(hidden))


def visible_evidence(
    sublayers: Sublayers,
    features: Sequence[Tensor],
    head_scores: Sequence[HeadScores],
    class_id: Tensor,
    lost: Tensor = None,
) -> Evidence:
    """Read the positions that the heads find visible for the (B,) classes.

    Both fitting and inference call this. `lost` is as for `Pooling.weights_of`.
    """
    maps, votes = occlusion_maps(sublayers, head_scores, class_id), sublayers.votes
    stats = occlusion_stats(sublayers.heads, features, maps, class_id)
    if sublayers.pooling is None:
        return Evidence(stats)
    weights = [sublayers.pooling.weights_of(own, sublayers.view, lost) for own in maps]
    shares = None if votes is None else votes(features[-1], weights[sublayers.finest_first[0]])
    return Evidence(stats, moments(features, weights), shares)


def occlusion_maps(
    sublayers: Sublayers, head_scores: Sequence[HeadScores], class_id: Tensor
) -> list[Tensor]:
    """Return each head's (B, h, w) log odds of an occluder, given the (B,) classes."""
    return [sublayers.prior_margin(view_of_class(own, class_id).occlusion) for own in head_scores]


def describe(
    sublayers: Sublayers,
    features: Sequence[Tensor],
    prediction: Prediction,
    inpainted: Tensor = None,
    class_id: Tensor = None,
) -> dict[str, Tensor]:
    """Return the outputs of `CompositionalNet.explain`, as far as the model has them.

    Args:
        sublayers: The model's layers.
        features: As for `classify`.
        prediction: What `classify` made of those features.
        inpainted: (B, H, W) probabilities of the pixels that the thin filter inpainted, if it ran.
        class_id: (B,) classes to explain instead of the winners. -1 leaves an image to its winner.
    """
    explained, finest = argmax(prediction.probabilities), sublayers.finest_first[0]
    if class_id is not None:
        explained = ops.where(class_id < 0, explained, ops.cast(class_id, explained.dtype))
    maps = occlusion_maps(sublayers, prediction.head_scores, explained)
    occlusion, inpainted_fraction = maps[finest], 0.0
    if inpainted is not None:
        cells = shrink_mask(sublayers.view.cut(inpainted), features[finest])[..., 0]
        occlusion = with_thin_occluders(occlusion, cells)
        inpainted_fraction = ops.mean(cells, axis=(1, 2))
    outputs = {
        "probabilities": prediction.probabilities,
        "class_id": explained,
        "occlusion": sublayers.view.place(occlusion, OUT_OF_VIEW),
        "mixture": view_of_class(prediction.head_scores[finest], explained).mixture,
    }
    if (calibrator := sublayers.calibrator) is not None and calibrator.calibrated:
        stats = occlusion_stats(sublayers.heads, features, maps, explained)
        outputs["hidden_share"] = calibrator.hidden_share(stats, inpainted_fraction)
        outputs["familiarity"] = calibrator.familiarity(stats, inpainted_fraction)
    return outputs
