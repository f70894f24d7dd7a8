"""What training under `tf.distribute` needs beyond Keras's own `fit`."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from comp_keras.core.aliases import Shape, Tensor

_LOG_WRITERS = (keras.callbacks.CSVLogger, keras.callbacks.TensorBoard)


def replica_count() -> int:
    """Return how many replicas run this code: 1, unless it is inside a distributed step."""
    context = tf.distribute.get_replica_context()
    return context.num_replicas_in_sync if context else 1


def replica_loss(mean: Tensor, rows: Tensor) -> Tensor:
    """Turn the mean loss of this replica's rows into what Keras's steps expect.

    Keras logs the result times the number of replicas, and adds up the replicas' gradients. So the
    value is the mean divided by that number, while the gradient is weighted by this replica's
    fraction of the rows. An uneven batch then trains as it would on one device.
    """
    if replica_count() == 1:
        return mean
    rows = ops.cast(rows, "float32")
    fraction = rows / _sum_over_replicas(rows)
    return fraction * mean + ops.stop_gradient((1 / replica_count() - fraction) * mean)


def replica_mean(values: Tensor) -> Tensor:
    """Return the mean of this replica's values, or 0 if it has none."""
    return ops.divide_no_nan(ops.sum(values), ops.cast(ops.size(values), values.dtype))


def batch_mean(values: Tensor, axis: int | None = None) -> Tensor:
    """Return the mean of all replicas' values, or of their rows for axis 0. It has no gradient."""
    sums = ops.stack([ops.sum(values, axis), ops.sum(ops.ones_like(values), axis)])
    sums = _sum_over_replicas(ops.stop_gradient(sums))
    return ops.divide_no_nan(sums[0], sums[1])


def batch_uniform(shape: Shape, seed: keras.random.SeedGenerator) -> Tensor:
    """Draw random numbers for the whole batch, and return those of this replica's rows."""
    if replica_count() == 1:
        return keras.random.uniform(shape, seed=seed)
    (rows, *others), own = shape, tf.distribute.get_replica_context().replica_id_in_sync_group
    sizes = _sum_over_replicas(tf.one_hot(own, replica_count()) * ops.cast(rows, "float32"))
    sizes = ops.cast(sizes, "int32")
    start = ops.sum(sizes[:own])
    return keras.random.uniform((ops.sum(sizes), *others), seed=seed)[start : start + rows]


def next_rows(rows: Tensor) -> Tensor:
    """Roll the whole batch by one, across the replicas: each row is replaced by the next."""
    first = rows[:1]
    if replica_count() > 1:  # Keras fills the replicas in order, so only the last ones are empty.
        context = tf.distribute.get_replica_context()
        firsts = context.all_gather(first, axis=0)
        first = firsts[(context.replica_id_in_sync_group + 1) % tf.shape(firsts)[0]][None]
    return ops.concatenate([rows, first])[1:]


