"""The steps of `adapt`, in order. Each is a function in a file of its own."""

from collections.abc import Sequence

import numpy as np

from comp_keras.compnet.adaptation.box_classifier import fit_box_classifier
from comp_keras.compnet.adaptation.calibrate import calibrate
from comp_keras.compnet.adaptation.extract import extract_corpus
from comp_keras.compnet.adaptation.hold_out import hold_out
from comp_keras.compnet.adaptation.initialize import Initializer
from comp_keras.compnet.adaptation.outlines import learn_outlines
from comp_keras.compnet.adaptation.paint import Canvas, paint_backgrounds, paint_copies, paint_plain
from comp_keras.compnet.adaptation.refine import refine
from comp_keras.compnet.adaptation.sample import TrainingSubset
from comp_keras.compnet.adaptation.score import make_scorer
from comp_keras.compnet.adaptation.search import search_settings
from comp_keras.compnet.adaptation.temperatures import set_temperatures
from comp_keras.compnet.adaptation.thin_occluders import train_thin_filter
from comp_keras.compnet.parts import Sublayers, copy_head
from comp_keras.compnet.recipe import Recipe, Settings
from comp_keras.compnet.rounding import round_mixtures
from comp_keras.core.aliases import Array
from comp_keras.core.progress import Progress


def adapt_parts(
    parts: Sublayers,
    sample: TrainingSubset,
    backgrounds: Sequence[Array],
    canvas: Canvas,
    recipe: Recipe,
    rng: np.random.Generator,
    progress: Progress,
) -> list[Settings]:
    """Set all weights of a model's parts, and return each layer's settings.

    Args:
        parts: Changed in place.
        sample: The training images, from `sample_images`.
        backgrounds: Images without the classes, and RGBA cut-outs.
        canvas: What the model's images are like.
        recipe: The settings, some of which may be left open.
        rng: The source of all randomness.
        progress: Shows the steps.
    """
    steps, timed = recipe.thin_occluder_steps, progress.timed
    with timed("thin filter"):
        train_thin_filter(parts.thin_filter, sample, backgrounds, canvas, steps, rng, progress)
    with timed("outlines"):
        outlines = learn_outlines(parts.outliner, sample, rng, progress)
    with timed("painted pictures"):
        corpus = extract_corpus(
            sample,
            paint_backgrounds(backgrounds, canvas, len(sample.examples), recipe, rng, progress),
            paint_plain(canvas, rng),
            paint_copies(sample, backgrounds, canvas, recipe, rng, progress, outlines),
            parts.thin_filter,
        )
    store, split = corpus.store, hold_out(corpus, recipe, rng)
    fit_prior, epochs = recipe.occlusion_prior is None, recipe.refinement_epochs
    # One epoch shows how far to trust a layer, but gauges need a trial that is like the real head.
    trial_epochs = epochs if recipe.calibrated else min(epochs, 1)

    chosen, trials, trial_heads = [], [], []
    for layer, head in enumerate(parts.heads):
        with timed("search"):
            initializer = Initializer(head, corpus, layer, recipe, rng, progress)
            score = make_scorer(head, store, layer)
            settings = search_settings(initializer, score, split, recipe, progress)
            chosen.append(settings)
        with timed("trial"):
            if split.validation:  # Without the held-out images.
                initializer.initialize(split.clean_training, settings)
                refine(head, store, layer, split.training, trial_epochs, fit_prior, rng, progress)
                trials.append(score(split.validation))
                trial_heads += [copy_head(head)] if recipe.calibrated else []
        with timed("heads"):
            for _ in progress([head], f"Fitting layer {layer + 1} of {len(parts.heads)}"):
                initializer.initialize(corpus.clean, settings)
                refine(head, store, layer, corpus.examples, epochs, fit_prior, rng, progress)

    with timed("calibration"):
        set_temperatures(parts.heads, chosen, trials, split, recipe)
        calibrate(parts, trial_heads, corpus, split)
        fit_box_classifier(parts, trial_heads, corpus, split)
    if recipe.rounded:
        round_mixtures(parts.heads)
    return chosen
