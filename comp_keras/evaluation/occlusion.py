"""The occlusion benchmark of Kortylewski et al. (2020), for any classifier.

Each image is classified clean, and then under each level and kind of synthetic occluder. One such
condition is a cell of the paper's table, and has a name such as "L0" or "L2/noise".
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import auc, roc_curve
from tqdm import tqdm

from comp_keras.core.aliases import Array, Size
from comp_keras.core.sequences import batched
from comp_keras.core.tensors import BATCH_SIZE
from comp_keras.data.folders import LabelledImages
from comp_keras.data.occluders import DIFFUSE, KINDS, LEVELS, Occluders
from comp_keras.data.resizing import resize_array
from comp_keras.evaluation.inputs import as_object_images
from comp_keras.evaluation.metrics import calibration_error
from comp_keras.evaluation.plots import plot_curves
from comp_keras.models.image_runner import ImageRunner

CLEAN = "L0"
CELLS = (CLEAN, *(f"{level}/{kind}" for level in LEVELS for kind in KINDS))  # The paper's 13.
DIFFUSE_CELLS = tuple(f"{level}/{DIFFUSE}" for level in LEVELS)  # Our addition: fences, foliage.
# The pixels' occlusion scores are counted in a histogram, so that memory does not grow with the
# data. The number of bins was set by hand. A test finds the AUC within 0.001 of the exact one.
_SCORE_BINS = 4000
_TEST_CLUTTER_SET = 2  # Adapting uses sets 0 and 1, so these generated textures are new to a model.


def evaluate_occlusion(
    model: keras.Model,
    data: Any,
    *,
    occluders: Sequence[Array] = (),
    diffuse: bool = True,
    seed: int = 0,
    verbose: bool = True,
    preprocess: str | keras.Layer | None = None,
    image_size: int | Size | None = None,
    resizing: str | None = None,
) -> "OcclusionReport":
    """Measure accuracy under each level and kind of occluder, and how well the model locates it.

    Args:
        model: A CompositionalNet, a taught model, or any Keras classifier.
        data: An `ImageFolder`, `ImageArrays`, `CocoCrops`, photos, a dataset, or a pair of arrays
            `(images, labels)`. The pixels range from 0 to 255, and classes are matched by name.
        occluders: RGB textures and RGBA cut-outs, as from `read_images`, that training did not
            see. If there are no textures or no cut-outs, generated ones are used.
        diffuse: Whether to add fences and foliage, which are reported apart from the 13 cells.
        seed: Seeds the occluders. Models with the same seed and input size see the same images.
        verbose: Whether to show progress on standard error.
        preprocess: As in `export`.
        image_size: As in `export`.
        resizing: As in `export`.

    Returns:
        An `OcclusionReport`.

    Examples:
        >>> data, options = (images, labels), {"preprocess": "raw", "verbose": False}
        >>> report = ck.evaluation.evaluate_occlusion(classifier, data, **options)
    """
    runner = ImageRunner(model, preprocess=preprocess, image_size=image_size, resizing=resizing)
    return run_benchmark(runner, data, occluders, diffuse=diffuse, seed=seed, verbose=verbose)


def check_single_label(runner: ImageRunner) -> None:
    if runner.multi_label:
        raise ValueError(
            "The occlusion benchmark needs one class per image, but the model is multi-label."
        )
    if len(runner.class_names) == 1:
        raise ValueError(
            "The occlusion benchmark measures accuracy, which one class does not have."
        )


def run_benchmark(
    runner: ImageRunner,
    data: Any,
    occluders: Sequence[Array],
    *,
    diffuse: bool = True,
    seed: int = 0,
    verbose: bool = True,
) -> "OcclusionReport":
    """As `evaluate_occlusion`. The data's classes are matched to the runner's class names."""
    check_single_label(runner)
    data = as_object_images(runner, data)
    report = OcclusionReport()
    cells = (*CELLS, *DIFFUSE_CELLS) if diffuse else CELLS
    batches = occluded_batches(data, runner.resize, occluders, cells, seed)
    with tqdm(total=len(cells) * len(data), desc="Occluding", disable=not verbose) as progress:
        for cell, images, masks, labels in batches:
            outputs = runner.classify(images)
            report.add(cell, labels, outputs["probabilities"], outputs.get("occlusion"), masks)
            progress.update(len(labels))
    return report


def occluded_batches(
    data: LabelledImages,
    resize: Callable[[Array], Any],
    occluders: Sequence[Array],
    cells: Sequence[str],
    seed: int,
) -> Iterator[tuple[str, list[Array], list[Array], Array]]:
    """Yield (cell, resized and occluded images, their occluders' masks, labels), batch by batch.

    An image's occluders depend only on the seed, the cell and the image's row. So they stay the
    same if other cells are left out.
    """
    painter = Occluders(occluders, clutter_set=_TEST_CLUTTER_SET)
    for rows in batched(range(len(data)), BATCH_SIZE):
        images = [np.asarray(resize(data.read(row))) for row in rows]
        objects = [_object_mask(data, row, image) for row, image in zip(rows, images, strict=True)]
        for cell in cells:
            if cell == CLEAN:
                yield cell, images, [], data.labels[rows]
                continue
            (level, kind), number = cell.split("/"), (*CELLS, *DIFFUSE_CELLS).index(cell)
            painted = [
                painter.paint(image, kind, level, np.random.default_rng([seed, number, row]), mask)
                for row, image, mask in zip(rows, images, objects, strict=True)
            ]
            occluded, masks = map(list, zip(*painted, strict=True))
            yield cell, occluded, masks, data.labels[rows]


def _object_mask(data: LabelledImages, row: int, image: Array) -> Array | None:
    """Return an object's mask at the size of its resized image, or None if it has no mask."""
    mask = data.read_mask(row)
    if mask is None or not mask.any():
        return None
    resized = resize_array(mask[..., None].astype("float32"), (image.shape[0], image.shape[1]))
    return resized[..., 0] > resized.max() / 2


@dataclasses.dataclass
class OcclusionReport:
    """The result of `evaluate_occlusion`. Print it for the table.

    Attributes:
        correct: For each cell, such as `"L0"` or `"L2/noise"`, whether each image was classified
            correctly.
        confidence: For each cell, the probability of each image's predicted class.

    Examples:
        >>> ck.evaluation.OcclusionReport({"L0": [True, False]}).accuracy
        {'L0': 0.5}
    """

    correct: dict[str, list[bool]] = dataclasses.field(default_factory=dict)
    confidence: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    # For each kind of occluder, pixel counts by (image correct, pixel occluded, score bin).
    _histograms: dict[str, Array] = dataclasses.field(default_factory=dict, repr=False)

    def add(
        self,
        cell: str,
        labels: Array,
        probabilities: Array,
        maps: Sequence[Array] | Array | None,
        masks: Sequence[Array],
    ) -> None:
        """Record one batch of a cell, with the model's occlusion `maps` and the true `masks`."""
        correct = probabilities.argmax(axis=1) == labels
        self.correct.setdefault(cell, []).extend(correct.tolist())
        self.confidence.setdefault(cell, []).extend(probabilities.max(axis=1).tolist())
        if maps is None or cell == CLEAN:
            return
        bins = _SCORE_BINS
        counts = self._histograms.setdefault(cell.split("/")[1], np.zeros((2, 2, bins), "int64"))
        for is_correct, scores, mask in zip(correct, maps, masks, strict=True):
            pixels = resize_array(scores[..., None], mask.shape)[..., 0]
            # This maps scores from -200 to 200 onto [0, 1], with the finest bins around 0.
            squashed = np.arcsinh(pixels) / 12 + 0.5
            index = np.clip(squashed * bins, 0, bins - 1).astype(int) + bins * mask
            counts[int(is_correct)] += np.bincount(index.ravel(), minlength=2 * bins).reshape(
                2, bins
            )

    @property
    def accuracy(self) -> dict[str, float]:
        return {cell: float(np.mean(rows)) for cell, rows in self.correct.items()}

    @property
    def image_means(self) -> Array:
        """Each image's accuracy over the 13 cells. Resample these for a confidence interval."""
        return np.mean([self.correct[cell] for cell in CELLS], axis=0)

    @property
    def mean_accuracy(self) -> float:
        return float(self.image_means.mean())

    @property
    def calibration_error(self) -> float:
        """The expected calibration error over the 13 cells together."""
        pooled = ([rows[cell] for cell in CELLS] for rows in (self.confidence, self.correct))
        confidence, correct = map(np.concatenate, pooled)
        return calibration_error(confidence, correct)

    def roc(self, kind: str, *, correct_only: bool = True) -> tuple[Array, Array] | None:
        """Give the ROC curve of the occlusion score as a detector of occluded pixels.

        Args:
            kind: The kind of occluder.
            correct_only: Whether to leave out the misclassified images.

        Returns:
            The false and the true positive rates over L1 to L3, or None if no pixels were counted.
        """
        counts = self._histograms[kind]
        counts = counts[1] if correct_only else counts.sum(axis=0)
        if not counts.any(axis=1).all():
            return None
        truth, score = np.nonzero(counts)
        return roc_curve(truth, score, sample_weight=counts[truth, score])[:2]

    def localization_auc(self, *, correct_only: bool = True) -> dict[str, float | None]:
        """Return the area under each kind's `roc`, or nothing if the model gives no maps."""
        curves = {kind: self.roc(kind, correct_only=correct_only) for kind in self._histograms}
        return {kind: float(auc(*curve)) if curve else None for kind, curve in curves.items()}

    def to_dict(self) -> dict[str, Any]:
        """Return the figures, as `evaluate --occlusion --json` prints them."""
        accuracy = self.accuracy
        return {
            "cells": {cell: accuracy[cell] for cell in CELLS},
            "mean": self.mean_accuracy,
            "diffuse": {cell: accuracy[cell] for cell in DIFFUSE_CELLS if cell in accuracy},
            "calibration_error": self.calibration_error,
            "localization_auc": {
                "correct_images": self.localization_auc(),
                "all_images": self.localization_auc(correct_only=False),
            },
        }

    def plots(self) -> dict[str, Figure]:
        """Return the figures `"accuracy"` and, if the model has maps, `"localization"`."""
        accuracy, levels = self.accuracy, [CLEAN, *LEVELS]
        lines = {
            kind: (levels, [accuracy[CLEAN], *(accuracy[f"{level}/{kind}"] for level in LEVELS)])
            for kind in self._kinds()
        }
        figures = {
            "accuracy": plot_curves({"Accuracy under occlusion": lines}, "level", "accuracy")
        }
        if self._histograms:
            panels = {}
            for title, only in (("Correctly classified images", True), ("All images", False)):
                roc = functools.partial(self.roc, correct_only=only)
                panels[title] = {kind: curve for kind in self._kinds() if (curve := roc(kind))}
            figures["localization"] = plot_curves(
                panels, "false positive rate", "true positive rate"
            )
        return figures

    def __str__(self) -> str:
        accuracy, kinds = self.accuracy, self._kinds()
        rows = {"Accuracy (%)": kinds}
        for level, (low, high) in LEVELS.items():
            cells = (accuracy[f"{level}/{kind}"] for kind in kinds)
            rows[f"{level}, {100 * low:.0f}-{high:.0%} hidden"] = [f"{100 * a:.1f}" for a in cells]
        for title, only in (("Map AUC, correct images", True), ("Map AUC, all images", False)):
            if areas := self.localization_auc(correct_only=only):
                rows[title] = [
                    "-" if areas[kind] is None else f"{areas[kind]:.3f}" for kind in kinds
                ]
        lines = [
            f"{title:<24}" + "".join(f"{c:>9}" for c in cells) for title, cells in rows.items()
        ]
        lines.append(
            f"L0, clean: {accuracy[CLEAN]:.1%}. Mean of 13 cells (without diffuse): "
            f"{self.mean_accuracy:.1%}. Calibration error: {self.calibration_error:.3f}."
        )
        return "\n".join(lines)

    def _kinds(self) -> list[str]:
        return [kind for kind in (*KINDS, DIFFUSE) if f"L1/{kind}" in self.correct]
