"""Heaps: the user's own objects, cut out and pasted over each other on the user's own photos.

In a heap it is known which object is in front, and how much of each is hidden. Every object in it
is pasted, so a pasted edge tells nothing. The ranges of the random draws were set by hand.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.ndimage
from PIL import Image, ImageFilter

from comp_keras.compnet.amodal.grid import enlarge_mask
from comp_keras.core.aliases import Array

_BOXES_PER_HEAP = 3
_UNBOXED = 0.6  # The fraction of heaps with a further object that gets no box.
_LARGEST_SIDE, _SMALLEST_SIDE = 160, 16  # In pixels. A cut-out is shrunk to the first.
_GROUND_SIDE, _GROUND_TRIES = 800, 6  # A photo is shrunk to the first, to bound the memory.
_LEAST_FILL = 0.15  # A mask that fills less of its box is taken for a failure.
_SIZE_RATIOS = (0.6, 1.6)  # The range of an object's size against that of the heap's first.
_NEWLY_HIDDEN = (0.04, 0.75)  # How much of an earlier object a new one hides.
_MOST_HIDDEN = 0.88  # No object of a heap is hidden by more.
_LEAST_OVERLAP = 0.02  # Two objects have an order if this much of the one behind is covered.
_SAME_CLASS = 0.3  # How often an object is made to have the class of the one that it hides.
_WHOLE_BOXES = 0.15  # The fraction of heaps whose boxes span the whole objects, as KITTI's do.


class Cutout(NamedTuple):
    pixels: Image.Image  # RGBA
    label: int


class Ground(NamedTuple):
    """A photo to paste on, and a map of the same size that is true in its own objects' boxes."""

    pixels: Array
    taken: Array


class Heap(NamedTuple):
    """A picture with the boxes of N objects."""

    image: Array
    boxes: Array  # (N, 4)
    labels: Array  # (N,)
    hides: Array  # (N, N) booleans: object i hides some of object j.
    hidden_share: Array  # (N,) the fraction of each object that cannot be seen.


def cut_out(photo: Array, box: Array, mask: Array, label: int) -> Cutout | None:
    """Cut an object out along the (S, S) mask of its box. Return None if that is not usable."""
    window, values = enlarge_mask(mask, box)
    if min(values.shape) < _SMALLEST_SIDE:
        return None
    image = Image.fromarray(np.ascontiguousarray(photo[window]))
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    shape = np.asarray(Image.fromarray(values).resize(image.size)) > 0.5
    pieces, _ = scipy.ndimage.label(scipy.ndimage.binary_fill_holes(shape))
    largest = pieces == 1 + np.argmax(np.bincount(pieces.ravel(), minlength=2)[1:])
    shape = scipy.ndimage.binary_erosion(largest, border_value=1)  # Its rim holds background.
    if shape.mean() < _LEAST_FILL:
        return None
    image.putalpha(Image.fromarray(shape.astype("uint8") * 255))
    return Cutout(image, label)


def as_ground(photo: Array, boxes: Array) -> Ground:
    image = Image.fromarray(photo)
    image.thumbnail((_GROUND_SIDE, _GROUND_SIDE))
    taken = np.zeros(image.size[::-1], bool)
    for left, top, right, bottom in np.round(boxes * image.height / len(photo)).astype(int):
        taken[top:bottom, left:right] = True
    return Ground(np.asarray(image), taken)


def compose_heap(cutouts: Sequence[Cutout], ground: Ground, rng: np.random.Generator) -> Heap:
    """Paste a few objects on a part of a photo. Each comes from any side, over an earlier one."""
    labels = np.array([cutout.label for cutout in cutouts])

    def draw(label: int | None) -> Cutout:
        label = rng.choice(np.unique(labels)) if label is None else label
        return cutouts[rng.choice(np.flatnonzero(labels == label))]

    chosen = [draw(None)]
    size = max(chosen[0].pixels.size)
    image = _window(ground, 4 * size, rng)
    shapes = [_paste(image, *_layer(chosen[0].pixels, 1, np.full(2, 2 * size), image))]
    for _ in range(_BOXES_PER_HEAP - 1 + int(rng.random() < _UNBOXED)):
        behind = int(rng.integers(len(chosen)))
        cutout = draw(chosen[behind].label if rng.random() < _SAME_CLASS else None)
        ratio = max(cutout.pixels.size) / size
        scale = np.clip(ratio * rng.uniform(0.85, 1.15), *_SIZE_RATIOS) / ratio
        if placed := _place(cutout.pixels, scale, shapes, behind, image, rng):
            chosen.append(cutout)
            shapes.append(_paste(image, *placed))
    whole, rows = np.array(shapes), np.arange(len(shapes))
    if len(rows) > _BOXES_PER_HEAP:
        rows = np.delete(rows, rng.integers(1, len(rows)))
    whole, visible = whole[rows], _visible(whole)[rows]
    boxes = [_box(mask) for mask in (whole if rng.random() < _WHOLE_BOXES else visible)]
    covered = np.array([[np.count_nonzero(a & b) for b in whole] for a in visible])
    covered = covered / whole.sum(axis=(1, 2))
    return Heap(
        np.asarray(image),
        np.array(boxes, "float32"),
        np.array([chosen[row].label for row in rows]),
        hides=np.tril(covered >= _LEAST_OVERLAP, -1),
        hidden_share=1 - np.diagonal(covered),
    )


