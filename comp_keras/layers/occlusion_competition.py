"""The contest between object and occluder models at each position."""

from typing import Any

import keras
from keras import ops

from comp_keras.core.aliases import Shape, Tensor
from comp_keras.layers.base import HeadLayer, check_between, check_choice, check_count
from comp_keras.layers.contest import Contest, view_of_class
from comp_keras.layers.numerics import Likelihoods, argmax

OCCLUDER_CHOICES = ("per_position", "per_image")


@keras.saving.register_keras_serializable("comp_keras")
class OcclusionCompetition(HeadLayer):
    """Lets occluder models explain the positions that a class's mixture cannot.

    Takes log L (B, h, w, K), mixture likelihoods (B, h, w, classes, mixtures), and optionally the
    `class_id` (B,) to explain. Returns class `scores` (B, classes), and for the winning or given
    class its `occlusion` (B, h, w), positive where occluded, and its winning `mixture` (B,).

    Args:
        num_occluders: Number of occluder models, held in the fixed weight `occluders` (N, K).
        occlusion_prior: The prior probability that a position is occluded.
        occluder_choice: Whether the best occluder model is chosen `"per_position"` or
            `"per_image"`.

    >>> outputs = OcclusionCompetition(2)(ops.zeros((1, 5, 5, 8)), ops.zeros((1, 5, 5, 3, 2)))
    >>> outputs["scores"].shape, outputs["occlusion"].shape
    (TensorShape([1, 3]), TensorShape([1, 5, 5]))
    """

    def __init__(
        self,
        num_occluders: int = 5,
        occlusion_prior: float = 0.6,
        *,
        occluder_choice: str = "per_position",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_occluders = check_count("num_occluders", num_occluders)
        self.initial_prior = check_between("occlusion_prior", occlusion_prior, 0, 1)
        self.occluder_choice = check_choice("occluder_choice", occluder_choice, OCCLUDER_CHOICES)

    def build(self, log_likelihoods_shape: Shape) -> None:
        paired = isinstance(log_likelihoods_shape[0], list | tuple)
        shape = log_likelihoods_shape[0] if paired else log_likelihoods_shape
        self.check_map(shape, "log likelihoods")
        even = keras.initializers.Constant(1 / shape[-1])
        self.occluders = self.add_weight(
            (self.num_occluders, shape[-1]), even, trainable=False, name="occluders"
        )
        self.occlusion_prior = self.add_setting("occlusion_prior", self.initial_prior)

    def call(
        self, log_likelihoods: Tensor, mixture_likelihoods: Tensor = None, class_id: Tensor = None
    ) -> dict[str, Tensor]:
        if mixture_likelihoods is None:
            log_likelihoods, mixture_likelihoods = log_likelihoods
        likelihoods = Likelihoods.from_logarithms(log_likelihoods)
        contest = self.compete(ops.cast(mixture_likelihoods, "float32"), likelihoods)
        view = view_of_class(contest, class_id)
        return {"scores": contest.scores, "occlusion": view.occlusion, "mixture": view.mixture}

    def compete(self, objects: Tensor, likelihoods: Likelihoods) -> Contest:
        """Score all classes, from their (B, h, w, classes, mixtures) log likelihoods."""
        occluders = likelihoods.log_mixture(ops.clip(self.occluders, 0, 1), self.occlusion_prior)
        if self.occluder_choice == "per_position":
            occluders = ops.max(occluders, axis=-1, keepdims=True)
        return _scored(objects, occluders)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_occluders": self.num_occluders,
            "occlusion_prior": self.initial_prior,
            "occluder_choice": self.occluder_choice,
        }


def without_places(contest: Contest, lost: Tensor) -> Contest:
    """Score anew, as if occluders had won the (B, h, w) shares `lost`."""
    best = ops.max(contest.occluders, axis=-1)[..., None, None]
    lead = ops.relu(contest.objects - best)
    return _scored(contest.objects - lost[..., None, None] * lead, contest.occluders)


def _scored(objects: Tensor, occluders: Tensor) -> Contest:
    *places, classes, mixtures = ops.shape(objects)
    models = ops.reshape(objects, (*places, classes * mixtures, 1))  # LiteRT takes five axes.
    winners = ops.mean(ops.maximum(models, occluders[:, :, :, None]), axis=(1, 2))
    pair_scores = ops.reshape(winners, (-1, classes, mixtures, occluders.shape[-1]))
    return Contest(_first_max(_first_max(pair_scores)), pair_scores, objects, occluders)


def _first_max(tensor: Tensor) -> Tensor:
    """Take the last axis's maximum. In a tie, only the first entry gets a gradient."""
    first = ops.one_hot(argmax(tensor), tensor.shape[-1], dtype=tensor.dtype)
    return ops.sum(tensor * first, axis=-1)
