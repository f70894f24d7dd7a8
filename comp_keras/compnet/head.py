"""The generative head of a CompositionalNet (Kortylewski et al. 2020), as three Keras layers.

Let f[p] be the backbone's feature vector at position p, scaled to length 1. The head has K von
Mises-Fisher (vMF) kernels mu[k], which stand for parts. Each class y has M mixtures, one per
viewpoint, whose coefficients alpha[y,m,p,k] say which parts it shows at each position. N occluder
models beta[n,k] say which parts an occluder shows, wherever it is.

    VMFActivation         L[p,k]   = exp(kappa mu[k].f[p]), or 0 where mu[k].f[p] <= 0
    MixtureLikelihood     E[p,y,m] = log((1 - prior) sum_k alpha[y,m,p,k] L[p,k])
    OcclusionCompetition  O[p,n]   = log(prior sum_k beta[n,k] L[p,k])
                          s[y]     = max_m mean_p max(E[p,y,m], max_n O[p,n])
                          occlusion[p] = max_n O[p,n] - E[p,y,m], for one class and its best m
    CompositionalHead     probabilities = softmax(temperature s)

With one head on each of several layers (CompNet-Multi), `summed_logits` adds their terms first.

So each position is explained by the class or by an occluder, whichever fits better, and an occluded
position counts the same for all classes. The authors' code chooses n once per image instead:
s[y] = max_m max_n mean_p max(E[p,y,m], O[p,n]).

`likelihoods.py` computes the two sums over k. `initialize.py` sets the weights by clustering, and
`losses.py` has the terms with which `fit` trains them further.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.compnet.base_layers import Float32Layer
from comp_keras.compnet.likelihoods import LOG_FLOOR, fit_to_grid, log_weighted_sum
from comp_keras.compnet.packing import Packed, pack
from comp_keras.compnet.recipe import OCCLUDER_CHOICES, head_defaults
from comp_keras.core.aliases import Array, Shape, Tensor
from comp_keras.core.checks import check_between, check_choice, check_count
from comp_keras.core.memory import memory_limit
from comp_keras.core.tensors import ON_TENSORFLOW, argmax, unit_length

MAX_COEFFICIENTS = 2**30  # The limit on alpha: 4 GiB of float32. Training needs several times that.
_BELOW_ZERO = -1e-37  # Marks a coefficient that training pushed below 0. In a sum it counts as 0.


class HeadScores(NamedTuple):
    """All that one head computes for a batch. N is 1 if the occluder is chosen per position."""

    scores: Tensor  # s: (B, classes)
    pair_scores: Tensor  # (B, classes, mixtures, N): s before the maxima over m and n.
    objects: Tensor  # E: (B, h, w, classes, mixtures)
    occluders: Tensor  # O: (B, h, w, N)
    nearest_cosine: Tensor = None  # (B, h, w): each feature's cosine to its nearest kernel.


class ClassView(NamedTuple):
    """`HeadScores` for one class per image."""

    mixture: Tensor  # (B,): the class's best mixture.
    likelihood: Tensor  # (B, h, w): E of that mixture.
    occlusion: Tensor  # (B, h, w): O - E, the log odds that a position is occluded.


@keras.saving.register_keras_serializable("comp_keras")
class VMFActivation(Float32Layer):
    """Maps features (B, h, w, D) to log L = concentration x cosine, of shape (B, h, w, K).

    Where the cosine is not positive, L is zero and the output is a large negative number. With
    `details=True`, a call also returns each position's cosine to its nearest kernel.

    Args:
        num_kernels: K, the number of vMF kernels.
        concentration: Kappa, which sets how narrow a kernel is.
        centered: Whether to subtract the weight `center` from the unit features and normalise
            them again. That spreads out features which all point in nearly one direction.
        **kwargs: As for any Keras layer.

    Examples:
        >>> VMFActivation(8)(ops.ones((2, 5, 5, 16))).shape
        TensorShape([2, 5, 5, 8])
    """

    def __init__(
        self,
        num_kernels: int = 512,
        concentration: float = 30.0,
        *,
        centered: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_kernels = check_count("num_kernels", num_kernels)
        self.centered = centered
        self.initial_concentration = check_between("concentration", concentration, 0, math.inf)

    def build(self, input_shape: Shape) -> None:
        self.check_map(input_shape, "features")
        depth = input_shape[-1]
        self.input_spec = keras.InputSpec(ndim=4, axes={-1: depth})
        self.kernels = self.add_weight((self.num_kernels, depth), "random_normal", name="kernels")
        self.concentration = self.add_setting("concentration", self.initial_concentration)
        if self.centered:
            self.center = self.add_weight((depth,), "zeros", trainable=False, name="center")

    def call(self, features: Tensor, *, details: bool = False) -> Tensor:
        directions = unit_length(ops.cast(features, "float32"))
        if self.centered:
            directions = unit_length(directions - self.center)
        kernels = ops.transpose(self.concentration * unit_length(self.kernels))
        rows = ops.matmul(ops.reshape(directions, (-1, kernels.shape[0])), kernels)
        exponents = ops.reshape(rows, (*ops.shape(features)[:-1], self.num_kernels))
        log_likelihoods = ops.where(exponents > 0, exponents, LOG_FLOOR)
        if details:
            return log_likelihoods, ops.max(exponents, axis=-1) / self.concentration
        return log_likelihoods

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.num_kernels)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_kernels": self.num_kernels,
            "concentration": self.initial_concentration,
            "centered": self.centered,
        }


@keras.saving.register_keras_serializable("comp_keras")
class MixtureLikelihood(Float32Layer):
    """Maps log L (B, h, w, K) to E = log((1 - prior) sum_k alpha L), (B, h, w, classes, mixtures).

    The weight `mixtures` holds alpha as (height, width, classes, mixtures, K), with values from 0
    to 1. For a feature map of another size, alpha is centre-cropped or padded with zeros, and the
    padded positions count as occluded.

    Args:
        num_classes: Number of classes.
        num_mixtures: Viewpoints per class.
        occlusion_prior: The prior probability that a position is occluded.
        grid_size: Height and width of alpha. Defaults to those of the first input.
        **kwargs: As for any Keras layer.

    Examples:
        >>> MixtureLikelihood(3, 2)(ops.zeros((1, 5, 5, 8))).shape
        TensorShape([1, 5, 5, 3, 2])
    """

    def __init__(
        self,
        num_classes: int,
        num_mixtures: int = 4,
        occlusion_prior: float = 0.6,
        *,
        grid_size: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_classes = check_count("num_classes", num_classes)
        self.num_mixtures = check_count("num_mixtures", num_mixtures)
        self.initial_prior = check_between("occlusion_prior", occlusion_prior, 0, 1)
        self.grid_size = None if grid_size is None else tuple(grid_size)
        # While this is set, calls take alpha from it. Refinement and the exports use that.
        self.stand_in: Callable[[], Tensor] | None = None

    def build(self, input_shape: Shape) -> None:
        self.check_map(input_shape, "log likelihoods")
        grid, count = self.grid_size or tuple(input_shape[1:3]), input_shape[-1]
        if None in grid:
            raise ValueError(f"The input {input_shape} has no fixed size, so pass `grid_size`.")
        self.input_spec = keras.InputSpec(ndim=4, axes={-1: count})
        shape = (*grid, self.num_classes, self.num_mixtures, count)
        check_head_size(shape)
        spread = keras.initializers.RandomUniform(0.5 / count, 1 / count)
        self.mixtures = self.add_weight(shape, spread, constraint=_Clip(), name="mixtures")
        self.occlusion_prior = self.add_setting("occlusion_prior", self.initial_prior)

    def call(self, log_likelihoods: Tensor) -> Tensor:
        alpha = self.stand_in() if self.stand_in else self._alpha()
        alpha = fit_to_grid(alpha, ops.shape(log_likelihoods)[1:3])
        *_, classes, mixtures, count = alpha.shape
        by_position = ops.reshape(alpha, (-1, classes * mixtures, count))
        objects = log_weighted_sum(log_likelihoods, by_position, 1 - self.occlusion_prior)
        return ops.reshape(objects, (*ops.shape(objects)[:-1], classes, mixtures))

    @property
    def grid(self) -> Shape:
        """The height and width of alpha."""
        return tuple(self.mixtures.shape[:2])

    def set_mixtures(self, alpha: Array) -> None:
        """Set the coefficients.

        Args:
            alpha: (classes, mixtures, height, width, K) values from 0 to 1.
        """
        self.mixtures.assign(np.clip(np.transpose(alpha, (2, 3, 0, 1, 4)), _BELOW_ZERO, 1))

    def _alpha(self) -> Tensor:
        """Return alpha, but give no gradient to a coefficient below zero, as a clip would."""
        alpha = ops.convert_to_tensor(self.mixtures)
        if not ON_TENSORFLOW:
            return ops.where(alpha >= 0, alpha, ops.stop_gradient(alpha))
        alpha = _with_gradient_of_clip(alpha)
        alpha.set_shape(self.mixtures.shape)
        return alpha

    def save_own_variables(self, store: Any) -> None:
        """Store alpha as the codes of `packing.py`, if it has been rounded to them."""
        if not self.built or (packed := pack(self.mixtures.numpy())) is None:
            super().save_own_variables(store)
            return
        store["codes"], store["shape"] = packed.codes, np.array(packed.shape)
        store["prior"] = self.occlusion_prior.numpy()

    def load_own_variables(self, store: Any) -> None:
        if "codes" not in set(store.keys()):
            super().load_own_variables(store)
            return
        used = Packed(np.asarray(store["codes"]), tuple(store["shape"])).array()
        unused = max(0, self.num_mixtures - used.shape[3])
        self.mixtures.assign(np.pad(used, [(0, 0), (0, 0), (0, 0), (0, unused), (0, 0)]))
        self.occlusion_prior.assign(store["prior"])

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.num_classes, self.num_mixtures)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_classes": self.num_classes,
            "num_mixtures": self.num_mixtures,
            "occlusion_prior": self.initial_prior,
            "grid_size": self.grid_size,
        }


@keras.saving.register_keras_serializable("comp_keras")
class OcclusionCompetition(Float32Layer):
    """Lets occluder models explain the positions that a class's mixture explains less well.

    Takes log L (B, h, w, K), the mixture likelihoods E (B, h, w, classes, mixtures), and optionally
    the `class_id` (B,) to explain. Returns the class `scores` (B, classes). For the winning or
    given class it also returns the `occlusion` map (B, h, w), which is positive where occluded, and
    the best `mixture` (B,). With `details=True`, a call returns `HeadScores` instead.

    Args:
        num_occluders: Number of occluder models. The fixed weight `occluders` (N, K) holds beta.
        occlusion_prior: The prior probability that a position is occluded.
        occluder_choice: Whether the best occluder model is chosen `"per_position"` or
            `"per_image"`.
        **kwargs: As for any Keras layer.

    Examples:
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
        self,
        log_likelihoods: Tensor,
        mixture_likelihoods: Tensor = None,
        class_id: Tensor = None,
        *,
        details: bool = False,
    ) -> Any:
        if mixture_likelihoods is None:
            log_likelihoods, mixture_likelihoods = log_likelihoods
        beta = ops.clip(self.occluders, 0, 1)
        occluders = log_weighted_sum(log_likelihoods, beta, self.occlusion_prior)
        if self.occluder_choice == "per_position":
            occluders = ops.max(occluders, axis=-1, keepdims=True)
        head_scores = compete(ops.cast(mixture_likelihoods, "float32"), occluders)
        return head_scores if details else _named_outputs(head_scores, class_id)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_occluders": self.num_occluders,
            "occlusion_prior": self.initial_prior,
            "occluder_choice": self.occluder_choice,
        }


