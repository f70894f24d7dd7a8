"""`model.validation`: the accuracy on the held-out images, beside that of a linear probe.

The model's side is the validation fit, which was trained without those images. The probe is a
logistic regression on the mean features of the same layers, trained on the same clean images.
Both chose their settings on the held-out images, so both figures are a little too good.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from comp_keras.compnet.auto.augment import FROM_SIDE, PASTED
from comp_keras.compnet.auto.calibration import HeadOutputs
from comp_keras.compnet.auto.linear_term import Pooled, Probe
from comp_keras.compnet.examples import CLEAN
from comp_keras.core.aliases import Array

Validation = dict[str, Any]  # As `CompositionalNet.validation` describes it, with class numbers.

# Thin occluders are left out, because the probe would profit from our thin filter.
_PAINTED_KINDS = (PASTED, FROM_SIDE)


def validate(held_out: HeadOutputs, pooled: Pooled, probe: Probe) -> Validation | None:
    """Compare the model's logits for the held-out examples with a probe's on their features.

    Images that nearly repeat a training image are left out.
    """
    is_clean, counts = held_out.column("kind") == CLEAN, ~held_out.column("repeats")
    if not is_clean.any():
        return None
    labels, probe_logits = pooled.labels, pooled.logits(probe.model)
    right = np.stack([held_out.logits.argmax(1), probe_logits.argmax(1)], axis=1) == labels[:, None]
    scenes = held_out.column("scene")
    repeats = int(np.sum(is_clean & ~counts))
    counts &= held_out.logits.shape[1] > 1  # With one class, every answer is right.
    clean, painted = counts & is_clean, counts & np.isin(held_out.column("kind"), _PAINTED_KINDS)
    by_class = (clean & (labels == label) for label in range(held_out.logits.shape[1]))
    return {
        "clean": compare(right[clean], scenes[clean]),
        "occluded": compare(right[painted], scenes[painted]),
        "classes": [compare(right[own], scenes[own]) for own in by_class],
        "repeats": {"found": repeats, "left_out": repeats},
    }


def compare(right: Array, scenes: Array) -> dict[str, float] | None:
    """Summarise (N, 2) booleans that say where the model and the probe are right.

    Examples of the same one of the (N,) scenes count as one image. `margin` is half the width of
    the 95% interval of the model's lead.
    """
    by_scene = defaultdict(list)
    for scene, pair in zip(scenes.tolist(), right, strict=True):
        by_scene[scene].append(pair)
    if not by_scene:
        return None
    model, probe = np.array([np.mean(pairs, axis=0) for pairs in by_scene.values()]).T
    return {
        "model": float(model.mean()),
        "linear_probe": float(probe.mean()),
        "margin": float(1.96 * np.std(model - probe) / np.sqrt(len(model))),
        "images": len(model),
    }
