"""Stored features in the place of images, as data for Keras's `fit`."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from comp_keras.compnet.batches import Batch
from comp_keras.compnet.features.store import FeatureStore
from comp_keras.core.aliases import Array


class CachedData:
    """The labels and sample weights that belong to the first rows of a feature store."""

    def __init__(self, store: FeatureStore) -> None:
        self.store, self.largest_batch = store, 1
        self._labels: list[Array] = []  # Numbers or rows, as the user gave them.
        self._weights: list[float] = []

    def add(self, batches: Iterable[Batch]) -> None:
        """Store the features of all images, with their labels and weights."""
        for batch in self.note_labels(batches):
            self.store.extend(batch.images)

    def note_labels(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Keep the labels and weights of batches on their way to someone who stores all images."""
        for batch in batches:
            self._labels.extend(batch.labels)
            self._weights.extend(batch.row_weights())
            self.largest_batch = max(self.largest_batch, len(batch.images))
            yield batch

    def weigh_classes(self, class_weight: dict[int, float]) -> None:
        """Multiply each row's weight by that of its class."""
        for row, label in enumerate(self._labels):
            number = label.argmax() if label.size > 1 else label.item()
            self._weights[row] *= class_weight.get(int(number), 1)

    def dataset(self, batch_size: int, rng: np.random.Generator | None = None) -> tf.data.Dataset:
        """Serve `({"features": maps}, labels, weights)` batches, which `rng` shuffles anew."""
        labels, weights = np.stack(self._labels), np.array(self._weights, "float32")
        layers = range(self.store.columns)

        def shuffled(count: int) -> Array:
            return rng.permutation(count) if rng else np.arange(count)

        def generate() -> Iterator[Any]:
            batches = self.store.batches(shuffled(len(labels)), batch_size)
            for number in shuffled(len(batches)):
                rows = batches[number]
                features = tuple(self.store.stack(rows, layer) for layer in layers)
                yield {"features": features}, labels[rows], weights[rows]

        signature = (
            {"features": tuple(self.store.spec(layer) for layer in layers)},
            tf.TensorSpec((None, *labels.shape[1:]), labels.dtype),
            tf.TensorSpec((None,)),
        )
        count = len(self.store.batches(np.arange(len(labels)), batch_size))
        batches = tf.data.Dataset.from_generator(generate, output_signature=signature)
        return batches.apply(tf.data.experimental.assert_cardinality(count)).prefetch(2)