def compete(objects: Tensor, occluders: Tensor) -> HeadScores:
    """Compute s = max_m max_n mean_p max(E, O), from E and O."""
    *positions, classes, mixtures = ops.shape(objects)
    # Classes and mixtures share one axis here, because LiteRT allows at most five.
    models = ops.reshape(objects, (*positions, classes * mixtures, 1))
    means = ops.mean(ops.maximum(models, occluders[:, :, :, None]), axis=(1, 2))
    pair_scores = ops.reshape(means, (-1, classes, mixtures, occluders.shape[-1]))
    return HeadScores(_first_max(_first_max(pair_scores)), pair_scores, objects, occluders)


def view_of_class(head_scores: HeadScores, class_id: Tensor = None) -> ClassView:
    """Compute the occlusion map for one class, for one per image (B,), or else for the winners."""
    if class_id is None:
        class_id = argmax(head_scores.scores)
    one_per_image = ops.zeros_like(head_scores.scores[:, 0], "int32")
    class_id = one_per_image + ops.cast(ops.reshape(class_id, (-1,)), "int32")
    pairs = _pick(head_scores.pair_scores, class_id, axis=1)
    mixture = argmax(ops.max(pairs, axis=-1))
    occluder = _pick(head_scores.occluders, argmax(_pick(pairs, mixture, axis=1)), axis=3)
    likelihood = _pick(_pick(head_scores.objects, class_id, axis=3), mixture, axis=3)
    return ClassView(mixture, likelihood, occluder - likelihood)


