"""A stand-in for a `tf.distribute` strategy, with which Keras 3's `fit` works.

Keras asks its strategy for two reductions that fail
(https://github.com/keras-team/keras/issues/20585):

- Only to learn its shapes, `fit` averages the first batch over the replicas. That fails for several
  workers, for parts of uneven size and for booleans.
- With several workers, it averages each logged number along an axis that a scalar lacks.

`tests/distribution/test_strategies.py` fails once a stock model trains without this file. Then
delete it, and `Wrapper.distribute_strategy` with it.
"""

from typing import Any

import tensorflow as tf


def mended(strategy: Any) -> Any:
    """Return the strategy to show Keras. With one replica nothing needs mending."""
    return MendedStrategy(strategy) if strategy.num_replicas_in_sync > 1 else strategy


class MendedStrategy:
    """Passes everything on to a strategy, but for the two reductions."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._strategy)  # Keras tells strategies apart with `isinstance`.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._strategy, name)

    def reduce(self, operation: Any, value: Any, axis: int | None = None) -> Any:
        local = self._strategy.experimental_local_results(value)[0]
        is_first_batch = tf.nest.is_nested(local)
        if is_first_batch:
            return local
        return self._strategy.reduce(operation, value, axis if local.shape.rank else None)
