"""The whole generative head of a CompositionalNet."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from comp_keras.core.aliases import Array, Shape, Tensor
from comp_keras.layers.base import HeadLayer, check_between, check_choice
from comp_keras.layers.contest import Contest, view_of_class
from comp_keras.layers.mixture_likelihood import MixtureLikelihood
from comp_keras.layers.occlusion_competition import OcclusionCompetition
from comp_keras.layers.vmf_activation import VMFActivation

# How each recipe's head differs from the defaults, which are the paper's.
_RECIPES: dict[str, dict[str, Any]] = {
    "auto": {"occlusion_prior": 0.4, "temperature": 4.0},
    "paper": {},
    "reference": {"occluder_choice": "per_image"},
}


@keras.saving.register_keras_serializable("comp_keras")
class CompositionalHead(HeadLayer):
    """Joins `VMFActivation`, `MixtureLikelihood` and `OcclusionCompetition`.

    Takes features (B, h, w, D), and optionally the `class_id` (B,) to explain. Returns `scores`
    and `probabilities` (B, classes), and the `occlusion` (B, h, w) and `mixture` (B,) of the
    winning or given class. The probabilities are softmax(temperature x scores); the other
    arguments are those of the three layers, which are its `vmf`, `mixture` and `competition`.

    >>> head = CompositionalHead(3, num_kernels=8)
    >>> head(ops.ones((2, 5, 5, 16)))["probabilities"].shape
    TensorShape([2, 3])
    """

    def __init__(
        self,
        num_classes: int,
        *,
        num_kernels: int = 512,
        num_mixtures: int = 4,
        num_occluders: int = 5,
        concentration: float = 30.0,
        occlusion_prior: float = 0.6,
        temperature: float = 2.0,
        occluder_choice: str = "per_position",
        centered: bool = False,
        grid_size: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.initial_temperature = check_between("temperature", temperature, 0, math.inf)
        self.vmf = VMFActivation(num_kernels, concentration, centered=centered, name="vmf")
        self.mixture = MixtureLikelihood(
            num_classes, num_mixtures, occlusion_prior, grid_size=grid_size, name="mixture"
        )
        self.competition = OcclusionCompetition(
            num_occluders, occlusion_prior, occluder_choice=occluder_choice, name="competition"
        )

    @classmethod
    def from_arrays(
        cls,
        kernels: Array,
        mixtures: Array,
        occluders: Array,
        *,
        recipe: str = "reference",
        **settings: Any,
    ) -> "CompositionalHead":
        """Build a head from kernels (K, D), mixtures (C, M, H, W, K) and occluders (N, K)."""
        shapes = [np.shape(array) for array in (kernels, mixtures, occluders)]
        if list(map(len, shapes)) != [2, 5, 2] or not shapes[0][0] == shapes[1][4] == shapes[2][1]:
            raise ValueError(
                "Expected kernels (K, D), mixtures (C, M, H, W, K) and occluders (N, K), "
                f"but got {shapes}."
            )
        (count, depth), (classes, viewpoints, *grid, _), (models, _) = shapes
        head = cls(
            classes,
            num_kernels=count,
            num_mixtures=viewpoints,
            num_occluders=models,
            grid_size=grid,
            **{**_RECIPES[check_choice("recipe", recipe, tuple(_RECIPES))], **settings},
        )
        head.build((None, None, None, depth))
        head.vmf.kernels.assign(kernels)
        head.mixture.set_mixtures(mixtures)
        head.competition.occluders.assign(occluders)
        return head

    def build(self, features_shape: Shape) -> None:
        self.vmf.build(features_shape)
        self.input_spec = self.vmf.input_spec
        self.mixture.build(self.vmf.compute_output_shape(features_shape))
        self.competition.build(self.vmf.compute_output_shape(features_shape))
        self.temperature = self.add_setting("temperature", self.initial_temperature)

    def call(self, features: Tensor, class_id: Tensor = None) -> dict[str, Tensor]:
        contest = self.contest(features)
        view = view_of_class(contest, class_id)
        return {
            "scores": contest.scores,
            "probabilities": ops.softmax(self.temperature * contest.scores),
            "occlusion": view.occlusion,
            "mixture": view.mixture,
        }

    def contest(self, features: Tensor, alpha: Tensor = None) -> Contest:
        """Score (B, h, w, D) features. `alpha` stands in for the mixtures' weight."""
        likelihoods, nearest = self.vmf.likelihoods(features)
        contest = self.competition.compete(self.mixture.weigh(likelihoods, alpha), likelihoods)
        return contest._replace(nearest_cosine=nearest)

    def set_occlusion_prior(self, prior: float) -> None:
        self.mixture.occlusion_prior.assign(prior)
        self.competition.occlusion_prior.assign(prior)

    def get_config(self) -> dict[str, Any]:
        parts = (self.vmf, self.mixture, self.competition)
        settings = {key: value for part in parts for key, value in part.get_config().items()}
        return {**settings, **super().get_config(), "temperature": self.initial_temperature}
