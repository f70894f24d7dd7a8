"""Reading image files as users have them."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from comp_keras.core.aliases import Array, PathLike, Size

MAX_PIXELS = 170_000_000  # Just under the size at which Pillow itself refuses a file.
IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}


class Header(NamedTuple):
    """What an image file says before its pixels."""

    stored_size: Size
    orientation: int  # EXIF's, from 1 to 8. Those from 5 swap the sides.

    @property
    def size(self) -> Size:
        """The upright height and width."""
        return self.stored_size[::-1] if self.orientation > 4 else self.stored_size


def read_image(path: PathLike, *, keep_alpha: bool = False, upright: bool = True) -> Array:
    """Read a file as (height, width, 3) RGB uint8.

    Args:
        path: Any format that Pillow reads; the content counts, not the extension.
        keep_alpha: Whether an image with transparent parts comes back as RGBA.
        upright: Whether to apply the EXIF rotation.
    """
    with _opened(path) as image:
        image.load()
        orientation = _orientation(image) if upright else 1
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype("uint8"))
        pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    pixels = turn_upright(pixels, orientation)
    transparent = pixels.shape[-1] == 4 and pixels[..., 3].min() < 128
    return pixels if keep_alpha and transparent else pixels[..., :3]


def read_header(path: PathLike) -> Header:
    """Read an image's size and orientation, without decoding it."""
    with _opened(path) as image:
        # Pillow turns a TIFF by itself, and gives its upright size from the start.
        return Header(image.size[::-1], 1 if image.format == "TIFF" else _orientation(image))


def turn_upright(pixels: Array, orientation: int) -> Array:
    """Apply an EXIF orientation to the first two axes."""
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    pixels = pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels
    return np.ascontiguousarray(pixels[::-1] if orientation in (3, 4, 7, 8) else pixels)


def is_clutter(path: Path) -> bool:
    """Tell the files and folders that operating systems and tools leave behind."""
    return any(part.startswith(".") or part.lower() in _CLUTTER for part in path.parts)


def walk_files(folder: Path) -> Iterator[Path]:
    """Yield the files in and below a folder, sorted. A link back to a folder above is left out."""
    above = {folder: {os.path.realpath(folder)}}
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        chain = above.pop(Path(parent))
        for name in list(folders):
            path = Path(parent, name)
            if is_clutter(Path(name)) or (target := os.path.realpath(path)) in chain:
                folders.remove(name)
            else:
                above[path] = chain | {target}
        found.append((parent, sorted(name for name in names if not is_clutter(Path(name)))))
    return (Path(parent, name) for parent, names in sorted(found) for name in names)


def list_files(folder: PathLike) -> tuple[list[Path], list[Path]]:
    """Return the images in and below a folder, and the other files, both sorted."""
    folder = Path(folder)
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Check the path.")
    images: list[Path] = []
    others: list[Path] = []
    for path in walk_files(folder):
        is_image = path.suffix.lower() in IMAGE_SUFFIXES or _opens(path)
        (images if is_image else others).append(path)
    return images, others


def read_images(*folders: PathLike, max_side: int = 512) -> list[Array]:
    """Read all images of the folders, such as backgrounds, shrunk to at most `max_side`.

    Files with transparent parts come back as RGBA cut-outs, and the others as RGB.
    """
    images = []
    for folder in folders:
        paths, _ = list_files(folder)
        if not paths:
            raise ValueError(f"{folder} holds no images. Add some, or leave the folder out.")
        for path in paths:
            image = Image.fromarray(read_image(path, keep_alpha=True))
            image.thumbnail((max_side, max_side))
            images.append(np.asarray(image))
    return images


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[Image.Image]:
    """Open an image within the limit. Pillow's errors, also while decoding, come to name it."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{path} does not exist. Check the path.") from error
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path} has over {MAX_PIXELS:,} pixels. Scale it down.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(
            f"{path} is not a readable image ({error}). Save it again as JPEG or PNG, or remove it."
        ) from error


def _orientation(image: Image.Image) -> int:
    exif = Image.Image.getexif(image)  # A PNG's own method would decode all pixels.
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _opens(path: Path) -> bool:
    try:
        with Image.open(path):
            return True
    except OSError:
        return False
