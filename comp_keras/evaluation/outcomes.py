"""What `comp-keras evaluate` measures: a prediction for each labelled object, and the accuracy.

`evaluate_files` and `evaluate_boxes` serve single-label models, and `report.py` shows their result
as a page. A multi-label model is measured on whole photos instead, by `multi_label_summary`.
"""

import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from comp_keras.compnet.amodal.explain import PhotoRunner
from comp_keras.core.aliases import Array
from comp_keras.core.class_names import match_classes
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import batched
from comp_keras.core.tensors import BATCH_SIZE
from comp_keras.data.coco import LEVEL_STARTS, level_of, mask_hidden_share
from comp_keras.data.folders import ImageFolder
from comp_keras.data.photos import Photo, Photos, largest_areas, marked_hidden
from comp_keras.evaluation.metrics import (
    average_precision_by_size,
    average_precisions,
    top_k_accuracy,
)
from comp_keras.evaluation.photo_plot import plot_box, plot_crop
from comp_keras.models.image_runner import ImageRunner

MAX_MISTAKES = 24  # How many mistakes a report shows. This limit keeps the page small.
# How a label file can mark an object. It is clean if the file has marks, but none on it.
CLEAN, OCCLUDED, TRUNCATED, DIFFICULT = "clean", "occluded", "truncated", "difficult"

Draw = Callable[[], Figure]  # Reads an object's image again, and draws the object.


class Outcome(NamedTuple):
    """The label and the prediction of one object. What is not known of it is NaN or empty."""

    where: str  # The file, and for a photo the object's number.
    label: int
    predicted: int
    probability: float  # That of the predicted class.
    hidden_share: float  # The model's estimate of how much of the object is hidden.
    mark: str  # `CLEAN`, `OCCLUDED`, `TRUNCATED` or `DIFFICULT`.
    level: str  # "L0" to "L3": how much of it the label file's other masks hide.


class _ClassifiedObject(NamedTuple):
    where: str
    label: int
    outputs: dict[str, Array]
    draw: Draw
    mark: str = ""
    level: str = ""


@dataclasses.dataclass
class Outcomes:
    """The outcomes of all objects, and a way to draw the most confident mistakes.

    As in PASCAL VOC, objects that are marked difficult do not count towards the accuracy. They
    appear only in the accuracy by mark.
    """

    class_names: list[str]
    rows: list[Outcome] = dataclasses.field(default_factory=list)
    # A heap of (probability, index in `rows`, draw), with the least confident mistake on top.
    _mistakes: list[tuple[float, int, Draw]] = dataclasses.field(default_factory=list)

    def add(self, outcome: Outcome, draw: Draw) -> None:
        """Record an object. `draw` is kept only while it is among the most confident mistakes."""
        self.rows.append(outcome)
        if outcome.predicted != outcome.label and outcome.mark != DIFFICULT:
            heapq.heappush(self._mistakes, (outcome.probability, len(self.rows) - 1, draw))
            if len(self._mistakes) > MAX_MISTAKES:
                heapq.heappop(self._mistakes)

    @property
    def counted(self) -> list[Outcome]:
        """The objects that are not marked difficult, or all objects if every one is."""
        return [row for row in self.rows if row.mark != DIFFICULT] or self.rows

    def worst_mistakes(self) -> list[tuple[Outcome, Draw]]:
        """Return the most confident mistakes, the most confident first."""
        return [(self.rows[row], draw) for _, row, draw in sorted(self._mistakes, reverse=True)]

    def summary(self) -> dict[str, Any]:
        """Return the overall accuracy, and that by class, mark, level and hidden share if known."""
        rows = self.counted
        groups = {
            "classes": _accuracy_by(rows, lambda row: self.class_names[row.label]),
            "marks": _accuracy_by(self.rows, lambda row: row.mark),
            "levels": _accuracy_by(rows, lambda row: row.level),
            "hidden": _accuracy_by(rows, lambda row: _hidden_range(row.hidden_share)),
        }
        return _accuracy(rows) | {key: group for key, group in groups.items() if group}


def evaluate_files(runner: ImageRunner, folder: ImageFolder) -> Outcomes:
    """Classify each image of class folders, and compare the prediction with its label."""
    return _outcomes(_classify_files(runner, folder), runner.class_names)


def evaluate_boxes(runner: PhotoRunner, photos: Photos, verbose: bool = True) -> Outcomes:
    """Classify each box of the model's classes, and compare the prediction with its label.

    The boxes of other classes are not counted, but the model still sees them as neighbours.
    """
    return _outcomes(_classify_boxes(runner, photos, verbose), runner.image_runner.class_names)


