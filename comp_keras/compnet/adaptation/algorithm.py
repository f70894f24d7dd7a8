"""The steps of `adapt`, in order. Each is a function in a file of its own."""

from collections.abc import Sequence

import numpy as np

from comp_keras.compnet.adaptation.calibrate import set_temperatures
from comp_keras.compnet.adaptation.extract import extract_corpus
from comp_keras.compnet.adaptation.hold_out import hold_out
from comp_keras.compnet.adaptation.initialize import Initializer
from comp_keras.compnet.adaptation.paint import Canvas, paint_backgrounds, paint_copies, paint_plain
from comp_keras.compnet.adaptation.refine import refine
from comp_keras.compnet.adaptation.sample import Sample
from comp_keras.compnet.adaptation.score import make_scorer
from comp_keras.compnet.adaptation.search import search_settings
from comp_keras.compnet.recipes.recipe import Recipe, Settings
from comp_keras.core.aliases import Array
from comp_keras.core.progress import Progress
from comp_keras.layers.compositional_head import CompositionalHead


def adapt_heads(
    heads: Sequence[CompositionalHead],
    sample: Sample,
    backgrounds: Sequence[Array],
    canvas: Canvas,
    recipe: Recipe,
    rng: np.random.Generator,
    progress: Progress,
) -> list[Settings]:
    """Set all weights of one built head per layer, and return the settings that led to them.

    Args:
        heads: Changed in place.
        sample: The training images, from `sample_images`.
        backgrounds: Images without the classes, and RGBA cut-outs.
        canvas: What the model's images are like.
        recipe: The settings, some of which may be left open.
        rng: The source of all randomness.
        progress: Shows the steps.
    """
    corpus = extract_corpus(
        sample,
        paint_backgrounds(backgrounds, canvas, len(sample.examples), recipe, rng, progress),
        paint_plain(canvas, rng),
        paint_copies(sample, backgrounds, canvas, recipe, rng, progress),
    )
    split = hold_out(corpus, recipe, rng)
    fit_prior = recipe.occlusion_prior is None

    chosen, trials = [], []
    for layer, head in enumerate(heads):
        initializer = Initializer(head, corpus, layer, recipe, rng, progress)
        score = make_scorer(head, corpus.store, layer)
        settings = search_settings(initializer, score, split, recipe, progress)
        chosen.append(settings)
        if split.validation:
            # A short trial without the held-out images shows how far to trust this layer.
            initializer.initialize(split.clean_training, settings)
            epochs = min(recipe.refinement_epochs, 1)
            refine(head, corpus.store, layer, split.training, epochs, fit_prior, rng, progress)
            trials.append(score(split.validation))
        for _ in progress([head], f"Fitting layer {layer + 1} of {len(heads)}"):
            initializer.initialize(corpus.clean, settings)
            epochs = recipe.refinement_epochs
            refine(head, corpus.store, layer, corpus.examples, epochs, fit_prior, rng, progress)

    set_temperatures(heads, chosen, trials, split, recipe)
    return chosen
