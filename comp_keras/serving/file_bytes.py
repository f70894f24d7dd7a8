"""Reading the header of a file inside a graph."""

from typing import Any

import tensorflow as tf

from comp_keras.core.aliases import Tensor

HEADER_BYTES = 1 << 17  # A JPEG's EXIF segment has at most half as many.


class FileBytes:
    """The start of a file. All numbers are int64, and a place past the end gives the last byte."""

    def __init__(self, file: Tensor) -> None:
        self._bytes = tf.io.decode_raw(tf.strings.substr(file + "\0", 0, HEADER_BYTES), "uint8")

    def at(self, places: Any) -> Tensor:
        places = tf.minimum(tf.cast(places, "int64"), tf.size(self._bytes, "int64") - 1)
        return tf.cast(tf.gather(self._bytes, places), "int64")

    def number(self, places: Any, count: int, little_endian: Any = False) -> Tensor:
        """Read an unsigned number of `count` bytes at each place."""
        digits = self.at(tf.cast(places, "int64")[..., None] + tf.range(count, dtype="int64"))
        factors = tf.constant([256**power for power in range(count)], "int64")
        return tf.reduce_sum(digits * tf.where(little_endian, factors, factors[::-1]), axis=-1)

    def find(self, mark: bytes) -> Tensor:
        """Return the place after the first occurrence of some bytes, or 0."""
        starts = tf.where(self._bytes == mark[0])
        whole = tf.reduce_all(self.at(starts + list(range(len(mark)))) == list(mark), axis=1)
        return tf.pad(tf.boolean_mask(starts[:, 0], whole) + len(mark), [[0, 1]])[0]


def after(file: Tensor, mark: bytes) -> Tensor:
    """Return what follows the first occurrence of some bytes, or nothing."""
    return tf.concat([tf.strings.split([file], mark, maxsplit=1).values[1:], [""]], axis=0)[0]
