"""What a classifier made of each labelled object, and its worst mistakes.

A multi-label classifier's figures on whole images.
"""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from comp_keras.compnet.amodal.explain import PhotoRunner
from comp_keras.core.aliases import Array
from comp_keras.core.class_names import match_classes
from comp_keras.core.progress import Progress
from comp_keras.data.coco import LEVEL_STARTS, CocoCrops, level_of, mask_hidden_share
from comp_keras.data.folders import ImageFolder, LabelledImages
from comp_keras.data.photos import Photo, Photos, largest_areas, marked_hidden
from comp_keras.evaluation.metrics import (
    average_precision_by_size,
    average_precisions,
    top_k_accuracy,
)
from comp_keras.evaluation.photo_plot import plot_box, plot_crop
from comp_keras.models.image_runner import ImageRunner

MOST_MISTAKES = 24
CLEAN, OCCLUDED, TRUNCATED, DIFFICULT = "clean", "occluded", "truncated", "difficult"
_BATCH_SIZE = 16


class Outcome(NamedTuple):
    """One object. What is not known of it is NaN or empty."""

    where: str
    label: int
    predicted: int
    probability: float  # Of the predicted class.
    hidden_share: float = math.nan  # As the model sees it.
    mark: str = ""  # `CLEAN`, `OCCLUDED`, `TRUNCATED` or `DIFFICULT`.
    level: str = ""  # Of occlusion, estimated from the masks of a label file.


@dataclasses.dataclass
class Outcomes:
    """All objects. As in VOC, those marked difficult count only in a figure of their own."""

    class_names: list[str]
    rows: list[Outcome] = dataclasses.field(default_factory=list)
    _worst: list[tuple[float, int, Callable[[], Figure]]] = dataclasses.field(default_factory=list)

    def add(self, outcome: Outcome, draw: Callable[[], Figure]) -> None:
        """Note an object. `draw` is kept only while it is among the most confident mistakes."""
        self.rows.append(outcome)
        if outcome.predicted != outcome.label and outcome.mark != DIFFICULT:
            heapq.heappush(self._worst, (outcome.probability, len(self.rows) - 1, draw))
            if len(self._worst) > MOST_MISTAKES:
                heapq.heappop(self._worst)

    @property
    def counted(self) -> list[Outcome]:
        return [row for row in self.rows if row.mark != DIFFICULT] or self.rows

    def mistakes(self) -> list[tuple[Outcome, Callable[[], Figure]]]:
        return [(self.rows[row], draw) for _, row, draw in sorted(self._worst, reverse=True)]

    def summary(self) -> dict[str, Any]:
        """Return the accuracy in all, and in each group that is known."""
        rows = self.counted
        groups = {
            "classes": _grouped(rows, lambda row: self.class_names[row.label]),
            "marks": _grouped(self.rows, lambda row: row.mark),
            "levels": _grouped(rows, lambda row: row.level),
            "hidden": _grouped(rows, lambda row: _share_range(row.hidden_share)),
        }
        return _accuracy(rows) | {key: group for key, group in groups.items() if group}


def evaluate_images(classifier: ImageRunner, data: LabelledImages) -> Outcomes:
    outcomes = Outcomes(classifier.class_names)
    levels = data.levels() if isinstance(data, CocoCrops) else [""] * len(data)
    for start in range(0, len(data), _BATCH_SIZE):
        rows = range(start, min(start + _BATCH_SIZE, len(data)))
        outputs = classifier.classify([data.read(row) for row in rows])
        for place, row in enumerate(rows):
            own = {key: values[place] for key, values in outputs.items()}
            where = str(data.paths[row]) if isinstance(data, ImageFolder) else f"image {row}"
            outcome = _outcome(where, data.labels[row], own)._replace(level=str(levels[row]))
            outcomes.add(outcome, _crop_drawer(data, row, own.get("occlusion")))
    return outcomes


