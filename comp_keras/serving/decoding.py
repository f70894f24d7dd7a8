"""Reading the header of a file inside a graph.

Reading a file's rotation inside a graph, as Pillow does: from EXIF, or else from XMP.

Decoding image files inside an exported graph: to the pixels of `read_image`, or not at all.
"""

from typing import Any

import tensorflow as tf

from comp_keras.core.aliases import Tensor
from comp_keras.data.images import INK_DISTANCE, MAX_PIXELS, WHITES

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


def decode_image(file: Tensor) -> tuple[Tensor, Tensor]:
    """Return upright RGB uint8 and True, or one black pixel and False.

    A graph cannot catch an error, but a dataset can drop the element that raised one.
    """
    decoded = tf.data.Dataset.from_tensors(file).map(lambda one: (_decode(one), True))
    declined = tf.data.Dataset.from_tensors((tf.zeros((1, 1, 3), "uint8"), False))
    return decoded.ignore_errors().concatenate(declined).take(1).get_single_element()


def _decode(file: Tensor) -> Tensor:
    data = FileBytes(file)
    readers = {b"\xff\xd8": _jpeg, b"\x89P": _png, b"GI": _gif, b"BM": _bmp, b"RI": _webp}
    known = tf.equal(tf.strings.substr(file, 0, 2), list(readers))
    file = _only_if(tf.reduce_any(known), file)
    branches = [lambda read=read: read(file, data) for read in readers.values()]
    pixels = tf.switch_case(tf.argmax(known, output_type="int32"), branches)
    return tf.ensure_shape(pixels, (None, None, 3))


def _jpeg(file: Tensor, data: FileBytes) -> Tensor:
    height, width, _ = tf.unstack(tf.image.extract_jpeg_shape(file, "int64"))
    file = _only_if(height * width <= MAX_PIXELS, file)
    # TensorFlow's default method is faster, and differs from Pillow's.
    pixels = tf.io.decode_jpeg(file, channels=3, dct_method="INTEGER_ACCURATE")
    return _upright(pixels, jpeg_orientation(file))


def _png(file: Tensor, data: FileBytes) -> Tensor:
    width, height = (data.number(place, 4) for place in (16, 20))
    file = _only_if(width * height <= MAX_PIXELS, file)
    depth, kind = data.at(24), data.at(25)

    def deep_grey() -> Tensor:
        values = tf.cast(tf.io.decode_png(file, channels=1, dtype="uint16"), "int32")
        white = tf.reduce_min(tf.boolean_mask(WHITES, tf.reduce_max(values) <= WHITES))
        return tf.tile(tf.cast(values // ((white + 1) // 256), "uint8"), (1, 1, 3))

    def colour() -> Tensor:
        return tf.cond(
            (kind >= 4) | (data.find(b"tRNS") > 0),
            lambda: _without_alpha(tf.io.decode_png(file, channels=4)),
            lambda: tf.io.decode_png(file, channels=3),
        )

    pixels = tf.cond((depth == 16) & (kind == 0), deep_grey, colour)
    return _upright(pixels, png_orientation(file))


def _gif(file: Tensor, data: FileBytes) -> Tensor:
    width, height = (data.number(place, 2, little_endian=True) for place in (6, 8))
    control = data.find(b"\x21\xf9\x04")  # TensorFlow paints a transparent colour black.
    opaque = (control == 0) | (data.at(control) % 2 == 0)
    # The first frame must fill the screen: it starts at 0, 0 and repeats the screen's size.
    frame = after(file, b",\0\0\0\0")
    fills = tf.strings.substr(frame, 0, 4) == tf.strings.substr(file + "\0" * 10, 6, 4)
    return _any_image(_only_if(opaque & fills & (width * height <= MAX_PIXELS), file))


def _bmp(file: Tensor, data: FileBytes) -> Tensor:
    header, width, height, packing = (
        data.number(p, 4, little_endian=True) for p in (14, 18, 22, 30)
    )
    height, bits = tf.minimum(height, 2**32 - height), data.at(28)  # It may be negative.
    plain = (packing == 0) & tf.reduce_any(tf.equal(bits, [8, 24, 32]))
    file = _only_if((header >= 40) & plain & (width * height <= MAX_PIXELS), file)

    def from_palette() -> Tensor:
        entries, count = tf.range(256, dtype="int64")[:, None], data.number(46, 4, True)
        palette = data.at(14 + header + 4 * entries + [2, 1, 0])
        palette *= tf.cast((entries < count) | (count == 0), "int64")
        numbers = tf.cast(tf.io.decode_bmp(file, channels=0)[..., 0], "int32")
        return tf.gather(tf.cast(palette, "uint8"), numbers)

    return tf.cond(bits == 8, from_palette, lambda: _any_image(file))


def _webp(file: Tensor, data: FileBytes) -> Tensor:
    """Take a still image without alpha, EXIF or XMP. None has a side over 16,384."""
    kind, flags, packed = data.at(15), data.at(20), data.number(21, 4, little_endian=True)
    lossy, extended = (
        data.number(first, count, little_endian=True)
        % limit
        * (data.number(first + count, count, little_endian=True) % limit)
        for first, count, limit in ((26, 2, 2**14), (24, 3, 2**24))
    )
    lossless = (packed % 2**14) * (packed // 2**14 % 2**14)
    fits = (kind == ord(" ")) & (lossy <= MAX_PIXELS)
    fits |= (kind == ord("L")) & (lossless <= MAX_PIXELS) & (packed // 2**28 % 2 == 0)
    fits |= (
        (kind == ord("X")) & (extended <= MAX_PIXELS) & (tf.bitwise.bitwise_and(flags, 0x1E) == 0)
    )
    return _any_image(_only_if(fits, file))


def _any_image(file: Tensor) -> Tensor:
    return tf.io.decode_image(file, channels=3, expand_animations=False)


def _only_if(condition: Tensor, file: Tensor) -> Tensor:
    """Return the file, or else nothing, at which every decoder fails."""
    return tf.where(condition, file, "")


def _upright(pixels: Tensor, turn: Tensor) -> Tensor:
    """As `turn_upright`."""
    pixels = tf.cond(turn > 4, lambda: tf.transpose(pixels, (1, 0, 2)), lambda: pixels)
    mirrored = tf.reduce_any(tf.equal(turn, [[3, 4, 7, 8], [2, 3, 6, 7]]), axis=1)
    return tf.reverse(pixels, tf.where(mirrored)[:, 0])


def _without_alpha(rgba: Tensor) -> Tensor:
    """As `without_alpha`. Where no pixel is transparent, or all are, a mean is NaN."""
    rgb, shows = tf.cast(rgba[..., :3], "float32"), rgba[..., 3] >= 128
    ground = tf.reduce_mean(tf.cast(tf.boolean_mask(rgb, ~shows), "float64"), axis=0)
    gaps = tf.abs(tf.boolean_mask(rgb, shows) - tf.cast(ground, "float32"))
    alike = tf.cast(tf.reduce_all(gaps < INK_DISTANCE, axis=1), "float64")

    def on_paper() -> Tensor:
        alpha, paper = (
            tf.cast(rgba[..., 3:], "float32") / 255,
            tf.where(tf.reduce_mean(ground) < 128, 255.0, 0.0),
        )
        return tf.cast(tf.round(alpha * rgb + (1 - alpha) * paper), "uint8")

    return tf.cond(tf.reduce_mean(alike) > 0.5, on_paper, lambda: rgba[..., :3])
