"""Decoding image files inside a SavedModel, where Pillow is not available.

A file either gets the pixels that `data.images.read_image` would give, or it is declined.
TensorFlow's decoders alone would not do: they ignore the EXIF orientation, have no size limit, and
read some files differently from Pillow. So this module reads each file's header first.

It follows Pillow only as far as the released behaviour needs. Do not add more parsing here: a
client can convert any other file to an upright PNG, as `examples/serving_client.py` does.
"""

from typing import Any

import tensorflow as tf

from comp_keras.core.aliases import Tensor
from comp_keras.data.images import INK_DISTANCE, MAX_PIXELS, WHITES

# Headers are read from this many bytes. That is twice the largest EXIF segment of a JPEG.
_HEADER_BYTES = 1 << 17
# A PNG's text is read up to this length, which is Pillow's limit for one compressed text.
_MAX_TEXT_BYTES = 1 << 20

# These byte strings mark where a file's metadata starts.
_EXIF = b"Exif\0\0"
_JPEG_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_PNG_XMP = b"XML:com.adobe.xmp\0"
_PNG_EXIF_TEXT = b"Raw profile type exif\0"

# EXIF is laid out as a TIFF directory, whose entries hold a tag, a type, a count and a value.
_ENTRY_BYTES = 12
_ORIENTATION_TAG = 0x0112
_SHORT_TYPES, _LONG_TYPES = [3, 8], [4, 9]  # The types of integers with two and with four bytes.


def decode_image(file: Tensor) -> tuple[Tensor, Tensor]:
    """Return a file's upright RGB uint8 pixels and True, or else one black pixel and False.

    One bad file must not fail the other files of its request. A graph cannot catch an error, but a
    dataset can drop the element that raised one, so the file is decoded in a dataset of its own.
    """
    decoded = tf.data.Dataset.from_tensors(file).map(lambda one: (_decode(one), True))
    declined = tf.data.Dataset.from_tensors((tf.zeros((1, 1, 3), "uint8"), False))
    return decoded.ignore_errors().concatenate(declined).take(1).get_single_element()


def _decode(file: Tensor) -> Tensor:
    """Choose a reader by the file's first two bytes. The graph raises an error to decline it."""
    header = _Header(file)
    readers = {b"\xff\xd8": _jpeg, b"\x89P": _png, b"GI": _gif, b"BM": _bmp, b"RI": _webp}
    matches = tf.equal(tf.strings.substr(file, 0, 2), list(readers))
    file = _decline_unless(tf.reduce_any(matches), file)
    branches = [lambda read=read: read(file, header) for read in readers.values()]
    pixels = tf.switch_case(tf.argmax(matches, output_type="int32"), branches)
    return tf.ensure_shape(pixels, (None, None, 3))


def _decline_unless(condition: Tensor, file: Tensor) -> Tensor:
    """Replace the file by an empty one, on which every decoder fails, unless a condition holds."""
    return tf.where(condition, file, "")


class _Header:
    """The first bytes of a file, from which a graph can read numbers.

    All numbers are int64. An offset past the end reads a zero, or the last byte that was kept.
    """

    def __init__(self, file: Tensor) -> None:
        self._bytes = tf.io.decode_raw(tf.strings.substr(file + "\0", 0, _HEADER_BYTES), "uint8")

    def byte(self, offsets: Any) -> Tensor:
        offsets = tf.minimum(tf.cast(offsets, "int64"), tf.size(self._bytes, "int64") - 1)
        return tf.cast(tf.gather(self._bytes, offsets), "int64")

    def number(self, offsets: Any, length: int, little_endian: Any = False) -> Tensor:
        """Read an unsigned integer of `length` bytes at each offset."""
        digits = self.byte(tf.cast(offsets, "int64")[..., None] + tf.range(length, dtype="int64"))
        factors = tf.constant([256**power for power in range(length)], "int64")
        return tf.reduce_sum(digits * tf.where(little_endian, factors, factors[::-1]), axis=-1)

    def offset_after(self, marker: bytes) -> Tensor:
        """Return the offset just after the first occurrence of a marker, or 0 if there is none."""
        starts = tf.where(self._bytes == marker[0])
        found = tf.reduce_all(self.byte(starts + list(range(len(marker)))) == list(marker), axis=1)
        return tf.pad(tf.boolean_mask(starts[:, 0], found) + len(marker), [[0, 1]])[0]


def _after(file: Tensor, marker: bytes) -> Tensor:
    """Return what follows the first occurrence of a marker, or an empty string if there is none."""
    return tf.concat([tf.strings.split([file], marker, maxsplit=1).values[1:], [""]], axis=0)[0]


# One reader per format. Each checks the number of pixels before it decodes them.


def _jpeg(file: Tensor, header: _Header) -> Tensor:
    height, width, _ = tf.unstack(tf.image.extract_jpeg_shape(file, "int64"))
    file = _decline_unless(height * width <= MAX_PIXELS, file)
    # TensorFlow's default method is faster, but gives other pixels than Pillow.
    pixels = tf.io.decode_jpeg(file, channels=3, dct_method="INTEGER_ACCURATE")
    return _turn_upright(pixels, _jpeg_orientation(file))


