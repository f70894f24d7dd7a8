"""Finding and decoding image files.

Whatever its bit depth, transparency or EXIF orientation, an image comes out as the upright 8-bit
RGB that models take.
"""

import base64
import contextlib
import io
import json
import os
import struct
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from comp_keras.core.aliases import Array, PathLike, Size

MAX_PIXELS = 170_000_000  # Just under the size at which Pillow itself refuses a file.
IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
PROGRESS_SUFFIX = ".keras.progress"  # A training run keeps its state in a folder with this suffix.
WHITES = (255, 4095, 65535)  # The value of white at 8, 12 and 16 bits.
# A pixel counts as having the colour of the transparent background if no channel differs by this
# much, out of 255; see `without_alpha`. Set by hand.
INK_DISTANCE = 32

# The formats that are tried on a file without an image suffix.
_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP", "TGA", "ICO")
# What Pillow raises for damaged files. A damaged length field makes it ask for gigabytes, which
# gives a MemoryError if the memory of the process is limited.
_DECODING_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    TypeError,
    struct.error,
    EOFError,
    MemoryError,
)
_EIGHT_BIT_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".webp")
_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}


class Header(NamedTuple):
    """The size and orientation of an image, which can be read without decoding it."""

    stored_size: Size  # The height and width before the EXIF rotation.
    orientation: int  # The EXIF orientation, from 1 to 8. Values from 5 up swap the sides.

    @property
    def size(self) -> Size:
        """The upright height and width."""
        return self.stored_size[::-1] if self.orientation > 4 else self.stored_size


def read_image(path: PathLike, *, keep_alpha: bool = False, upright: bool = True) -> Array:
    """Read a file as (height, width, 3) RGB uint8.

    Args:
        path: A file in any format that Pillow reads. The format is told from the content.
        keep_alpha: Whether an image with transparent parts comes back as RGBA.
        upright: Whether to apply the EXIF rotation.

    Returns:
        The pixels.

    Examples:
        >>> ck.data.read_image("photo.jpg").shape
        (40, 48, 3)
    """
    with _opened(path) as image:
        image.load()
        orientation = _orientation(image) if upright else 1
        if image.mode.startswith(("I", "F")):  # Pillow would clip 16- and 32-bit grey to 255.
            image = Image.fromarray(_from_deep_grey(np.asarray(image), path))
        pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    pixels = turn_upright(pixels, orientation)
    if pixels.shape[-1] == 3 or (keep_alpha and pixels[..., 3].min() < 128):
        return pixels
    return without_alpha(pixels)


def read_images(*folders: PathLike, max_side: int = 512) -> list[Array]:
    """Read all images of some folders, such as backgrounds.

    Args:
        *folders: They are searched at any depth.
        max_side: A larger image is shrunk to this.

    Returns:
        RGBA cut-outs for files with transparent parts, and RGB for the others.

    Examples:
        >>> backgrounds = ck.data.read_images("textures", "cutouts")
    """
    return [read_small(path, max_side) for path in image_files(folders)]


def read_small(path: Path, max_side: int = 512) -> Array:
    """Read an image, keeping transparency, and shrink it so that no side exceeds `max_side`."""
    image = Image.fromarray(read_image(path, keep_alpha=True))
    image.thumbnail((max_side, max_side))
    return np.asarray(image)


def read_mask(file: BinaryIO) -> Array:
    """Read a PNG image of a mask as booleans, which are True where it is not black."""
    try:
        with Image.open(file, formats=("PNG",)) as image:
            return np.asarray(image.convert("L")) > 0
    except (*_DECODING_ERRORS, Image.DecompressionBombError) as error:
        raise ValueError("not a readable PNG image") from error


