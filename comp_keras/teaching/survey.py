"""The one pass over the training data with which `fit` starts, and what is learned from it.

It gives the backgrounds' features for the discount, and the head's inputs for fitting the head. If
those inputs never change, the epochs then run on them and not on the images.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from comp_keras.backbones.graph import Graph, Slot, Step, infer
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.labels import label_columns
from comp_keras.core.progress import loop_bar
from comp_keras.core.sequences import batched
from comp_keras.core.tensors import traced
from comp_keras.data.datasets import count_batches, is_stream, is_used_up_by_reading, iterate
from comp_keras.models.fit_data import LabelledData
from comp_keras.teaching import backgrounds, head
from comp_keras.teaching.backgrounds import BackgroundClassifier
from comp_keras.teaching.passes import NO_LABELS

_MOST_BUFFERED = 1000  # A generator's images must be kept for the epochs. Set by hand.


class Survey(NamedTuple):
    """What was computed for N images. `passes.encode` names the `features`."""

    features: dict[str, Array]
    y: Array
    sample_weight: Array

    @classmethod
    def of(
        cls,
        data: LabelledData,
        encode: Callable[[Any, Tensor], dict[str, Tensor]],
        limit: int | None,
        steps: int | None,
        seed: int | None,
        verbose: bool,
    ) -> "Survey":
        """Call `encode(x, y)` on the batches, but stop after `limit` images or `steps` batches."""
        rng = np.random.default_rng(np.random.randint(2**31) if seed is None else seed)
        run, rows, count = traced(encode, reduce_retracing=True), [], 0
        batches, total = _batches(data, rng)
        batches = itertools.islice(batches, steps)
        for batch in loop_bar(batches, "Reading the images", verbose, unit="batch", total=total):
            x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
            if y is None:
                raise ValueError(NO_LABELS)
            x = x if isinstance(x, dict) else {"images": keras.tree.flatten(x)[0]}
            features = run(*tf.nest.map_structure(tf.convert_to_tensor, (x, y)))
            weights = np.ones(len(y)) if weights is None else np.reshape(weights, -1)
            rows.append(tf.nest.map_structure(np.asarray, (features, y, np.float32(weights))))
            if limit is not None and (count := count + len(y)) >= limit:
                break
        if not rows:
            raise ValueError("The data has no images.")
        return cls(*tf.nest.map_structure(lambda *parts: np.concatenate(parts), *rows))

    def targets(self, outputs: int) -> Array:
        """Return the labels as (N, classes) rows that sum to 1, or to 0 for no class."""
        columns = np.asarray(label_columns(self.y, outputs))
        columns = np.hstack([1 - columns, columns]) if outputs == 1 else columns
        return columns / np.maximum(columns.sum(axis=1, keepdims=True), 1e-9)

    def background_classifier(self, outputs: int) -> BackgroundClassifier | None:
        """Fit on the images that show their own background, if they tell something of the class."""
        targets = self.targets(outputs)
        rows = (self.features["is_discounted"] > 0) & targets.any(axis=1) & (self.sample_weight > 0)
        if rows.sum() < backgrounds.FEWEST_IMAGES:
            return None
        classifier = BackgroundClassifier.fit(self.features["context"][rows], targets[rows])
        return classifier if classifier.is_useful else None

    def discounts(self, classifier: BackgroundClassifier) -> Array:
        found = backgrounds.discounts(self.features["context"], *map(np.float32, classifier.model))
        return self.features["is_discounted"][:, None] * np.asarray(found)

    def as_data(self, given: Any, classifier: BackgroundClassifier | None) -> LabelledData:
        """Return the features as data to train or validate on, batched as the `given` data was."""
        unused = ["context", "is_discounted"]
        unused += [] if classifier else ["background", "has_background"]
        encoded = {name: x for name, x in self.features.items() if name not in unused}
        encoded |= {"discounts": self.discounts(classifier)} if classifier else {}
        weights = None if given.sample_weight is None else self.sample_weight
        return dataclasses.replace(given, x={"encoded": encoded}, y=self.y, sample_weight=weights)

    def fit_head(
        self,
        graph: Graph,
        start: Slot,
        dense: Step,
        classifier: BackgroundClassifier | None,
        class_weight: dict[int, float],
        gamma: float,
    ) -> None:
        """Fit a dense head to the training loss, unless a class has too few images.

        The features are those of the slot `start`.
        """

        def inputs(name: str) -> Array:
            values = graph.run(tf.constant(self.features[name]), dense.inputs, infer, start)
            return np.asarray(values[dense.inputs[0]], "float32")

        targets = self.targets(dense.operation.units)
        classes = targets.shape[1]
        factors = np.array([class_weight.get(label, 1.0) for label in range(classes)])
        weights = self.sample_weight * factors[targets.argmax(axis=1)] * targets.any(axis=1)
        if np.count_nonzero(targets[weights > 0], axis=0).min() < head.FEWEST_PER_CLASS:
            return
        offsets, quiet = np.zeros(targets.shape), None
        if classifier is not None:
            offsets = self.discounts(classifier)
            if "background" in self.features:
                shares = weights * self.features["has_background"] / weights.sum()
                alone = inputs("background")
                alone = alone - shares @ alone / max(shares.sum(), 1e-9)
                quiet = np.sqrt(classifier.evidence_weight / classes * shares)[:, None] * alone
        columns = [inputs("unmasked"), targets, weights, offsets]
        if "masked" in self.features:
            own = np.eye(classes)[self.features["object_labels"][:, 0]]
            shown = gamma * weights * self.features["object_weights"][:, 0]
            masked, columns[2] = [inputs("masked"), own, shown, 0 * offsets], (1 - gamma) * weights
            columns = [np.concatenate(pair) for pair in zip(columns, masked, strict=True)]
        features, targets, weights, offsets = columns
        head.fit_dense(dense.operation, features, targets, weights, offsets, quiet)


def _batches(data: LabelledData, rng: np.random.Generator) -> tuple[Iterator[Any], int | None]:
    """Return the batches of an epoch and their number. A generator in `data` gets its own back."""
    if not is_stream(data.x):
        columns = keras.utils.pack_x_y_sample_weight(data.x, data.y, data.sample_weight)
        count = len(keras.tree.flatten(data.x)[0])
        order = rng.permutation(count) if data.shuffles else np.arange(count)
        spans = list(batched(order, data.batch_size or count))
        columns = keras.tree.map_structure(np.asarray, columns)
        return (keras.tree.map_structure(lambda x, r=r: x[r], columns) for r in spans), len(spans)
    length = count_batches(data.x)
    if not is_used_up_by_reading(data.x):
        total = int(length) if length is not None and np.isfinite(length) else None
        return iterate(data.x), total
    first, count = [], 0
    while count < _MOST_BUFFERED and (batch := next(data.x, None)) is not None:
        first.append(batch)
        count += len(keras.tree.flatten(batch)[0])
    data.x = (batch for batch in itertools.chain(first, data.x))
    return iter(first), len(first)
