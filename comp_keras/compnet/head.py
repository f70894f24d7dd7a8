"""What the layers of the compositional head share.

The arithmetic of the compositional head, shared by its layers. All of it is float32.

It keeps to operations that LiteRT and ONNX have built in, which rules out `ops.einsum`.

The result of weighing object models against occluder models, and how to read it.

The likelihood of each feature vector under each vMF kernel.

The likelihood of each position under each class's spatial mixtures.

The contest between object and occluder models at each position.

The whole generative head of a CompositionalNet.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.compnet.packing import Packed, pack
from comp_keras.core.aliases import Array, Shape, Tensor
from comp_keras.core.checks import check_between, check_choice, check_count
from comp_keras.core.tensors import argmax, unit_length


class HeadLayer(keras.layers.Layer):
    """A layer that computes in float32 under any policy, since likelihoods overflow float16."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        # Models use these layers' methods inside their own `call`, where float16 may be in force.
        return super().add_weight(*args, **{"autocast": False, **kwargs})

    def add_setting(self, name: str, value: float) -> keras.Variable:
        """Keep a number among the weights, so that adapting can set it and checkpoints hold it."""
        initializer = keras.initializers.Constant(value)
        return self.add_weight(shape=(), initializer=initializer, trainable=False, name=name)

    def check_map(self, shape: Shape, what: str) -> None:
        if len(shape) != 4 or shape[-1] is None:
            raise ValueError(
                f"{type(self).__name__} expects {what} of shape (batch, height, width, channels) "
                f"with known channels, but got {tuple(shape)}."
            )


EPSILON = 1e-10  # Added to every likelihood before its logarithm, as in the authors' code.
LOG_FLOOR = -1e4  # Stands for log 0.
_TINY = 1e-30
_FEW_MODELS = 64  # Up to here, reading the coefficients twice costs less than copying L.
_LARGEST_EXPONENT = 60.0  # Leaves float32, which ends at exp(88), room for sums and gradients.


def safe_shift(largest: Tensor) -> Tensor:
    """Return what to subtract from exponents of up to `largest`, so that none overflows."""
    return ops.stop_gradient(ops.relu(largest - _LARGEST_EXPONENT))


def by_position(maps: Tensor) -> Tensor:
    """Lay (B, h, w, D) out as (h, w, B, D), for one matrix product per position."""
    return ops.transpose(maps, (1, 2, 0, 3))


class Likelihoods:
    """L, as the mixtures weigh it.

    Args:
        scaled: (h, w, B, K), L divided by exp(shift).
        shift: One number, or (B, h, w, 1).
    """

    def __init__(self, scaled: Tensor, shift: Tensor) -> None:
        height, width, batch, count = ops.shape(scaled)
        self.grid, self.shift = (height, width), shift
        self.rows = ops.reshape(scaled, (height * width, batch, count))

    @classmethod
    def from_logarithms(cls, log_likelihoods: Tensor) -> "Likelihoods":
        log_likelihoods = ops.cast(log_likelihoods, "float32")
        shift = safe_shift(ops.max(log_likelihoods, axis=-1, keepdims=True))
        return cls(by_position(ops.exp(log_likelihoods - shift)), shift)

    def log_mixture(self, coefficients: Tensor, prior: Tensor) -> Tensor:
        """Return log(prior x sum_k w L + EPSILON) as (B, h, w, N), without forming exp(shift).

        The w are the `coefficients`, (N, K) or (positions, N, K), divided by their sum.
        """
        positions, images, count = ops.shape(self.rows)
        models, shared = coefficients.shape[-2], len(coefficients.shape) == 2
        if shared or models <= _FEW_MODELS:
            rows = ops.reshape(self.rows, (-1, count)) if shared else self.rows
            sums = tf.matmul(rows, coefficients, transpose_b=True)
            totals = ops.sum(coefficients, axis=-1)[..., None, :]
        else:  # A last row of ones makes the product sum the coefficients, so they are read once.
            rows = ops.concatenate([self.rows, ops.ones((positions, 1, count), "float32")], axis=1)
            both = tf.matmul(rows, coefficients, transpose_b=True)
            sums, totals = both[:, :-1], both[:, -1:]
        means = ops.relu(sums) * (prior / ops.maximum(totals, 1e-12))
        means = ops.transpose(ops.reshape(means, (*self.grid, images, models)), (2, 0, 1, 3))
        floor = ops.maximum(ops.exp(math.log(EPSILON) - self.shift), _TINY)
        return self.shift + ops.log(means + floor)


def fit_to_grid(tensor: Tensor, grid: Shape, first_axis: int = 0) -> Tensor:
    """Centre-crop or zero-pad two neighbouring axes. The leading side gets the smaller half."""
    for axis, size in enumerate(grid, start=first_axis):
        own = tensor.shape[axis]
        if isinstance(size, int) and size == own:
            continue
        start = ops.maximum(own - size, 0) // 2 - ops.maximum(size - own, 0) // 2
        source = ops.arange(size, dtype="int32") + start
        inside = ops.cast((source >= 0) & (source < own), tensor.dtype)
        inside = ops.reshape(inside, (-1, *[1] * (len(tensor.shape) - axis - 1)))
        tensor = ops.take(tensor, ops.clip(source, 0, own - 1), axis=axis) * inside
    return tensor