def read_values(path: Path, *, as_indices: bool) -> Array:
    """Read a picture of a mask as upright (height, width) whole numbers.

    They are its alpha if that varies, its grey levels, or its colours as 0xRRGGBB. A palette gives
    its indices. A grey one without the border index 255 gives its levels, unless `as_indices`.
    """
    with _opened(path) as image:
        image.load()
        values, orientation = np.asarray(image), _orientation(image)
        if image.mode == "P":
            palette = np.reshape(image.getpalette() or [], (-1, 3))
            is_grey = palette.any() and not np.ptp(palette, axis=1).any()
            if is_grey and not as_indices and values.max() < 255:
                values = np.asarray(image.convert("L"))
        elif values.ndim == 3:
            rgba = np.asarray(image.convert("RGBA"))
            is_grey = np.ptp(rgba[..., :3], axis=-1).max() < INK_DISTANCE
            values = rgba[..., 0] if is_grey else rgba[..., :3] @ np.array([1 << 16, 1 << 8, 1])
            values = rgba[..., 3] if rgba[..., 3].min() < 128 else values
        elif values.dtype.kind == "f" and np.any(values % 1):
            values = to_eight_bits(values, white_of(values.min(), values.max(), is_float=True))
    return turn_upright(values.astype("int32"), orientation)


def read_header(path: PathLike) -> Header:
    """Read an image's size and orientation, without decoding it."""
    with _opened(path) as image:
        # Pillow rotates a TIFF by itself, and already reports its upright size.
        return Header(image.size[::-1], 1 if image.format == "TIFF" else _orientation(image))


def turn_upright(pixels: Array, orientation: int) -> Array:
    """Apply an EXIF orientation to the first two axes."""
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    pixels = pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels
    return np.ascontiguousarray(pixels[::-1] if orientation in (3, 4, 7, 8) else pixels)


def image_files(folders: Iterable[PathLike]) -> list[Path]:
    """List the images under the folders. A folder without images is an error."""
    files = []
    for folder in folders:
        if not (paths := list_files(folder)[0]):
            raise ValueError(f"{folder} holds no images. Add some, or leave the folder out.")
        files += paths
    return files


def list_files(folder: PathLike) -> tuple[list[Path], list[Path]]:
    """Return the images in and below a folder, and the other files, both sorted."""
    folder = Path(folder)
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Check the path.")
    images: list[Path] = []
    others: list[Path] = []
    for path in walk_files(folder):
        is_image = path.suffix.lower() in IMAGE_SUFFIXES or _is_image(path)
        (images if is_image else others).append(path)
    return images, others


def subfolders(folder: Path) -> list[Path]:
    """List a folder's own subfolders in sorted order, without hidden ones and those of systems."""
    return [p for p in sorted(folder.iterdir()) if p.is_dir() and not is_system_file(Path(p.name))]


def walk_files(folder: Path) -> Iterator[Path]:
    """Yield the files under a folder in sorted order, without hidden files and system files.

    Symbolic links are followed, but no folder is visited twice.
    """
    root, found = folder.resolve(), []
    seen = {root, *root.parents}

    def is_new(path: Path) -> bool:
        target = Path(os.path.realpath(path))
        inside = target.is_relative_to(root) and not is_system_file(target.relative_to(root))
        # A folder inside the root is visited under its own name, and not through a link.
        if target in seen or (inside and path.is_symlink()):
            return False
        seen.add(target)
        return True

    def report(error: OSError) -> None:
        warnings.warn(f"Skipped the folder {error.filename} ({error.strerror}).", stacklevel=1)

    for parent, folders, names in os.walk(folder, onerror=report, followlinks=True):
        folders[:] = [
            n for n in sorted(folders) if not is_system_file(Path(n)) and is_new(Path(parent, n))
        ]
        found.append((parent, sorted(name for name in names if not is_system_file(Path(name)))))
    return (Path(parent, name) for parent, names in sorted(found) for name in names)


def is_system_file(path: Path) -> bool:
    """Tell whether a path is hidden, or was left behind by an operating system or a tool."""
    return any(
        part.startswith(".") or part.lower() in _SYSTEM_FILES for part in path.parts
    ) or path.name.endswith(PROGRESS_SUFFIX)


def white_of(darkest: float, brightest: float, is_float: bool) -> int:
    """Guess the value of white: the lowest of 1 (for floats) and `WHITES` that no pixel exceeds."""
    fitting = [
        white
        for white in (*[1] * is_float, *WHITES)
        if brightest <= white * (1.01 if is_float else 1)
    ]
    if not darkest >= -0.01 or not fitting:
        raise ValueError(
            f"its values range from {darkest:g} to {brightest:g}, so black and white are unknown; "
            "scale them to the range from 0 to 255"
        )
    return fitting[0]


