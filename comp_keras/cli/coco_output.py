"""Explained photos as a COCO file."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pycocotools import mask as mask_tools

from comp_keras.compnet.amodal.grid import paste_mask
from comp_keras.compnet.amodal.overlaps import hidden_by
from comp_keras.core.aliases import Array
from comp_keras.core.class_names import match_classes
from comp_keras.core.files import atomic_write
from comp_keras.data.photos import Photos


class CocoOutput:
    """Collects one scored annotation per object, with its visible mask as RLE.

    Photos from a COCO file keep its image ids, and its category ids by name, so that `COCOeval`
    can score the result against that file. Other ids count on from 1.
    """

    def __init__(self, photos: Photos, class_names: Sequence[str]) -> None:
        self.photos, self.annotations = photos, list[dict[str, Any]]()
        self.image_ids = [
            number if photo.image_id is None else photo.image_id
            for number, photo in enumerate(photos, start=1)
        ]
        ids = list(photos.category_ids.values())
        last = max((key for key in ids if isinstance(key, int)), default=0)
        matches = match_classes(class_names, list(photos.category_ids))
        self.categories = [
            {"id": ids[match] if match >= 0 else last + number, "name": name}
            for number, (name, match) in enumerate(zip(class_names, matches, strict=True), start=1)
        ]

    def add(self, number: int, scene: Mapping[str, Array]) -> None:
        """Take the scene of the photo at that place."""
        photo, first_id = self.photos[number], len(self.annotations) + 1
        for row, (left, top, right, bottom) in enumerate(photo.boxes.tolist()):
            mask = paste_mask(scene["visible"][row], photo.boxes[row], photo.size)
            encoded = mask_tools.encode(mask.view("uint8"))
            detected = 1.0 if photo.scores is None else float(photo.scores[row])
            probability = float(scene["probabilities"][row].max())
            familiarity = float(scene["familiarity"][row])
            annotation = {
                "id": first_id + row,
                "image_id": self.image_ids[number],
                "category_id": self.categories[scene["class_id"][row]]["id"],
                "bbox": [round(x, 2) for x in (left, top, right - left, bottom - top)],
                "segmentation": {"size": list(photo.size), "counts": encoded["counts"].decode()},
                "area": int(mask_tools.area(encoded)),
                "iscrowd": 0,
                "score": probability * (detected if math.isfinite(detected) else 1),
                "hidden_share": float(scene["hidden_share"][row]),
                "familiarity": None if math.isnan(familiarity) else familiarity,
                "behind": [first_id + other for other in hidden_by(scene, row)],
            }
            self.annotations.append(annotation)

    def write(self, path: Path) -> None:
        """Write the file. Its images are named from the folder that holds them all."""
        files = [photo.path.absolute() for photo in self.photos]
        folder = os.path.commonpath([file.parent for file in files])
        images = [
            {"id": key, "file_name": file.relative_to(folder).as_posix()}
            | dict(zip(("height", "width"), photo.size, strict=True))
            for key, file, photo in zip(self.image_ids, files, self.photos, strict=True)
        ]
        content = {"info": {}, "images": images, "categories": self.categories}
        with atomic_write(path) as draft, draft.open("w", encoding="ascii") as file:
            json.dump({**content, "annotations": self.annotations}, file)
