"""Painting occluders that cover an image all over, but thinly: slats, meshes, twigs and leaves."""

import numpy as np
import scipy.ndimage

from comp_keras.core.aliases import Array, Size
from comp_keras.pixels.clutter import smooth_noise, stripes
from comp_keras.pixels.occluders import Occluders

_SHARES = (0.12, 0.75)


def paint_thin(image: Array, painter: Occluders, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return a copy of an (H, W, channels) image behind a thin occluder, and its (H, W) opacity."""
    opacity = thin_opacity((image.shape[0], image.shape[1]), rng)
    return image + opacity[..., None] * (thin_colours(image.shape, painter, rng) - image), opacity


def thin_opacity(size: Size, rng: np.random.Generator) -> Array:
    """Return a random occluder's (H, W) shape. Half have soft edges, as in a photo."""
    field = _field(size, rng)
    opacity = (field < np.quantile(field[::3, ::3], rng.uniform(*_SHARES))).astype("float32")
    blur = rng.integers(2) * rng.uniform(0.4, 1.2) * max(size) / 224
    return scipy.ndimage.gaussian_filter(opacity, blur)


def thin_colours(shape: tuple[int, ...], painter: Occluders, rng: np.random.Generator) -> Array:
    """Return an image of the occluder's material: a texture, or paint with shading and grain."""
    if rng.integers(2):
        return painter.fill("texture", shape, rng)
    size, (black, white) = (shape[0], shape[1]), painter.value_range
    grey, vivid = rng.random(), rng.random(shape[2])
    colour = grey + rng.choice([0, 0.3, 1]) * (vivid - grey)
    wear = 0.1 * smooth_noise(size, 4, rng) + 0.04 * rng.standard_normal((*size, 1), "float32")
    paint = np.clip(colour + rng.integers(2) * rng.random() * wear, 0, 1)
    return (black + (white - black) * paint).astype("float32")


def _field(size: Size, rng: np.random.Generator) -> Array:
    """Return values whose lowest ones form the occluder, whatever share of them is taken."""
    style = rng.choice(["slats", "mesh", "leaves", "twigs"], p=[0.32, 0.3, 0.28, 0.1])
    if style == "leaves":
        return smooth_noise(size, int(rng.integers(9, 32)), rng)[..., 0]
    if style == "twigs":
        return np.abs(smooth_noise(size, int(rng.integers(5, 14)), rng)[..., 0])
    count = np.exp(rng.uniform(np.log(4), np.log(28)))
    angle = rng.uniform(0, np.pi) if rng.random() < 0.8 else rng.integers(2) * np.pi / 2
    field = stripes(size, count, angle, rng.random())
    if style == "mesh":
        across = angle + np.pi / 2 + rng.integers(2) * rng.uniform(-0.6, 0.6)
        field = np.minimum(field, stripes(size, count, across, rng.random()))
    unevenness = 1e-4 + rng.integers(2) * rng.uniform(0, 0.1)
    return field + unevenness * smooth_noise(size, 6, rng)[..., 0]
