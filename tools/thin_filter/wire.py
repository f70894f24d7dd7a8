"""Painting wire fences and nets, from which the thin filter learns.

A fence is one or two families of strands. A family lies where a smooth function of the position is
a whole number. The ranges of the random draws were set by hand, for images of 224 px.
"""

import numpy as np
import scipy.ndimage

from comp_keras.core.aliases import Array, Size
from comp_keras.data.clutter import smooth_noise

_STYLES = {"chain link": 0.45, "hexagons": 0.1, "mesh": 0.35, "bars": 0.1}  # How often each occurs.
_SPACINGS, _WIDTHS = (10, 100), (0.7, 10)  # In pixels.


def wire_sheet(size: Size, channels: int, rng: np.random.Generator) -> Array:
    """Return a random fence as (H, W, channels + 1) values from 0 to 1. The last is its opacity."""
    spacing = _log_uniform(*_SPACINGS, rng)
    width = _log_uniform(max(_WIDTHS[0], spacing / 45), min(_WIDTHS[1], spacing / 4.5), rng)
    strands = [_distance(field) for field in _families(size, spacing, rng)]
    # Where two strands meet, they are knotted or twisted, and so thicker.
    apart = np.max([np.abs(distance) for distance, _ in strands], axis=0)
    knots = (
        (len(strands) - 1) * rng.integers(2) * rng.random() * np.exp(-((apart / width) ** 2) / 3)
    )
    radius = width / 2 * (1 + knots + rng.uniform(0, 0.2) * smooth_noise(size, 4, rng)[..., 0])
    light, relief = rng.uniform(0, 2 * np.pi), rng.uniform(0, 0.8)
    opacity, shade = np.zeros((2, *size), "float32")
    for distance, normal in strands:
        own = np.clip(radius + 0.5 - np.abs(distance), 0, min(1, width))
        across = np.clip(distance / (radius + 0.3), -1, 1)
        lit = relief * (across * np.cos(normal - light) + 0.3 - 0.7 * across**2)
        shade, opacity = np.where(own >= opacity, lit, shade), np.maximum(opacity, own)
    sheet = np.dstack([_colours(shade, channels, rng), np.ones(size)]) * opacity[..., None]
    blur = rng.choice([0.3, rng.uniform(0.3, 0.8), rng.uniform(0.3, min(2, 0.4 + width / 2))])
    sheet = scipy.ndimage.gaussian_filter(sheet.astype("float32"), (blur, blur, 0))
    sheet[..., :-1] /= np.maximum(sheet[..., -1:], 1e-4)
    return sheet


def _families(size: Size, spacing: float, rng: np.random.Generator) -> list[Array]:
    """Return one (H, W) function per family. The fence is turned, bent and seen in perspective."""
    points = np.moveaxis(np.mgrid[: size[0], : size[1]], 0, -1) - np.divide(size, 2)
    points += (
        rng.uniform(0, 0.06) * spacing * smooth_noise(size, int(max(size) / spacing) + 2, rng, 2)
    )
    points /= 1 + points @ rng.uniform(-0.35, 0.35, (2, 1)) / max(size)
    style = rng.choice(list(_STYLES), p=list(_STYLES.values()))
    angle = rng.choice([rng.normal(0, 0.15), rng.uniform(0, np.pi)])
    angle += np.pi / 4 * rng.integers(2) * (style == "mesh")
    skew = np.pi / 2 + rng.normal(0, 0.2)
    u, v = (points @ [np.sin(a), np.cos(a)] / spacing + rng.random() for a in (angle, angle + skew))
    v *= _log_uniform(0.55, 1.3, rng)
    if style in ("bars", "mesh"):
        return [u] if style == "bars" else [u, v]
    # Upright strands zigzag toward each other. In hexagons they run together for a while.
    rounding = rng.uniform(0, 0.7)
    wave = (1 - rounding) * (np.abs(4 * (v % 1) - 2) - 1) + rounding * np.cos(2 * np.pi * v)
    if style == "hexagons":
        wave = np.clip(wave * rng.uniform(1.4, 2.5), -1, 1)
    else:
        wave *= rng.uniform(1, 1.15)
    return [u - wave / 4, u + wave / 4 + 0.5]


def _distance(field: Array) -> tuple[Array, Array]:
    """Return the signed distance in pixels to the nearest strand, and the direction across it."""
    down, right = np.gradient(field)
    return (field - np.round(field)) / (np.hypot(down, right) + 1e-6), np.arctan2(down, right)


def _colours(shade: Array, channels: int, rng: np.random.Generator) -> Array:
    """Most wire is dark, grey or bright, and some is painted. It has glints and stains."""
    size = (shade.shape[0], shade.shape[1])
    grey = rng.beta(0.7, 0.8)
    colour = grey + rng.choice([0.05, 0.3, 0.8]) * (rng.random(channels) - grey)
    for cells in (3, 20, 70):
        shade = (
            shade + rng.integers(2) * rng.uniform(0, 0.35) * smooth_noise(size, cells, rng)[..., 0]
        )
    return np.clip(colour + (0.15 + 0.6 * colour) * shade[..., None], 0, 1)


def _log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))
