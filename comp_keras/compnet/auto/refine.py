"""Refinement: training a head to say what each position shows, the image's class or an occluder.

Augmented images come with their occluders' masks, so every position gives a training signal.
"""

import math
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.compnet.base_layers import Addition
from comp_keras.compnet.clustering import normalized
from comp_keras.compnet.examples import (
    HEAD_BATCH_SIZE,
    Example,
    class_balanced,
    example_batches,
    with_augmented_share,
)
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.head import CompositionalHead
from comp_keras.compnet.likelihoods import fit_to_grid
from comp_keras.compnet.packing import used_mixtures
from comp_keras.compnet.recipe import STARTING_VALUES
from comp_keras.core.aliases import Tensor
from comp_keras.core.distribution import without_all_reduce
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import read_ahead
from comp_keras.core.tensors import traced

# These were chosen on held-out vehicle crops from PASCAL VOC, with ResNet-18.
POSITION_WEIGHT = 6.0  # The weight of the loss per position, against 1 for the loss per image.
FEATURE_DROPOUT = 0.2  # The fraction of an image's channels that a step sets to zero.
TRAINED_POSITIONS = 49  # A step takes at most this many of a map's positions, at random.
# Adam's first learning rates: for the kernels, for alpha's factors, and for prior and temperature.
_KERNEL_RATE, _FACTOR_RATE, _SCALAR_RATE = 1e-2, 5e-2, 2e-2
# Added to the log odds of a fitted prior. Without it, a wrong class that faintly fits a large
# occluder outweighs the few positions that fit the right one well. It was chosen on really hidden
# objects in the training photos of a desk, with three backbones.
PRIOR_MARGIN = 1.0


class PriorMargin(Addition):
    """Records by how much the heads' priors were raised, which occlusion maps leave out."""

    def __init__(self) -> None:
        super().__init__(name="prior_margin")
        self.log_odds = self.add_table("log_odds")
        self.built = True

    def call(self, occlusion: Tensor) -> Tensor:
        return occlusion - self.log_odds


def refine(
    head: CompositionalHead,
    store: FeatureStore,
    layer: int,
    examples: Sequence[Example],
    epochs: int,
    fit_prior: bool,
    rng: np.random.Generator,
    progress: Progress,
) -> None:
    """Train an initialised head's kernels and alpha, and its prior if `fit_prior`, in place."""
    # Without the balance, a frequent class would learn to claim whatever is unfamiliar.
    drawn = [class_balanced(with_augmented_share(examples, rng), rng) for _ in range(epochs)]
    steps = sum(len(store.batches([e.row for e in own], HEAD_BATCH_SIZE)) for own in drawn)
    trainer = _Trainer(head, steps, fit_prior, int(rng.integers(2**31)))
    features = store.spec(layer)
    labels, covered = tf.TensorSpec((None,), "int32"), tf.TensorSpec(features.shape[:3])
    count = min(TRAINED_POSITIONS, math.prod(head.mixture.grid))
    is_known, positions = tf.TensorSpec((None,)), tf.TensorSpec((count,), "int64")
    step = traced(trainer.step, input_signature=[features, labels, covered, is_known, positions])
    shuffled = ([own[n] for n in rng.permutation(len(own))] for own in drawn)
    batches = (x for own in shuffled for x in read_ahead(example_batches(store, own, layer)))
    for batch in progress.track(batches, steps):
        step(*batch, np.resize(rng.permutation(batch.covered[0].size), count))
    trainer.write_back()


def refinement_loss(
    log_odds: Tensor, labels: Tensor, covered: Tensor, is_known: Tensor, temperature: Tensor
) -> Tensor:
    """Return the cross-entropy per image, plus the weighted cross-entropy per position.

    Args:
        log_odds: (B, h, w, classes, mixtures) log odds of each mixture against the best occluder.
        labels: (B,) class numbers.
        covered: (B, h, w) fractions. A position's target is "occluder" by that fraction, and the
            image's class by the rest.
        is_known: (B,) 0 or 1. Where it is 0, nobody knows which positions are covered, so the image
            counts only in the loss per image.
        temperature: Multiplies the scores of the images.
    """
    # These are the head's scores, less a term that is the same for all classes.
    scores = ops.mean(ops.relu(log_odds), axis=(1, 2))
    best_mixture = ops.one_hot(ops.argmax(scores, axis=-1), scores.shape[-1])
    per_image = ops.sparse_categorical_crossentropy(
        labels, temperature * ops.sum(scores * best_mixture, axis=-1), from_logits=True
    )
    by_class = ops.sum(log_odds * best_mixture[:, None, None], axis=-1)
    own = ops.sum(by_class * ops.one_hot(labels, by_class.shape[-1])[:, None, None], axis=-1)
    # The occluder's own logit is 0, so softplus gives the log of the softmax's denominator.
    per_position = ops.softplus(ops.logsumexp(by_class, axis=-1)) - (1 - covered) * own
    return ops.mean(per_image) + POSITION_WEIGHT * ops.mean(is_known[:, None, None] * per_position)


