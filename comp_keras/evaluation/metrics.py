"""Measures that need only scores and labels. AP is average precision, and mAP its mean."""

import numpy as np
from sklearn.metrics import average_precision_score

from comp_keras.core.aliases import Array

# The ranges of area, in pixels, by which the COCO benchmark groups objects.
COCO_SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}


def top_k_accuracy(labels: Array, scores: Array) -> float:
    """Return the mean fraction of an image's k classes that are among its k highest scores.

    Args:
        labels: (N, classes), 1 where the image shows the class. Images without any are left out.
        scores: (N, classes).

    Returns:
        A number from 0 to 1.

    Examples:
        >>> top_k_accuracy(np.array([[1, 1, 0]]), np.array([[0.5, 0.1, 0.4]]))
        0.5
    """
    _check_shapes(labels, scores)
    counts = labels.sum(axis=1)
    ranks = np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1)
    hits = (labels * (ranks < counts[:, None])).sum(axis=1)
    return float(np.mean(hits[counts > 0] / counts[counts > 0]))


def average_precisions(labels: Array, scores: Array) -> Array:
    """Compute each class's average precision (AP). Their `nanmean` is the mAP.

    Args:
        labels: (N, classes), 1 where the image shows the class.
        scores: (N, classes).

    Returns:
        One AP per class, or NaN for a class without positives.

    Examples:
        >>> ck.evaluation.average_precisions(np.eye(2), np.eye(2))
        array([1., 1.])
    """
    _check_shapes(labels, scores)
    return np.array(
        [
            average_precision_score(truth, score) if truth.any() else np.nan
            for truth, score in zip(labels.T, scores.T, strict=True)
        ]
    )


def average_precision_by_size(
    areas: Array, scores: Array, *, negatives_per_positive: int = 20, seed: int = 0
) -> dict[str, float]:
    """Return the mAP for COCO's small, medium and large objects, or NaN for a size not present.

    AP depends on how rare the positives are. So each size gets the same number of negatives per
    positive, drawn with replacement if there are too few.

    Args:
        areas: (N, classes) pixels of each class's largest object in the original image, or 0.
        scores: (N, classes).
        negatives_per_positive: How many images without the class are drawn for each one with it.
            The default is that of Stone et al.
        seed: Seeds the drawing of negatives.

    Returns:
        The mAP under `"small"`, `"medium"` and `"large"`.

    Examples:
        >>> ck.evaluation.average_precision_by_size(500 * np.eye(2), np.eye(2))["small"]
        1.0
    """
    _check_shapes(areas, scores)
    rng, result = np.random.default_rng(seed), {}
    for size, (low, high) in COCO_SIZES.items():
        precisions = []
        for area, score in zip(areas.T, scores.T, strict=True):
            positives, negatives = score[(area > low) & (area <= high)], score[area == 0]
            if len(positives) and len(negatives):
                count = negatives_per_positive * len(positives)
                drawn = rng.choice(negatives, count, replace=count > len(negatives))
                precisions.append(ranking_precision(positives, drawn))
        result[size] = float(np.mean(precisions)) if precisions else np.nan
    return result


def ranking_precision(positives: Array, negatives: Array) -> float:
    """Return the AP of one class, given the scores of its positives and of its negatives."""
    truth = np.repeat([1, 0], [len(positives), len(negatives)])
    return float(average_precision_score(truth, np.concatenate([positives, negatives])))


def calibration_error(confidence: Array, correct: Array, bins: int = 15) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy.

    The predictions are grouped by confidence into bins of equal width.
    """
    index = np.minimum((confidence * bins).astype(int), bins - 1)
    return float(np.abs(np.bincount(index, confidence - correct)).sum() / len(correct))


def _check_shapes(labels: Array, scores: Array) -> None:
    if labels.ndim != 2 or labels.shape != scores.shape:
        raise ValueError(
            "Labels and scores must both have shape (images, classes), "
            f"but got {labels.shape} and {scores.shape}."
        )
