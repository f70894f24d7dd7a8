"""Stopping a training run that diverges, before it has ruined the model."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

# A run has diverged if its loss, or its largest weight, grows by these factors. Both were set by
# hand, far above what a noisy run shows. Values under 1 count as 1.
_LOSS_GROWTH, _WEIGHT_GROWTH = 1000, 100


class DivergenceGuard(keras.callbacks.Callback):
    """Keeps a copy of what training changes, from the start of each epoch.

    If the run diverges, it puts that copy back and raises an error. It must come before callbacks
    that save the model.

    Args:
        statistics: The weights that training changes without gradients.
    """

    def __init__(self, statistics: Sequence[keras.Variable]) -> None:
        super().__init__()
        self._statistics = statistics
        self._first_loss: float | None = None
        self._first_epoch: int | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        optimizer, trained = self.model.optimizer, self.model.trainable_weights
        if not optimizer.built and trained:
            with self.model.distribute_strategy.scope():
                optimizer.build(trained)
        self._epoch = epoch
        self._first_epoch = epoch if self._first_epoch is None else self._first_epoch
        self._variables = [*trained, *self._statistics, *optimizer.variables]
        self._copies = [variable.numpy() for variable in self._variables]
        self._largest = _largest(self._copies[: len(trained)])

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        loss = float(logs["loss"])
        self._first_loss = loss if self._first_loss is None else self._first_loss
        if not math.isfinite(loss) or loss > _LOSS_GROWTH * max(abs(self._first_loss), 1):
            self._stop(f"the loss became {loss:.3g}")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        largest = _largest([weight.numpy() for weight in self.model.trainable_weights])
        if not largest <= _WEIGHT_GROWTH * max(self._largest, 1):
            self._stop(f"a weight became {largest:.3g}")
        if any(np.isnan(weight.numpy()).any() for weight in self._statistics):
            self._stop("a layer's statistics became NaN")

    def on_train_end(self, logs: Any = None) -> None:
        self._copies = []

    def _stop(self, symptom: str) -> None:
        rate = float(self.model.optimizer.learning_rate)
        for variable, values in zip(self._variables, self._copies, strict=True):
            variable.assign(values)
        is_first = self._epoch == self._first_epoch
        kept = "it had before that epoch" if is_first else f"of epoch {self._epoch}"
        raise ValueError(
            f"Training diverged in epoch {self._epoch + 1}: {symptom}. The model has the weights "
            f"{kept}. Lower the learning rate, which was {rate:.3g}, and check the sample weights "
            "and the loss."
        )


def _largest(arrays: Sequence[Any]) -> float:
    """Return the largest absolute value, or NaN if there is one."""
    return float(np.max([max(a.max(), -a.min()) for a in arrays if a.size], initial=0))
