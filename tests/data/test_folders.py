import unicodedata

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from comp_keras.data import ImageFolder, images, read_image, read_images
from tests.helpers import NAMES, write_folder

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


def test_clutter_is_ignored_and_other_files_are_reported(tmp_path):
    write_folder(tmp_path, 2)
    junk = [".DS_Store", "blue/._0.png", "blue/Thumbs.db", "blue/.ipynb_checkpoints/0.png"]
    for name in (*junk, ".ipynb_checkpoints/a.png", "__MACOSX/a.png", "blue/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("junk")
    folder = ImageFolder(tmp_path)
    folder.check_images()
    assert (folder.class_names, len(folder)) == (NAMES, 6)
    assert "skipped 1 other files" in folder.summary()
    pixels, labels = next(iter(folder.dataset((8, 10))))
    assert pixels.shape == (6, 8, 10, 3)
    assert_array_equal(2 - np.mean(pixels, axis=(1, 2)).argmax(axis=1), labels)


def test_classes_are_matched_by_name(tmp_path):
    write_folder(tmp_path, 1)
    (tmp_path / "grün").rename(tmp_path / unicodedata.normalize("NFD", "grün"))
    assert_array_equal(ImageFolder(tmp_path, ["other", *NAMES[::-1]]).labels, [3, 2, 1])
    with pytest.raises(ValueError, match="blue is not one of the model's classes"):
        ImageFolder(tmp_path, NAMES[1:])


def test_broken_folders_are_named(tmp_path):
    write_folder(tmp_path, 1)
    whole = (tmp_path / "blue" / "0.png").read_bytes()
    (tmp_path / "blue" / "cut.png").write_bytes(whole[:200])
    (tmp_path / "blue" / "empty.jpg").touch()
    with pytest.raises(ValueError, match=r"(?s)cut\.png is not a readable.*empty\.jpg is not"):
        ImageFolder(tmp_path).check_images()
    with pytest.raises(ValueError, match="no class folders"):
        ImageFolder(tmp_path / "blue")
    (tmp_path / "nothing").mkdir()
    with pytest.raises(ValueError, match="nothing is empty"):
        ImageFolder(tmp_path)