@keras.saving.register_keras_serializable("comp_keras")
class CompositionalHead(Float32Layer):
    """Runs `VMFActivation`, `MixtureLikelihood` and `OcclusionCompetition` in turn.

    Takes features (B, h, w, D), and optionally the `class_id` (B,) to explain. Returns `scores`
    and `probabilities` (B, classes), and the `occlusion` (B, h, w) and `mixture` (B,) of the
    winning or given class. The probabilities are softmax(temperature x scores). The three
    layers are its attributes `vmf`, `mixture` and `competition`.

    Args:
        num_classes: Number of classes.
        num_kernels: As in `VMFActivation`.
        num_mixtures: As in `MixtureLikelihood`.
        num_occluders: As in `OcclusionCompetition`.
        concentration: As in `VMFActivation`.
        occlusion_prior: The prior probability that a position is occluded.
        temperature: Multiplies the scores before the softmax.
        occluder_choice: As in `OcclusionCompetition`.
        centered: As in `VMFActivation`.
        grid_size: As in `MixtureLikelihood`.
        **kwargs: As for any Keras layer.

    Examples:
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
        """Build a head from its weights.

        Args:
            kernels: mu, as (K, D).
            mixtures: alpha, as (classes, mixtures, H, W, K).
            occluders: beta, as (N, K).
            recipe: Names where the other settings come from.
            **settings: Replace some of those.

        Returns:
            The built head.
        """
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
            **{**head_defaults(recipe), **settings},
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
        outputs = _named_outputs(self.score(features), class_id)
        return {**outputs, "probabilities": ops.softmax(self.temperature * outputs["scores"])}

    def score(self, features: Tensor) -> HeadScores:
        """Run the three layers on (B, h, w, D) features. A model joins several heads from here."""
        log_likelihoods, nearest_cosine = self.vmf(features, details=True)
        objects = self.mixture(log_likelihoods)
        head_scores = self.competition(log_likelihoods, objects, details=True)
        return head_scores._replace(nearest_cosine=nearest_cosine)

    def set_occlusion_prior(self, prior: float) -> None:
        """Set the prior in both layers that hold it."""
        self.mixture.occlusion_prior.assign(prior)
        self.competition.occlusion_prior.assign(prior)

    def get_config(self) -> dict[str, Any]:
        layers = (self.vmf, self.mixture, self.competition)
        settings = {key: value for layer in layers for key, value in layer.get_config().items()}
        return {**settings, **super().get_config(), "temperature": self.initial_temperature}


def score_heads(heads: Sequence[CompositionalHead], features: Sequence[Tensor]) -> list[HeadScores]:
    """Run each head on its own batch of maps. Further maps are for the votes."""
    return [head.score(maps) for head, maps in zip(heads, features, strict=False)]


def summed_logits(heads: Sequence[CompositionalHead], head_scores: Sequence[HeadScores]) -> Tensor:
    """Return the (B, classes) logits of several heads: each one's scores times its temperature."""
    return sum(head.temperature * own.scores for head, own in zip(heads, head_scores, strict=True))


