"""A multi-label classifier's figures on whole images."""

from typing import Any

import numpy as np

from comp_keras.core.classifier import PixelClassifier
from comp_keras.core.photos import Photos
from comp_keras.evaluation.metrics import (
    average_precision_by_size,
    average_precisions,
    top_k_accuracy,
)

_BATCH_SIZE = 16


def multi_label_summary(classifier: PixelClassifier, photos: Photos) -> dict[str, Any]:
    """Return mAP, top-k accuracy, AP per class and mAP by object size, on whole images."""
    areas = photos.with_classes(classifier.class_names).largest_areas()
    batches = (photos[start : start + _BATCH_SIZE] for start in range(0, len(photos), _BATCH_SIZE))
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
