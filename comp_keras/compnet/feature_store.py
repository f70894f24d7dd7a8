"""Feature maps kept on disk, so that the backbone sees each image once and memory stays small.

The file is only ever appended to or replaced, so a killed run leaves whole rows and at most one
short one. HDF5 would not do: it rewrites its index in place, and a kill at that moment leaves a
file that h5py cannot open. It also takes several times as long to read one row.
"""

import contextlib
import hashlib
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.compnet.batches import Batch
from comp_keras.core.aliases import Array, Shape, Size, Tensor
from comp_keras.core.files import atomic_write, exclusive_lock, named_write_errors
from comp_keras.core.progress import Progress
from comp_keras.core.tensors import traced, unit_length

_SIGNATURE = b"comp_keras features "  # How our files start. No other file is ever written to.
_KEY_BYTES = 16  # The length of an image's hash.
_MOST_UNUSED = 0.25  # A file is rewritten once more than this fraction of its rows is unused.


class _Row(NamedTuple):
    """In the file, a row is its image's key, its shapes as uint32, and then its maps as float16."""

    start: int
    shapes: tuple[Shape, ...]

    def offset(self, column: int) -> int:
        values = sum(map(math.prod, self.shapes[:column]))
        return self.start + _header_size(len(self.shapes)) + 2 * values

    @property
    def end(self) -> int:
        return self.offset(len(self.shapes))


class FeatureStore:
    """Numbered rows, each with one image's (h, w, D) maps.

    Args:
        extract: Maps a batch of images to one batch of maps per column.
        columns: The number of maps per image.
        path: A file that outlives the process. A later run reuses the maps of each image that has
            the same pixels. Hold `claimed_file` around its use. Defaults to a temporary file.
        salt: A checksum of `extract`. Maps that were stored under another are not reused.
    """

    def __init__(
        self,
        extract: Callable[[Array], Sequence[Array]],
        columns: int,
        path: Path | None = None,
        salt: str = "",
    ) -> None:
        self.columns, self._extract, self._path = columns, extract, path
        self._title = _SIGNATURE + f"{columns} {salt}\n".encode()
        self._keys: list[bytes] = []  # Each row's key, which finds it in the file.
        self._lock = threading.Lock()
        self._open()
        self._earlier = set(self._rows)

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def cache_hits(self) -> int:
        """How many rows an earlier run had extracted."""
        return sum(key in self._earlier for key in self._keys)

    def extend(self, images: Array) -> list[int]:
        """Add the maps of (B, H, W, channels) images, and return their row numbers."""
        numbers = range(len(self), len(self) + len(images))
        if self._path:
            keys = list(map(image_hash, images))
        else:
            keys = [(len(self._rows) + index).to_bytes(_KEY_BYTES) for index in range(len(images))]
        new = {key: index for index, key in enumerate(keys) if key not in self._rows}
        if new:
            maps = self._extract(images[list(new.values())])
            with self._lock, named_write_errors(self._path or tempfile.gettempdir()):
                self._append(list(new), maps)
        self._keys += keys
        return list(numbers)

    def renumber(self, rows: Sequence[int]) -> None:
        """Keep only some rows, and number them from 0 in the given order."""
        self._keys = [self._keys[row] for row in rows]

    def finish(self, progress: Progress) -> None:
        """Report the cache hits of a run that has added all its images, and tidy the file."""
        if self.cache_hits:
            progress.note(f"Took the features of {self.cache_hits:,} pictures from the cache.")
        self.drop_unused()

    def drop_unused(self) -> None:
        """Remove from the file the rows that this run has not used, if those are many."""
        used = dict.fromkeys(self._keys)
        if self._path is None or len(used) >= (1 - _MOST_UNUSED) * len(self._rows):
            return
        with self._lock:
            with atomic_write(self._path) as draft, draft.open("wb") as file:
                file.write(self._title)
                for row in map(self._rows.__getitem__, used):
                    self._file.seek(row.start)
                    file.write(self._file.read(row.end - row.start))
                self._file.close()
            self._open()

    def shape(self, row: int, column: int) -> Shape:
        return self._rows[self._keys[row]].shapes[column]

    def grid(self, rows: Sequence[int], column: int) -> Size:
        """Return the largest height and the largest width among some rows' maps."""
        height, width = np.max([self.shape(row, column)[:2] for row in rows], axis=0)
        return int(height), int(width)

    def spec(self, column: int) -> tf.TensorSpec:
        """Return the shape of a batch of one column. A side that differs between rows is None."""
        shapes = np.array([self.shape(row, column) for row in range(len(self))])
        sides = [None if np.ptp(side) else int(side[0]) for side in shapes.T]
        return tf.TensorSpec((None, *sides), "float16")

    def read(self, row: int, column: int) -> Array:
        array = np.empty(self.shape(row, column), "float16")
        with self._lock:
            self._file.seek(self._rows[self._keys[row]].offset(column))
            self._file.readinto(array.data)
        return array

    def stack(self, rows: Sequence[int] | Array, column: int) -> Array:
        return np.stack([self.read(row, column) for row in rows])

    def batches(self, rows: Sequence[int] | Array, size: int) -> list[list[int]]:
        """Cut rows into batches of one shape each, keeping their order within a shape."""
        by_shape: dict[object, list[int]] = {}
        for row in rows:
            by_shape.setdefault(self._rows[self._keys[row]].shapes, []).append(int(row))
        groups = by_shape.values()
        return [
            group[start : start + size] for group in groups for start in range(0, len(group), size)
        ]

    def _append(self, keys: list[bytes], columns: Sequence[Array]) -> None:
        start = self._file.seek(0, os.SEEK_END)
        for key, *maps in zip(keys, *columns, strict=True):
            row = self._rows[key] = _Row(start, tuple(tuple(array.shape) for array in maps))
            self._file.write(key + np.array(row.shapes, "uint32").tobytes())
            self._file.writelines(array.astype("float16").tobytes() for array in maps)
            start = row.end
        self._file.flush()

    def _open(self) -> None:
        """Find the rows that an earlier run wrote with this `extract`, and cut off the rest."""
        with named_write_errors(self._path or tempfile.gettempdir()):
            file = self._path.open("a+b") if self._path else tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, _close, file)
            size, length = file.seek(0, os.SEEK_END), _header_size(self.columns)
            file.seek(0)
            start = len(self._title) if file.read(len(self._title)) == self._title else 0
            self._rows: dict[bytes, _Row] = {}
            while start and start + length <= size:
                file.seek(start)
                key, sides = file.read(_KEY_BYTES), file.read(length - _KEY_BYTES)
                shapes = np.frombuffer(sides, "uint32").reshape(-1, 3).tolist()
                if (row := _Row(start, tuple(map(tuple, shapes)))).end > size:
                    break
                self._rows[key], start = row, row.end
            file.truncate(file.seek(start))
            file.write(b"" if start else self._title)
        self._file = file


