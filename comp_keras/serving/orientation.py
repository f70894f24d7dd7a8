"""Reading a file's rotation inside a graph, as Pillow does: from EXIF, or else from XMP."""

import tensorflow as tf

from comp_keras.core.aliases import Tensor
from comp_keras.serving.file_bytes import HEADER_BYTES, FileBytes, after

_EXIF, _XMP_KEY, _PROFILE_KEY = b"Exif\0\0", b"XML:com.adobe.xmp\0", b"Raw profile type exif\0"
_ORIENTATION_TAG, _ENTRY_BYTES = 0x0112, 12
_MOST_TEXT = 1 << 20  # Pillow's limit for one packed text.
_SHORT_TYPES, _LONG_TYPES = [3, 8], [4, 9]  # TIFF's integers of two and of four bytes.


def jpeg_orientation(file: Tensor) -> Tensor:
    start = tf.strings.substr(file, 0, HEADER_BYTES)  # Further pictures may follow, with their own.
    return _orientation(after(start, _EXIF), after(start, b"http://ns.adobe.com/xap/1.0/\0"))


def png_orientation(file: Tensor) -> Tensor:
    """GIMP and ImageMagick keep EXIF as hexadecimal text, and any text may be packed."""
    profile = after(file, b"tEXt" + _PROFILE_KEY) + _unpacked(file, b"zTXt" + _PROFILE_KEY + b"\0")
    exif = after(file, b"eXIf")
    exif = tf.where(exif == "", after(_from_hexadecimal(profile), _EXIF), exif)
    marks = b"zTXt" + _XMP_KEY + b"\0", b"iTXt" + _XMP_KEY + b"\1\0\0\0"
    xmp = [*(_unpacked(file, mark) for mark in marks), after(file, _XMP_KEY)]
    return _orientation(exif, tf.strings.join(xmp))


def _orientation(exif: Tensor, xmp: Tensor) -> Tensor:
    data = FileBytes(exif)
    little_endian = data.at(0) == ord("I")
    directory = data.number(4, 4, little_endian)
    entries = directory + 2 + _ENTRY_BYTES * tf.range(data.number(directory, 2, little_endian))
    tagged = tf.boolean_mask(entries, data.number(entries, 2, little_endian) == _ORIENTATION_TAG)
    kinds = data.number(tagged + 2, 2, little_endian)[:, None]
    stated = sum(
        tf.math.count_nonzero(kinds == types, 1) * data.number(tagged + 8, size, little_endian)
        for types, size in ((_SHORT_TYPES, 2), (_LONG_TYPES, 4))
    )
    text = after(xmp, b'tiff:Orientation="') + after(xmp, b"tiff:Orientation>")
    value = tf.concat([stated, [FileBytes(text).at(0) - ord("0")]], axis=0)[0]
    return tf.where((value >= 1) & (value <= 8), value, tf.ones_like(value))


def _unpacked(file: Tensor, mark: bytes) -> Tensor:
    """Inflate what follows a mark, if anything. What is read gives at most 140 MB."""
    packed = tf.strings.substr(after(file, mark), 0, HEADER_BYTES)
    return tf.strings.substr(tf.io.decode_compressed(packed, "ZLIB"), 0, _MOST_TEXT)


def _from_hexadecimal(profile: Tensor) -> Tensor:
    """Decode the lines that follow a profile's three lines of heading."""
    lines = tf.strings.split([tf.strings.substr(profile, 0, _MOST_TEXT)], "\n").values
    text = tf.cast(tf.io.decode_raw(tf.strings.reduce_join(lines[3:]) + "0", "uint8"), "int32")
    digits = (text % 16 + 9 * (text // 64)) % 16
    values = 16 * digits[:-1:2] + digits[1::2]
    return tf.strings.reduce_join(tf.gather([bytes([value]) for value in range(256)], values))
