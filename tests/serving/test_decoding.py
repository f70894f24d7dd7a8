"""An export decodes a file to the pixels of `read_image`, or declines it."""

import io
import itertools

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal
from PIL import Image

import comp_keras as ck
from comp_keras.core.tensors import traced
from comp_keras.serving import decoding
from tests.image_writers import DECODES_WEBP, image_files


def new_decoder():
    return traced(decoding.decode_image, input_signature=[tf.TensorSpec((), tf.string)])


@pytest.fixture(scope="module")
def decode():
    return new_decoder()


def encoded(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def noise(height, width):
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="uint8")
    )


@pytest.mark.filterwarnings("ignore:Some images have no value above")
@pytest.mark.parametrize("seed", range(3))
def test_a_file_gets_the_pixels_of_read_image_or_is_declined(decode, seed, tmp_path):
    for name, (image, format, options, is_supported) in image_files(seed).items():
        file = encoded(image, format, **options)
        pixels, decoded = decode(file)
        assert bool(decoded) == is_supported, name
        if is_supported:
            (tmp_path / "a").write_bytes(file)
            assert_array_equal(pixels, ck.data.read_image(tmp_path / "a"), name)
            assert np.ptp(pixels) > 0
        assert not decode(file[:30])[1], name
    assert not decode(b"")[1]


def test_a_jpeg_is_turned_as_read_image_turns_it(decode, tmp_path):
    for orientation, endian in itertools.product(range(10), "<>"):
        exif, path = Image.Exif(), tmp_path / "a.jpg"
        exif.endian, exif[0x010F], exif[0x0112] = endian, "maker", orientation
        path.write_bytes(encoded(noise(16, 24), "JPEG", exif=exif))
        pixels, _ = decode(path.read_bytes())
        assert_array_equal(pixels, ck.data.read_image(path), f"{orientation} {endian}")


def test_every_format_is_declined_over_the_pixel_limit(monkeypatch):
    """The limit is lowered, so that the files on both sides of it can be whole and small."""
    assert decoding.MAX_PIXELS == 170_000_000
    monkeypatch.setattr(decoding, "MAX_PIXELS", 16 * 24)
    decode = new_decoder()
    kinds = [(format, {}) for format in ("JPEG", "PNG", "GIF", "BMP")]
    if DECODES_WEBP:  # These options give its three kinds of header.
        kinds += [("WEBP", {}), ("WEBP", {"lossless": True}), ("WEBP", {"icc_profile": b"any"})]
    for format, options in kinds:
        assert decode(encoded(noise(16, 24), format, **options))[1], (format, options)
        assert not decode(encoded(noise(18, 26), format, **options))[1], (format, options)
