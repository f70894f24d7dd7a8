"""Fitting the linear classifier on an object's own cells, and how much say it gets."""

from collections.abc import Sequence

import numpy as np
import scipy.optimize

from comp_keras.compnet.adaptation.corpus import CLEAN, DIFFICULT, Example, FeatureDataset
from comp_keras.compnet.adaptation.hold_out import Split
from comp_keras.compnet.adaptation.linear_term import logistic_regression
from comp_keras.compnet.adaptation.observe import observe
from comp_keras.compnet.adaptation.outlines import stored_crops, stored_specs
from comp_keras.compnet.adaptation.temperatures import cross_entropy
from comp_keras.compnet.amodal.foreground import ForegroundSegmenter
from comp_keras.compnet.amodal.grid import CellLayout
from comp_keras.compnet.amodal.segmentation_head import (
    SegmentationHead,
    mix_logits,
    own_weights,
    pool,
)
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.head import CompositionalHead
from comp_keras.compnet.parts import Sublayers
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.tensors import traced

_USUAL_SHARES, _PULL_TO_USUAL = np.array([0.1, 1.5, 1.0]), 0.01
_COPY_WEIGHT = 0.15  # Against a real object's.


def fit_box_classifier(
    parts: Sublayers, trial_heads: list[CompositionalHead], corpus: FeatureDataset, split: Split
) -> None:
    """Set the outliner's classifier. Without a linear term or trial heads, the heads decide."""
    outliner = parts.outliner
    if outliner is None or not outliner.knows_boxes:
        return
    outliner.shares.assign([1, 0, 0])
    if parts.linear_term is None or not trial_heads:
        return
    examples = [example for example in corpus.examples if example.framing]
    pooled = _pooled(outliner, corpus.store, examples)
    labels = np.array([example.label for example in examples])
    held_out = np.array([example.held_out for example in examples])
    weights = np.array([1.0 if e.kind in (CLEAN, DIFFICULT) else _COPY_WEIGHT for e in examples])

    kernel, bias = logistic_regression(pooled[~held_out], labels[~held_out], weights[~held_out])
    unseen = observe(trial_heads, corpus.store, [e for e in examples if e.held_out])
    linear = pooled[held_out] @ kernel + bias

    def loss(shares: Array) -> float:
        logits = mix_logits(unseen.logits, linear, unseen.sighting.occluded, shares)
        pull = _PULL_TO_USUAL * np.sum(np.square(shares - _USUAL_SHARES))
        return (
            cross_entropy(logits, labels[held_out], split.held_out_images, weights[held_out]) + pull
        )

    outliner.shares.assign(scipy.optimize.minimize(loss, _USUAL_SHARES, bounds=[(0, 4)] * 3).x)
    kernel, bias = logistic_regression(pooled, labels, weights)
    outliner.kernel.assign(kernel)
    outliner.bias.assign(bias)


def _pooled(outliner: SegmentationHead, store: FeatureStore, examples: Sequence[Example]) -> Array:
    @traced(input_signature=stored_specs(store))
    def own_mean(features: list[Tensor], layout: CellLayout) -> Tensor:
        cells = outliner.cells(features)
        return pool(cells, own_weights(ForegroundSegmenter(cells, layout)))

    return np.concatenate([own_mean(*batch) for _, *batch in stored_crops(store, examples)])
