"""Reading COCO JSON: either images with annotations, or a detector's list of results."""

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
    as_flag,
    as_number,
    read_json,
)
from comp_keras.data.formats.finding import ImageFinder, child, existing

_SECTIONS = ("images", "annotations", "categories")
_PLACEHOLDER_CLASSES = ("_background_", "__ignore__")  # labelme lists these as categories.


def read_coco(request: Request) -> ParsedLabels:
    path = request.path
    content = read_json(path)
    parsed = ParsedLabels(_image_folders(path), [path])
    if isinstance(content, list):
        content = _complete_results(content, request, parsed)
    if not _is_coco(content):
        raise ValueError(
            f"{path} is not in COCO's instance format, which needs `images`, `annotations` and "
            "`categories`, or is a list of results. Export it as COCO JSON."
        )
    names = _category_names(content, path)
    parsed.class_names = list(dict.fromkeys(names.values()))
    parsed.category_ids = {name: key for key, name in reversed(names.items())}
    images = _images(content["images"], path, parsed)
    for position, entry in enumerate(content["annotations"], start=1):
        where = f"{path} annotation {position}"
        if not isinstance(entry, dict):
            parsed.skipped.add("annotations that are not JSON objects", where)
        elif (image_id := _as_id(entry.get("image_id"))) not in images:
            parsed.skipped.add("annotations of unlisted images", f"{where} (id {image_id})")
        elif (category := _as_id(entry.get("category_id"))) not in names:
            parsed.skipped.add("annotations of unlisted categories", f"{where} (id {category})")
        else:
            images[image_id].annotations.append(_annotation(entry, names[category], where))
    parsed.images = list(images.values())
    return parsed


def _is_coco(content: Any) -> bool:
    return isinstance(content, dict) and all(
        isinstance(content.get(key), list) for key in _SECTIONS
    )


def _as_id(value: Any) -> int | str:
    """Treat 1, 1.0 and "1" as the same id, because exporters mix them."""
    if isinstance(value, int):
        return value
    text = str(value).strip().removesuffix(".0") if isinstance(value, str | float) else "none"
    return int(text) if text.isdecimal() and len(text) < 100 else text


def _image_folders(path: Path) -> list[Path]:
    """List where the images of a file such as `annotations/instances_val2017.json` may be."""
    folder, split = path.parent, path.stem.rpartition("_")[2].lower()
    folders = [child(folder, path.stem.lower(), split), folder]
    if folder.absolute().name.lower() in ("annotations", "labels"):
        images = child(folder.absolute().parent, "images", "data")
        folders += [child(folder.absolute().parent, split), images and child(images, split), images]
    return [folder for folder in existing(folders) if folder.is_dir()]


def _category_names(content: dict[str, Any], path: Path) -> dict[int | str, str]:
    """Map category ids to names, in the order of the ids.

    A category without annotations is left out if it is a placeholder, or the `supercategory` of
    another one. Roboflow adds such a parent to every export.
    """
    entries = content["categories"]
    if not all(isinstance(entry, dict) and {"id", "name"} <= entry.keys() for entry in entries):
        raise ValueError(f"Each of the `categories` in {path} needs an `id` and a `name`.")
    names: dict[int | str, str] = {}
    for entry in entries:
        key, name = _as_id(entry["id"]), str(entry["name"]).strip()
        if names.setdefault(key, name) != name:
            raise ValueError(f"{path} gives several categories the id {key}. Give each its own.")
    used = {_as_id(a.get("category_id")) for a in content["annotations"] if isinstance(a, dict)}
    parents = {str(e.get("supercategory")) for e in entries if e.get("supercategory") != e["name"]}
    return {
        key: names[key]
        for key in sorted(names, key=lambda key: (isinstance(key, str), key))
        if key in used or names[key] not in (*parents, *_PLACEHOLDER_CLASSES)
    }


def _images(
    entries: list[Any], path: Path, parsed: ParsedLabels
) -> dict[int | str, ImageAnnotations]:
    images: dict[int | str, ImageAnnotations] = {}
    for position, entry in enumerate(entries, start=1):
        name = isinstance(entry, dict) and (entry.get("file_name") or entry.get("coco_url"))
        if not isinstance(name, str) or "id" not in entry:
            parsed.skipped.add(
                "images without a `file_name` or an `id`", f"{path} image {position}"
            )
            continue
        key, sides = _as_id(entry["id"]), [as_number(entry.get(k)) for k in ("height", "width")]
        size = (int(sides[0]), int(sides[1])) if all(1 <= s < math.inf for s in sides) else None
        image = ImageAnnotations([name], f"{name} in {path}", size=size, image_id=key)
        if images.setdefault(key, image).names != image.names:
            raise ValueError(f"{path} gives several images one id, {key}. Give each its own.")
    return images


