"""`model.validation`: the accuracy on the held-out images, beside that of a linear probe.

The model's side is the validation fit, which was trained without those images. The probe is a
logistic regression on the mean features of the same layers, trained on the same clean images.
Both chose their settings on the held-out images, so both figures are a little too good.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from sklearn.metrics import pairwise_distances

from comp_keras.compnet.auto.augment import FROM_SIDE, PASTED
from comp_keras.compnet.auto.calibration import HeadOutputs
from comp_keras.compnet.auto.linear_term import Pooled, Probe
from comp_keras.compnet.examples import CLEAN
from comp_keras.core.aliases import Array

Validation = dict[str, Any]  # As `CompositionalNet.validation` describes it, with class numbers.

# Thin occluders are left out, because the probe would profit from our thin filter.
_PAINTED_KINDS = (PASTED, FROM_SIDE)
# A held-out image repeats a training image if it is nearer to that one than this fraction of its
# mean distance to its class. It was chosen with ResNet-18 on vehicle crops, where few are so near.
_REPEAT_DISTANCE = 0.5


def validate(
    held_out: HeadOutputs, pooled: Pooled, probe: Probe, training: Pooled, layer: int
) -> Validation | None:
    """Compare the model's logits for the held-out examples with a probe's on their features.

    Images that nearly repeat one of `training` in the given layer are left out, but never more than
    half of them all.
    """
    is_clean = held_out.column("kind") == CLEAN
    if not is_clean.any():
        return None
    known, known_labels = training.means[layer], training.labels
    new, labels, probe_logits = pooled.means[layer], pooled.labels, pooled.logits(probe.model)
    right = np.stack([held_out.logits.argmax(1), probe_logits.argmax(1)], axis=1) == labels[:, None]

    originals = np.array([e.row if e.original is None else e.original for e in held_out.examples])
    distances = relative_distances(known, known_labels, new[is_clean], labels[is_clean])
    repeats = int(np.sum(distances < _REPEAT_DISTANCE))
    nearest = np.argsort(distances)[: min(repeats, len(distances) // 2)]
    counts = ~np.isin(originals, originals[is_clean][nearest])
    clean, painted = counts & is_clean, counts & np.isin(held_out.column("kind"), _PAINTED_KINDS)
    by_class = (clean & (labels == label) for label in range(held_out.logits.shape[1]))
    return {
        "clean": compare(right[clean], originals[clean]),
        "occluded": compare(right[painted], originals[painted]),
        "classes": [compare(right[own], originals[own]) for own in by_class],
        "repeats": {"found": repeats, "left_out": len(nearest)},
    }


def compare(right: Array, originals: Array) -> dict[str, float] | None:
    """Summarise (N, 2) booleans that say where the model and the probe are right.

    Examples with the same one of the (N,) originals count as one image. `margin` is half the width
    of the 95% interval of the model's lead.
    """
    by_original = defaultdict(list)
    for original, pair in zip(originals.tolist(), right, strict=True):
        by_original[original].append(pair)
    if not by_original:
        return None
    model, probe = np.array([np.mean(pairs, axis=0) for pairs in by_original.values()]).T
    return {
        "model": float(model.mean()),
        "linear_probe": float(probe.mean()),
        "margin": float(1.96 * np.std(model - probe) / np.sqrt(len(model))),
        "images": len(model),
    }


def relative_distances(known: Array, known_labels: Array, new: Array, labels: Array) -> Array:
    """Return each new row's distance to the nearest known row of its class, over the mean one."""
    ratios = np.ones(len(new))
    for label in np.intersect1d(labels, known_labels):
        distances = pairwise_distances(new[labels == label], known[known_labels == label])
        ratios[labels == label] = distances.min(axis=1) / np.maximum(distances.mean(axis=1), 1e-9)
    return ratios
