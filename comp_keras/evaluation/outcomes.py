"""What `comp-keras evaluate` measures: each prediction, the figures, and the worst mistakes.

`evaluate_files` and `evaluate_boxes` give one class per object, and the accuracy. A multi-label
model is measured on whole photos instead, by `evaluate_photos`. `report.py` shows either result as
a page. Each image is decoded once: a mistake keeps the few pixels that the page needs to draw it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from comp_keras.compnet.amodal.explain import PhotoRunner
from comp_keras.core.aliases import Array
from comp_keras.core.class_names import match_classes
from comp_keras.core.sequences import batched
from comp_keras.core.tensors import BATCH_SIZE
from comp_keras.data.coco import LEVEL_STARTS, level_of, mask_hidden_share
from comp_keras.data.folders import ImageFolder
from comp_keras.data.photos import Photo, Photos, largest_areas, marked_hidden
from comp_keras.evaluation.audit import Audit, Draw, Highest, Place, object_entry, photo_entry
from comp_keras.evaluation.metrics import (
    average_precision_by_size,
    average_precisions,
    top_k_accuracy,
)
from comp_keras.evaluation.photo_plot import box_thumbnail, plot_box, plot_crop, thumbnail
from comp_keras.models.image_runner import ImageRunner

MAX_MISTAKES = 24  # How many mistakes a report shows. This limit keeps the page small.
# A multi-label model finds a class from this probability up: it is likelier there than not.
PRESENT = 0.5
WHOLE = 0.05  # An object that is hidden by less counts as whole.
# How a label file can mark an object. It is clean if the file has marks, but none on it.
CLEAN, OCCLUDED, TRUNCATED, DIFFICULT = "clean", "occluded", "truncated", "difficult"
UNKNOWN = "occlusion unknown"  # KITTI's occlusion level 3, or a visibility that is left open.

# Takes files or photos, and yields each with its pixels. It may leave out those that are damaged.
Decode = Callable[[Sequence[Any]], Iterable[tuple[Any, Array]]]


class Outcome(NamedTuple):
    """The label and the prediction of one object. What is not known of it is NaN or empty."""

    label: int
    predicted: int
    hidden_share: float  # The model's estimate of how much of the object is hidden.
    mark: str  # `CLEAN`, `OCCLUDED`, `UNKNOWN`, `TRUNCATED` or `DIFFICULT`.
    level: str  # "L0" to "L3": how much of it the label file's other masks hide.
    true_share: float = math.nan  # The hidden share, by the label file's visibility.


class Mistake(NamedTuple):
    """A wrong answer. One of a multi-label model has only a `label`, or only a `predicted`."""

    where: str  # The file, and for a box the object's number and box.
    label: str | None  # The class that was missed.
    predicted: str | None  # The class that was found wrongly.
    probability: float  # That of `predicted`, or else that of `label`.
    hidden_share: float
    draw: Draw


@dataclasses.dataclass
class Outcomes:
    """The outcomes of all objects, but those in the image files of `left_out`.

    As in PASCAL VOC, objects that are marked difficult do not count towards the accuracy. They
    appear only in the accuracy by mark. The mistakes and the audit have all objects.
    """

    class_names: list[str]
    left_out: Container[Path] = ()
    rows: list[Outcome] = dataclasses.field(default_factory=list)
    mistakes: Highest[Mistake] = dataclasses.field(default_factory=lambda: Highest(MAX_MISTAKES))
    audit: Audit = dataclasses.field(default_factory=Audit)

    def add(
        self,
        place: Place,
        label: int,
        outputs: dict[str, Array],
        draw: Draw,
        mark: str = "",
        level: str = "",
        true_share: float = math.nan,
    ) -> None:
        """Record an object, given the model's outputs for it."""
        predicted = int(outputs["probabilities"].argmax())
        hidden_share = float(outputs.get("hidden_share", math.nan))
        if place.file not in self.left_out:
            self.rows.append(Outcome(label, predicted, hidden_share, mark, level, true_share))
        self.audit.add(object_entry(place, label, outputs, self.class_names), draw)
        if predicted != label and mark != DIFFICULT:
            names = self.class_names[label], self.class_names[predicted]
            probability = float(outputs["probabilities"][predicted])
            self.mistakes.add(
                probability, Mistake(str(place), *names, probability, hidden_share, draw)
            )

    @property
    def counted(self) -> list[Outcome]:
        """The objects that are not marked difficult, or all objects if every one is."""
        return [row for row in self.rows if row.mark != DIFFICULT] or self.rows

    def summary(self) -> dict[str, Any]:
        """Return the overall accuracy, and that by class, mark, level and hidden share if known.

        Without any object, or for a model of one class, the accuracy is NaN.
        """
        rows, shares = self.counted, _share_errors(self.rows)
        if not rows or len(self.class_names) == 1:
            return {"images": len(rows), "accuracy": math.nan} | shares
        groups: dict[str, Any] = {
            "classes": _accuracy_by(rows, lambda row: self.class_names[row.label]),
            "marks": _accuracy_by(self.rows, lambda row: row.mark),
            "levels": _accuracy_by(rows, lambda row: row.level),
            "hidden": _accuracy_by(rows, lambda row: _hidden_range(row.hidden_share)),
        }
        groups["not_measured"] = [x for x in self.class_names if x not in groups["classes"]]
        return _accuracy(rows) | {key: group for key, group in groups.items() if group} | shares