def _annotation(entry: dict[str, Any], name: str, where: str) -> Annotation:
    annotation = Annotation(name, None, where, segmentation=entry.get("segmentation") or None)
    if box := entry.get("bbox"):
        fits = isinstance(box, list) and len(box) == 4
        left, top, width, height = map(as_number, box) if fits else [math.nan] * 4
        annotation.box = (left, top, left + width, top + height)
    annotation.ignored = as_flag(entry.get("iscrowd"))
    annotation.scores = as_number(entry["score"]) if "score" in entry else None
    stated = entry["attributes"] if isinstance(entry.get("attributes"), dict) else entry
    for key in ("truncated", "difficult", "occluded"):  # CVAT and converters from VOC add these.
        setattr(annotation, key, as_flag(stated[key]) if key in stated else None)
    return annotation


def _complete_results(results: list[Any], request: Request, parsed: ParsedLabels) -> Any:
    """Turn a list of results into a whole COCO file, by adding the images and the categories.

    They are taken from the COCO file that the results refer to, if one is found.
    """
    rows = [row for row in results if isinstance(row, dict) and "image_id" in row]
    if not rows:
        raise ValueError(f"{request.path} holds no COCO results, which each have an `image_id`.")
    if dataset := _find_dataset_file(rows, request):
        path, content = dataset
        parsed.roots = _image_folders(path)
        parsed.files.append(path)
        if path not in request.images:
            parsed.assumed.add("COCO file beside the results gave the names", path)
        return {**content, "annotations": results}
    files = ImageFinder(request.images or parsed.roots).files
    by_number = {_as_id(path.stem): path.name for path in files}
    names = {_as_id(row["image_id"]): row.get("file_name") for row in rows}
    images = [
        {"id": key, "file_name": name or by_number.get(key, str(key))}
        for key, name in names.items()
    ]
    categories = _result_categories(rows, request, parsed)
    entries = [{"id": key, "name": name} for key, name in categories.items()]
    return {"images": images, "annotations": results, "categories": entries}


def _find_dataset_file(rows: list[Any], request: Request) -> tuple[Path, Any] | None:
    """Find the COCO file that results refer to: among the given `images`, or in their folder."""
    if given := [path for path in request.images if path.suffix.lower() == ".json"]:
        return given[0], read_json(given[0])
    wanted, fitting = {_as_id(row["image_id"]) for row in rows}, []
    for path in sorted(request.path.parent.glob("*.[jJ][sS][oO][nN]")):
        try:
            content = None if path == request.path else read_json(path)
        except (LimitError, ValueError, OSError):
            continue
        if content and _is_coco(content):
            listed = {_as_id(e.get("id")) for e in content["images"] if isinstance(e, dict)}
            fitting += [(path, {**content, "annotations": []})] if wanted <= listed else []
    if len(fitting) > 1:
        raise ValueError(
            f"{request.path} may refer to {fitting[0][0]} or to {fitting[1][0]}. Pass the right "
            "one as `images` (--images)."
        )
    return fitting[0] if fitting else None


def _result_categories(
    rows: list[Any], request: Request, parsed: ParsedLabels
) -> Mapping[Any, Any]:
    """Name the category ids of results that have no COCO file."""
    stated = {_as_id(row.get("category_id")): row.get("category_name") for row in rows}
    if all(stated.values()):
        return stated
    if isinstance(request.classes, Mapping):
        return request.classes
    if request.classes is None:
        parsed.assumed.add("class ids have no name, and are called by number", "", len(stated))
        return {key: str(key) for key in stated}
    count = len(request.classes)
    firsts = [first for first in (0, 1) if stated.keys() <= set(range(first, first + count))]
    if len(firsts) != 1:
        raise ValueError(
            f"Cannot tell which of the `classes` each `category_id` in {request.path} means. Pass "
            "`classes` as a dict from id to name, or the COCO file of the images as `images`."
        )
    return dict(enumerate(request.classes, start=firsts[0]))
