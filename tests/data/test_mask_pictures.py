"""Masks as people keep them all give the same object."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageFilter

import comp_keras as ck
from tests.helpers import NAMES, tiny_classifier, write_folder

OBJECT = np.zeros((40, 48), bool)
OBJECT[8:28, 10:30] = True
BORDER = np.zeros_like(OBJECT)
BORDER[6:30, 8:32] = ~OBJECT[6:30, 8:32]


def grey(values, dtype="uint8"):
    return Image.fromarray(np.asarray(values).astype(dtype))


def indexed(values, colours):
    image = grey(values).convert("P")
    image.putpalette(np.ravel(colours).tolist())
    return image


def cut_out():
    image = Image.effect_noise((48, 40), 60).convert("RGB")
    image.putalpha(grey(255 * OBJECT))
    return image


COLOURS = np.random.default_rng(0).integers(0, 256, (256, 3))
KINDS = {
    "0 and 1": (lambda: grey(OBJECT), "png", None),
    "0 and 255": (lambda: grey(255 * OBJECT), "png", None),
    "one bit": (lambda: Image.fromarray(OBJECT), "png", None),
    "16 bits": (lambda: grey(65535 * OBJECT, "uint16"), "png", None),
    "floats": (lambda: grey(0.98 * OBJECT, "float32"), "tif", None),
    "JPEG": (lambda: grey(255 * OBJECT).convert("RGB"), "jpg", None),
    "red": (lambda: grey(OBJECT[..., None] * [128, 0, 0]), "png", None),
    "alpha": (cut_out, "png", None),
    "twice the size": (lambda: grey(OBJECT).resize((96, 80), 0), "png", None),
    "matte": (lambda: grey(255 * OBJECT).filter(ImageFilter.GaussianBlur(0.7)), "png", None),
    "palette": (lambda: indexed(7 * OBJECT + 255 * BORDER, COLOURS), "png", None),
    "white first": (lambda: indexed(~OBJECT, [[255] * 3, [0] * 3]), "png", None),
    "trimap": (lambda: grey(2 - OBJECT + BORDER), "png", [1]),
    "grey trimap": (lambda: grey(255 * OBJECT + 128 * BORDER), "png", 255),
    "colours": (lambda: grey(np.dstack([128 * OBJECT, BORDER, 255 * BORDER])), "png", 0x800000),
}


@pytest.fixture
def images(tmp_path):
    return write_folder(tmp_path / "images", 1)


def write_masks(images, make, suffix="png", flat=False):
    folder = images.parent / "masks"
    for image in images.rglob("*.png"):
        path = folder / (image.name if flat else image.relative_to(images))
        path.parent.mkdir(parents=True, exist_ok=True)
        make().save(path.with_suffix(f".{suffix}"))
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_picture_gives_the_object(images, kind):
    make, suffix, foreground = KINDS[kind]
    masks = write_masks(images, make, suffix, flat=kind == "trimap")
    if foreground:
        with pytest.raises(ValueError, match="`foreground`"):
            ck.data.ImageFolder(images, masks=masks)
    folder = ck.data.ImageFolder(images, masks=masks, foreground=foreground)
    assert_array_equal(folder.read_mask(2), OBJECT)


def test_255_is_a_border_only_in_a_folder_that_has_it_beside_small_numbers(images):
    masks = write_masks(images, lambda: grey(255 * BORDER))
    grey(OBJECT).save(masks / NAMES[0] / "0.png")
    assert_array_equal(ck.data.ImageFolder(images, masks=masks).read_mask(1), BORDER)
    grey(OBJECT + 255 * BORDER).save(masks / NAMES[0] / "0.png")
    assert not ck.data.ImageFolder(images, masks=masks).read_mask(1).any()


def test_a_mask_of_a_photo_as_it_is_stored_is_turned_with_it(images):
    masks, path = write_masks(images, lambda: grey(OBJECT)), images / NAMES[0] / "0.png"
    exif = Image.Exif()
    exif[0x0112] = 6
    grey(255 * OBJECT).save(path, exif=exif)
    folder = ck.data.ImageFolder(images, masks=masks)
    assert_array_equal(folder.read_mask(0), folder.read(0)[..., 0] > 0)


def test_mistakes_are_named(images):
    masks = write_masks(images, lambda: grey(OBJECT.T), flat=True)
    with pytest.raises(ValueError, match=r"0\.png is 40 x 48, but its image"):
        ck.data.ImageFolder(images, masks=masks).read_mask(0)
    with pytest.raises(ValueError, match=r"holds a value of `foreground`, \[3\]. They hold 0, 1"):
        ck.data.ImageFolder(images, masks=masks, foreground=[3])
    with pytest.raises(ValueError, match="Pass `masks` too"):
        ck.data.ImageFolder(images, foreground=[1])
    (images / NAMES[1] / "1.png").rename(images / NAMES[1] / "0.png")
    with pytest.raises(ValueError, match="other files have that name too"):
        ck.data.ImageFolder(images, masks=masks)
    (masks / "0.png").unlink()
    with pytest.raises(ValueError, match=r"has no mask for .*0\.png"):
        ck.data.ImageFolder(images, masks=masks)


def test_a_folder_with_masks_teaches_as_its_arrays_do(images):
    masks = write_masks(images, lambda: grey(OBJECT)).rename(images / "masks")
    folder = ck.data.ImageFolder(images, masks=masks)
    x, y = next(iter(folder.dataset(16)))
    assert_array_equal(x["masks"][0], grey(OBJECT).resize((16, 16), 0))
    taught = ck.teach_compositionality(tiny_classifier(), preprocess="raw", swap_share=0)
    expected = taught.evaluate(x, y, return_dict=True, verbose=0)
    history = taught.fit(folder, verbose=0).history
    assert {key: values[0] for key, values in history.items()} == pytest.approx(expected, rel=1e-4)
    assert (taught.class_names, taught.resizing) == (NAMES, "antialiased")