def evaluate_photos(classifier: ImageRunner, photos: Photos, verbose: bool = True) -> Outcomes:
    """Score the objects of the model's classes, by name. All others still serve as neighbours."""
    outcomes, run = Outcomes(classifier.class_names), PhotoRunner(classifier)
    numbers = match_classes(photos.class_names, classifier.class_names)
    for photo in Progress(verbose)(photos, "Photos"):
        labels = numbers[photo.labels]
        if not (labels >= 0).any():
            continue
        scene = run(photo.read(), photo.boxes)
        for row in np.flatnonzero(labels >= 0).tolist():
            own = {key: values[row].copy() for key, values in scene.items()}
            outcome = _outcome(f"{photo.path} object {row}", labels[row], own)
            outcome = outcome._replace(mark=mark_of(photo, row), level=_level(photo, row))
            outcomes.add(outcome, _box_drawer(photo, row, own))
    return outcomes


def mark_of(photo: Photo, row: int) -> str:
    """Return a label file's verdict on an object, or nothing if the file gives none."""
    columns = {
        DIFFICULT: photo.difficult,
        TRUNCATED: photo.truncated,
        OCCLUDED: marked_hidden(photo),
    }
    stated = {mark: column[row] for mark, column in columns.items() if column is not None}
    return next((mark for mark, value in stated.items() if value), CLEAN if stated else "")


def _outcome(where: str, label: int, own: dict[str, Array]) -> Outcome:
    probabilities, hidden = own["probabilities"], float(own.get("hidden_share", math.nan))
    return Outcome(
        where, int(label), int(probabilities.argmax()), float(probabilities.max()), hidden
    )


def _crop_drawer(data: LabelledImages, row: int, occlusion: Array | None) -> Callable[[], Figure]:
    return lambda: plot_crop(data.read(row), occlusion)


def _box_drawer(photo: Photo, row: int, own: dict[str, Array]) -> Callable[[], Figure]:
    return lambda: plot_box(photo.read(), photo.boxes[row], own.get("visible"), own.get("shape"))


def _level(photo: Photo, row: int) -> str:
    if photo.run_lengths is None or photo.run_lengths[row] is None:
        return ""
    others = [mask for place, mask in enumerate(photo.run_lengths) if mask and place != row]
    return str(level_of(mask_hidden_share(photo.run_lengths[row], others)))


def _share_range(share: float) -> str:
    ends = [*LEVEL_STARTS.values(), 1]
    ranges = [f"{100 * low:.0f}-{high:.0%}" for low, high in itertools.pairwise(ends)]
    return "" if math.isnan(share) else ranges[np.digitize(share, ends[1:-1])]


def _grouped(rows: list[Outcome], name_of: Callable[[Outcome], str]) -> dict[str, Any]:
    groups = itertools.groupby(sorted(rows, key=name_of), name_of)
    return {name: _accuracy(list(group)) for name, group in groups if name}


def _accuracy(rows: list[Outcome]) -> dict[str, Any]:
    right = sum(row.predicted == row.label for row in rows)
    return {"images": len(rows), "accuracy": right / len(rows)}


_PHOTO_BATCH_SIZE = 16


def multi_label_summary(classifier: ImageRunner, photos: Photos) -> dict[str, Any]:
    """Return mAP, top-k accuracy, AP per class and mAP by object size, on whole images."""
    areas = largest_areas(photos.with_classes(classifier.class_names))
    batches = (
        photos[start : start + _PHOTO_BATCH_SIZE]
        for start in range(0, len(photos), _PHOTO_BATCH_SIZE)
    )
    outputs = (classifier.classify([photo.read() for photo in batch]) for batch in batches)
    scores = np.concatenate([output["probabilities"] for output in outputs])
    labels = (areas > 0).astype("float32")
    precisions = average_precisions(labels, scores)
    return {
        "images": len(photos),
        "mean_average_precision": float(np.nanmean(precisions)),
        "top_k_accuracy": top_k_accuracy(labels, scores),
        "average_precision": dict(zip(classifier.class_names, precisions.tolist(), strict=True)),
        "by_size": average_precision_by_size(areas, scores),
    }
