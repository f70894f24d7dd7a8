"""`model.validation`: the accuracy on the held-out images, beside that of a linear probe.

The model's side is the validation fit, which was trained without those images. The probe is a
logistic regression on the mean features of the same layers, trained on the same clean images.
Both chose their settings on the held-out images, so both figures are a little too good.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from comp_keras.compnet.auto.augment import FROM_SIDE, PASTED
from comp_keras.compnet.auto.calibration import HeadOutputs
from comp_keras.compnet.auto.linear_models import Linear, logistic_regression
from comp_keras.compnet.auto.tuning import best_layers, fit_scale
from comp_keras.compnet.examples import CLEAN, Example
from comp_keras.core.aliases import Array

Validation = dict[str, Any]  # As `CompositionalNet.validation` describes it, with class numbers.

# Thin occluders are left out, because the probe would profit from our thin filter.
_PAINTED_KINDS = (PASTED, FROM_SIDE)
_PENALTIES = (0.01, 0.1, 0.001)  # The probe's choices, usual one first; see `logistic_regression`.


class Probe(NamedTuple):
    """A logistic regression on some layers' mean features, as a user would fit one."""

    model: Linear
    layers: Sequence[int]

    def logits(self, means: Sequence[Array]) -> Array:
        return self.model.logits(np.hstack([means[layer] for layer in self.layers]))


def tuned_probe(means: Sequence[Array], examples: Sequence[Example]) -> Probe:
    """Fit probes without the held-out examples, and return the best on those.

    It first chooses between all layers and each one alone, and then among the penalties.
    """
    labels = np.array([example.label for example in examples])
    held_out = np.array([example.held_out for example in examples])
    count = int(held_out.sum())

    @functools.cache
    def trial(layers: tuple[int, ...], penalty: float) -> tuple[float, Probe]:
        blocks = [means[layer][~held_out] for layer in layers]
        probe = Probe(logistic_regression(blocks, labels[~held_out], penalty), layers)
        _, loss = fit_scale(probe.logits([x[held_out] for x in means]), labels[held_out], count)
        return loss, probe

    layers = best_layers(lambda own: trial(own, _PENALTIES[0])[0], len(means), count)
    return min((trial(layers, penalty) for penalty in _PENALTIES), key=itemgetter(0))[1]


def validate(held_out: HeadOutputs, probe_logits: Array) -> Validation | None:
    """Compare the model's logits for the held-out examples with a probe's.

    Images that nearly repeat a training image are left out.
    """
    is_clean, counts = held_out.column("kind") == CLEAN, ~held_out.column("repeats")
    if not is_clean.any():
        return None
    labels = held_out.column("label")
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
