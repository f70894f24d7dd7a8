"""Drawn photos with boxes, so that demos and tests need no download."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as mask_tools

from comp_keras.core.aliases import Array, PathLike
from comp_keras.data.shapes import CLASS_NAMES, draw_shape
from comp_keras.layers.base import check_count
from comp_keras.pixels.clutter import clutter_image

_HEIGHT, _WIDTH = 150, 280
_SIDES = (70, 110)
_MOST_HIDDEN = 0.4


def toy_photos(folder: PathLike, count: int, *, seed: int = 0, masks: bool = False) -> Path:
    """Draw photos of three objects each into a folder, and return their COCO file.

    A box spans its whole object, of which later ones may hide up to 40%. With `masks`, the file
    also has what is seen of each.
    """
    folder, rng = Path(folder), np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    images, annotations = [], list[dict[str, Any]]()
    for number in range(1, check_count("count", count) + 1):
        scenery = Image.fromarray(clutter_image(rng) // 3 + 110).resize((_WIDTH, _HEIGHT))
        labels = rng.integers(len(CLASS_NAMES), size=3).tolist()
        shapes = _paste([draw_shape(CLASS_NAMES[label], rng) for label in labels], scenery, rng)
        name = f"drawing_{number:03}.png"
        scenery.save(folder / name)
        images.append({"id": number, "file_name": name, "height": _HEIGHT, "width": _WIDTH})
        for label, shape, seen in zip(labels, shapes, _visible(shapes), strict=True):
            entry = {"id": len(annotations) + 1, "image_id": number, "category_id": label + 1}
            annotations.append(entry | _described(shape, seen, masks))
    categories = [{"id": key, "name": name} for key, name in enumerate(CLASS_NAMES, start=1)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "boxes.json").write_text(json.dumps(content), "ascii")
    return folder / "boxes.json"


def _paste(drawings: list[Array], scenery: Image.Image, rng: np.random.Generator) -> list[Array]:
    """Paste RGBA drawings in turn, and return each one's whole mask."""
    shapes: list[Array] = []
    for drawing in drawings:
        piece = Image.fromarray(drawing).resize((int(rng.integers(*_SIDES)),) * 2)
        while True:
            corner = tuple(rng.integers(np.subtract(scenery.size, piece.size)).tolist())
            alpha = Image.new("L", scenery.size)
            alpha.paste(piece.getchannel("A"), corner)
            trial = [*shapes, np.asarray(alpha) > 127]
            pairs = zip(trial, _visible(trial), strict=True)
            if all(seen.sum() > (1 - _MOST_HIDDEN) * shape.sum() for shape, seen in pairs):
                break
        scenery.paste(piece, corner, piece)
        shapes = trial
    return shapes


def _visible(shapes: list[Array]) -> list[Array]:
    return [shape & ~np.any(shapes[row + 1 :], axis=0) for row, shape in enumerate(shapes)]


def _described(shape: Array, seen: Array, masks: bool) -> dict[str, Any]:
    whole, visible = (mask_tools.encode(np.asfortranarray(m, "uint8")) for m in (shape, seen))
    entry = {"bbox": mask_tools.toBbox(whole).tolist(), "area": int(seen.sum()), "iscrowd": 0}
    entry["occluded"] = bool(seen.sum() < 0.9 * shape.sum())
    if masks:
        entry["segmentation"] = {**visible, "counts": visible["counts"].decode()}
    return entry