def call_on_some_rows(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Call a function on a batch. A replica with no rows borrows one, and discards its result.

    An empty batch would make BatchNormalization's statistics NaN, and breaks oneDNN's kernels.
    """
    if replica_count() == 1:
        return function(inputs)
    empty = ops.cast(ops.shape(keras.tree.flatten(inputs)[0])[0] == 0, "int32")

    def borrow(rows: Tensor) -> Tensor:
        first = ops.cast(rows[:1], "float32")
        firsts = tf.distribute.get_replica_context().all_gather(first, axis=0)
        return ops.concatenate([rows, ops.cast(firsts[:empty], rows.dtype)])

    outputs = function(keras.tree.map_structure(borrow, inputs))
    return keras.tree.map_structure(lambda rows: rows[: (1 - empty) * tf.shape(rows)[0]], outputs)


def check_same_strategy(model: keras.Model) -> None:
    """Refuse weights that were not made under the strategy that is in force now."""
    created_here = tf.distribute.get_strategy().extended.variable_created_in_scope
    if not all(created_here(weight.value) for weight in model.weights):
        raise ValueError(
            f"Model {model.name!r} and its wrapper must be made under one `tf.distribute` "
            "strategy. Build or load it, and wrap it, in the same `with strategy.scope():`."
        )


def on_one_device(work: Callable[[], Any]) -> Any:
    """Run a function outside any strategy's scope. A scope holds for its own thread only."""
    if not tf.distribute.has_strategy():
        return work()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def without_all_reduce(step: Callable[..., Any], *args: Any) -> Any:
    """Call a function that applies gradients, and keep Keras from summing them over one replica.

    That sum has a custom gradient, and TensorFlow never frees a graph that holds one, nor its
    weights. Under a strategy the sum is needed, so this is then a plain call.
    """
    context = tf.distribute.get_replica_context()
    if tf.distribute.has_strategy() or context is None:
        return step(*args)
    return context.merge_call(lambda _: step(*args))


def has_workers(strategy: Any) -> bool:
    multi_worker = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    return multi_worker and bool(strategy.cluster_resolver.cluster_spec().jobs)


def is_chief(strategy: Any) -> bool:
    if not has_workers(strategy):
        return True
    resolver = strategy.cluster_resolver
    leader = "chief" if "chief" in resolver.cluster_spec().jobs else "worker"
    return (resolver.task_type, resolver.task_id) == (leader, 0)


def copy_from_chief(strategy: Any, weights: Sequence[keras.Variable]) -> None:
    """Give every worker the chief's values."""
    for weight in weights if has_workers(strategy) else ():
        weight.assign(_chiefs_value(strategy, weight.numpy()))


def has_backup(strategy: Any, callbacks: Sequence[Any]) -> bool:
    """Return whether a callback is about to load the weights of an interrupted run."""
    backups = (c for c in callbacks if isinstance(c, keras.callbacks.BackupAndRestore))
    return any(_finds_backup(strategy, backup) for backup in backups)


def _finds_backup(strategy: Any, backup: keras.callbacks.BackupAndRestore) -> bool:
    found = any(Path(backup.backup_dir).glob("*.weights.h5"))
    if has_workers(strategy) and found != bool(_chiefs_value(strategy, float(found))):
        raise ValueError(
            f"This worker and the chief see different backups in {backup.backup_dir}. Put that "
            "folder on a file system that all workers share."
        )
    return found


@contextlib.contextmanager
def path_for_worker(strategy: Any, path: Any) -> Iterator[Any]:
    """Yield the given path on the chief, and a temporary one on the other workers.

    All workers must save, because reading a metric's value needs each of them to take part.
    """
    if is_chief(strategy):
        yield path
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, Path(path).name)


@contextlib.contextmanager
def callbacks_for_worker(strategy: Any, callbacks: list[Any]) -> Iterator[list[Any]]:
    """Let only the chief write logs and backups. The others restore from a copy of its backup."""
    with tempfile.TemporaryDirectory() as folder:
        own = []
        for callback in callbacks:
            if isinstance(callback, keras.callbacks.BackupAndRestore):
                callback = _backup_for_worker(strategy, callback, Path(folder))
            if is_chief(strategy) or not isinstance(callback, _LOG_WRITERS):
                own.append(callback)
        yield own


def _sum_over_replicas(values: Tensor) -> Tensor:
    if replica_count() == 1:
        return values
    return tf.distribute.get_replica_context().all_reduce("SUM", values)


def _chiefs_value(strategy: Any, value: Any) -> Any:
    with strategy.scope():
        return tf.Variable(value).numpy()  # A new variable starts from the chief's value.


def _backup_for_worker(strategy: Any, backup: Any, spare: Path) -> Any:
    found = _finds_backup(strategy, backup)
    if is_chief(strategy):
        return backup
    if found:
        shutil.copytree(backup.backup_dir, spare, dirs_exist_ok=True)
    return type(backup)(spare, backup.save_freq, backup.double_checkpoint, delete_checkpoint=False)


def patched_strategy(strategy: Any) -> Any:
    """Return the strategy that Keras is to see. With one replica it needs no patch."""
    return PatchedStrategy(strategy) if strategy.num_replicas_in_sync > 1 else strategy


class PatchedStrategy:
    """Passes everything on to a strategy, except two reductions at which Keras 3's `fit` fails.

    See https://github.com/keras-team/keras/issues/20585.

    - Only to learn its shapes, `fit` averages the first batch over the replicas. That fails for
      several workers, for parts of uneven size and for booleans.
    - With several workers, it averages each logged number along an axis that a scalar lacks.

    `tests/distribution/test_strategies.py` reports when a stock model trains without this class.
    Then delete it, and `Wrapper.distribute_strategy` with it.
    """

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
