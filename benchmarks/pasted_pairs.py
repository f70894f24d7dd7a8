"""Two real objects pasted over each other, so that their order and whole shapes are known."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import comp_keras as ck
from comp_keras.core.aliases import Array

_SIDE, _OBJECT_SIDES, _MOST_SHIFT = 480, (110, 190), 100
_HIDDEN = (0.15, 0.6)


class Pair(NamedTuple):
    """The second object is in front. Where it lies is drawn alike in all directions."""

    image: Array
    boxes: Array  # (2, 4) around what is seen of the objects, as a detector gives them.
    alike: bool  # Whether they are of one class, as every other pair is.
    hidden_share: float  # Of the first.


def pasted_pairs(data: Path, part: str, count: int) -> Iterator[Pair]:
    rng, cutouts = np.random.default_rng(0), _cutouts(data / f"voc_instances/{part}.json")
    backgrounds = ck.data.read_images(data / "backgrounds" / part)
    made = 0
    while made < count:
        back, label = cutouts[rng.integers(len(cutouts))]
        alike = bool(made % 2)
        others = [piece for piece, own in cutouts if piece is not back and (own == label) == alike]
        if not others:
            continue
        image = Image.fromarray(backgrounds[rng.integers(len(backgrounds))]).resize((_SIDE, _SIDE))
        shapes = []
        for order, piece in enumerate((back, others[rng.integers(len(others))])):
            sides = np.multiply(piece.size, rng.uniform(*_OBJECT_SIDES) / max(piece.size))
            corner = (_SIDE - sides) / 2 + order * rng.uniform(-_MOST_SHIFT, _MOST_SHIFT, 2)
            layer = Image.new("RGBA", image.size)
            layer.paste(
                piece.resize(sides.astype(int).tolist()), tuple(corner.astype(int).tolist())
            )
            image.paste(layer, mask=layer)
            shapes.append(layer.getchannel("A").point(lambda alpha: 255 * (alpha > 127)))
        behind, ahead = (np.asarray(shape) > 0 for shape in shapes)
        if _HIDDEN[0] < (hidden := ahead[behind].mean()) < _HIDDEN[1]:
            made += 1
            boxes = [Image.fromarray(seen).getbbox() for seen in (behind & ~ahead, ahead)]
            yield Pair(np.asarray(image), np.array(boxes, "float32"), alike, hidden)


def _cutouts(file: Path) -> list[tuple[Image.Image, int]]:
    """Cut out the large objects that neither the photo's edge nor another object cuts off."""
    cutouts = []
    for photo in ck.data.read_boxes(file):
        image, masks = photo.read(), photo.masks
        for mask, box, label in zip(masks, photo.boxes.astype(int), photo.labels, strict=True):
            window = np.s_[box[1] : box[3], box[0] : box[2]]
            free = box[:2].min() > 2 and (photo.size[::-1] - box[2:]).min() > 2
            alone = (masks.any(axis=0) & ~mask)[window].mean() < 0.02
            if free and alone and (box[2:] - box[:2]).min() >= 60 and mask[window].mean() > 0.35:
                pixels = np.dstack([image[window], mask[window].astype("uint8") * 255])
                cutouts.append((Image.fromarray(pixels), label))
    return cutouts