def _outcomes(objects: Iterator[_ClassifiedObject], class_names: list[str]) -> Outcomes:
    outcomes = Outcomes(class_names)
    for where, label, outputs, draw, mark, level in objects:
        predicted = int(outputs["probabilities"].argmax())
        probability = float(outputs["probabilities"][predicted])
        hidden_share = float(outputs.get("hidden_share", math.nan))
        outcomes.add(Outcome(where, label, predicted, probability, hidden_share, mark, level), draw)
    return outcomes


def _classify_files(runner: ImageRunner, folder: ImageFolder) -> Iterator[_ClassifiedObject]:
    for rows in batched(range(len(folder)), BATCH_SIZE):
        batch_outputs = runner.classify([folder.read(row) for row in rows])
        for index, row in enumerate(rows):
            outputs = {key: values[index] for key, values in batch_outputs.items()}
            draw = functools.partial(_draw_file, folder, row, outputs)
            yield _ClassifiedObject(str(folder.paths[row]), int(folder.labels[row]), outputs, draw)


def _classify_boxes(
    runner: PhotoRunner, photos: Photos, verbose: bool
) -> Iterator[_ClassifiedObject]:
    model_labels = match_classes(photos.class_names, runner.image_runner.class_names)
    for photo in Progress(verbose)(photos, "Photos"):
        labels = model_labels[photo.labels]
        if not (labels >= 0).any():
            continue
        explanation = runner(photo.read(), photo.boxes)
        for row in np.flatnonzero(labels >= 0).tolist():
            # These are copies, or a mistake that is kept would hold all masks of its photo.
            outputs = {key: values[row].copy() for key, values in explanation.items()}
            yield _ClassifiedObject(
                f"{photo.path} object {row}",
                int(labels[row]),
                outputs,
                functools.partial(_draw_box, photo, row, outputs),
                mark_of(photo, row),
                _occlusion_level(photo, row),
            )


def _draw_file(folder: ImageFolder, row: int, outputs: dict[str, Array]) -> Figure:
    return plot_crop(folder.read(row), outputs.get("occlusion"))


def _draw_box(photo: Photo, row: int, outputs: dict[str, Array]) -> Figure:
    return plot_box(photo.read(), photo.boxes[row], outputs.get("visible"), outputs.get("shape"))


def mark_of(photo: Photo, row: int) -> str:
    """Return how the label file marks an object, or "" if the file has no marks at all.

    If several marks apply, difficult goes before truncated, and truncated before occluded.
    """
    columns = {
        DIFFICULT: photo.difficult,
        TRUNCATED: photo.truncated,
        OCCLUDED: marked_hidden(photo),
    }
    stated = {mark: column[row] for mark, column in columns.items() if column is not None}
    return next((mark for mark, value in stated.items() if value), CLEAN if stated else "")


def _occlusion_level(photo: Photo, row: int) -> str:
    """Estimate an object's level from the labelled masks, or return "" if it has no mask."""
    if photo.run_lengths is None or photo.run_lengths[row] is None:
        return ""
    others = [mask for other, mask in enumerate(photo.run_lengths) if mask and other != row]
    return str(level_of(mask_hidden_share(photo.run_lengths[row], others)))


def _hidden_range(hidden_share: float) -> str:
    """Name the range that holds a hidden share, such as "20-40%". They are the levels' ranges."""
    edges = [*LEVEL_STARTS.values(), 1]
    ranges = [f"{100 * low:.0f}-{high:.0%}" for low, high in itertools.pairwise(edges)]
    return "" if math.isnan(hidden_share) else ranges[np.digitize(hidden_share, edges[1:-1])]


def _accuracy_by(rows: list[Outcome], group_of: Callable[[Outcome], str]) -> dict[str, Any]:
    """Return the accuracy of each group. Objects whose group is "" are left out."""
    groups = itertools.groupby(sorted(rows, key=group_of), group_of)
    return {name: _accuracy(list(group)) for name, group in groups if name}


def _accuracy(rows: list[Outcome]) -> dict[str, Any]:
    correct = sum(row.predicted == row.label for row in rows)
    return {"images": len(rows), "accuracy": correct / len(rows)}


def multi_label_summary(runner: ImageRunner, photos: Photos) -> dict[str, Any]:
    """Classify whole photos. Return the mAP, top-k accuracy, AP per class and mAP by size."""
    areas = largest_areas(photos.with_classes(runner.class_names))
    labels = (areas > 0).astype("float32")
    scores = runner.classify(photo.read() for photo in photos)["probabilities"]
    precisions = average_precisions(labels, scores)
    return {
        "images": len(photos),
        "mean_average_precision": float(np.nanmean(precisions)),
        "top_k_accuracy": top_k_accuracy(labels, scores),
        "average_precision": dict(zip(runner.class_names, precisions.tolist(), strict=True)),
        "by_size": average_precision_by_size(areas, scores),
    }
