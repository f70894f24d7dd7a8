"""COCO JSON: a set of images with annotations, or a detector's list of results."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from comp_keras.data.formats.annotations import (
    Annotation,
    ImageAnnotations,
    LimitError,
    ParsedLabels,
    Request,
    flag,
    number,
    read_json,
)
from comp_keras.data.formats.finding import ImageFinder, child, existing

_PARTS = ("images", "annotations", "categories")
_EMPTY_CLASSES = ("_background_", "__ignore__")  # As labelme lists them.


def read_coco(request: Request) -> ParsedLabels:
    path = request.path
    content = read_json(path)
    reading = ParsedLabels(image_folders(path), [path])
    if isinstance(content, list):
        content = _complete_results(content, request, reading)
    if not is_coco(content):
        raise ValueError(
            f"{path} is not in COCO's instance format, which needs `images`, `annotations` and "
            "`categories`, or is a list of results. Export it as COCO JSON."
        )
    names = category_names(content, path)
    reading.class_names = list(dict.fromkeys(names.values()))
    reading.category_ids = {name: key for key, name in reversed(names.items())}
    sheets = _sheets(content["images"], path, reading)
    for place, entry in enumerate(content["annotations"], start=1):
        where = f"{path} annotation {place}"
        if not isinstance(entry, dict):
            reading.skipped.add("annotations that are not JSON objects", where)
        elif (image_id := as_id(entry.get("image_id"))) not in sheets:
            reading.skipped.add("annotations of unlisted images", f"{where} (id {image_id})")
        elif (category := as_id(entry.get("category_id"))) not in names:
            reading.skipped.add("annotations of unlisted categories", f"{where} (id {category})")
        else:
            sheets[image_id].marks.append(_mark(entry, names[category], where))
    reading.sheets = list(sheets.values())
    return reading


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and all(isinstance(content.get(key), list) for key in _PARTS)


def as_id(value: Any) -> int | str:
    """Make 1, 1.0 and "1" one id, since exporters mix them."""
    if isinstance(value, int):
        return value
    text = str(value).strip().removesuffix(".0") if isinstance(value, str | float) else "none"
    return int(text) if text.isdecimal() and len(text) < 100 else text


def category_names(content: dict[str, Any], path: Path) -> dict[int | str, str]:
    """Map ids to names, in the ids' order. An empty parent or background class is left out."""
    entries = content["categories"]
    if not all(isinstance(entry, dict) and {"id", "name"} <= entry.keys() for entry in entries):
        raise ValueError(f"Each of the `categories` in {path} needs an `id` and a `name`.")
    names: dict[int | str, str] = {}
    for entry in entries:
        key, name = as_id(entry["id"]), str(entry["name"]).strip()
        if names.setdefault(key, name) != name:
            raise ValueError(f"{path} gives several categories the id {key}. Give each its own.")
    used = {as_id(a.get("category_id")) for a in content["annotations"] if isinstance(a, dict)}
    parents = {str(e.get("supercategory")) for e in entries if e.get("supercategory") != e["name"]}
    return {
        key: names[key]
        for key in sorted(names, key=lambda key: (isinstance(key, str), key))
        if key in used or names[key] not in (*parents, *_EMPTY_CLASSES)
    }


def image_folders(path: Path) -> list[Path]:
    """List where the images of a file such as `annotations/instances_val2017.json` may be."""
    folder, part = path.parent, path.stem.rpartition("_")[2].lower()
    folders = [child(folder, path.stem.lower(), part), folder]
    if folder.absolute().name.lower() in ("annotations", "labels"):
        images = child(folder.absolute().parent, "images", "data")
        folders += [child(folder.absolute().parent, part), images and child(images, part), images]
    return [folder for folder in existing(folders) if folder.is_dir()]


