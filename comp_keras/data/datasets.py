"""Streams of batches: a `tf.data.Dataset`, a `keras.utils.PyDataset` or an iterator.

This module reads all three alike, and finds out their class names and how they resize images.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from comp_keras.core.aliases import Array, PathLike, Tensor
from comp_keras.core.class_names import listed_names
from comp_keras.data.resizing import ANTIALIASED, BILINEAR, NEAREST

# These transformations of a `tf.data.Dataset` cannot change what a label means. `map` can.
_KEEPS_LABELS = re.compile(
    "_?(AssertCardinality|(Padded|Parallel)?Batch|Cache|Concatenate|Filter|IgnoreErrors|Options"
    "|Prefetch|Rebatch|Repeat|Shard|Shuffle|Skip|Take|Unbatch)"
)


class StreamClasses(NamedTuple):
    """The class names of a stream, in the order of its labels."""

    names: list[str]
    is_certain: (
        bool  # False if a `map` or the like has come since, and may have changed the labels.
    )


def is_stream(x: Any) -> bool:
    """Return whether data comes in batches of its own, unlike arrays and files."""
    return isinstance(x, tf.data.Dataset | keras.utils.PyDataset | Iterator)


def is_used_up_by_reading(x: Any) -> bool:
    """Recognise a generator. Keras's `flow_from_directory` is an iterator too, but can restart."""
    return isinstance(x, Iterator) and not isinstance(x, keras.utils.PyDataset)


def count_batches(x: Any) -> float | None:
    """Return a stream's length: a number, infinity, or None if it cannot be known."""
    if isinstance(x, tf.data.Dataset):
        count = int(x.cardinality())
        if count == tf.data.UNKNOWN_CARDINALITY:
            return None
        return np.inf if count == tf.data.INFINITE_CARDINALITY else count
    if isinstance(x, keras.utils.PyDataset):
        return np.inf if x.num_batches is None else x.num_batches
    return None


def iterate(stream: Any) -> Iterator[Any]:
    """Go once through a stream's batches."""
    if not isinstance(stream, keras.utils.PyDataset):
        return iter(stream)
    numbers = itertools.count() if stream.num_batches is None else range(stream.num_batches)
    return (stream[number] for number in numbers)


def mapped(stream: Any, change: Callable[[Any], Any]) -> Any:
    """Return a stream of the same kind, whose batches have been through a function."""
    if isinstance(stream, tf.data.Dataset):
        is_tuple = isinstance(stream.element_spec, tuple)
        unconverted = tf.autograph.experimental.do_not_convert
        return stream.map(unconverted(lambda *parts: change(parts if is_tuple else parts[0])))
    if isinstance(stream, keras.utils.PyDataset):
        return _MappedPyDataset(stream, change)
    return (change(batch) for batch in stream)


class _MappedPyDataset(keras.utils.PyDataset):
    def __init__(self, source: keras.utils.PyDataset, change: Callable[[Any], Any]) -> None:
        super().__init__(source.workers, source.use_multiprocessing, source.max_queue_size)
        self._source, self._change, self.resizing = source, change, resizing_of(source)

    @property
    def num_batches(self) -> int | None:
        return self._source.num_batches

    def __getitem__(self, number: int) -> Any:
        return self._change(self._source[number])

    def on_epoch_begin(self) -> None:
        self._source.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._source.on_epoch_end()


def renumbered(stream: Any, numbers: Array, num_classes: int) -> Any:
    """Give each class of a stream its entry of `numbers`, in labels of any form."""
    table = np.append(numbers, -1)  # The padding label -1 stays -1.

    def converted(labels: Tensor, are_rows: bool) -> Tensor:
        def convert(values: Array) -> Array:
            if not are_rows:
                return table[values.astype(int)].astype(values.dtype)
            rows = np.zeros((len(values), num_classes), values.dtype)
            rows[:, numbers] = values
            return rows

        if not tf.is_symbolic_tensor(labels):
            return convert(np.asarray(labels))
        shape = (labels.shape[0], num_classes) if are_rows else labels.shape
        return tf.ensure_shape(tf.numpy_function(convert, [labels], labels.dtype), shape)

    def renumber(batch: Any) -> Any:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        if y is None:
            return batch
        if isinstance(x, dict) and "object_labels" in x:
            x = {**x, "object_labels": converted(x["object_labels"], are_rows=False)}
        shape = y.shape if hasattr(y, "shape") else np.shape(y)
        y = converted(y, are_rows=len(shape) == 2 and shape[1] == len(numbers))
        return keras.utils.pack_x_y_sample_weight(x, y, weights)

    return mapped(stream, renumber)


def described(
    dataset: tf.data.Dataset,
    class_names: Sequence[str] | None,
    resizing: str | None = None,
    files: Sequence[PathLike] = (),
) -> tf.data.Dataset:
    """Set a dataset's `class_names` and `file_paths`, as Keras's readers do, and its resizing."""
    if class_names is not None:
        dataset.class_names = list(class_names)
    if resizing is not None:
        dataset.resizing = resizing
    if files:
        dataset.file_paths = tuple(map(str, files))
    return dataset


def classes_of(stream: Any) -> StreamClasses | None:
    """Return the class names of a stream, or of the datasets that it was made from."""
    found = [
        StreamClasses(listed_names(names), is_certain)
        for names, is_certain in _lookup(stream, ("class_names", "class_indices"))
    ]
    for other in (other for other in found if other.names != found[0].names):
        raise ValueError(
            f"The dataset joins others whose `class_names` differ: {found[0].names} and "
            f"{other.names}. Read all with the same `class_names`, or set the final dataset's "
            "`class_names` to what its labels mean."
        )
    return StreamClasses(found[0].names, all(x.is_certain for x in found)) if found else None


def resizing_of(stream: Any) -> str | None:
    """Return how a stream resizes its images, or None if it does not say."""
    for resizing, _ in _lookup(stream, ("resizing",)):
        if isinstance(resizing, str):
            return resizing
    if isinstance(interpolation := getattr(stream, "interpolation", None), str):
        # Keras's iterators resize with Pillow, whose every filter but "nearest" antialiases.
        return NEAREST if interpolation == "nearest" else ANTIALIASED
    is_from_keras = any(_lookup(stream, ("file_paths",)))  # `image_dataset_from_directory` has it.
    return BILINEAR if is_from_keras else None


def files_in(stream: Any) -> list[PathLike]:
    """List the image files that a stream says it reads."""
    return [path for paths, _ in _lookup(stream, ("file_paths", "filepaths")) for path in paths]


def _lookup(stream: Any, names: Sequence[str]) -> Iterator[tuple[Any, bool]]:
    """Yield an attribute of a stream or of its sources, and whether their labels are its own."""
    waiting = [(stream, True)]
    while waiting:
        source, keeps_labels = waiting.pop()
        values = [value for name in names if (value := getattr(source, name, None)) is not None]
        if values and len(values[0]):
            yield values[0], keeps_labels
        elif isinstance(source, tf.data.Dataset):
            # Every transformation drops the attributes, and only `_inputs` leads back to them.
            keeps_labels = keeps_labels and bool(_KEEPS_LABELS.match(type(source).__name__))
            waiting += [(inner, keeps_labels) for inner in source._inputs()]
