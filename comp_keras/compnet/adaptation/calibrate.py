"""Calibrating the gauges and the linear term, with the help of the trial heads."""

import numpy as np

from comp_keras.compnet.adaptation.corpus import FeatureDataset, first_of_each_class
from comp_keras.compnet.adaptation.gauges import (
    calibrate_gauges,
    set_class_directions,
    warn_if_rough,
)
from comp_keras.compnet.adaptation.hold_out import Split
from comp_keras.compnet.adaptation.linear_term import fit_linear_shares, fit_linear_weights
from comp_keras.compnet.adaptation.observe import observe
from comp_keras.compnet.head import CompositionalHead
from comp_keras.compnet.parts import Sublayers

_MOST_EXAMPLES, _FEWEST_PER_CLASS = 20_000, 50  # For the class means and the linear term.


def calibrate(
    parts: Sublayers, trial_heads: list[CompositionalHead], corpus: FeatureDataset, split: Split
) -> None:
    """Set the weights of the gauges and of the linear term, if the model has them.

    The `trial_heads` never saw the held-out images, so they show how new images fare. If nothing
    could be held out there are none: then the gauges make do with the training images, and the
    linear term gets no say. Without painted copies, nothing shows what hiding does.
    """
    gauges, term, store = parts.gauges, parts.linear_term, corpus.store
    if gauges is None or not any(example.masks for example in corpus.copies):
        return
    warn_if_rough([example.label for example in corpus.clean])
    if not trial_heads:
        everything = observe(parts.heads, store, corpus.examples)
        calibrate_gauges(gauges, everything, everything)
        return
    for trial_head, head in zip(trial_heads, parts.heads, strict=True):
        trial_head.temperature.assign(head.temperature)
    unoccluded = [example for example in corpus.examples if not example.hidden_share]
    per_class = max(_FEWEST_PER_CLASS, _MOST_EXAMPLES // parts.heads[0].mixture.num_classes)
    final = observe(parts.heads, store, first_of_each_class(unoccluded, per_class))
    learned = final.where(np.logical_not(final.column("held_out")))
    unseen = observe(trial_heads, store, split.validation)
    calibrate_gauges(gauges, learned, unseen)
    set_class_directions(gauges, final)
    if term is not None:
        fit_linear_weights(term, learned)
        fit_linear_shares(term, gauges, unseen, split.held_out_images)
        fit_linear_weights(term, final)