class HeadScores(NamedTuple):
    """How well each class, and each occluder model, explains each position of one layer.

    N counts the occluder models. It is 1 if the best one is chosen per position.
    """

    scores: Tensor  # (B, classes): the best of `pair_scores`.
    pair_scores: Tensor  # (B, classes, mixtures, N): the mean over positions of the winner.
    objects: Tensor  # (B, h, w, classes, mixtures): log likelihoods, with 1 - prior.
    occluders: Tensor  # (B, h, w, N): log likelihoods, with the prior.
    nearest_cosine: Tensor = None  # (B, h, w): to the nearest kernel, if features were the input.


class ClassView(NamedTuple):
    """A contest as one class per image sees it."""

    mixture: Tensor  # (B,): its winning mixture.
    likelihood: Tensor  # (B, h, w): that mixture's log likelihood.
    occlusion: Tensor  # (B, h, w): the occluder's lead over it; positive where occluded.


def view_of_class(contest: HeadScores, class_id: Tensor = None) -> ClassView:
    """Read a contest for one class number, for one per image (B,), or else for the winners."""
    if class_id is None:
        class_id = argmax(contest.scores)
    one_per_image = ops.zeros_like(contest.scores[:, 0], "int32")
    class_id = one_per_image + ops.cast(ops.reshape(class_id, (-1,)), "int32")
    pairs = pick(contest.pair_scores, class_id, axis=1)
    mixture = argmax(ops.max(pairs, axis=-1))
    occluder = argmax(pick(pairs, mixture, axis=1))
    likelihood = pick(pick(contest.objects, class_id, axis=3), mixture, axis=3)
    return ClassView(mixture, likelihood, pick(contest.occluders, occluder, axis=3) - likelihood)


def pick(tensor: Tensor, index: Tensor, axis: int) -> Tensor:
    """Drop an axis of a batch, by taking from each image the entry that `index` (B,) names."""
    shape = [-1] + [1] * (len(tensor.shape) - 1)
    shape[axis] = tensor.shape[axis]
    chosen = ops.reshape(ops.one_hot(index, shape[axis], dtype=tensor.dtype), shape)
    return ops.sum(tensor * chosen, axis=axis)


@keras.saving.register_keras_serializable("comp_keras")
class VMFActivation(HeadLayer):
    """Maps features (B, h, w, D) to log L = concentration x cosine, (B, h, w, K).

    Where the cosine is not positive L is zero, and the output is a large negative floor.

    Args:
        num_kernels: K.
        concentration: Kappa.
        centered: Whether to subtract the weight `center` from the unit features and normalise
            them again, which spreads features that sit in a narrow cone.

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

    def call(self, features: Tensor) -> Tensor:
        exponents = self._exponents(features)
        return ops.where(exponents > 0, exponents, LOG_FLOOR)

    def likelihoods(self, features: Tensor) -> tuple[Likelihoods, Tensor]:
        """Return L, and each position's cosine to its nearest kernel."""
        exponents, shift = self._exponents(by_position(features)), safe_shift(self.concentration)
        # A steep slope from zero down makes the cut there, in place and with a plain gradient.
        scaled = ops.exp(tf.nn.leaky_relu(exponents - 1e-20, 1e30) - shift)
        nearest = ops.transpose(ops.max(exponents, axis=-1), (2, 0, 1)) / self.concentration
        return Likelihoods(scaled, shift), nearest

    def _exponents(self, features: Tensor) -> Tensor:
        directions = unit_length(ops.cast(features, "float32"))
        if self.centered:
            directions = unit_length(directions - self.center)
        kernels = ops.transpose(self.concentration * unit_length(self.kernels))
        rows = ops.matmul(ops.reshape(directions, (-1, kernels.shape[0])), kernels)
        return ops.reshape(rows, (*ops.shape(features)[:-1], self.num_kernels))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.num_kernels)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_kernels": self.num_kernels,
            "concentration": self.initial_concentration,
            "centered": self.centered,
        }


MAX_COEFFICIENTS = 2**30  # 4 GiB of float32; training needs several times that.
_BELOW_ZERO = -1e-37  # Counts as 0 in any sum.