def finest_first(heads: Sequence[CompositionalHead]) -> list[int]:
    """Return the heads' numbers, sorted from the one with the most positions to the fewest."""
    positions = np.array([np.prod(head.mixture.grid) for head in heads])
    return np.argsort(-positions, kind="stable").tolist()


def blank_head(head: CompositionalHead, grid: Shape, depth: int) -> CompositionalHead:
    """Return a new, built and trainable head with the settings of another."""
    blank = CompositionalHead.from_config({**head.get_config(), "trainable": True})
    blank.build((None, *grid, depth))
    return blank


def copy_head(head: CompositionalHead) -> CompositionalHead:
    copy = blank_head(head, head.mixture.grid, head.vmf.kernels.shape[-1])
    copy.set_weights(head.get_weights())
    return copy


def check_head_size(shape: Shape, copies: int = 2) -> None:
    """Refuse an alpha of (height, width, classes, mixtures, kernels) that would exhaust memory.

    `copies` is how many times its size the work takes.
    """
    count, (height, width, classes, mixtures, kernels) = math.prod(shape), shape
    if count > MAX_COEFFICIENTS:
        excess = f"over the limit of {MAX_COEFFICIENTS:,} coefficients"
    elif (needed := 4 * copies * count) > (limit := memory_limit()):
        excess = (
            f"which takes about {needed / 1e9:.1f} GB of memory where there are {limit / 1e9:.1f}"
        )
    else:
        return
    raise ValueError(
        f"The head would hold {classes} classes x {mixtures} mixtures x {height * width} "
        f"positions x {kernels} kernels, {excess}. Lower `num_mixtures`, `num_kernels` or "
        "`image_size`, or choose deeper `layers`."
    )


