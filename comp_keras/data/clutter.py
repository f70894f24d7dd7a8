"""Random textures and shapes, which replace backgrounds and occluders that the user lacks.

The ranges of the random draws are set by hand.
"""

import numpy as np
from PIL import Image, ImageDraw

from comp_keras.core.aliases import Array, Size
from comp_keras.data.resizing import resize_array


def clutter_image(rng: np.random.Generator, side: int = 96) -> Array:
    """Return an RGB uint8 texture: overlapping shapes, clouds or a weave."""
    size, style = (side, side), rng.integers(3)
    if style == 0:
        image = _overlapping_shapes(side, rng)
    else:
        if style == 1:
            roughness = rng.uniform(0, 1)
            field = sum(smooth_noise(size, n, rng)[..., 0] / n**roughness for n in (3, 6, 12, 32))
        else:
            count, angle = rng.uniform(3, 16), rng.uniform(0, np.pi)
            field = stripes(size, count, angle, 0) + 0.15 * smooth_noise(size, 8, rng)[..., 0]
            field += rng.integers(2) * stripes(size, count, angle + np.pi / 2, 0)
        field = (field - np.min(field)) / np.ptp(field)
        palette = _palette(rng.integers(2, 5), rng)
        stops = np.linspace(0, 1, len(palette))
        image = np.stack([np.interp(field, stops, channel) for channel in palette.T], axis=-1)
    grain = rng.uniform(0, 20) * smooth_noise(size, side // 2, rng)
    return np.clip(image + grain, 0, 255).astype("uint8")


def blob_mask(size: Size, rng: np.random.Generator) -> Array:
    """Return the boolean mask of an irregular blob that fills about half of the given size."""
    rows, columns = np.meshgrid(*(np.linspace(-1, 1, side) for side in size), indexing="ij")
    return np.hypot(rows, columns) + 0.25 * smooth_noise(size, 5, rng)[..., 0] < 0.8


def smooth_noise(size: Size, cells: int, rng: np.random.Generator, channels: int = 1) -> Array:
    """Return (height, width, channels) noise with about `cells` blobs along each side."""
    return resize_array(rng.standard_normal((cells, cells, channels), "float32"), size)


def stripes(size: Size, count: float, angle: float, phase: float) -> Array:
    """Return a triangle wave from 0 to 1, with `count` periods across the image."""
    rows, columns = np.mgrid[: size[0], : size[1]] / max(size)
    along = count * (rows * np.cos(angle) + columns * np.sin(angle)) + phase
    return np.abs(2 * (along % 1) - 1)


def _overlapping_shapes(side: int, rng: np.random.Generator) -> Array:
    colours = [tuple(colour) for colour in _palette(rng.integers(3, 9), rng).astype(int).tolist()]
    canvas = Image.new("RGB", (side, side), colours[0])
    draw, largest = ImageDraw.Draw(canvas), rng.uniform(0.1, 0.4) * side
    for _ in range(200):
        centre, radius = rng.uniform(0, side, 2), largest * rng.uniform(0.3, 1) ** 2
        corners = centre + radius * rng.uniform(-1, 1, (rng.integers(3, 7), 2))
        draw.polygon(corners.ravel().tolist(), fill=colours[rng.integers(len(colours))])
    return np.asarray(canvas, "float32")


def _palette(count: int | np.integer, rng: np.random.Generator) -> Array:
    """Draw random colours of low saturation, like those of most real objects."""
    return np.clip(rng.uniform(10, 240, (count, 1)) + rng.normal(0, 35, (count, 3)), 0, 255)
