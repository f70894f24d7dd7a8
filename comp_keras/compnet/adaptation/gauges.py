"""Calibrating the hidden share and the familiarity on images that the heads did not learn from."""

import warnings

import numpy as np
from sklearn.isotonic import IsotonicRegression

from comp_keras.compnet.adaptation.corpus import CLEAN, DIFFICULT
from comp_keras.compnet.adaptation.observe import Observed
from comp_keras.compnet.adaptation.paint import INTRUDER, PASTED, RIVAL, THIN
from comp_keras.compnet.auto.calibration import OCCLUDED_STEPS, QUANTILE_STEPS, Calibrator
from comp_keras.core.tensors import unit_length

FEWEST_IMAGES = 15  # Per class, which leaves three to hold out.
# Whole objects are harder to notice than pasted patches, and are what photos have.
_KIND_WEIGHTS = {INTRUDER: 3, RIVAL: 3, THIN: 0, DIFFICULT: 0}
_PLAIN_KINDS = (CLEAN, PASTED, INTRUDER)  # Each shows one known class, in its usual frame.
_TAIL = 10.0  # In spreads of a cue. Images beyond all held-out ones still differ in familiarity.


def calibrate_gauges(gauges: Calibrator, learned: Observed, unseen: Observed) -> None:
    """Set all weights of the gauges.

    Args:
        gauges: Changed in place.
        learned: The clean images that the heads learned from, among other examples.
        unseen: Held-out images and their copies.
    """
    _fit_hidden_shares(gauges, unseen)
    set_class_directions(gauges, learned)
    _fit_familiarity(gauges, unseen)
    gauges.flag.assign(1)


def set_class_directions(gauges: Calibrator, learned: Observed) -> None:
    """Take the direction of each class's mean features, from its clean images."""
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


def _fit_hidden_shares(gauges: Calibrator, unseen: Observed) -> None:
    """Fit a rising curve, with two more points that fix its ends."""
    occluded = np.append(unseen.sighting.occluded, [0, 1])
    shares = np.append(unseen.column("hidden_share"), [0, 1])
    weights = [*(_KIND_WEIGHTS.get(kind, 1) for kind in unseen.column("kind")), 1, 1]
    curve = IsotonicRegression().fit(occluded, shares, weights)
    gauges.hidden_shares.assign(curve.predict(OCCLUDED_STEPS))


def _fit_familiarity(gauges: Calibrator, unseen: Observed) -> None:
    """Fit the scale to the plain kinds. Mended copies only show how much a thin share excuses."""
    sighting, thin = unseen.sighting, unseen.column("thin_share").astype("float32")
    plain = np.isin(unseen.column("kind"), _PLAIN_KINDS)
    fitted = plain | ((unseen.column("kind") == THIN) & (thin > 0))
    gauges.most_hidden.assign(np.quantile(gauges.hidden_share(sighting)[plain], 0.95))
    excuses, cues = np.asarray(gauges.excuses(sighting, thin)), np.asarray(gauges.cues(sighting))
    trends = np.linalg.lstsq(excuses[fitted], cues[fitted], rcond=1e-2)[0]
    gauges.trends.assign(trends)
    gauges.cue_weights.assign(
        1 / np.maximum(np.std((cues - excuses @ trends)[plain], axis=0), 1e-3)
    )
    quantiles = np.quantile(gauges.typicality(sighting, thin)[plain], QUANTILE_STEPS)
    quantiles[[0, -1]] += -_TAIL, _TAIL
    gauges.quantiles.assign(quantiles)