@dataclasses.dataclass
class MultiLabelOutcomes:
    """What a multi-label model finds in whole photos. The lists have one entry per photo."""

    class_names: list[str]
    left_out: Container[Path] = ()  # These files count only in the mistakes and the audit.
    areas: list[Array] = dataclasses.field(default_factory=list)  # As from `largest_areas`.
    probabilities: list[Array] = dataclasses.field(default_factory=list)
    mistakes: Highest[Mistake] = dataclasses.field(default_factory=lambda: Highest(MAX_MISTAKES))
    audit: Audit = dataclasses.field(default_factory=Audit)

    def add(self, path: Path, areas: Array, probabilities: Array, draw: Draw) -> None:
        """Record a photo. Only the class that it is most wrong about counts as its mistake."""
        if path not in self.left_out:
            self.areas.append(areas)
            self.probabilities.append(probabilities)
        worst = int(np.abs((areas > 0) - probabilities).argmax())
        name, probability = self.class_names[worst], float(probabilities[worst])
        self.audit.add(photo_entry(path, name, areas[worst] > 0, probability), draw)
        if (probability >= PRESENT) != (areas[worst] > 0):
            label, predicted = (name, None) if areas[worst] > 0 else (None, name)
            mistake = Mistake(str(path), label, predicted, probability, math.nan, draw)
            self.mistakes.add(abs((areas[worst] > 0) - probability), mistake)

    def summary(self) -> dict[str, Any]:
        """Return the mAP, the top-k accuracy, the AP per class, and the mAP by object size."""
        if not self.areas:
            return {"images": 0, "mean_average_precision": math.nan}
        areas, scores = np.array(self.areas), np.array(self.probabilities)
        labels = (areas > 0).astype("float32")
        precisions = average_precisions(labels, scores)
        return {
            "images": len(self.areas),
            "mean_average_precision": float(np.nanmean(precisions)),
            "top_k_accuracy": top_k_accuracy(labels, scores),
            "average_precision": dict(zip(self.class_names, precisions.tolist(), strict=True)),
            "by_size": average_precision_by_size(areas, scores),
        }


def evaluate_files(
    runner: ImageRunner, folder: ImageFolder, decode: Decode, left_out: Container[Path] = ()
) -> Outcomes:
    """Classify each image of class folders, and compare the prediction with its label."""
    outcomes = Outcomes(runner.class_names, left_out)
    labels = dict(zip(folder.paths, folder.labels.tolist(), strict=True))
    for path, pixels, outputs in _classify_whole(runner, decode(folder.paths)):
        draw = functools.partial(plot_crop, pixels, outputs.get("occlusion"))
        outcomes.add(Place(path), labels[path], outputs, draw)
    return outcomes


