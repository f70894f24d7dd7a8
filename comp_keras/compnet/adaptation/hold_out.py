"""Parting the examples that a trial learns from and those that judge it."""

from typing import NamedTuple

import numpy as np

from comp_keras.compnet.adaptation.corpus import Example, FeatureDataset
from comp_keras.compnet.recipe import Recipe

_MOST_VALIDATION_EXAMPLES = 1000


class Split(NamedTuple):
    """A corpus in two parts, which share no image."""

    training: list[Example]  # Images and copies.
    clean_training: list[Example]  # The images alone.
    validation: list[Example]  # Empty if nothing is held out, or nothing is to be fitted.
    held_out_images: int  # How many distinct images the validation rests on.


def hold_out(corpus: FeatureDataset, recipe: Recipe, rng: np.random.Generator) -> Split:
    """Split by the marks that sampling made. At most 1,000 examples validate."""
    needed = bool(recipe.open_settings) or recipe.calibrated
    held_out = [example for example in corpus.examples if example.held_out and needed]
    kept = np.sort(rng.permutation(len(held_out))[:_MOST_VALIDATION_EXAMPLES])
    return Split(
        training=[example for example in corpus.examples if not example.held_out],
        clean_training=[example for example in corpus.clean if not example.held_out],
        validation=[held_out[index] for index in kept],
        held_out_images=sum(example.held_out for example in corpus.clean),
    )
