"""Reading the arguments of a Keras `fit` call, as far as adapting and caching need them."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from comp_keras.compnet.batches import Batch, count_batches, is_stream, read_batches
from comp_keras.compnet.feature_store import CachedData
from comp_keras.compnet.recipe import OPTIMIZER_NAME
from comp_keras.core.distribution import has_backup
from comp_keras.models.fit_data import callbacks_of, check_is_data


class FitCall:
    """The `arguments` of one call, with a `validation_split` already made."""

    def __init__(self, arguments: dict[str, Any], batch_size: int) -> None:
        self.arguments = arguments = dict(arguments)
        x, validation = arguments.get("x"), arguments.get("validation_data")
        check_is_data(x)
        if isinstance(x, dict):
            raise ValueError("`x` must be images. Masks are for `teach_compositionality`.")
        self.batch_size = arguments.get("batch_size") or batch_size
        if not is_stream(x):
            arguments["batch_size"] = self.batch_size
            if arguments.get("validation_split") and validation is None:
                self._split(arguments.pop("validation_split"))

    def restores_backup(self, strategy: Any) -> bool:
        """Tell whether a callback will load an interrupted run, which makes adapting needless."""
        return any(
            isinstance(callback, keras.callbacks.BackupAndRestore)
            and has_backup(strategy, callback)
            for callback in callbacks_of(self.arguments)
        )

    def training_batches(self) -> Iterator[Batch]:
        """Go once through the training rows, or through one epoch of endless ones."""
        x, y, weights = (self.arguments.get(key) for key in ("x", "y", "sample_weight"))
        if isinstance(x, Iterator):
            raise ValueError(
                "Adapting would use up this generator before training starts. Pass a "
                "`tf.data.Dataset` or `PyDataset`, or call `adapt` with another generator first."
            )
        maybe_endless = is_stream(x) and count_batches(x) in (None, math.inf)
        steps = self.arguments.get("steps_per_epoch") if maybe_endless else None
        return read_batches(x, y, weights, steps=steps)

    def validation_batches(self) -> Iterator[Batch] | None:
        data = self.arguments.get("validation_data")
        if data is None:
            return None
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        size, steps = self._validation_batch_size(), self.arguments.get("validation_steps")
        return read_batches(x, y, weights, batch_size=size, steps=steps)

    def validate_on(self, cached: CachedData) -> None:
        """Replace the validation data with its cached features."""
        batches = cached.dataset(self._validation_batch_size())
        self.arguments.update(validation_data=batches, validation_steps=None)

    def train_on(self, cached: CachedData, rng: np.random.Generator) -> None:
        """Replace the training data with its cached features."""
        if class_weight := self.arguments.pop("class_weight", None):
            cached.weigh_classes(class_weight)
        keeps_batches = is_stream(self.arguments["x"]) and not self.arguments.get("batch_size")
        batches = cached.dataset(
            cached.largest_batch if keeps_batches else self.batch_size,
            rng if self.arguments.get("shuffle", True) else None,
        )
        for key in ("y", "sample_weight", "batch_size"):
            self.arguments.pop(key, None)
        endless = self.arguments.get("steps_per_epoch")
        self.arguments.update(x=batches.repeat() if endless else batches, shuffle=False)

    def decay_rate(self, optimizer: keras.Optimizer, factor: float) -> None:
        """Put the recipe's decay before a user's callbacks, unless the optimizer is the user's."""
        inner = getattr(optimizer, "inner_optimizer", optimizer)

        def decay(epoch: int, logs: Any) -> None:
            inner.learning_rate = inner.learning_rate * factor

        if factor != 1 and inner.name == OPTIMIZER_NAME:
            first = keras.callbacks.LambdaCallback(on_epoch_end=decay)
            self.arguments["callbacks"] = [first, *callbacks_of(self.arguments)]

    def _validation_batch_size(self) -> int:
        return self.arguments.get("validation_batch_size") or self.batch_size

    def _split(self, share: float) -> None:
        """Hold out the last rows, as Keras does."""
        count = len(self.arguments["x"])
        end = math.floor(count * (1 - share))
        if not 0 < end < count:
            raise ValueError(f"`validation_split={share}` leaves one part of {count} images empty.")
        keys = [key for key in ("x", "y", "sample_weight") if self.arguments.get(key) is not None]
        self.arguments["validation_data"] = tuple(self.arguments[key][end:] for key in keys)
        self.arguments.update({key: self.arguments[key][:end] for key in keys})
