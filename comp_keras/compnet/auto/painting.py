"""Painting the occluders and framings that augmented images have, beyond pasted patches.

These are large objects in front, thin occluders, and objects that are truncated or far away. The
ranges of their random sizes were set by hand, to resemble photos.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.ndimage

from comp_keras.compnet.examples import ImageFormat, occluders_from
from comp_keras.compnet.holding_out import HELD_OUT_EVERY
from comp_keras.core.aliases import Array, Size
from comp_keras.data.clutter import blob_mask, smooth_noise, stripes
from comp_keras.data.occluders import Occluders, whole_size, with_channels
from comp_keras.data.resizing import resize_array

_THIN_COVERAGE = (0.12, 0.75)  # The range of the fraction of an image that a thin occluder covers.
_FEWEST_PIXELS = 14  # A distant object keeps at least this many pixels along each side.


class Piece(NamedTuple):
    """An object to paste."""

    pixels: Array  # (h, w, channels)
    shape: Array  # (h, w), true on the object.


def split_occluders(
    backgrounds: Sequence[Array], image_format: ImageFormat
) -> tuple[Occluders, Occluders]:
    """Return one painter for the training images, and one for the held-out images.

    The second gets a fifth of the occluders, so settings are fitted on occluders that are new too.
    """
    everything = occluders_from(backgrounds, image_format)
    training: list[Array] = []
    held_out: list[Array] = []
    for group in (everything.textures, everything.cutouts):
        training += [image for number, image in enumerate(group, 1) if number % HELD_OUT_EVERY]
        held_out += group[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY] or group
    value_range = everything.value_range
    return Occluders(training, value_range), Occluders(held_out, value_range, clutter_set=1)


def paint_from_side(
    image: Array, painter: Occluders, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Push a cut-out, or else a textured blob, in from a side. Returns the image and the mask."""
    size, channels = whole_size(image.shape[:2] * rng.uniform(1, 1.6, 2)), image.shape[2]
    if painter.cutouts:
        cutout = resize_array(painter.cutouts[rng.integers(len(painter.cutouts))], size)
        alpha = cutout[..., 3]
        piece = Piece(with_channels(cutout[..., :3], channels), alpha > alpha.max() / 2)
    else:
        piece = Piece(painter.fill("texture", (*size, channels), rng), blob_mask(size, rng))
    return _push_in(image, piece, rng.uniform(0.25, 0.75), rng)


def paint_other_object(
    image: Array, other: Array, other_mask: Array | None, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Hide up to about half of an image behind another's object, or without a mask its middle."""
    from_a_side = rng.integers(2)
    scales = rng.uniform(0.9, 1.3, 2) if from_a_side else rng.uniform(0.6, 1, 2)
    size = whole_size(image.shape[:2] * scales)
    if other_mask is None:
        shape = blob_mask(size, rng)
    else:
        shape = resize_array(other_mask[..., None], size)[..., 0] > 0.5
    piece = Piece(resize_array(other, size), shape)
    if from_a_side:
        return _push_in(image, piece, rng.uniform(0.15, 0.5), rng)
    room = np.subtract(image.shape[:2], size)
    top, left = np.round(room / 2 + rng.uniform(-0.3, 0.3, 2) * image.shape[:2]).astype(int)
    return paste(image, piece, (top, left))


def paste(image: Array, piece: Piece, corner: Size) -> tuple[Array, Array]:
    """Return a copy with the piece's top left at `corner`, which may be outside, and its mask."""
    painted, mask = np.array(image), np.zeros(image.shape[:2], bool)
    start = np.clip(corner, 0, mask.shape)
    end = np.clip(np.add(corner, piece.shape.shape), 0, mask.shape)
    inside = tuple(map(slice, start - corner, end - corner))
    window = tuple(map(slice, start, end))
    mask[window] = piece.shape[inside]
    painted[mask] = piece.pixels[inside][piece.shape[inside]]
    return painted, mask


def _push_in(
    image: Array, piece: Piece, fraction: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Move the piece in from a random side, until it hides `fraction` or has crossed the image."""
    turns = int(rng.choice(4, p=[0.35, 0.1, 0.35, 0.2]))  # Left, top, right or bottom.
    image, piece = np.rot90(image, turns), Piece(*(np.rot90(part, turns) for part in piece))
    height, width = image.shape[:2]
    top = round(rng.uniform(0.2, 0.8) * (height - len(piece.shape)))
    columns = piece.shape[max(-top, 0) : height - top].sum(axis=0)[::-1]
    # After each step of one column: the pixels that have come in, and those still inside.
    entered = np.cumsum(columns)
    inside = entered - np.pad(entered, (width, 0))[: len(entered)]
    steps = 1 + int(np.argmax(np.minimum(inside, fraction * height * width)))
    painted, mask = paste(image, piece, (top, steps - len(columns)))
    return np.rot90(painted, -turns), np.rot90(mask, -turns)


def paint_thin(image: Array, painter: Occluders, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return a copy of an (H, W, channels) image behind a thin occluder, and its (H, W) opacity."""
    opacity = thin_opacity((image.shape[0], image.shape[1]), rng)
    return image + opacity[..., None] * (thin_colours(image.shape, painter, rng) - image), opacity


def thin_opacity(size: Size, rng: np.random.Generator) -> Array:
    """Return a random occluder's (H, W) shape. Half have soft edges, as in a photo."""
    field = _field(size, rng)
    opacity = (field < np.quantile(field[::3, ::3], rng.uniform(*_THIN_COVERAGE))).astype("float32")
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
    """Return values whose lowest ones form the occluder, whatever fraction of them is taken."""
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


def truncate(image: Array, rng: np.random.Generator) -> Array:
    """Keep 40% to 80% of one side, or sometimes of both, and enlarge that to the image's size."""
    size = (image.shape[0], image.shape[1])
    for axis in rng.permutation(2)[: 1 + (rng.random() < 0.3)]:
        kept = max(1, round(size[axis] * rng.uniform(0.4, 0.8)))
        start = rng.integers(2) * (size[axis] - kept)
        image = image.take(range(start, start + kept), axis)
    return resize_array(image, size)


def coarsen(image: Array, rng: np.random.Generator) -> Array:
    """Shrink an image to between 8% and 25% of each side, and enlarge it again."""
    size = (image.shape[0], image.shape[1])
    sides = np.multiply(size, rng.uniform(0.1, 0.2) * rng.uniform(0.8, 1.25, 2))
    return resize_array(resize_array(image, whole_size(np.maximum(sides, _FEWEST_PIXELS))), size)
