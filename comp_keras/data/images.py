"""Reading image files as users have them."""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from comp_keras.core.aliases import Array, PathLike

MAX_PIXELS = 170_000_000  # Just under the size at which Pillow itself refuses a file.
_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}


def read_image(path: PathLike, *, keep_alpha: bool = False, upright: bool = True) -> Array:
    """Read a file as (height, width, 3) RGB uint8.

    Args:
        path: Any format that Pillow reads; the content counts, not the extension.
        keep_alpha: Whether an image with transparent parts comes back as RGBA.
        upright: Whether to apply the EXIF rotation.
    """
    try:
        with Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(file) if upright else file
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
                image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype("uint8"))
            pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{path} does not exist. Check the path.") from error
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path} has over {MAX_PIXELS:,} pixels. Scale it down.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(
            f"{path} is not a readable image ({error}). Save it again as JPEG or PNG, or remove it."
        ) from error
    transparent = pixels.shape[-1] == 4 and pixels[..., 3].min() < 128
    return pixels if keep_alpha and transparent else pixels[..., :3]


def is_clutter(path: Path) -> bool:
    """Tell the files and folders that operating systems and tools leave behind."""
    return any(part.startswith(".") or part.lower() in _CLUTTER for part in path.parts)


def list_files(folder: PathLike) -> tuple[list[Path], list[Path]]:
    """Return the images in and below a folder, and the other files, both sorted."""
    folder = Path(folder)
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Check the path.")
    images: list[Path] = []
    others: list[Path] = []
    for parent, _, names in sorted(os.walk(folder, followlinks=True)):
        for path in (Path(parent, name) for name in sorted(names)):
            if not is_clutter(path.relative_to(folder)):
                is_image = path.suffix.lower() in _SUFFIXES or _opens(path)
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


def _opens(path: Path) -> bool:
    try:
        with Image.open(path):
            return True
    except OSError:
        return False