def evaluate_boxes(
    runner: PhotoRunner, photos: Photos, decode: Decode, left_out: Container[Path] = ()
) -> Outcomes:
    """Classify each box of the model's classes, and compare the prediction with its label.

    The boxes of other classes are not counted, but the model still sees them as neighbours.
    """
    outcomes = Outcomes(runner.image_runner.class_names, left_out)
    model_labels = match_classes(photos.class_names, outcomes.class_names)
    for photo, image in decode([p for p in photos if (model_labels[p.labels] >= 0).any()]):
        explanation, labels = runner(image, photo.boxes), model_labels[photo.labels]
        for row in np.flatnonzero(labels >= 0).tolist():
            # These are copies, or a mistake that is kept would hold all masks of its photo.
            outputs = {key: values[row].copy() for key, values in explanation.items()}
            masks = outputs.get("visible"), outputs.get("shape")
            outcomes.add(
                Place(photo.path, row, photo.boxes[row].tolist()),
                int(labels[row]),
                outputs,
                functools.partial(plot_box, *box_thumbnail(image, photo.boxes[row]), *masks),
                mark_of(photo, row),
                _occlusion_level(photo, row),
                math.nan if photo.visibility is None else 1 - float(photo.visibility[row]),
            )
    return outcomes


def evaluate_photos(
    runner: ImageRunner, photos: Photos, decode: Decode, left_out: Container[Path] = ()
) -> MultiLabelOutcomes:
    """Classify whole photos with a multi-label model. A photo's labels are its boxes' classes."""
    outcomes = MultiLabelOutcomes(runner.class_names, left_out)
    areas = dict(zip(photos, largest_areas(photos.with_classes(runner.class_names)), strict=True))
    for photo, pixels, outputs in _classify_whole(runner, decode(photos)):
        draw = functools.partial(plot_crop, pixels, None)
        outcomes.add(photo.path, areas[photo], outputs["probabilities"], draw)
    return outcomes


def _classify_whole(
    runner: ImageRunner, decoded: Iterable[tuple[Any, Array]]
) -> Iterator[tuple[Any, Array, dict[str, Array]]]:
    """Yield each file or photo with its thumbnail and outputs. No batch holds full-size images."""
    shrunk = ((source, thumbnail(image), runner.resize(image)) for source, image in decoded)
    for batch in batched(shrunk, BATCH_SIZE):
        outputs = runner.classify_resized(resized for *_, resized in batch)
        for row, (source, pixels, _) in enumerate(batch):
            yield source, pixels, {key: values[row] for key, values in outputs.items()}


def mark_of(photo: Photo, row: int) -> str:
    """Return how the label file marks an object, or "" if the file has no marks at all.

    If several marks apply, the first of difficult, truncated, occluded and unknown counts.
    """
    columns = {
        DIFFICULT: photo.difficult,
        TRUNCATED: photo.truncated,
        OCCLUDED: marked_hidden(photo),
        UNKNOWN: _occlusion_unknown(photo),
    }
    stated = {mark: column[row] for mark, column in columns.items() if column is not None}
    return next((mark for mark, value in stated.items() if value), CLEAN if stated else "")


def _occlusion_unknown(photo: Photo) -> Array | None:
    if photo.occluded is not None:
        return ~np.isin(photo.occluded, (0, 1, 2))
    return None if photo.visibility is None else np.isnan(photo.visibility)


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


def _share_errors(rows: list[Outcome]) -> dict[str, Any]:
    """Score the hidden shares of the objects that have a visibility, if there are any."""
    pairs = np.array([(row.hidden_share, row.true_share) for row in rows]).reshape(-1, 2)
    found, true = pairs[np.isfinite(pairs).all(axis=1)].T
    if not len(true):
        return {}
    whole = found[true < WHOLE]
    scores = {"objects": len(true), "mean_error": float(np.abs(found - true).mean())}
    return {"hidden_share": scores | {"of_whole": float(whole.mean()) if len(whole) else math.nan}}


def _accuracy_by(rows: list[Outcome], group_of: Callable[[Outcome], str]) -> dict[str, Any]:
    """Return the accuracy of each group. Objects whose group is "" are left out."""
    groups = itertools.groupby(sorted(rows, key=group_of), group_of)
    return {name: _accuracy(list(group)) for name, group in groups if name}


def _accuracy(rows: list[Outcome]) -> dict[str, Any]:
    correct = sum(row.predicted == row.label for row in rows)
    return {"images": len(rows), "accuracy": correct / len(rows)}


def share_text(scores: dict[str, float]) -> str:
    """Describe the `hidden_share` of a summary."""
    text = f"The hidden share is off by {scores['mean_error']:.2f} on {scores['objects']} objects"
    return text + ("." if math.isnan(x := scores["of_whole"]) else f", and {x:.2f} on whole ones.")
