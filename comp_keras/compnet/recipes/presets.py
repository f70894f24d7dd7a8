"""The named recipes, as changes to the defaults of `Recipe`, which are the paper's."""

import dataclasses
import difflib
from typing import Any

from comp_keras.compnet.recipes.recipe import FITTED, Recipe
from comp_keras.layers.base import check_choice

_RECIPES: dict[str, dict[str, Any]] = {
    "paper": {},
    "reference": {
        "white_and_noise": True,
        "occluder_choice": "per_image",
        "keep_aspect_ratio": True,
        "weight_decay": 0.0,
        "vmf_weight": 3.0,
        "mixture_weight": 3.0,
        "mixture_loss": "score",
        "optimizer": "adagrad",
        "learning_rate_decay": 0.98,
        "batch_size": 1,
        "epochs": 50,
    },
    "auto": {
        **dict.fromkeys(FITTED),
        "num_kernels": 256,
        "background_kernels": 128,
        "num_occluders": 8,
        "white_and_noise": True,
        "occluded_copies": 4000,
        "refinement_epochs": 3,
        "train_mixtures": False,
        "weight_decay": 0.0,
        "vmf_weight": 0.0,
        "mixture_weight": 0.0,
        "optimizer": "adam",
        "learning_rate": 1e-4,
        "epochs": 0,
        "varied_copies": True,
        "thin_occluder_steps": 1200,
        "calibrated": True,
        "linear_term": True,
        "rounded": True,
    },
}
_RECIPES["quick"] = {
    **_RECIPES["auto"],
    "centered": True,
    "concentration": 30.0,
    "num_mixtures": 1,
    "spatial_smoothing": 0.7,
    "class_smoothing": 0.3,
    "occluded_copies": 1000,
    "thin_occluder_steps": 500,
}


def make_recipe(name: str | Recipe, **settings: Any) -> Recipe:
    """Return a named recipe, or the given one, with some settings replaced."""
    known = [field.name for field in dataclasses.fields(Recipe)]
    for key in settings:
        if key not in known:
            alike = difflib.get_close_matches(key, known, 1)
            guess = f" Did you mean `{alike[0]}`?" if alike else ""
            raise ValueError(
                f"Unknown setting `{key}`.{guess} The settings are {', '.join(known)}."
            )
    if isinstance(name, Recipe):
        return dataclasses.replace(name, **settings)
    return Recipe(**{**_RECIPES[check_choice("recipe", name, tuple(_RECIPES))], **settings})
