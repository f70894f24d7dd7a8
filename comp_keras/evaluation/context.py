"""How much a classifier leans on an object's surroundings."""

import keras
import numpy as np

from comp_keras.core.aliases import Array
from comp_keras.data.scenes import Scenes
from comp_keras.evaluation.classifiers import class_scores
from comp_keras.evaluation.metrics import ranking_precision


def context_precision(model: keras.Model, scenes: Scenes, *, seed: int = 0) -> dict[str, float]:
    """Return the mAP with objects `"in_context"` and `"out_of_context"`.

    Out of context, a class's objects are pasted, at their own place, on a random one of the scenes
    without that class. Those scenes are the negatives both times.
    """
    scenes = scenes.under_classes(getattr(model, "class_names", None))
    rng, scores = np.random.default_rng(seed), class_scores(model, scenes.images)
    inside, outside = [], []
    for label, present in enumerate(scenes.labels.T > 0):
        if present.any() and not present.all():
            moved = class_scores(model, out_of_context(scenes, label, rng))[:, label]
            inside.append(ranking_precision(scores[present, label], scores[~present, label]))
            outside.append(ranking_precision(moved, scores[~present, label]))
    if not inside:
        raise ValueError("`scenes` needs a class that some scenes show and others do not.")
    return {"in_context": float(np.mean(inside)), "out_of_context": float(np.mean(outside))}


def out_of_context(scenes: Scenes, label: int, rng: np.random.Generator) -> Array:
    """Return one image per scene with the class: its objects on a scene without the class."""
    present = scenes.labels[:, label] > 0
    images = scenes.images[rng.choice(np.flatnonzero(~present), present.sum())]
    for image, row in zip(images, np.flatnonzero(present), strict=True):
        mask = scenes.class_mask(row, label)
        image[mask] = scenes.images[row][mask]
    return images
