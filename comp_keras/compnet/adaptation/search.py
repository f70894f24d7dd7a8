"""Fitting open settings on held-out images, clean and occluded."""

from collections.abc import Callable, Iterable

from comp_keras.compnet.adaptation.corpus import first_of_each_class
from comp_keras.compnet.adaptation.hold_out import Split
from comp_keras.compnet.adaptation.initialize import Initializer
from comp_keras.compnet.adaptation.score import Scorer
from comp_keras.compnet.adaptation.temperatures import fit_temperatures
from comp_keras.compnet.recipe import FITTED, Recipe, Settings
from comp_keras.core.progress import Progress

PUBLISHED = {name: getattr(Recipe(), name) for name in FITTED}
ADJUSTED = {
    "centered": True,
    "concentration": 30.0,
    "num_mixtures": 1,
    "spatial_smoothing": 0.7,
    "class_smoothing": 0.3,
    "occlusion_prior": 0.4,
    "temperature": 4.0,
}
# Each line is tried on top of the best settings so far.
_MOVES: tuple[Settings, ...] = (
    PUBLISHED,
    {"centered": False, "concentration": 60.0},
    {"concentration": 20.0},
    {"concentration": 45.0},
    {"spatial_smoothing": 0.3, "class_smoothing": 0.1},
    {"spatial_smoothing": 1.0, "class_smoothing": 0.7},
    {"num_mixtures": 2},
    {"num_mixtures": 4},
    {"occlusion_prior": 0.2},
    {"occlusion_prior": 0.6},
)
_REQUIRED_GAIN = 0.03  # A move must lower the loss by this share, which keeps noise from steering.
_IMAGES_PER_CLASS = 150


def search_settings(
    initializer: Initializer, score: Scorer, split: Split, recipe: Recipe, progress: Progress
) -> Settings:
    """Return the settings under which an initialised head does best on the validation examples."""
    if not split.validation:
        return starting_settings(recipe)
    examples = first_of_each_class(split.clean_training, _IMAGES_PER_CLASS)

    def loss(settings: Settings) -> float:
        initializer.initialize(examples, settings)
        scores, labels = score(split.validation)
        return fit_temperatures([scores], labels, split.held_out_images)[1]

    title = f"Searching layer {initializer.layer + 1} of {initializer.corpus.store.columns}"
    return search(recipe, loss, lambda moves: progress(moves, title))


def starting_settings(recipe: Recipe) -> Settings:
    """Return the recipe's values, with the adjusted ones for what it leaves open."""
    given = {name: getattr(recipe, name) for name in FITTED}
    return {name: ADJUSTED[name] if value is None else value for name, value in given.items()}


def search(
    recipe: Recipe,
    loss: Callable[[Settings], float],
    progress: Callable[[Iterable[Settings]], Iterable[Settings]] = iter,
) -> Settings:
    """Return the best settings found by changing the recipe's open ones, a few at a time."""
    searched = set(recipe.open_settings) - {"temperature"}
    best = starting_settings(recipe)
    if not searched:
        return best
    lowest, tried = loss(best), [best]
    for move in progress(_MOVES):
        candidate = {**best, **{name: value for name, value in move.items() if name in searched}}
        if candidate in tried:
            continue
        tried.append(candidate)
        value = loss(candidate)
        if value < (1 - _REQUIRED_GAIN) * lowest:
            best, lowest = candidate, value
    return best
