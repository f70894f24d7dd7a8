"""Decoding image files inside an exported graph, to the pixels that `read_image` gives."""

import tensorflow as tf

from comp_keras.core.aliases import Tensor

_EXIF_MARK = list(b"Exif\0\0")
_EXIF_REACH = 1 << 17  # Bytes from the start of a JPEG. One segment has at most half as many.
_ORIENTATION_TAG, _ENTRY_BYTES = 0x0112, 12


def decode(file: Tensor) -> Tensor:
    """Decode to upright RGB uint8. TensorFlow's default for JPEG is faster, and differs."""
    pixels = tf.cond(
        tf.io.is_jpeg(file),
        lambda: _upright(
            tf.io.decode_jpeg(file, channels=3, dct_method="INTEGER_ACCURATE"), _orientation(file)
        ),
        lambda: tf.io.decode_image(file, channels=3, expand_animations=False),
    )
    return tf.ensure_shape(pixels, (None, None, 3))


def _upright(pixels: Tensor, orientation: Tensor) -> Tensor:
    """As `turn_upright`."""
    pixels = tf.cond(orientation > 4, lambda: tf.transpose(pixels, (1, 0, 2)), lambda: pixels)
    mirrored = tf.reduce_any(tf.equal(orientation, [[3, 4, 7, 8], [2, 3, 6, 7]]), axis=1)
    return tf.reverse(pixels, tf.where(mirrored)[:, 0])


def _orientation(jpeg: Tensor) -> Tensor:
    """Read the orientation from the first EXIF directory. Without one, it is 1."""
    data = tf.cast(tf.io.decode_raw(tf.strings.substr(jpeg, 0, _EXIF_REACH), "uint8"), "int32")

    def at(places: Tensor) -> Tensor:
        return tf.gather(data, tf.clip_by_value(places, 0, tf.size(data) - 1))

    segments = tf.cast(tf.where((data[:-1] == 0xFF) & (data[1:] == 0xE1)), "int32")
    is_exif = tf.reduce_all(at(segments + 4 + tf.range(6)) == _EXIF_MARK, axis=1)
    start = tf.concat([tf.boolean_mask(segments[:, 0], is_exif), [0]], axis=0)[0] + 10
    little_endian = at(start) == ord("I")

    def short(places: Tensor) -> Tensor:
        first, second = at(places), at(places + 1)
        return tf.where(little_endian, first + 256 * second, 256 * first + second)

    directory = start + short(start + tf.where(little_endian, 4, 6))
    entries = directory + 2 + _ENTRY_BYTES * tf.range(short(directory))
    values = short(tf.boolean_mask(entries, short(entries) == _ORIENTATION_TAG) + 8)
    value = tf.concat([values, [1]], axis=0)[0]
    return tf.where(tf.reduce_any(is_exif) & (value <= 8), value, 1)
