"""Feature maps kept on disk, so that memory does not grow with the data.

The file is only ever appended to or cut back, so a killed run leaves whole rows and at most one
short one. HDF5 would not do: it rewrites its index in place, and a kill at that moment leaves a
file that h5py cannot open. It also takes several times as long to read one row.
"""

import contextlib
import math
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import tensorflow as tf

from comp_keras.core.aliases import Array, Shape, Size
from comp_keras.core.atomic import named_write_errors


class _Row(NamedTuple):
    """In the file, a row is its checksum and shapes as uint32, and then its maps as float16."""

    start: int
    checksum: int
    shapes: tuple[Shape, ...]

    def offset(self, column: int) -> int:
        values = sum(map(math.prod, self.shapes[:column]))
        return self.start + _header_size(len(self.shapes)) + 2 * values


class FeatureStore:
    """Numbered rows, each with one image's (h, w, D) maps.

    Args:
        extract: Maps a batch of images to one batch of maps per column.
        columns: Maps per image.
        path: A file that outlives the process. A run that adds the same images in the same order
            takes over the rows already there. Defaults to a temporary file.
        salt: A checksum of `extract`, which those rows must have been made with.
    """

    def __init__(
        self,
        extract: Callable[[Array], Sequence[Array]],
        columns: int,
        path: Path | None = None,
        salt: int = 0,
    ) -> None:
        self.columns, self._extract, self._path, self._salt = columns, extract, path, salt
        self._file = tempfile.TemporaryFile() if path is None else path.open("a+b")  # noqa: SIM115
        weakref.finalize(self, _close, self._file)
        self._count, self._lock = 0, threading.Lock()
        self._rows = self._whole_rows()

    def __len__(self) -> int:
        return self._count

    def extend(self, images: Array) -> list[int]:
        """Add the maps of (B, H, W, channels) images, and return their row numbers."""
        first, count = self._count, len(images)
        checksums = [zlib.crc32(x.tobytes(), self._salt) if self._path else 0 for x in images]
        earlier = [row.checksum for row in self._rows[first : first + count]]
        if checksums != earlier:
            maps = self._extract(images)
            with named_write_errors(self._path or tempfile.gettempdir()):
                self._write_from(first, checksums, maps)
        self._count += count
        return list(range(first, self._count))

    def shape(self, row: int, column: int) -> Shape:
        return self._rows[row].shapes[column]

    def grid(self, rows: Sequence[int], column: int) -> Size:
        """Return the largest height and the largest width among some rows' maps."""
        height, width = np.max([self.shape(row, column)[:2] for row in rows], axis=0)
        return int(height), int(width)

    def spec(self, column: int) -> tf.TensorSpec:
        """Describe a batch of one column's maps. A side that differs between rows is free."""
        shapes = np.array([self.shape(row, column) for row in range(len(self))])
        sides = [None if np.ptp(side) else int(side[0]) for side in shapes.T]
        return tf.TensorSpec((None, *sides), "float16")

    def read(self, row: int, column: int) -> Array:
        array = np.empty(self.shape(row, column), "float16")
        with self._lock:
            self._file.seek(self._rows[row].offset(column))
            self._file.readinto(array.data)
        return array

    def stack(self, rows: Sequence[int] | Array, column: int) -> Array:
        return np.stack([self.read(row, column) for row in rows])

    def batches(self, rows: Sequence[int] | Array, size: int) -> list[list[int]]:
        """Cut rows into batches of one shape each, keeping their order within a shape."""
        by_shape: dict[object, list[int]] = {}
        for row in rows:
            by_shape.setdefault(self._rows[row].shapes, []).append(int(row))
        groups = by_shape.values()
        return [
            group[start : start + size] for group in groups for start in range(0, len(group), size)
        ]

    def _write_from(self, first: int, checksums: list[int], columns: Sequence[Array]) -> None:
        """Replace the rows from `first` on with one row per image of a batch."""
        del self._rows[first:]
        with self._lock:
            self._file.seek(_end(self._rows))
            self._file.truncate()
            for checksum, *maps in zip(checksums, *columns, strict=True):
                shapes = tuple(tuple(array.shape) for array in maps)
                self._rows.append(_Row(_end(self._rows), checksum, shapes))
                self._file.write(np.append(checksum, shapes).astype("uint32").tobytes())
                self._file.writelines(array.astype("float16").tobytes() for array in maps)
            self._file.flush()

    def _whole_rows(self) -> list[_Row]:
        """Find what an earlier run wrote, but for a row that was cut short."""
        size, length = self._file.seek(0, os.SEEK_END), _header_size(self.columns)
        rows: list[_Row] = []
        while (start := _end(rows)) + length <= size:
            self._file.seek(start)
            checksum, *sides = np.frombuffer(self._file.read(length), "uint32").tolist()
            row = _Row(start, checksum, tuple(map(tuple, np.reshape(sides, (-1, 3)).tolist())))
            if _end([row]) > size:
                break
            rows.append(row)
        return rows


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # A write that failed has been reported, and fails again.
        file.close()


def _header_size(columns: int) -> int:
    return 4 * (1 + 3 * columns)


def _end(rows: list[_Row]) -> int:
    return rows[-1].offset(len(rows[-1].shapes)) if rows else 0
