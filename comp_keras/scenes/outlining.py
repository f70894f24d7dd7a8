"""`add_masks`: giving the boxes of photos the visible masks of `explain_photo`."""

import dataclasses
from typing import Any

import keras
import numpy as np
from pycocotools import mask as mask_tools

from comp_keras.compnet.model import CompositionalNet
from comp_keras.compnet.net import compositional_net
from comp_keras.core.distribution import on_one_device
from comp_keras.core.photos import Photo, Photos
from comp_keras.core.progress import Progress
from comp_keras.scenes.explain import explain_photo
from comp_keras.scenes.masks import paste_mask

# Masks come from the outliner, so the head may be as small as can be.
_SMALLEST: dict[str, Any] = {"recipe": "paper", "num_kernels": 8, "num_mixtures": 1, "seed": 0}


def add_masks(
    photos: Photos,
    model: keras.Model,
    *,
    preprocess: str | keras.Layer | None = None,
    verbose: Any = 1,
) -> Photos:
    """Return the photos with a mask for every box. Masks that they have already are kept.

    Args:
        photos: From `read_boxes`.
        model: A CompositionalNet that was adapted on photos, or a backbone, on which one is then
            adapted to these. A pretrained backbone gives the better masks.
        preprocess: For a backbone, as in `compositional_net`.
        verbose: 0 hides the progress on standard error.
    """
    if not isinstance(photos, Photos):
        raise TypeError(f"`photos` must come from `read_boxes`, but is a {type(photos).__name__}.")
    if isinstance(model, CompositionalNet) and preprocess is not None:
        raise ValueError("Leave `preprocess` out: a CompositionalNet has its own.")

    def outline_all() -> Photos:
        net, labelled = model, photos
        if not isinstance(net, CompositionalNet):
            labelled = _with_two_classes(photos)
            count = len(labelled.class_names)
            net = compositional_net(model, count, preprocess=preprocess, **_SMALLEST)
            net.adapt(labelled, verbose=verbose)
        numbers = labelled.numbers_in(net.class_names)
        steps = Progress(bool(verbose))(photos, "Masks from boxes", unit="photo")
        pairs = zip(steps, labelled, strict=True)
        return photos.replace(_outlined(photo, net, numbers[twin.labels]) for photo, twin in pairs)

    return on_one_device(outline_all) if photos.count_without_mask() else photos


def _with_two_classes(photos: Photos) -> Photos:
    """Keep the classes that have a box. If that is one, the first box stands for a second."""
    chosen = photos.with_classes([name for name, count in photos.counts().items() if count])
    if len(chosen.class_names) > 1:
        return chosen
    if sum(chosen.counts().values()) < 2:
        raise ValueError(f"{photos.source} has too few boxes to learn masks from. Label more.")
    first = next(photo for photo in chosen if len(photo.boxes))
    apart = dataclasses.replace(first, labels=np.eye(len(first.boxes), dtype="int32")[0])
    return chosen.replace((apart if photo is first else photo for photo in chosen), ["0", "1"])


def _outlined(photo: Photo, net: CompositionalNet, classes: Any) -> Photo:
    masks = np.full(len(photo.boxes), None) if photo.run_lengths is None else photo.run_lengths
    if not (missing := [row for row, mask in enumerate(masks) if mask is None]):
        return photo
    known = classes if classes.min() >= 0 else None
    visible, masks = explain_photo(net, photo.read(), photo.boxes, known)["visible"], masks.copy()
    for row in missing:
        mask = paste_mask(visible[row], photo.boxes[row], photo.size)
        if not mask.any():  # Whoever drew the box saw something there.
            mask[photo.window(photo.boxes[row])] = True
        masks[row] = mask_tools.encode(mask)
    return dataclasses.replace(photo, run_lengths=masks)
