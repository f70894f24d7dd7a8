"""The baseline that users would try first: logistic regression on pooled, frozen features."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from comp_keras.core.aliases import Array

PENALTIES = (0.3, 0.1, 0.03, 0.01, 0.003, 0.001)  # On the squared weights, against the mean loss.
_WEAKER_PENALTIES = (0.003, 0.001, 3e-4, 1e-4, 3e-5, 1e-5)

Columns = tuple[int, ...]
Choice = tuple[Columns, float]  # A probe's columns and its penalty.


class Pooled(NamedTuple):
    """N labelled images."""

    means: list[Array]  # (N, D) rows of each sort, such as `pool` returns.
    labels: Array
    held_out: Array  # (N,) booleans

    def where(self, rows: Array) -> "Pooled":
        return Pooled([x[rows] for x in self.means], self.labels[rows], self.held_out[rows])


def join(parts: Sequence[Pooled]) -> Pooled:
    means = [np.concatenate(column) for column in zip(*(p.means for p in parts), strict=True)]
    return Pooled(means, *(np.concatenate([p[field] for p in parts]) for field in (1, 2)))


def pool(features: Sequence[Array]) -> list[Array]:
    """Return each output's (B, D) mean of raw vectors, and then each one's of unit vectors."""
    units = [x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12) for x in features]
    return [maps.mean(axis=(1, 2)) for maps in (*features, *units)]


class LinearProbe:
    """A probe on some of the means, each of which is centred and scaled as a whole."""

    def __init__(self, data: Pooled, columns: Sequence[int], penalty: float) -> None:
        self.columns, self.penalty = columns, penalty
        self.centers = [data.means[column].mean(axis=0) for column in columns]
        self.spreads = [np.sqrt(data.means[column].var(axis=0).mean()) for column in columns]
        self.regression = LogisticRegression(C=1 / (2 * penalty * len(data.labels)), max_iter=500)
        self.regression.fit(self._inputs(data.means), data.labels)

    def __call__(self, means: Sequence[Array]) -> Array:
        return self.regression.predict_proba(self._inputs(means))

    def _inputs(self, means: Sequence[Array]) -> Array:
        parts = zip(self.columns, self.centers, self.spreads, strict=True)
        return np.hstack([(means[column] - center) / spread for column, center, spread in parts])


def best_choice(
    merit: Callable[[Choice], Any],
    options: Sequence[Columns],
    penalties: Sequence[float] = PENALTIES,
) -> tuple[Choice, Any]:
    """Return the columns and penalty with the highest merit, and that merit.

    While the weakest penalty so far wins, a still weaker one is tried.
    """
    found = {(columns, p): merit((columns, p)) for columns in options for p in penalties}
    weakest = min(penalties)
    for penalty in _WEAKER_PENALTIES:
        if penalty < weakest and max(found, key=found.__getitem__)[1] == weakest:
            found |= {(columns, penalty): merit((columns, penalty)) for columns in options}
            weakest = penalty
    return max(found.items(), key=lambda item: item[1])


def tuned_probe(data: Pooled, validation: Pooled) -> LinearProbe:
    """Fit all the data, with the choices under which a trial without the held-out part does best.

    The choices are the penalty, raw or unit vectors, and the outputs: either of the first two,
    both, or all. The cross-entropy decides between choices that are equally accurate.
    """
    trial = data.where(~data.held_out)

    def merit(choice: Choice) -> tuple[float, float]:
        probabilities, labels = LinearProbe(trial, *choice)(validation.means), validation.labels
        own = probabilities[np.arange(len(labels)), labels]
        return np.mean(probabilities.argmax(1) == labels), np.log(own + 1e-12).mean()

    count = len(data.means) // 2
    outputs = dict.fromkeys([(0,), (1,), (0, 1), tuple(range(count))])
    options = [tuple(first + n for n in own) for first in (0, count) for own in outputs]
    choice, _ = best_choice(merit, options)
    return LinearProbe(data, *choice)
