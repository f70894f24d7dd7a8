"""Toy data that is drawn on the spot, so that demos and tests need no download."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, PngImagePlugin
from pycocotools import mask as mask_tools

from comp_keras.core.aliases import Array, PathLike
from comp_keras.core.checks import check_count
from comp_keras.data.clutter import clutter_image
from comp_keras.data.scenes import Cutouts, Scenes, compose_scenes

CLASS_NAMES = ("bicycle", "boat", "bus", "house")
_SOFTWARE = "comp_keras toy_photos"  # Its files name it, so that it can tell them from others.
_DRAWING_SIDE = 96  # The coordinates in `draw_shape` refer to a square of this many pixels.
_DARK, _GLASS = (25, 25, 30), (190, 225, 250)  # The colours of outlines and of windows.
# The layout of toy photos is set by hand.
_HEIGHT, _WIDTH = 150, 280
_SIDES = (70, 110)  # The range of an object's side, in pixels.
_MAX_OCCLUDED = 0.4  # The greatest fraction of an object that later objects may cover.


def toy_scenes(count: int, *, seed: int = 0, **layout: Any) -> Scenes:
    """Draw bicycles, boats, buses and houses of random colours and proportions, on clutter.

    Args:
        count: Number of scenes.
        seed: Another seed gives other objects and backgrounds.
        **layout: Passed to `compose_scenes`.

    Returns:
        The scenes with their masks.

    Examples:
        >>> toy_scenes(2, image_size=32, objects=2).object_labels.shape
        (2, 2)
    """
    object_rng, background_rng = np.random.default_rng(seed), np.random.default_rng(seed)
    labels = np.tile(np.arange(len(CLASS_NAMES)), 40)
    images = [draw_shape(CLASS_NAMES[label], object_rng) for label in labels]
    backgrounds = [clutter_image(background_rng) // 2 + 64 for _ in range(60)]
    return compose_scenes(
        Cutouts(images, labels, CLASS_NAMES), backgrounds, count, seed=seed, **layout
    )


def toy_photos(folder: PathLike, count: int, *, seed: int = 0, masks: bool = False) -> Path:
    """Draw photos of three objects each.

    Each box spans the whole object, although other objects may occlude up to 40% of it.

    Args:
        folder: Where they are written. They replace only earlier toy photos.
        count: Number of photos.
        seed: The same seed gives the same photos.
        masks: Whether the labels also have each object's visible mask.

    Returns:
        Their COCO file.

    Examples:
        >>> len(ck.data.read_boxes(ck.data.toy_photos("drawn", 2)))
        2
    """
    folder, rng = Path(folder), np.random.default_rng(seed)
    names = [f"drawing_{number:03}.png" for number in range(1, check_count("count", count) + 1)]
    for path in (folder / name for name in ("boxes.json", *names)):
        if path.exists() and not _is_ours(path):
            raise FileExistsError(f"{path} is no file of `toy_photos`. Choose another `folder`.")
    folder.mkdir(parents=True, exist_ok=True)
    signature = PngImagePlugin.PngInfo()
    signature.add_text("Software", _SOFTWARE)
    images, annotations = [], list[dict[str, Any]]()
    for number, name in enumerate(names, start=1):
        background = Image.fromarray(clutter_image(rng) // 3 + 110).resize((_WIDTH, _HEIGHT))
        labels = rng.integers(len(CLASS_NAMES), size=3).tolist()
        shapes = _paste([draw_shape(CLASS_NAMES[label], rng) for label in labels], background, rng)
        background.save(folder / name, pnginfo=signature)
        images.append({"id": number, "file_name": name, "height": _HEIGHT, "width": _WIDTH})
        for label, shape, seen in zip(labels, shapes, _visible(shapes), strict=True):
            entry = {"id": len(annotations) + 1, "image_id": number, "category_id": label + 1}
            annotations.append(entry | _coco_fields(shape, seen, masks))
    categories = [{"id": key, "name": name} for key, name in enumerate(CLASS_NAMES, start=1)]
    info = {"description": _SOFTWARE}
    content = {"info": info, "images": images, "annotations": annotations, "categories": categories}
    (folder / "boxes.json").write_text(json.dumps(content), "ascii")
    return folder / "boxes.json"


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return _SOFTWARE.encode() in file.read(100)


def draw_shape(name: str, rng: np.random.Generator) -> Array:
    """Draw one object of the named class as RGBA, with random colours, proportions and tilt."""
    image = Image.new("RGBA", (_DRAWING_SIDE, _DRAWING_SIDE))
    draw = ImageDraw.Draw(image)
    body, trim = (
        tuple(rng.permutation([230, 40, int(rng.integers(40, 230))]).tolist()) for _ in "12"
    )
    if name == "bicycle":
        for left in (2, 56):
            draw.ellipse((left, 46, left + 38, 84), outline=_DARK, width=6)
        draw.line((21, 65, 36, 34, 68, 34, 46, 65, 21, 65), fill=body, width=6, joint="curve")
        draw.line((75, 65, 65, 18, 54, 16), fill=trim, width=6)
        draw.rectangle((26, 22, 44, 29), fill=_DARK)
    elif name == "boat":
        draw.polygon((2, 66, 94, 66, 78, 88, 18, 88), fill=body, outline=_DARK, width=2)
        draw.polygon((52, 6, 88, 60, 52, 60), fill=(245, 245, 235), outline=_DARK, width=2)
        draw.polygon((44, 16, 44, 60, 12, 60), fill=trim, outline=_DARK, width=2)
        draw.line((48, 4, 48, 66), fill=_DARK, width=4)
    elif name == "bus":
        draw.rounded_rectangle((2, 16, 94, 74), 8, fill=body, outline=_DARK, width=2)
        for left in range(8, 80, 21):
            draw.rectangle((left, 24, left + 16, 44), fill=_GLASS, outline=_DARK, width=2)
        draw.rectangle((4, 51, 92, 56), fill=trim)
        for left in (12, 62):
            draw.ellipse((left, 62, left + 22, 84), fill=(170, 170, 170), outline=_DARK, width=7)
    else:
        draw.rectangle((12, 42, 84, 92), fill=body, outline=_DARK, width=2)
        draw.polygon((2, 42, 48, 4, 94, 42), fill=trim, outline=_DARK, width=2)
        draw.rectangle((56, 58, 74, 92), fill=(110, 70, 35), outline=_DARK, width=2)
        draw.rectangle((21, 54, 45, 78), fill=_GLASS, outline=_DARK, width=2)
        draw.line((33, 54, 33, 78, 33, 66, 21, 66, 45, 66), fill=_DARK, width=2)
    stretched = image.resize(
        tuple(rng.integers(int(0.85 * _DRAWING_SIDE), _DRAWING_SIDE + 1, 2).tolist())
    )
    tilted = stretched.rotate(rng.uniform(-8, 8), Image.Resampling.BILINEAR, expand=True)
    return np.ascontiguousarray(np.asarray(tilted)[:, :: rng.choice([1, -1])])


def _paste(drawings: list[Array], background: Image.Image, rng: np.random.Generator) -> list[Array]:
    """Paste RGBA drawings one after another, and return their masks before any occlusion."""
    shapes: list[Array] = []
    for drawing in drawings:
        piece = Image.fromarray(drawing).resize((int(rng.integers(*_SIDES)),) * 2)
        while True:
            corner = tuple(rng.integers(np.subtract(background.size, piece.size)).tolist())
            alpha = Image.new("L", background.size)
            alpha.paste(piece.getchannel("A"), corner)
            candidate = [*shapes, np.asarray(alpha) > 127]
            pairs = zip(candidate, _visible(candidate), strict=True)
            if all(seen.sum() > (1 - _MAX_OCCLUDED) * shape.sum() for shape, seen in pairs):
                break
        background.paste(piece, corner, piece)
        shapes = candidate
    return shapes


def _visible(shapes: list[Array]) -> list[Array]:
    """Return what remains of each mask when the later ones lie on top of it."""
    return [shape & ~np.any(shapes[row + 1 :], axis=0) for row, shape in enumerate(shapes)]


def _coco_fields(shape: Array, seen: Array, masks: bool) -> dict[str, Any]:
    whole, visible = (mask_tools.encode(np.asfortranarray(m, "uint8")) for m in (shape, seen))
    entry = {"bbox": mask_tools.toBbox(whole).tolist(), "area": int(seen.sum()), "iscrowd": 0}
    entry["occluded"] = bool(seen.sum() < 0.9 * shape.sum())
    if masks:
        entry["segmentation"] = {**visible, "counts": visible["counts"].decode()}
    return entry