def _png(file: Tensor, header: _Header) -> Tensor:
    width, height = (header.number(offset, 4) for offset in (16, 20))
    file = _decline_unless(width * height <= MAX_PIXELS, file)
    bit_depth, colour_type = header.byte(24), header.byte(25)

    def sixteen_bit_grey() -> Tensor:
        """Scale to 8 bits from the smallest usual range that holds the brightest pixel."""
        values = tf.cast(tf.io.decode_png(file, channels=1, dtype="uint16"), "int32")
        white = tf.reduce_min(tf.boolean_mask(WHITES, tf.reduce_max(values) <= WHITES))
        return tf.tile(tf.cast(values // ((white + 1) // 256), "uint8"), (1, 1, 3))

    def any_other() -> Tensor:
        has_transparency = (colour_type >= 4) | (header.offset_after(b"tRNS") > 0)
        return tf.cond(
            has_transparency,
            lambda: _without_alpha(tf.io.decode_png(file, channels=4)),
            lambda: tf.io.decode_png(file, channels=3),
        )

    pixels = tf.cond((bit_depth == 16) & (colour_type == 0), sixteen_bit_grey, any_other)
    return _turn_upright(pixels, _png_orientation(file))


def _gif(file: Tensor, header: _Header) -> Tensor:
    """Decode the first frame, if it is opaque and covers the whole image."""
    width, height = (header.number(offset, 2, little_endian=True) for offset in (6, 8))
    # The lowest bit of the control block declares a transparent colour, which TensorFlow blackens.
    control = header.offset_after(b"\x21\xf9\x04")
    opaque = (control == 0) | (header.byte(control) % 2 == 0)
    # A frame that covers the image starts at (0, 0), and repeats the size in the file's header.
    frame = _after(file, b",\0\0\0\0")
    covers = tf.strings.substr(frame, 0, 4) == tf.strings.substr(file + "\0" * 10, 6, 4)
    return _decode_as_is(_decline_unless(opaque & covers & (width * height <= MAX_PIXELS), file))


def _bmp(file: Tensor, header: _Header) -> Tensor:
    """Decode an uncompressed file with 8, 24 or 32 bits per pixel."""
    info_bytes, width, height, compression = (
        header.number(offset, 4, little_endian=True) for offset in (14, 18, 22, 30)
    )
    height = tf.minimum(height, 2**32 - height)  # It is negative if the top row comes first.
    bit_depth = header.byte(28)
    supported = (info_bytes >= 40) & (compression == 0)
    supported &= tf.reduce_any(tf.equal(bit_depth, [8, 24, 32]))
    file = _decline_unless(supported & (width * height <= MAX_PIXELS), file)

    def from_palette() -> Tensor:
        """Look up the colours, since TensorFlow returns the palette's indices as grey levels."""
        entries, used = tf.range(256, dtype="int64")[:, None], header.number(46, 4, True)
        palette = header.byte(14 + info_bytes + 4 * entries + [2, 1, 0])  # It is stored as BGR.
        palette *= tf.cast((entries < used) | (used == 0), "int64")
        indices = tf.cast(tf.io.decode_bmp(file, channels=0)[..., 0], "int32")
        return tf.gather(tf.cast(palette, "uint8"), indices)

    return tf.cond(bit_depth == 8, from_palette, lambda: _decode_as_is(file))


def _webp(file: Tensor, header: _Header) -> Tensor:
    """Decode a still image that has no alpha, EXIF or XMP.

    The three kinds of WebP, "VP8 ", "VP8L" and "VP8X", each store the size in their own way.
    """

    def area(offset: int, length: int, bits: int) -> Tensor:
        width, height = (
            header.number(start, length, little_endian=True) % 2**bits
            for start in (offset, offset + length)
        )
        return width * height

    kind = header.byte(15)
    lossy = (kind == ord(" ")) & (area(26, 2, 14) <= MAX_PIXELS)

    fields = header.number(21, 4, little_endian=True)  # 14 bits per side, then one for alpha.
    lossless = (kind == ord("L")) & ((fields % 2**14) * (fields // 2**14 % 2**14) <= MAX_PIXELS)
    lossless &= fields // 2**28 % 2 == 0

    extras = tf.bitwise.bitwise_and(header.byte(20), 0x1E)  # Alpha, EXIF, XMP and animation.
    extended = (kind == ord("X")) & (area(24, 3, 24) <= MAX_PIXELS) & (extras == 0)
    return _decode_as_is(_decline_unless(lossy | lossless | extended, file))


def _decode_as_is(file: Tensor) -> Tensor:
    return tf.io.decode_image(file, channels=3, expand_animations=False)


def _without_alpha(rgba: Tensor) -> Tensor:
    """Do in a graph what `data.images.without_alpha` does.

    If no pixel is transparent, or all are, one of the means is NaN. The comparisons with it are
    then false, so the alpha channel is simply dropped.
    """
    rgb, opaque = tf.cast(rgba[..., :3], "float32"), rgba[..., 3] >= 128
    background = tf.reduce_mean(tf.cast(tf.boolean_mask(rgb, ~opaque), "float64"), axis=0)
    distances = tf.abs(tf.boolean_mask(rgb, opaque) - tf.cast(background, "float32"))
    like_background = tf.cast(tf.reduce_all(distances < INK_DISTANCE, axis=1), "float64")

    def on_contrasting_background() -> Tensor:
        alpha = tf.cast(rgba[..., 3:], "float32") / 255
        contrasting = tf.where(tf.reduce_mean(background) < 128, 255.0, 0.0)
        return tf.cast(tf.round(alpha * rgb + (1 - alpha) * contrasting), "uint8")

    alpha_holds_picture = tf.reduce_mean(like_background) > 0.5
    return tf.cond(alpha_holds_picture, on_contrasting_background, lambda: rgba[..., :3])


# The orientation is a number from 1 to 8. Like Pillow, we take it from EXIF, or else from XMP.


def _turn_upright(pixels: Tensor, orientation: Tensor) -> Tensor:
    """Do in a graph what `data.images.turn_upright` does."""
    pixels = tf.cond(orientation > 4, lambda: tf.transpose(pixels, (1, 0, 2)), lambda: pixels)
    flipped_axes = tf.reduce_any(tf.equal(orientation, [[3, 4, 7, 8], [2, 3, 6, 7]]), axis=1)
    return tf.reverse(pixels, tf.where(flipped_axes)[:, 0])


def _jpeg_orientation(file: Tensor) -> Tensor:
    # Only the start is searched, since further pictures with their own metadata may follow.
    start = tf.strings.substr(file, 0, _HEADER_BYTES)
    return _orientation(_after(start, _EXIF), _after(start, _JPEG_XMP))


def _png_orientation(file: Tensor) -> Tensor:
    """Look in the EXIF chunk, and in text chunks, which may be compressed.

    GIMP and ImageMagick store EXIF in a text chunk, as hexadecimal digits.
    """
    exif_text = _after(file, b"tEXt" + _PNG_EXIF_TEXT)
    exif_text += _decompress_after(file, b"zTXt" + _PNG_EXIF_TEXT + b"\0")
    exif = _after(file, b"eXIf")
    exif = tf.where(exif == "", _after(_from_hexadecimal(exif_text), _EXIF), exif)
    markers = b"zTXt" + _PNG_XMP + b"\0", b"iTXt" + _PNG_XMP + b"\1\0\0\0"
    xmp = [*(_decompress_after(file, marker) for marker in markers), _after(file, _PNG_XMP)]
    return _orientation(exif, tf.strings.join(xmp))


def _orientation(exif: Tensor, xmp: Tensor) -> Tensor:
    """Return the orientation that the metadata states, or 1 (upright) if it states no valid one."""
    tiff = _Header(exif)
    little_endian = tiff.byte(0) == ord("I")
    directory = tiff.number(4, 4, little_endian)
    entries = directory + 2 + _ENTRY_BYTES * tf.range(tiff.number(directory, 2, little_endian))
    tagged = tf.boolean_mask(entries, tiff.number(entries, 2, little_endian) == _ORIENTATION_TAG)
    entry_types = tiff.number(tagged + 2, 2, little_endian)[:, None]
    from_exif = sum(
        tf.math.count_nonzero(entry_types == types, 1) * tiff.number(tagged + 8, n, little_endian)
        for types, n in ((_SHORT_TYPES, 2), (_LONG_TYPES, 4))
    )
    text = _after(xmp, b'tiff:Orientation="') + _after(xmp, b"tiff:Orientation>")
    from_xmp = _Header(text).byte(0) - ord("0")
    value = tf.concat([from_exif, [from_xmp]], axis=0)[0]
    return tf.where((value >= 1) & (value <= 8), value, tf.ones_like(value))


def _decompress_after(file: Tensor, marker: bytes) -> Tensor:
    """Decompress the zlib data that follows a marker, if there is any.

    Only `_HEADER_BYTES` of it are read, so no file can expand to more than 140 MB.
    """
    compressed = tf.strings.substr(_after(file, marker), 0, _HEADER_BYTES)
    return tf.strings.substr(tf.io.decode_compressed(compressed, "ZLIB"), 0, _MAX_TEXT_BYTES)


def _from_hexadecimal(text: Tensor) -> Tensor:
    """Return the bytes that a PNG's EXIF text spells out after its three lines of heading."""
    lines = tf.strings.split([tf.strings.substr(text, 0, _MAX_TEXT_BYTES)], "\n").values
    codes = tf.cast(tf.io.decode_raw(tf.strings.reduce_join(lines[3:]) + "0", "uint8"), "int32")
    digits = (codes % 16 + 9 * (codes // 64)) % 16  # From the ASCII codes of 0-9, a-f and A-F.
    values = 16 * digits[:-1:2] + digits[1::2]
    return tf.strings.reduce_join(tf.gather([bytes([value]) for value in range(256)], values))