def image_hash(image: Array) -> bytes:
    digest = hashlib.sha256(repr((image.shape, image.dtype)).encode())
    digest.update(np.ascontiguousarray(image).data)
    return digest.digest()[:_KEY_BYTES]


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # A failed write was reported already, and would fail again.
        file.close()


def _header_size(columns: int) -> int:
    return _KEY_BYTES + 4 * 3 * columns


@contextlib.contextmanager
def claimed_file(path: Path | None) -> Iterator[None]:
    """Lock a user's cache file during a block. Refuse it if it holds anything but our features."""
    if path is None:
        yield
        return
    if path.exists() and not _is_ours(path):
        raise FileExistsError(
            f"{path} exists, and is not a feature cache of comp_keras. Name a new file for "
            "`cache_features`."
        )
    target = path.resolve()  # All links to one file share its lock.
    busy = f"Another run uses the feature cache {path}. Wait for it, or name another file."
    with exclusive_lock(target.with_name(f".{target.name}.comp_keras-lock"), busy):
        yield


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) in (_SIGNATURE, b"")


def unit_feature_store(
    features: Callable[[Tensor], Sequence[Tensor]],
    columns: int,
    path: Path | None = None,
    salt: str = "",
) -> FeatureStore:
    """Return a store of unit-length features, which fit float16 whatever the backbone's scale.

    `features` maps a batch of images to one batch of maps per layer. The other arguments are those
    of `FeatureStore`.
    """

    @traced(reduce_retracing=True)
    def unit_features(images: Tensor) -> list[Tensor]:
        return [unit_length(ops.cast(maps, "float32")) for maps in features(images)]

    def extract(images: Array) -> list[Array]:
        return [maps.numpy() for maps in unit_features(images)]

    return FeatureStore(extract, columns, path, salt)


class CachedData:
    """Stored features in the place of images, as data for Keras's `fit`.

    The images take the first rows of the store, and their labels and weights are kept here.
    """

    def __init__(self, store: FeatureStore) -> None:
        self.store, self.largest_batch = store, 1
        self._labels: list[Array] = []  # Class numbers or one-hot rows, as the user gave them.
        self._weights: list[float] = []

    def add(self, batch: Batch) -> Batch:
        """Store a batch, and return it with its `rows` in the store."""
        self._labels.extend(batch.labels)
        self._weights.extend(batch.row_weights())
        self.largest_batch = max(self.largest_batch, len(batch.images))
        return batch._replace(rows=self.store.extend(batch.images))

    def add_all(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            self.add(batch)

    def weigh_classes(self, class_weight: dict[int, float]) -> None:
        """Multiply each row's weight by that of its class."""
        for row, label in enumerate(self._labels):
            number = label.argmax() if label.size > 1 else label.item()
            self._weights[row] *= class_weight.get(int(number), 1)

    def dataset(
        self, batch_size: int | None, rng: np.random.Generator | None = None
    ) -> tf.data.Dataset:
        """Serve `({"features": maps}, labels, weights)` batches, which `rng` shuffles each epoch.

        Without a `batch_size`, the batches are as large as those that were added.
        """
        size = batch_size or self.largest_batch
        labels, weights = np.stack(self._labels), np.array(self._weights, "float32")
        layers = range(self.store.columns)

        def shuffled(count: int) -> Array:
            return rng.permutation(count) if rng else np.arange(count)

        def generate() -> Iterator[Any]:
            batches = self.store.batches(shuffled(len(labels)), size)
            for number in shuffled(len(batches)):
                rows = batches[number]
                features = tuple(self.store.stack(rows, layer) for layer in layers)
                yield {"features": features}, labels[rows], weights[rows]

        signature = (
            {"features": tuple(self.store.spec(layer) for layer in layers)},
            tf.TensorSpec((None, *labels.shape[1:]), labels.dtype),
            tf.TensorSpec((None,)),
        )
        count = len(self.store.batches(np.arange(len(labels)), size))
        batches = tf.data.Dataset.from_generator(generate, output_signature=signature)
        return batches.apply(tf.data.experimental.assert_cardinality(count)).prefetch(2)
