"""Which values each field of a `Recipe` takes."""

import math
from typing import Any

from comp_keras.compnet.recipes.optimizers import OPTIMIZERS
from comp_keras.layers.base import check_between, check_choice, check_count
from comp_keras.layers.occlusion_competition import OCCLUDER_CHOICES

_CHOICES = {
    "occluder_choice": OCCLUDER_CHOICES,
    "mixture_loss": ("visible", "score"),
    "optimizer": tuple(OPTIMIZERS),
}
_SWITCHES = (
    *("centered", "white_and_noise", "keep_aspect_ratio", "train_mixtures"),
    *("varied_copies", "calibrated", "linear_term", "rounded"),
)
_COUNTS_FROM_ZERO = (
    *("background_kernels", "occluded_copies", "refinement_epochs", "epochs"),
    "thin_occluder_steps",
)


def checked_setting(name: str, value: Any) -> Any:
    """Return a field's value as a plain Python one, or refuse it by the field's name."""
    if name in _CHOICES:
        return check_choice(name, value, _CHOICES[name])
    if name in _SWITCHES:
        return bool(check_choice(name, value, (False, True)))
    if name in ("num_kernels", "num_mixtures", "num_occluders", "batch_size"):
        return check_count(name, value)
    if name in _COUNTS_FROM_ZERO:
        return check_count(name, value, least=0)
    if name in ("spatial_smoothing", "class_smoothing", "occlusion_prior"):
        return check_between(name, value, 0, 1, closed=name != "occlusion_prior")
    positive = name in ("concentration", "temperature", "learning_rate", "learning_rate_decay")
    return check_between(name, value, 0, math.inf, closed=not positive)
