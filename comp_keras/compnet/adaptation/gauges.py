"""Calibrating the hidden share and the familiarity on images that the heads did not learn from."""

import warnings

import numpy as np
from sklearn.isotonic import IsotonicRegression

from comp_keras.compnet.adaptation.corpus import CLEAN
from comp_keras.compnet.adaptation.observe import Observed
from comp_keras.compnet.adaptation.paint import INTRUDER, PASTED
from comp_keras.layers.gauges import OCCLUDED_STEPS, QUANTILE_STEPS, Gauges
from comp_keras.layers.numerics import unit_length

FEWEST_IMAGES = 15  # Per class, which leaves three to hold out.
_TAIL = 10.0  # In spreads of a cue. Images beyond all held-out ones still differ in familiarity.


def calibrate_gauges(gauges: Gauges, learned: Observed, unseen: Observed) -> None:
    """Set all weights of the gauges.

    Args:
        gauges: Changed in place.
        learned: The clean images that the heads learned from, among other examples.
        unseen: Held-out images and their copies.
    """
    _fit_hidden_shares(gauges, unseen)
    set_class_directions(gauges, learned)
    _fit_familiarity(
        gauges, unseen.where(np.isin(unseen.column("kind"), [CLEAN, PASTED, INTRUDER]))
    )
    gauges.flag.assign(1)


def set_class_directions(gauges: Gauges, learned: Observed) -> None:
    """Point from the mean of all classes' features to each class's mean."""
    clean = learned.where(learned.column("kind") == CLEAN)
    labels, classes = clean.column("label"), range(gauges.class_directions.shape[0])
    means = np.stack([clean.sighting.pooled[labels == label].mean(axis=0) for label in classes])
    gauges.class_directions.assign(unit_length(means))


def warn_if_rough(labels: list[int]) -> None:
    if (fewest := np.bincount(labels).min()) < FEWEST_IMAGES:
        warnings.warn(
            f"The smallest class has only {fewest} image(s), so `hidden_share` and `familiarity` "
            f"are rough. Give every class at least {FEWEST_IMAGES}.",
            stacklevel=1,
        )


def _fit_hidden_shares(gauges: Gauges, unseen: Observed) -> None:
    """Fit a rising curve to the hidden share of what the thin filter has left."""
    visible, left = 1 - unseen.column("hidden_share"), 1 - unseen.column("thin_share")
    shares = np.clip(1 - visible / np.maximum(left, 1e-3), 0, 1)
    # The two ends hold where no example has come near them.
    occluded, shares = np.append(unseen.sighting.occluded, [0, 1]), np.append(shares, [0, 1])
    gauges.hidden_shares.assign(IsotonicRegression().fit(occluded, shares).predict(OCCLUDED_STEPS))


def _fit_familiarity(gauges: Gauges, known: Observed) -> None:
    thin = known.column("thin_share").astype("float32")
    hidden, cues = (
        gauges.hidden_share(known.sighting, thin),
        np.asarray(gauges.cues(known.sighting)),
    )
    gauges.most_hidden.assign(np.quantile(hidden, 0.95))
    design = np.column_stack([np.ones(len(cues)), np.minimum(hidden, gauges.most_hidden)])
    trends = np.linalg.lstsq(design, cues, rcond=1e-3)[0]
    gauges.trends.assign(trends)
    gauges.cue_weights.assign(1 / np.maximum(np.std(cues - design @ trends, axis=0), 1e-3))
    quantiles = np.quantile(gauges.typicality(known.sighting, hidden), QUANTILE_STEPS)
    quantiles[[0, -1]] += -_TAIL, _TAIL
    gauges.quantiles.assign(quantiles)
