"""Painting one large object in front of another, as photos have them."""

from typing import NamedTuple

import numpy as np

from comp_keras.core.aliases import Array, Size
from comp_keras.pixels.clutter import blob_mask
from comp_keras.pixels.occluders import Occluders, whole_size, with_channels
from comp_keras.pixels.resizing import resize_array


class Piece(NamedTuple):
    """An object to paste."""

    pixels: Array  # (h, w, channels)
    shape: Array  # (h, w), true on the object.


def paint_intruder(
    image: Array, painter: Occluders, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Push a cut-out, or else a textured blob, in from a side. Returns the copy and its mask."""
    size, channels = whole_size(image.shape[:2] * rng.uniform(1, 1.6, 2)), image.shape[2]
    if painter.cutouts:
        cutout = resize_array(painter.cutouts[rng.integers(len(painter.cutouts))], size)
        alpha = cutout[..., 3]
        piece = Piece(with_channels(cutout[..., :3], channels), alpha > alpha.max() / 2)
    else:
        piece = Piece(painter.fill("texture", (*size, channels), rng), blob_mask(size, rng))
    return _push_in(image, piece, rng.uniform(0.25, 0.75), rng)


def paint_rival(
    image: Array, rival: Array, outline: Array | None, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Hide up to about half of an image behind another's `outline`, or else behind its middle."""
    from_a_side = rng.integers(2)
    scales = rng.uniform(0.9, 1.3, 2) if from_a_side else rng.uniform(0.6, 1, 2)
    size = whole_size(image.shape[:2] * scales)
    if outline is None:
        shape = blob_mask(size, rng)
    else:
        shape = resize_array(outline[..., None], size)[..., 0] > 0.5
    piece = Piece(resize_array(rival, size), shape)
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
    image: Array, piece: Piece, share: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Move the piece in from a random side, until it hides `share` or has crossed the image."""
    turns = int(rng.choice(4, p=[0.35, 0.1, 0.35, 0.2]))  # Left, top, right or bottom.
    image, piece = np.rot90(image, turns), Piece(*(np.rot90(part, turns) for part in piece))
    height, width = image.shape[:2]
    top = round(rng.uniform(0.2, 0.8) * (height - len(piece.shape)))
    columns = piece.shape[max(-top, 0) : height - top].sum(axis=0)[::-1]
    entered = np.cumsum(columns)  # The pixels that have come in after each step,
    inside = entered - np.pad(entered, (width, 0))[: len(entered)]  # and those not out again.
    steps = 1 + int(np.argmax(np.minimum(inside, share * height * width)))
    painted, mask = paste(image, piece, (top, steps - len(columns)))
    return np.rot90(painted, -turns), np.rot90(mask, -turns)