def _sheets(
    images: list[Any], path: Path, reading: ParsedLabels
) -> dict[int | str, ImageAnnotations]:
    sheets: dict[int | str, ImageAnnotations] = {}
    for place, image in enumerate(images, start=1):
        name = isinstance(image, dict) and (image.get("file_name") or image.get("coco_url"))
        if not isinstance(name, str) or "id" not in image:
            reading.skipped.add("images without a `file_name` or an `id`", f"{path} image {place}")
            continue
        key, sides = as_id(image["id"]), [number(image.get(k)) for k in ("height", "width")]
        size = (int(sides[0]), int(sides[1])) if all(1 <= s < math.inf for s in sides) else None
        sheet = ImageAnnotations([name], f"{name} in {path}", size=size, image_id=key)
        if sheets.setdefault(key, sheet).names != sheet.names:
            raise ValueError(f"{path} gives several images one id, {key}. Give each its own.")
    return sheets


def _mark(entry: dict[str, Any], name: str, where: str) -> Annotation:
    mark = Annotation(name, None, where, outline=entry.get("segmentation") or None)
    if box := entry.get("bbox"):
        fits = isinstance(box, list) and len(box) == 4
        left, top, width, height = map(number, box) if fits else [math.nan] * 4
        mark.box = (left, top, left + width, top + height)
    mark.ignored = flag(entry.get("iscrowd"))
    mark.scores = number(entry["score"]) if "score" in entry else None
    stated = entry["attributes"] if isinstance(entry.get("attributes"), dict) else entry
    for key in ("truncated", "difficult", "occluded"):  # As CVAT and VOC's converters add them.
        setattr(mark, key, flag(stated[key]) if key in stated else None)
    return mark


def _complete_results(results: list[Any], request: Request, reading: ParsedLabels) -> Any:
    """Give results the images and categories that they lack, from a COCO file if there is one."""
    rows = [row for row in results if isinstance(row, dict) and "image_id" in row]
    if not rows:
        raise ValueError(f"{request.path} holds no COCO results, which each have an `image_id`.")
    if companion := _companion(rows, request):
        path, content = companion
        reading.roots = image_folders(path)
        reading.files.append(path)
        if path not in request.images:
            reading.assumed.add("COCO file beside the results gave the names", path)
        return {**content, "annotations": results}
    files = ImageFinder(request.images or reading.roots).files
    by_number = {as_id(path.stem): path.name for path in files}
    names = {as_id(row["image_id"]): row.get("file_name") for row in rows}
    images = [
        {"id": key, "file_name": name or by_number.get(key, str(key))}
        for key, name in names.items()
    ]
    categories = _result_categories(rows, request, reading)
    entries = [{"id": key, "name": name} for key, name in categories.items()]
    return {"images": images, "annotations": results, "categories": entries}


def _companion(rows: list[Any], request: Request) -> tuple[Path, Any] | None:
    """Find the COCO file that results refer to: among the `images`, or else beside them."""
    if given := [path for path in request.images if path.suffix.lower() == ".json"]:
        return given[0], read_json(given[0])
    wanted, fitting = {as_id(row["image_id"]) for row in rows}, []
    for path in sorted(request.path.parent.glob("*.[jJ][sS][oO][nN]")):
        try:
            content = None if path == request.path else read_json(path)
        except (LimitError, ValueError, OSError):
            continue
        if content and is_coco(content):
            listed = {as_id(e.get("id")) for e in content["images"] if isinstance(e, dict)}
            fitting += [(path, {**content, "annotations": []})] if wanted <= listed else []
    if len(fitting) > 1:
        raise ValueError(
            f"{request.path} may refer to {fitting[0][0]} or to {fitting[1][0]}. Pass the right "
            "one as `images` (--images)."
        )
    return fitting[0] if fitting else None


def _result_categories(
    rows: list[Any], request: Request, reading: ParsedLabels
) -> Mapping[Any, Any]:
    stated = {as_id(row.get("category_id")): row.get("category_name") for row in rows}
    if all(stated.values()):
        return stated
    if isinstance(request.classes, Mapping):
        return request.classes
    if request.classes is None:
        reading.assumed.add("class ids have no name, and are called by number", "", len(stated))
        return {key: str(key) for key in stated}
    count = len(request.classes)
    firsts = [first for first in (0, 1) if stated.keys() <= set(range(first, first + count))]
    if len(firsts) != 1:
        raise ValueError(
            f"Cannot tell which of the `classes` each `category_id` in {request.path} means. Pass "
            "`classes` as a dict from id to name, or the COCO file of the images as `images`."
        )
    return dict(enumerate(request.classes, start=firsts[0]))
