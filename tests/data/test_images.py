import struct
import zlib
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, PngImagePlugin

from comp_keras.data import ImageArrays, images, read_image, read_images

GREY = np.tile(np.arange(0, 240, 10, dtype="uint8"), (16, 1))
COLOUR = np.stack([GREY, 230 - GREY, GREY // 2], axis=-1)


@pytest.mark.parametrize(
    ("name", "form", "mode", "tolerance"),
    [
        ("a b.PNG", "PNG", "RGBA", 0),
        ("ünï.png", "PNG", "P", 0),
        ("wrong.jpg", "PNG", "RGB", 0),
        ("a.JPEG", "JPEG", "CMYK", 6),
        ("a.webp", "WEBP", "RGB", 0),
        ("a.tif", "TIFF", "RGB", 0),
        ("a.bmp", "BMP", "RGB", 0),
        ("a.gif", "GIF", "P", 0),
        ("no_extension", "PNG", "RGB", 0),
    ],
)
def test_colour_formats(tmp_path, name, form, mode, tolerance):
    image = Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)
    image.save(tmp_path / name, form, quality=98, lossless=True) if form != "TIFF" else image.save(
        tmp_path / name
    )
    (found,) = read_images(tmp_path)
    assert_allclose(found.astype(int), COLOUR, atol=tolerance)


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
@pytest.mark.parametrize("pixels", [GREY, GREY.astype("uint16") * 257])
def test_grey_of_8_and_16_bits(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    assert_array_equal(read_image(tmp_path / name), np.stack([GREY] * 3, axis=-1))


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOUR)).save(tmp_path / "a.jpg", exif=exif, quality=98, subsampling=0)
    assert_allclose(read_image(tmp_path / "a.jpg").astype(int), COLOUR, atol=6)


def test_only_images_with_transparent_parts_are_cut_outs(tmp_path):
    for name, alpha in (("a.png", GREY), ("b.png", np.full_like(GREY, 255))):
        Image.fromarray(np.dstack([COLOUR, alpha])).save(tmp_path / name)
    assert [image.shape[-1] for image in read_images(tmp_path)] == [4, 3]


def test_too_many_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 100)
    Image.fromarray(COLOUR).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match=r"a\.png has over 100 pixels\. Scale it down"):
        read_image(tmp_path / "a.png")


def test_the_pixel_limit_is_checked_before_decoding(tmp_path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 14_000, 12_500, 8, 2, 0, 0, 0)
    file = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header))
    (tmp_path / "a.png").write_bytes(file + b"\0\0\0\0IDAT")
    with pytest.raises(ValueError, match="over 170,000,000 pixels"), pytest.warns(RuntimeWarning):
        read_image(tmp_path / "a.png")


def test_a_chunk_longer_than_the_memory(tmp_path, monkeypatch):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load_end", mock.Mock(side_effect=MemoryError))
    with pytest.raises(ValueError, match=r"a\.png is not a readable image \(it is damaged"):
        read_image(tmp_path / "a.png")


@pytest.mark.filterwarnings("ignore:Some images have no value above")
@pytest.mark.parametrize(
    ("white", "dtype"), [(1, "float32"), (255, "int32"), (4095, "uint16"), (65535, "uint16")]
)
def test_deep_grey_keeps_its_contrast(white, dtype, tmp_path):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    values = (ramp * white).astype(dtype)
    Image.fromarray(values).save(tmp_path / "a.tif")
    for pixels in (
        read_image(tmp_path / "a.tif"),
        ImageArrays([values], [0], "a").read(0),
    ):
        assert_allclose(pixels[..., 1], 255 * ramp, atol=1.01)
