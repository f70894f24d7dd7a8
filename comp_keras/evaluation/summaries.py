"""A multi-label classifier's figures on whole images."""

from collections.abc import Callable
from typing import Any

import numpy as np

from comp_keras.core.aliases import Array
from comp_keras.core.classifier import PixelClassifier
from comp_keras.data.coco import CocoInstances
from comp_keras.evaluation.metrics import (
    average_precision_by_size,
    average_precisions,
    top_k_accuracy,
)

_BATCH_SIZE = 16


def multi_label_summary(classifier: PixelClassifier, coco: CocoInstances) -> dict[str, Any]:
    """Return mAP, top-k accuracy, AP per class and mAP by object size, on whole images."""
    scores = _probabilities(classifier, lambda row: coco.read_pixels(coco.records[row]), len(coco))
    precisions = average_precisions(coco.labels, scores)
    return {
        "images": len(coco),
        "mean_average_precision": float(np.nanmean(precisions)),
        "top_k_accuracy": top_k_accuracy(coco.labels, scores),
        "average_precision": dict(zip(coco.class_names, precisions.tolist(), strict=True)),
        "by_size": average_precision_by_size(coco.areas, scores),
    }


def _probabilities(classifier: PixelClassifier, read: Callable[[int], Array], count: int) -> Array:
    batches = (
        range(start, min(start + _BATCH_SIZE, count)) for start in range(0, count, _BATCH_SIZE)
    )
    outputs = (classifier.classify([read(row) for row in rows]) for rows in batches)
    return np.concatenate([batch["probabilities"] for batch in outputs])
