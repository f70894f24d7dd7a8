"""The file of `predict --coco`: one scored annotation per object, with its visible mask.

`COCOeval` pairs results with labels by their image ids and category ids, and gives an AP of 0
without a word if those differ. So the ids of a COCO source are kept, in their own JSON type, and
its boxes and masks lie on the picture that it labels, whatever that one's rotation and size.
"""

import itertools
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pycocotools import mask as mask_tools

from comp_keras.cli.outputs import note
from comp_keras.compnet.amodal.grid import enlarge_mask
from comp_keras.compnet.amodal.overlaps import hidden_by
from comp_keras.core.aliases import Array
from comp_keras.core.class_names import match_classes
from comp_keras.core.files import atomic_write
from comp_keras.data.formats.annotations import as_number, read_json
from comp_keras.data.images import Header
from comp_keras.data.masks import encode_window
from comp_keras.data.photos import Photo, Photos
from comp_keras.data.reframing import Reframing


class CocoOutput:
    """Collects the annotations of all photos, and writes them.

    An image or a class that has no id in the source gets one above all that are taken. For a
    source in another format than COCO, the ids therefore count from 1.
    """

    def __init__(self, photos: Photos, class_names: Sequence[str]) -> None:
        self._image_ids = _image_ids(photos)
        self._categories = [
            {"id": key, "name": name}
            for key, name in zip(_category_ids(photos, class_names), class_names, strict=True)
        ]
        self._annotations: list[dict[str, Any]] = []

    def add(self, photo: Photo, explanation: Mapping[str, Array]) -> None:
        """Add the objects of one photo, given what `explain_photo` returns for it."""
        first_id = len(self._annotations) + 1
        back = _to_source(photo)
        for row, (left, top, right, bottom) in enumerate(map(back.box, photo.boxes.tolist())):
            window, visible = enlarge_mask(explanation["visible"][row], photo.boxes[row])
            mask = back.mask(encode_window(visible > 0.5, window, photo.size))
            detector_score = 1.0 if photo.scores is None else float(photo.scores[row])
            probability = float(explanation["probabilities"][row].max())
            familiarity = float(explanation["familiarity"][row])
            annotation = {
                "id": first_id + row,
                "image_id": self._image_ids[photo],
                "category_id": self._categories[explanation["class_id"][row]]["id"],
                "bbox": [round(x, 2) for x in (left, top, right - left, bottom - top)],
                "segmentation": {"size": list(back.size), "counts": mask["counts"].decode()},
                "area": int(mask_tools.area(mask)),
                "iscrowd": 0,
                "score": probability * (detector_score if math.isfinite(detector_score) else 1),
                "hidden_share": float(explanation["hidden_share"][row]),
                "familiarity": None if math.isnan(familiarity) else familiarity,
                "behind": [first_id + other for other in hidden_by(explanation, row)],
            }
            self._annotations.append(annotation)

    def write(self, path: Path) -> None:
        """Write the file. Image names are relative to the deepest folder that holds all images."""
        files = {photo: Path(os.path.normpath(photo.path.absolute())) for photo in self._image_ids}
        folder = os.path.commonpath([file.parent for file in files.values()])
        images = [
            {
                "id": image_id,
                "file_name": files[photo].relative_to(folder).as_posix(),
                "height": _to_source(photo).size[0],
                "width": _to_source(photo).size[1],
            }
            for photo, image_id in self._image_ids.items()
        ]
        content = {"info": {}, "images": images, "categories": self._categories}
        with atomic_write(path) as draft, draft.open("w", encoding="ascii") as file:
            json.dump({**content, "annotations": self._annotations}, file)


def _to_source(photo: Photo) -> Reframing:
    if photo.image_id is None or photo.reframing is None:
        return Reframing(Header(photo.size, 1), photo.size)
    return photo.reframing.inverse


def _image_ids(photos: Photos) -> dict[Photo, Any]:
    stated = [photo.image_id for photo in photos if photo.image_id is not None]
    if shared := [key for key, count in Counter(stated).items() if count > 1]:
        first, second, *_ = (photo.path for photo in photos if photo.image_id == shared[0])
        raise ValueError(
            f"--coco cannot keep the image ids: {first} and {second} both have the id "
            f"{shared[0]!r}. Give --boxes one COCO file, or choose a --split."
        )
    free = _free_ids(stated)
    return {photo: next(free) if photo.image_id is None else photo.image_id for photo in photos}


def _category_ids(photos: Photos, class_names: Sequence[str]) -> list[Any]:
    """Return the id of each of the model's classes. Names are matched in any letter case."""
    ids = _ids_by_name(class_names, photos.category_ids)
    if None not in ids:
        return ids
    # The photos' classes leave some categories out, such as a parent without annotations.
    listed = list(_listed_categories(photos))
    unused = {name: key for name, key in listed if key not in photos.category_ids.values()}
    ids = [
        other if key is None else key
        for key, other in zip(ids, _ids_by_name(class_names, unused), strict=True)
    ]
    new = [name for name, key in zip(class_names, ids, strict=True) if key is None]
    if new and photos.category_ids:
        note(f"  {len(new)} classes are not in {photos.source} and get new ids, such as {new[0]!r}")
    free = _free_ids([*photos.category_ids.values(), *(key for _, key in listed)])
    return [next(free) if key is None else key for key in ids]


def _ids_by_name(names: Sequence[str], known: Mapping[str, Any]) -> list[Any]:
    """Return each name's id among the known ones, or None if it is not there."""
    ids = list(known.values())
    return [ids[match] if match >= 0 else None for match in match_classes(names, list(known))]


def _listed_categories(photos: Photos) -> Iterator[tuple[str, Any]]:
    """Yield the name and the id of every category in the COCO files that the photos come from."""
    for path in photos.label_files if photos.category_ids else ():
        if isinstance(content := read_json(path), dict):
            yield from (
                (str(entry["name"]).strip(), entry["id"]) for entry in content["categories"]
            )


def _free_ids(taken: Iterable[Any]) -> Iterator[int | str]:
    """Count on from the highest id that is taken, be it written as a number or as text.

    If all taken ids are text, so are the new ones, because pycocotools cannot sort a mixture.
    """
    taken = list(taken)
    numbers = (key if isinstance(key, int) else as_number(key) for key in taken)
    highest = max((math.floor(number) for number in numbers if math.isfinite(number)), default=0)
    free = itertools.count(max(highest, 0) + 1)
    return map(str, free) if taken and all(isinstance(key, str) for key in taken) else free