def _place(
    pixels: Image.Image,
    scale: float,
    shapes: list[Array],
    behind: int,
    image: Image.Image,
    rng: np.random.Generator,
) -> tuple[Image.Image, Array] | None:
    """Move an object toward an earlier one from a random side, until it hides enough of that."""
    wanted, angle = rng.uniform(*_NEWLY_HIDDEN), rng.uniform(0, 2 * np.pi)
    box, visible = np.reshape(_box(shapes[behind]), (2, 2)), _visible(np.array(shapes))
    areas, found = np.array([np.count_nonzero(shape) for shape in shapes]), None
    reach = (box[1] - box[0] + scale * np.array(pixels.size)) * [np.cos(angle), np.sin(angle)]
    for fraction in np.linspace(0.6, 0.05, 12):
        layer, shape = _layer(pixels, scale, box.mean(axis=0) + fraction * reach, image)
        shown = np.array([np.count_nonzero(mask & ~shape) for mask in visible]) / areas
        if shown.min() < 1 - _MOST_HIDDEN:
            break
        if (share := np.count_nonzero(shape & shapes[behind]) / areas[behind]) >= _NEWLY_HIDDEN[0]:
            found = layer, shape
        if share >= wanted:
            break
    return found


def _layer(
    pixels: Image.Image, scale: float, centre: Array, image: Image.Image
) -> tuple[Image.Image, Array]:
    """Put a cut-out on a clear layer of the image's size. Return that, and the object's mask."""
    sides = np.maximum(np.round(scale * np.array(pixels.size)), 1).astype(int)
    layer = Image.new("RGBA", image.size)
    layer.paste(
        pixels.resize(sides.tolist()), tuple(np.round(centre - sides / 2).astype(int).tolist())
    )
    return layer, np.asarray(layer.getchannel("A")) > 127


def _paste(image: Image.Image, layer: Image.Image, shape: Array) -> Array:
    """Paste a layer on the image with a soft edge, and pass its mask on."""
    soft = layer.convert("RGBa").filter(ImageFilter.GaussianBlur(0.7)).convert("RGBA")
    image.paste(Image.alpha_composite(soft, layer).convert("RGB"), mask=soft.getchannel("A"))
    return shape


def _window(ground: Ground, side: int, rng: np.random.Generator) -> Image.Image:
    """Return a square of a photo whose middle is as free of objects as some tries can find.

    Past its edges, the photo is mirrored.
    """

    def mirrored(centre: Array, reach: int) -> tuple[Array, ...]:
        pairs = zip(centre, ground.taken.shape, strict=True)
        lines = (
            np.pad(np.arange(size), reach, "symmetric")[c : c + 2 * reach] for c, size in pairs
        )
        return np.ix_(*lines)

    centres = rng.integers(ground.taken.shape, size=(_GROUND_TRIES, 2))
    best = min(centres, key=lambda centre: ground.taken[mirrored(centre, side // 4)].mean())
    return Image.fromarray(ground.pixels[mirrored(best, side // 2)])


def _visible(whole: Array) -> Array:
    """Map the (N, H, W) masks of objects, from the back to the front, to their visible parts."""
    return np.array([mask & ~whole[row + 1 :].any(axis=0) for row, mask in enumerate(whole)])


def _box(mask: Array) -> tuple[int, int, int, int]:
    rows, columns = (np.flatnonzero(mask.any(axis=axis)) for axis in (1, 0))
    return columns[0], rows[0], columns[-1] + 1, rows[-1] + 1