@keras.saving.register_keras_serializable("comp_keras")
class MixtureLikelihood(HeadLayer):
    """Maps log L (B, h, w, K) to log((1 - prior) x sum_k alpha L), (B, h, w, classes, mixtures).

    The weight `mixtures` holds alpha as the matrix products read it: (height, width, classes,
    mixtures, K), from 0 to 1. `set_mixtures` and training keep it so, and a call never rewrites it.
    For a feature map of another size it is centre-cropped or zero-padded, and padded positions
    count as occluded.

    Args:
        num_classes: Number of classes.
        num_mixtures: Viewpoints per class.
        occlusion_prior: The prior probability that a position is occluded.
        grid_size: Height and width of alpha. Defaults to those of the first input.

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
        self.stand_in: Callable[[], Tensor] | None = None  # For the weight, while an export traces.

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

    @property
    def grid(self) -> Shape:
        return tuple(self.mixtures.shape[:2])

    def set_mixtures(self, alpha: Array) -> None:
        """Take alpha as (classes, mixtures, height, width, K)."""
        self.mixtures.assign(np.clip(np.transpose(alpha, (2, 3, 0, 1, 4)), _BELOW_ZERO, 1))

    def call(self, log_likelihoods: Tensor) -> Tensor:
        return self.weigh(Likelihoods.from_logarithms(log_likelihoods))

    def weigh(self, likelihoods: Likelihoods, alpha: Tensor = None) -> Tensor:
        """As `call`. `alpha` stands in for the weight."""
        if alpha is None and self.stand_in:
            alpha = self.stand_in()
        elif alpha is None:
            alpha = _as_if_clipped(ops.convert_to_tensor(self.mixtures))
            alpha.set_shape(self.mixtures.shape)
        *_, classes, mixtures, count = alpha.shape
        alpha = ops.reshape(fit_to_grid(alpha, likelihoods.grid), (-1, classes * mixtures, count))
        flat = likelihoods.log_mixture(alpha, 1 - self.occlusion_prior)
        return ops.reshape(flat, (*ops.shape(flat)[:-1], classes, mixtures))

    def save_own_variables(self, store: Any) -> None:
        """Store alpha as codes where that loses nothing."""
        if not self.built or (packed := pack(self.mixtures.numpy())) is None:
            super().save_own_variables(store)
            return
        store["codes"], store["shape"] = packed.codes, np.array(packed.shape)
        store["prior"] = self.occlusion_prior.numpy()

    def load_own_variables(self, store: Any) -> None:
        if "codes" not in store.keys():  # noqa: SIM118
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


def check_head_size(shape: Shape) -> None:
    """Refuse (height, width, classes, mixtures, kernels) that would exhaust the memory."""
    if math.prod(shape) > MAX_COEFFICIENTS:
        height, width, classes, mixtures, kernels = shape
        raise ValueError(
            f"The head would hold {classes} classes x {mixtures} mixtures x {height * width} "
            f"positions x {kernels} kernels, over the limit of {MAX_COEFFICIENTS:,} coefficients. "
            "Lower `num_mixtures`, `num_kernels` or `image_size`, or choose deeper `layers`."
        )


class _Clip(keras.constraints.Constraint):
    """Clips after each training step what the authors' code clips in each call."""

    def __call__(self, alpha: Tensor) -> Tensor:
        return ops.clip(alpha, _BELOW_ZERO, 1.0)


# Traced once: TensorFlow keeps every graph that holds a custom gradient for good.
@tf.function(input_signature=[tf.TensorSpec(None)])
@ops.custom_gradient
def _as_if_clipped(alpha: Tensor) -> Tensor:
    """Give no gradient to a coefficient that training has pushed below zero, as a clip would."""
    return alpha, lambda upstream: ops.where(alpha >= 0, upstream, 0.0)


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

    def compete(self, objects: Tensor, likelihoods: Likelihoods) -> HeadScores:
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


def without_places(contest: HeadScores, lost: Tensor) -> HeadScores:
    """Score anew, as if occluders had won the (B, h, w) shares `lost`."""
    best = ops.max(contest.occluders, axis=-1)[..., None, None]
    lead = ops.relu(contest.objects - best)
    return _scored(contest.objects - lost[..., None, None] * lead, contest.occluders)


def _scored(objects: Tensor, occluders: Tensor) -> HeadScores:
    *places, classes, mixtures = ops.shape(objects)
    models = ops.reshape(objects, (*places, classes * mixtures, 1))  # LiteRT takes five axes.
    winners = ops.mean(ops.maximum(models, occluders[:, :, :, None]), axis=(1, 2))
    pair_scores = ops.reshape(winners, (-1, classes, mixtures, occluders.shape[-1]))
    return HeadScores(_first_max(_first_max(pair_scores)), pair_scores, objects, occluders)


def _first_max(tensor: Tensor) -> Tensor:
    """Take the last axis's maximum. In a tie, only the first entry gets a gradient."""
    first = ops.one_hot(argmax(tensor), tensor.shape[-1], dtype=tensor.dtype)
    return ops.sum(tensor * first, axis=-1)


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
        contest = self.score(features)
        view = view_of_class(contest, class_id)
        return {
            "scores": contest.scores,
            "probabilities": ops.softmax(self.temperature * contest.scores),
            "occlusion": view.occlusion,
            "mixture": view.mixture,
        }

    def score(self, features: Tensor, alpha: Tensor = None) -> HeadScores:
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
