"""From pixels of any depth, or with transparency, to the 8-bit RGB that models take."""

import numpy as np

from comp_keras.core.aliases import Array

WHITES = (255, 4095, 65535)  # Of 8, 12 and 16 bits.
INK_DISTANCE = 32  # A colour this near to the transparent ground's would vanish with it.


def white_of(darkest: float, brightest: float, is_float: bool) -> int:
    """Return the least usual value of white that holds a range of pixels."""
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


def to_eight_bits(pixels: Array, white: int) -> Array:
    if pixels.dtype.kind == "f":
        return np.clip(pixels * (255 / white), 0, 255).round().astype("uint8")
    return (pixels // ((white + 1) // 256)).astype("uint8")


def without_alpha(rgba: Array) -> Array:
    """Drop the alpha channel, unless it holds the picture, as with ink on a transparent ground.

    That is so if most of what shows has the ground's own colour. Then the ground becomes white, or
    black under light ink.
    """
    rgb, shows = rgba[..., :3], rgba[..., 3] >= 128
    if shows.all() or not shows.any():
        return rgb
    ground = rgb[~shows].mean(axis=0).astype("float32")
    if np.mean(np.abs(rgb[shows] - ground).max(axis=1) < INK_DISTANCE) <= 0.5:
        return rgb
    alpha = rgba[..., 3:] / np.float32(255)
    return np.round(alpha * rgb + (1 - alpha) * (255 if ground.mean() < 128 else 0)).astype("uint8")
