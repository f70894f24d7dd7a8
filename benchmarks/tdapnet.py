"""TDAPNet (Xiao et al. 2019): prototypes, partial matching and top-down attention.

No code by its authors is known. The details follow a third party's reimplementation,
suryaParyanta/Final_year_project, and are not confirmed against the paper. Here the backbone is
frozen, as for the other systems, and so the kernels stay as clustered.
"""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import ops
from sklearn.cluster import KMeans

from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.tensors import unit_length

PROTOTYPES, FIRST_GAMMA = 4, 20.0
EPOCHS, RATE, RATE_FACTOR, EPOCHS_PER_RATE = 20, 1e-3, 0.3, 5


def attention(features: Tensor, kernels: Tensor) -> Tensor:
    """Map (B, h, w, D) features to (B, h, w, 1) weights, by how strongly they show any kernel."""
    response = ops.max(ops.einsum("bhwd,kd->bhwk", features, kernels), axis=-1, keepdims=True)
    low, high = (ops.quantile(response, q, axis=(1, 2, 3), keepdims=True) for q in (0.2, 0.8))
    return ops.divide_no_nan(ops.minimum(ops.maximum(response, low), high), high)


def look_twice(
    early: Tensor, first: Tensor, later_layers: Callable[[Tensor], list[Tensor]], kernels: Tensor
) -> tuple[Tensor, Tensor]:
    """Damp the early maps where the first pass saw no part, and run the later layers again.

    Args:
        early: The maps of the first stage.
        first: What `later_layers` made of them at stride 16.
        later_layers: From early maps to those at strides 16 and 32.
        kernels: (K, D) unit vectors at stride 16.

    Returns:
        The new maps at stride 32, each of unit length as a whole, and their (B, h, w, 1) attention.
    """
    weights = tf.image.resize(attention(first, kernels), early.shape[1:3], "nearest")
    middle, top = later_layers(early * weights)
    whole = unit_length(ops.reshape(top, (-1, np.prod(top.shape[1:]))))
    return ops.reshape(whole, ops.shape(top)), ops.average_pool(attention(middle, kernels), 2, 2)


class PrototypeHead(keras.Model):
    """Maps what `look_twice` gives to logits: minus gamma times the nearest prototype's distance.

    Args:
        prototypes: (classes, prototypes, h, w, D).
    """

    def __init__(self, prototypes: Array) -> None:
        super().__init__()
        self.prototypes = self.add_weight(prototypes.shape, lambda *_, **__: prototypes)
        self.gamma = self.add_weight((), keras.initializers.Constant(FIRST_GAMMA))

    def call(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        maps, weights = inputs[0], ops.square(inputs[1])
        lengths = ops.sqrt(ops.sum(ops.square(self.prototypes), axis=(2, 3, 4), keepdims=True))
        prototypes = self.prototypes / lengths
        # The square of the difference, multiplied out: no image is paired with every prototype.
        own = ops.sum(weights * ops.square(maps), axis=(1, 2, 3))[:, None, None]
        shared = ops.einsum("bhwd,yjhwd->byj", weights * maps, prototypes)
        theirs = ops.einsum("bhw,yjhw->byj", weights[..., 0], ops.sum(ops.square(prototypes), -1))
        distances = ops.min(own - 2 * shared + theirs, axis=-1)
        self.add_loss(ops.mean(ops.min(distances, axis=-1)) / 2)
        return -self.gamma * distances


def fit_prototype_head(maps: Array, weights: Array, labels: Array) -> PrototypeHead:
    """Start each class's prototypes as k-means centres, and train them and gamma."""
    rows = maps.reshape(len(maps), -1)
    centres = [
        KMeans(PROTOTYPES, random_state=0).fit(rows[labels == label]).cluster_centers_
        for label in range(labels.max() + 1)
    ]
    head = PrototypeHead(np.reshape(centres, (len(centres), PROTOTYPES, *maps.shape[1:])))
    head.compile(
        keras.optimizers.SGD(RATE, momentum=0.9, weight_decay=5e-4),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    decay = keras.callbacks.LearningRateScheduler(
        lambda epoch: RATE * RATE_FACTOR ** (epoch // EPOCHS_PER_RATE)
    )
    head.fit((maps, weights), labels, batch_size=32, epochs=EPOCHS, callbacks=[decay], verbose=0)
    return head