def check_one_white(paths: Iterable[Path]) -> None:
    """Refuse 16- or 32-bit grey images among which one value would give different greys."""
    examples: dict[int, Path] = {}
    for path in (path for path in paths if path.suffix.lower() not in _EIGHT_BIT_SUFFIXES):
        with contextlib.suppress(ValueError, OSError), _opened(path) as image:  # Readers report it.
            if image.mode.startswith(("I", "F")) and (values := np.asarray(image)).any():
                white = white_of(values.min(), values.max(), values.dtype.kind == "f")
                examples.setdefault(white, path)
        if len(examples) > 1:
            (low, dark), (high, bright) = sorted(examples.items())
            raise ValueError(
                f"{dark} has no value above {low}, while {bright} needs {high} for white. So one "
                "value would give two greys. Save all images with 8 bits, on one scale."
            )


def to_eight_bits(pixels: Array, white: int) -> Array:
    if pixels.dtype.kind == "f":
        return np.clip(pixels * (255 / white), 0, 255).round().astype("uint8")
    return (pixels // ((white + 1) // 256)).astype("uint8")


def without_alpha(rgba: Array) -> Array:
    """Convert RGBA to RGB, usually by dropping the alpha channel.

    In some files, such as black ink on a transparent black background, only the alpha channel holds
    the picture. This is assumed if most opaque pixels have the colour of the transparent ones. The
    picture is then put on white, or on black if the ink is light.
    """
    rgb, opaque = rgba[..., :3], rgba[..., 3] >= 128
    if opaque.all() or not opaque.any():
        return rgb
    background = rgb[~opaque].mean(axis=0).astype("float32")
    if np.mean(np.abs(rgb[opaque] - background).max(axis=1) < INK_DISTANCE) <= 0.5:
        return rgb
    alpha = rgba[..., 3:] / np.float32(255)
    paper = 255 if background.mean() < 128 else 0
    return np.round(alpha * rgb + (1 - alpha) * paper).astype("uint8")


def _from_deep_grey(values: Array, path: PathLike) -> Array:
    """Scale 16- or 32-bit grey to 8 bits, with a warning if the value of white is a guess."""
    white = white_of(values.min(), values.max(), values.dtype.kind == "f")
    if 1 < white < WHITES[-1] and values.any():
        warnings.warn(
            f"Some images have no value above {white}, though their format allows more, so that is "
            f"taken for white. One lies in {Path(path).parent}. Save them with 8 bits to choose.",
            stacklevel=1,
        )
    return to_eight_bits(values, white)


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[Image.Image]:
    """Open an image, and refuse it if it has too many pixels.

    Pillow's errors, including those raised within the `with` block, are replaced by errors that
    name the file.
    """
    try:
        with Image.open(_embedded(path) if str(path).lower().endswith(".json") else path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{path} does not exist. Check the path.") from error
    except PermissionError as error:
        raise PermissionError(
            f"Cannot read {path} ({error.strerror}). Get the permission."
        ) from error
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path} has over {MAX_PIXELS:,} pixels. Scale it down.") from error
    except _DECODING_ERRORS as error:
        cause = str(error) or "it is damaged"
        raise ValueError(
            f"{path} is not a readable image ({cause}). Save it again as JPEG or PNG, or remove it."
        ) from error


def _embedded(path: PathLike) -> BinaryIO:
    """Return the picture that one of labelme's files holds."""
    content = json.loads(Path(path).read_bytes())
    text = content.get("imageData") if isinstance(content, dict) else None
    return io.BytesIO(base64.b64decode(text or ""))


def _orientation(image: Image.Image) -> int:
    exif = Image.Image.getexif(image)  # The PNG class's own method would decode all pixels.
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _is_image(path: Path) -> bool:
    """Tell by its content whether a file is an image. Pillow's data formats do not count."""
    if not path.is_file():
        return False
    try:
        with Image.open(path, formats=_FORMATS):
            return True
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False
