"""Reading COCO JSON: either images with annotations, or a detector's list of results."""

import math
from pathlib import Path
from typing import Any

from comp_keras.core.class_names import canonical_name
from comp_keras.data.formats.annotations import (
    Annotation,
    ImageAnnotations,
    ParsedLabels,
    Request,
    as_number,
    read_json,
)
from comp_keras.data.formats.coco_ids import Id, IdIndex, as_id, is_coco, loose_id
from comp_keras.data.formats.coco_results import complete_results
from comp_keras.data.formats.fields import as_size, set_attributes
from comp_keras.data.formats.layouts import image_folders
from comp_keras.data.formats.shapes import turned_box

_PLACEHOLDER_CLASSES = ("_background_", "__ignore__")  # labelme lists these as categories.


def read_coco(request: Request) -> ParsedLabels:
    path = request.path
    content = read_json(path)
    parsed = ParsedLabels(image_folders(path), [path])
    if isinstance(content, list):
        content = complete_results(content, request, parsed)
    if not is_coco(content):
        raise ValueError(
            f"{path} is not in COCO's instance format, which needs `images`, `annotations` and "
            "`categories`, or is a list of results. Export it as COCO JSON."
        )
    names, images = _category_names(content, path), _images(content["images"], path, parsed)
    category_ids, image_ids, used = IdIndex(names), IdIndex(images), set()
    for position, entry in enumerate(content["annotations"], start=1):
        where = f"{path} annotation {position}"
        if not isinstance(entry, dict):
            parsed.skipped.add("annotations that are not JSON objects", where)
        elif (image := image_ids.find(stated := entry.get("image_id"))) is None:
            parsed.skipped.add("annotations of unlisted images", f"{where} (id {as_id(stated)})")
        elif (category := category_ids.find(stated := entry.get("category_id"))) is None:
            parsed.skipped.add(
                "annotations of unlisted categories", f"{where} (id {as_id(stated)})"
            )
        else:
            images[image].annotations.append(_annotation(entry, names[category], where))
            used.add(category)
    parsed.images = list(images.values())
    unused = _parents_and_placeholders(content["categories"]) - used
    classes = {key: name for key, name in names.items() if key not in unused}
    parsed.class_names = list(dict.fromkeys(classes.values()))
    # If categories share a name, the class takes the id of the first that has annotations.
    ranked = sorted(classes, key=lambda key: key not in used)
    id_of = {classes[key]: key for key in reversed(ranked)}
    parsed.category_ids = {name: id_of[name] for name in parsed.class_names}
    return parsed


def _category_names(content: dict[str, Any], path: Path) -> dict[Id, str]:
    """Map category ids to names, in the order of the ids."""
    entries = content["categories"]
    if not all(isinstance(entry, dict) and {"id", "name"} <= entry.keys() for entry in entries):
        raise ValueError(f"Each of the `categories` in {path} needs an `id` and a `name`.")
    names: dict[Id, str] = {}
    for entry in entries:
        key, name = as_id(entry["id"]), canonical_name(str(entry["name"]).strip())
        if names.setdefault(key, name) != name:
            raise ValueError(f"{path} gives several categories the id {key}. Give each its own.")
    order = sorted(names, key=lambda key: (isinstance(loose_id(key), str), loose_id(key)))
    return {key: names[key] for key in order}


def _parents_and_placeholders(entries: list[Any]) -> set[Id]:
    """Return the categories that are no classes, unless they have annotations.

    Roboflow adds a parent to every export, which may have the name of one of its classes. That
    class is then its own `supercategory`.
    """
    parents = {str(entry.get("supercategory")) for entry in entries}
    return {
        as_id(entry["id"])
        for entry in entries
        if entry["name"] in _PLACEHOLDER_CLASSES
        or (str(entry["name"]) in parents and entry.get("supercategory") != entry["name"])
    }


def _images(entries: list[Any], path: Path, parsed: ParsedLabels) -> dict[Id, ImageAnnotations]:
    images: dict[Id, ImageAnnotations] = {}
    for position, entry in enumerate(entries, start=1):
        name = isinstance(entry, dict) and (entry.get("file_name") or entry.get("coco_url"))
        if not isinstance(name, str) or "id" not in entry:
            parsed.skipped.add(
                "images without a `file_name` or an `id`", f"{path} image {position}"
            )
            continue
        key, size = as_id(entry["id"]), as_size(entry.get("height"), entry.get("width"))
        image = ImageAnnotations([name], f"{name} in {path}", size=size, image_id=key)
        if images.setdefault(key, image).names != image.names:
            raise ValueError(f"{path} gives several images one id, {key}. Give each its own.")
    return images


def _annotation(entry: dict[str, Any], name: str, where: str) -> Annotation:
    annotation = Annotation(name, None, where, segmentation=entry.get("segmentation") or None)
    attributes = entry["attributes"] if isinstance(entry.get("attributes"), dict) else {}
    if box := entry.get("bbox"):
        fits = isinstance(box, list) and len(box) == 4
        left, top, width, height = map(as_number, box) if fits else [math.nan] * 4
        annotation.box = (left, top, left + width, top + height)
        # CVAT writes a turned rectangle as it was before the turn. A mask is turned already.
        if not annotation.segmentation:
            annotation.box = turned_box(annotation.box, as_number(attributes.get("rotation") or 0))
    set_attributes(annotation, entry, attributes)
    return annotation