def _named_outputs(head_scores: HeadScores, class_id: Tensor) -> dict[str, Tensor]:
    view = view_of_class(head_scores, class_id)
    return {"scores": head_scores.scores, "occlusion": view.occlusion, "mixture": view.mixture}


def _pick(tensor: Tensor, index: Tensor, axis: int) -> Tensor:
    """Drop an axis of a batch, by taking from each image the entry that `index` (B,) names."""
    shape = [-1] + [1] * (len(tensor.shape) - 1)
    shape[axis] = tensor.shape[axis]
    chosen = ops.reshape(ops.one_hot(index, shape[axis], dtype=tensor.dtype), shape)
    return ops.sum(tensor * chosen, axis=axis)


def _first_max(tensor: Tensor) -> Tensor:
    """Take the last axis's maximum. As in PyTorch, only the first of a tie gets a gradient."""
    first = ops.one_hot(argmax(tensor), tensor.shape[-1], dtype=tensor.dtype)
    return ops.sum(tensor * first, axis=-1)


class _Clip(keras.constraints.Constraint):
    """Clips alpha after each training step, where the authors' code clips it in each call."""

    def __call__(self, alpha: Tensor) -> Tensor:
        return ops.clip(alpha, _BELOW_ZERO, 1.0)


# This is traced only once, because TensorFlow never frees a graph that holds a custom gradient.
@tf.function(input_signature=[tf.TensorSpec(None)])
@tf.custom_gradient
def _with_gradient_of_clip(alpha: Tensor) -> Tensor:
    """As `ops.where` with a stopped gradient, but inference and the exports never copy alpha."""
    return alpha, lambda upstream: ops.where(alpha >= 0, upstream, 0.0)
