"""The settings of a CompositionalNet, and the four named recipes that give them values."""

import dataclasses
import difflib
import math
from typing import Any

import keras

from comp_keras.core.checks import check_between, check_choice, check_count

OCCLUDER_CHOICES = ("per_position", "per_image")
OPTIMIZER_NAME = "recipe_optimizer"  # Tells a recipe's optimizer from one that the user compiled.
_OPTIMIZERS: dict[str, tuple[Any, dict[str, float]]] = {
    "sgd": (keras.optimizers.SGD, {"momentum": 0.9}),
    # Keras adds Adagrad's epsilon under the square root, so 1e-20 equals PyTorch's 1e-10.
    "adagrad": (keras.optimizers.Adagrad, {"initial_accumulator_value": 0.0, "epsilon": 1e-20}),
    "adam": (keras.optimizers.Adam, {}),
}

# The settings that a recipe may leave open, and the values that they then get. `adapt` goes on to
# fit the last two. They were chosen on held-out images of four data sets, with three backbones.
STARTING_VALUES = {
    "centered": True,
    "concentration": 30.0,
    "num_mixtures": 1,
    "spatial_smoothing": 0.3,
    "class_smoothing": 0.0,
    "occlusion_prior": 0.4,
    "temperature": 4.0,
}
FITTED = tuple(STARTING_VALUES)
_OPEN_MIXTURES = 4  # The room in a head whose number is open. Saved models depend on it.
Settings = dict[str, Any]  # A value for each of `FITTED`.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Every setting that `compositional_net` takes by keyword. The defaults are the paper's.

    None leaves a value to `adapt`. It fits the temperature on a held-out fifth of the training
    images, and the occlusion prior during refinement. Any other gets the value of `"auto"`.

    Attributes:
        num_kernels: How many vMF kernels are clustered from the training images, per layer.
            Past 64 classes, `"auto"` and `"quick"` take four per class, up to 1,024. They do
            so unless you give this setting or `num_mixtures`.
        kernels_by_class: Whether each class's images are clustered alone, into an equal part of
            those kernels. Otherwise, or with more classes than kernels, all are clustered together.
        background_kernels: How many more are clustered from backgrounds and occluders, so that the
            kernels of object parts need not explain those.
        centered: Whether the mean unit feature is subtracted before the cosines are taken.
        concentration: Kappa, which sets how narrow a kernel is.
        num_mixtures: Viewpoints per class. A class of few images may use fewer.
        spatial_smoothing: How far alpha is moved toward the mean of its 3 x 3 neighbourhood.
        class_smoothing: How far it is then moved toward its mean over the whole class.
        num_occluders: How many occluder models are clustered from the backgrounds.
        white_and_noise: Whether to add one occluder model for white and one for noise.
        occlusion_prior: The prior probability that a position is occluded.
        occluder_choice: Whether the best occluder model is chosen `"per_position"` or
            `"per_image"`.
        temperature: Multiplies the scores before the softmax. If fitted, each layer gets its own.
        keep_aspect_ratio: Whether only the short side of files is resized, so that batches may
            differ in shape. It has no effect on a base with a fixed size.
        occluded_copies: How many augmented images `adapt` makes in all, by painting occluders on
            training images. They serve to refine and to calibrate the head. A small data set gets
            fewer. With photos, up to a quarter as many heaps teach the order and hidden share.
        refinement_epochs: How many times `adapt` trains the head on the clean and augmented images.
        train_mixtures: Whether `fit` trains alpha besides the kernels. Alpha has very many weights.
        weight_decay: The weight g1 of the backbone's squared trainable weights in the loss.
        vmf_weight: The weight g2 of L_vmf.
        mixture_weight: The weight g3 of L_mix.
        mixture_loss: `"visible"` takes L_mix over the visible positions, as in the paper.
            `"score"` takes minus the class's score, as in the authors' code.
        optimizer: `"sgd"` (momentum 0.9), `"adagrad"` (with PyTorch's defaults) or `"adam"`.
        learning_rate: The optimizer's learning rate.
        learning_rate_decay: Multiplies that rate after each epoch.
        backbone_learning_rate: The backbone's own, constant rate. At 0 the backbone is frozen.
        batch_size: What `fit` uses for arrays and photos, unless it is given one.
        epochs: How many epochs `comp-keras train` runs after adapting, unless it is given a number.
        thin_occluder_steps: Above 0, the model gets the thin filter. That is a small, pretrained
            network which finds fences and the like, and inpaints them before the backbone runs. It
            needs 40 grey or RGB images of 96 px or more.
        calibrated: Whether `adapt` calibrates `hidden_share` and `familiarity`. This needs
            `occluded_copies`.
        linear_term: Whether a linear classifier on the visible features is blended in, mainly while
            little is hidden. This needs `calibrated`.
        rounded: Whether an alpha of over 32 MB is rounded to 8 or 4 bits after `adapt` and `fit`.
            Files and exports then store it that small.
        votes: Whether the visible positions of an earlier layer vote for classes too, which helps
            where classes are much alike. This needs `linear_term` and a CNN.

    Examples:
        >>> own = ck.compositional_net(classifier, recipe=ck.Recipe(num_kernels=8, num_mixtures=2))
    """

    num_kernels: int = 512
    background_kernels: int = 0
    centered: bool | None = False
    concentration: float | None = 30.0
    num_mixtures: int | None = 4
    spatial_smoothing: float | None = 0.0
    class_smoothing: float | None = 0.0
    num_occluders: int = 5
    white_and_noise: bool = False
    occlusion_prior: float | None = 0.6
    occluder_choice: str = "per_position"
    temperature: float | None = 2.0
    keep_aspect_ratio: bool = False
    occluded_copies: int = 0
    refinement_epochs: int = 0
    train_mixtures: bool = True
    weight_decay: float = 0.1
    vmf_weight: float = 5.0
    mixture_weight: float = 1.0
    mixture_loss: str = "visible"
    optimizer: str = "sgd"
    learning_rate: float = 0.01
    learning_rate_decay: float = 1.0
    backbone_learning_rate: float = 0.0
    batch_size: int = 32
    epochs: int = 60
    thin_occluder_steps: int = 0
    calibrated: bool = False
    linear_term: bool = False
    rounded: bool = False
    kernels_by_class: bool = False
    votes: bool = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.name not in FITTED:
                object.__setattr__(self, field.name, _checked_setting(field.name, value))

    @property
    def is_validated(self) -> bool:
        """Whether `adapt` first fits the heads without the held-out images."""
        return self.temperature is None or self.calibrated

    @property
    def is_blended(self) -> bool:
        """Whether the model has a linear term."""
        return self.calibrated and self.linear_term

    def head_arguments(self) -> dict[str, Any]:
        """Return the arguments of a `CompositionalHead`."""
        numbers = {
            name: getattr(self, name)
            for name in ("concentration", "occlusion_prior", "temperature")
        }
        return {
            "num_kernels": self.num_kernels + self.background_kernels,
            "num_mixtures": self.num_mixtures or _OPEN_MIXTURES,
            "num_occluders": self.num_occluders + 2 * self.white_and_noise,
            "occluder_choice": self.occluder_choice,
            "centered": self.centered is not False,
            **{name: value for name, value in numbers.items() if value is not None},
        }

    def make_optimizer(self) -> keras.Optimizer:
        kind, extras = _OPTIMIZERS[self.optimizer]
        return kind(self.learning_rate, name=OPTIMIZER_NAME, **extras)


# Each recipe lists only where it differs from the defaults of `Recipe`. "reference" follows the
# authors' code. The values of "auto" and "quick" were chosen on held-out vehicle crops.
RECIPES: dict[str, dict[str, Any]] = {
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
        **STARTING_VALUES,
        "occlusion_prior": None,
        "temperature": None,
        "num_kernels": 256,
        "kernels_by_class": True,
        "background_kernels": 128,
        "num_occluders": 8,
        "white_and_noise": True,
        "occluded_copies": 2000,
        "refinement_epochs": 3,
        "train_mixtures": False,
        "weight_decay": 0.0,
        "vmf_weight": 0.0,
        "mixture_weight": 0.0,
        "optimizer": "adam",
        "learning_rate": 1e-4,
        "epochs": 0,
        "thin_occluder_steps": 1,
        "calibrated": True,
        "linear_term": True,
        "rounded": True,
        "votes": True,
    },
}
RECIPES["quick"] = {**RECIPES["auto"], "occluded_copies": 600}
_SHARED_KERNELS = RECIPES["auto"]["num_kernels"]
# With more classes than those can serve, the kernels follow the classes. These were chosen on
# held-out photos of 81 groceries.
_KERNELS_PER_CLASS, _MOST_KERNELS = 4, 1024


def settings_for_classes(name: str | Recipe, num_classes: int) -> dict[str, Any]:
    """Return the settings in which `"auto"` and `"quick"` differ for that many classes."""
    count = min(_KERNELS_PER_CLASS * num_classes, _MOST_KERNELS)
    follows = name in ("auto", "quick") and count > _SHARED_KERNELS
    return {"num_kernels": count} if follows else {}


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
    return Recipe(**{**RECIPES[check_choice("recipe", name, tuple(RECIPES))], **settings})


def starting_settings(recipe: Recipe) -> Settings:
    """Return the recipe's values of `FITTED`, with the starting values for those it leaves open."""
    given = {name: getattr(recipe, name) for name in FITTED}
    return {name: STARTING_VALUES[name] if x is None else x for name, x in given.items()}


def head_defaults(name: str) -> dict[str, Any]:
    """Return the settings that a named recipe gives a head whose weights come from elsewhere."""
    recipe = make_recipe(name)
    settings = starting_settings(recipe)
    numbers = {key: settings[key] for key in ("concentration", "occlusion_prior", "temperature")}
    return {**numbers, "occluder_choice": recipe.occluder_choice}


def _checked_setting(name: str, value: Any) -> Any:
    """Return a field's value as a plain Python value, or raise an error that names the field."""
    choices = {
        "occluder_choice": OCCLUDER_CHOICES,
        "mixture_loss": ("visible", "score"),
        "optimizer": tuple(_OPTIMIZERS),
    }
    default = getattr(Recipe, name)
    if name in choices:
        return check_choice(name, value, choices[name])
    if isinstance(default, bool):
        return bool(check_choice(name, value, (False, True)))
    if isinstance(default, int):
        positive = name in ("num_kernels", "num_mixtures", "num_occluders", "batch_size")
        return check_count(name, value, least=int(positive))
    if name in ("spatial_smoothing", "class_smoothing", "occlusion_prior"):
        return check_between(name, value, 0, 1, closed=name != "occlusion_prior")
    positive = name in ("concentration", "temperature", "learning_rate", "learning_rate_decay")
    return check_between(name, value, 0, math.inf, closed=not positive)