class _Trainer:
    """Holds the variables that refinement trains, and their optimizers.

    Alpha is not trained freely. It gets one factor per mixture and kernel, which all positions
    share, because a small data set cannot fit more weights than that.
    """

    def __init__(self, head: CompositionalHead, steps: int, fit_prior: bool, seed: int) -> None:
        self.head, self.fit_prior = head, fit_prior
        alpha = used_mixtures(head.mixture.mixtures.numpy())
        self.first_alpha = keras.Variable(alpha, trainable=False)
        self.log_factors = keras.Variable(np.zeros(self.first_alpha.shape[2:], "float32"))
        self.odds_shift = keras.Variable(0.0)  # This is added to the log odds of the prior.
        self.log_temperature = keras.Variable(math.log(STARTING_VALUES["temperature"]))
        scalars = [self.log_temperature, self.odds_shift] if fit_prior else [self.log_temperature]
        self.groups = [[head.vmf.kernels], [self.log_factors], scalars]
        self.optimizers = [
            keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))
            for rate in (_KERNEL_RATE, _FACTOR_RATE, _SCALAR_RATE)
        ]
        for optimizer, variables in zip(self.optimizers, self.groups, strict=True):
            optimizer.build(variables)
        self.seed = keras.random.SeedGenerator(seed)

    def step(
        self, features: Tensor, labels: Tensor, covered: Tensor, is_known: Tensor, positions: Tensor
    ) -> None:
        """Train on some positions of an `ExampleBatch`. They are treated as a map of one row."""
        alpha = fit_to_grid(ops.convert_to_tensor(self.first_alpha), ops.shape(features)[1:3])
        alpha = _as_one_row(alpha[None], positions)[0]
        features, covered = _as_one_row(features, positions), _as_one_row(covered, positions)
        # Dropping whole channels regularises as well as dropping single values, and is quicker.
        batch, depth = ops.shape(features)[0], features.shape[-1]
        kept = keras.random.uniform((batch, 1, 1, depth), seed=self.seed) >= FEATURE_DROPOUT
        features = ops.cast(features, "float32") * ops.cast(kept, "float32")
        with tf.GradientTape() as tape:
            self.head.mixture.stand_in = lambda: alpha * ops.exp(self.log_factors)
            head_scores = self.head.score(features)
            self.head.mixture.stand_in = None
            occluder = ops.max(head_scores.occluders, axis=-1)[..., None, None] + self.odds_shift
            log_odds, temperature = head_scores.objects - occluder, ops.exp(self.log_temperature)
            loss = refinement_loss(log_odds, labels, covered, is_known, temperature)
        gradients = tape.gradient(loss, self.groups)
        for optimizer, own, variables in zip(self.optimizers, gradients, self.groups, strict=True):
            without_all_reduce(optimizer.apply, own, variables)

    def write_back(self) -> None:
        """Fold the factors into the head's alpha, and the shift into its prior."""
        alpha = self.head.mixture.mixtures.numpy()
        moved = self.first_alpha.numpy() * np.exp(self.log_factors.numpy())
        alpha[:, :, :, : moved.shape[3]] = normalized(moved)
        self.head.mixture.mixtures.assign(alpha)
        if self.fit_prior:
            prior = self.head.mixture.occlusion_prior
            log_odds = ops.log(prior / (1 - prior)) + self.odds_shift + PRIOR_MARGIN
            self.head.set_occlusion_prior(ops.sigmoid(log_odds))


def _as_one_row(maps: Tensor, positions: Tensor) -> Tensor:
    """Take P positions, numbered in row order, from (B, h, w, ...) maps, as (B, 1, P, ...)."""
    flat = ops.reshape(maps, (ops.shape(maps)[0], 1, -1, *maps.shape[3:]))
    return tf.gather(flat, positions, axis=2)
