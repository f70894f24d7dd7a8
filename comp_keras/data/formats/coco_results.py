"""Turning a detector's list of COCO results into a whole COCO file, with images and categories."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from comp_keras.data.formats.annotations import ParsedLabels, Request, read_json
from comp_keras.data.formats.coco_ids import IdIndex, as_id, is_coco, loose_id
from comp_keras.data.formats.finding import ANY_SUFFIX, ImageFinder
from comp_keras.data.formats.layouts import image_folders


def complete_results(results: list[Any], request: Request, parsed: ParsedLabels) -> Any:
    """Add images and categories, from the COCO file that the results refer to if there is one."""
    rows = [row for row in results if isinstance(row, dict) and "image_id" in row]
    if not rows:
        raise ValueError(f"{request.path} holds no COCO results, which each have an `image_id`.")
    if not (dataset := _find_dataset_file(rows, request)):
        images = _result_images(rows, request, parsed)
        categories = _result_categories(rows, request, parsed)
        entries = [{"id": key, "name": name} for key, name in categories.items()]
        return {"images": images, "annotations": results, "categories": entries}
    path, content = dataset
    if not is_coco(content):
        raise ValueError(
            f"{path} lists no COCO images and categories. Give the COCO file that does."
        )
    parsed.roots = image_folders(path)
    parsed.files.append(path)
    if path not in request.images:
        parsed.assumed.add("COCO file beside the results gave the names", path)
    listed = _ListedImages(content["images"])
    if all(map(listed.may_name_another, rows)):
        cause = "results were matched by image id, though each id is also another image's name"
        parsed.assumed.add(cause, request.path, len(rows))
    for row in rows:
        key = listed.id_of(row)
        row["image_id"] = (
            f"unknown for {row.get('file_name', row['image_id'])}" if key is None else key
        )
    return {**content, "annotations": results}


class _ListedImages:
    """Looks up the image of a result in a COCO file.

    Ultralytics takes each `image_id` from the file's name, while the COCO file has ids of its own.
    So a result's `file_name` counts before its id.
    """

    def __init__(self, entries: list[Any]) -> None:
        entries = [entry for entry in entries if isinstance(entry, dict) and "id" in entry]
        self._ids = IdIndex(as_id(entry["id"]) for entry in entries)
        self._by_name: dict[Any, set[Any]] = defaultdict(set)
        for entry in entries:
            for name in _forms(entry.get("file_name") or entry.get("coco_url")):
                self._by_name[name].add(as_id(entry["id"]))

    def id_of(self, row: dict[str, Any]) -> Any:
        """Return the id of a result's image, or None if no single image fits."""
        stated = self._ids.find(row["image_id"])
        if not row.get("file_name") and stated is not None:
            return stated
        fitting = self._named(row.get("file_name") or row["image_id"])
        return stated if stated in fitting else min(fitting) if len(fitting) == 1 else None

    def may_name_another(self, row: dict[str, Any]) -> bool:
        fitting = self._named(row["image_id"])
        return bool(fitting) and not row.get("file_name") and self.id_of(row) not in fitting

    def _named(self, name: Any) -> set[Any]:
        return next(filter(None, map(self._by_name.get, _forms(name))), set())


def _forms(name: Any) -> list[Any]:
    """List a file's name with all folders, with one, alone, and as an id made of its stem."""
    path = PurePosixPath(str(name).replace("\\", "/"))
    return [str(path), "/".join(path.parts[-2:]), path.name, loose_id(path.stem)]


def _find_dataset_file(rows: list[Any], request: Request) -> tuple[Path, Any] | None:
    """Find the COCO file that results refer to: among the given `images`, or in their folder."""
    if given := [path for path in request.images if path.suffix.lower() == ".json"]:
        return given[0], read_json(given[0])
    fitting = []
    for path in sorted(request.path.parent.glob("*.[jJ][sS][oO][nN]")):
        try:
            content = None if path == request.path else read_json(path)
        except (ValueError, OSError):
            continue
        if content and is_coco(content):
            listed = _ListedImages(content["images"])
            if all(listed.id_of(row) is not None for row in rows):
                fitting.append((path, {**content, "annotations": []}))
    if len(fitting) > 1:
        raise ValueError(
            f"{request.path} may refer to {fitting[0][0]} or to {fitting[1][0]}. Pass the right "
            "one as `images` (--images)."
        )
    return fitting[0] if fitting else None


def _result_images(rows: list[Any], request: Request, parsed: ParsedLabels) -> list[Any]:
    """List the images of results that have no COCO file, and give each row its image's id."""
    stems = {path.stem for path in ImageFinder(request.images or parsed.roots).files}
    by_number = {loose_id(stem): stem for stem in sorted(stems)}
    ids: dict[str, Any] = {}
    taken = set()
    for row in rows:
        key = as_id(row["image_id"])
        stem = str(key) if str(key) in stems else by_number.get(loose_id(key), str(key))
        name = str(row.get("file_name") or (stem + ANY_SUFFIX))
        if name not in ids:  # Files of one stem share an id, so the later ones go by their names.
            ids[name] = name if key in taken else key
            taken.add(key)
        row["image_id"] = ids[name]
    return [{"id": key, "file_name": name} for name, key in ids.items()]


def _result_categories(
    rows: list[Any], request: Request, parsed: ParsedLabels
) -> Mapping[Any, Any]:
    """Name the category ids of results that have no COCO file."""
    stated = {as_id(row.get("category_id")): row.get("category_name") for row in rows}
    if all(stated.values()):
        return stated
    names = request.classes
    if names is None:
        parsed.assumed.add("class ids have no name, and are called by number", "", len(stated))
        return {key: str(loose_id(key)) for key in stated}
    if not isinstance(names, Mapping):
        numbers, count = set(map(loose_id, stated)), len(names)
        firsts = [first for first in (0, 1) if numbers <= set(range(first, first + count))]
        if len(firsts) != 1:
            raise ValueError(
                f"Cannot tell which of the `classes` each `category_id` in {request.path} means. "
                "Pass `classes` as a dict from id to name, or the COCO file of the images as "
                "`images`."
            )
        names = dict(enumerate(names, start=firsts[0]))
    ids = IdIndex(stated)
    return {key if (own := ids.find(key)) is None else own: name for key, name in names.items()}
