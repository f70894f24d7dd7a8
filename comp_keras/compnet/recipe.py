"""The optimizers that a recipe can name.

Which values each field of a `Recipe` takes.

The settings of a CompositionalNet.

The named recipes, as changes to the defaults of `Recipe`, which are the paper's.
"""

import dataclasses
import difflib
import math
from typing import Any

import keras

from comp_keras.compnet.head import OCCLUDER_CHOICES
from comp_keras.core.checks import check_between, check_choice, check_count

OPTIMIZER_NAME = "recipe_optimizer"  # Tells a recipe's optimizer from one that the user compiled.
OPTIMIZERS: dict[str, tuple[Any, dict[str, float]]] = {
    "sgd": (keras.optimizers.SGD, {"momentum": 0.9}),
    "adagrad": (keras.optimizers.Adagrad, {"initial_accumulator_value": 0.0, "epsilon": 1e-20}),
    "adam": (keras.optimizers.Adam, {}),
}  # Keras adds Adagrad's epsilon under the square root, where 1e-20 is PyTorch's 1e-10.


def make_optimizer(name: str, learning_rate: float) -> keras.Optimizer:
    kind, extras = OPTIMIZERS[name]
    return kind(learning_rate, name=OPTIMIZER_NAME, **extras)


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


MAX_FITTED_MIXTURES = 4
FITTED = (
    "centered",
    "concentration",
    "num_mixtures",
    "spatial_smoothing",
    "class_smoothing",
    "occlusion_prior",
    "temperature",
)
Settings = dict[str, Any]  # A value for each of `FITTED`.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Every setting that `compositional_net` takes by keyword. The defaults are the paper's.

    None means that `adapt` fits the value on a held-out fifth of the training images.

    Attributes:
        num_kernels: vMF kernels clustered from the training images, per layer.
        background_kernels: Further ones from backgrounds and occluders, so that object parts need
            not explain those.
        centered: Whether the mean unit feature is subtracted before the cosines are taken.
        concentration: Kappa.
        num_mixtures: Viewpoints per class. A class of few images may use fewer.
        spatial_smoothing: How far alpha is moved toward its 3 x 3 neighbourhood.
        class_smoothing: How far it is then moved toward the class's mean.
        num_occluders: Occluder models clustered from the backgrounds.
        white_and_noise: Whether to add one occluder model for white and one for noise.
        occlusion_prior: The prior probability that a position is occluded.
        occluder_choice: `"per_position"` or `"per_image"`.
        temperature: Multiplies the scores before the softmax. If fitted, each layer gets its own.
        keep_aspect_ratio: Whether only the short side of files is resized, and batches may differ
            in shape. It has no effect on a base with a fixed size.
        occluded_copies: How many training images `adapt` paints occluders on, in all, to fit
            settings and to refine the head.
        refinement_epochs: Passes in which `adapt` trains the head on clean and painted images.
        train_mixtures: Whether `fit` trains alpha besides the kernels. It has very many weights.
        weight_decay: g1, on the squared trainable weights of the backbone.
        vmf_weight: g2, on L_vmf.
        mixture_weight: g3, on L_mix.
        mixture_loss: L_mix over `"visible"` positions as in the paper, or minus the `"score"` as
            in the authors' code.
        optimizer: `"sgd"` (momentum 0.9), `"adagrad"` (with PyTorch's defaults) or `"adam"`.
        learning_rate: The optimizer's.
        learning_rate_decay: Multiplies that rate after each epoch.
        backbone_learning_rate: The backbone's own, constant rate. At 0 the backbone is frozen.
        batch_size: What `fit` uses for arrays, unless told otherwise.
        epochs: What `comp-keras train` runs after adapting, unless told otherwise.
        varied_copies: Whether the copies also show large objects from a side, the other classes
            and thin occluders in front, and their object cut off or far away.
        thin_occluder_steps: How long a small network trains to find fences and the like, which it
            paints out before the backbone. It needs 40 images, of 96 px or more. 0 leaves it out.
        calibrated: Whether `adapt` calibrates `hidden_share` and `familiarity`. It needs copies.
        linear_term: Whether a linear classifier on the visible features has a say while little is
            hidden. It needs `calibrated`.
        rounded: Whether an alpha of over 32 MB is rounded to 8 or 4 bits after `adapt` and `fit`,
            which is how files and exports then hold it.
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
    varied_copies: bool = False
    thin_occluder_steps: int = 0
    calibrated: bool = False
    linear_term: bool = False
    rounded: bool = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.name not in FITTED:
                object.__setattr__(self, field.name, checked_setting(field.name, value))

    @property
    def open_settings(self) -> list[str]:
        """Name the settings that `adapt` fits."""
        return [name for name in FITTED if getattr(self, name) is None]

    def head_arguments(self) -> dict[str, Any]:
        """Return the arguments of a `CompositionalHead` with room for any fitted value."""
        numbers = {
            name: getattr(self, name)
            for name in ("concentration", "occlusion_prior", "temperature")
        }
        return {
            "num_kernels": self.num_kernels + self.background_kernels,
            "num_mixtures": self.num_mixtures or MAX_FITTED_MIXTURES,
            "num_occluders": self.num_occluders + 2 * self.white_and_noise,
            "occluder_choice": self.occluder_choice,
            "centered": self.centered is not False,
            **{name: value for name, value in numbers.items() if value is not None},
        }

    def make_optimizer(self) -> keras.Optimizer:
        return make_optimizer(self.optimizer, self.learning_rate)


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
RECIPES["quick"] = {
    **RECIPES["auto"],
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
    return Recipe(**{**RECIPES[check_choice("recipe", name, tuple(RECIPES))], **settings})
