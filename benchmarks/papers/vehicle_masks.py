"""Model-labelled masks for the vehicle crops, which come without any.

A DINOv2 model learns from the boxes of `voc_photos/train`. `explain_photo` then gets each crop as a
photo, with the whole crop as its box. The masks only place the test's occluders. No classifier
sees them.
"""

from pathlib import Path

import keras
import numpy as np

import comp_keras as ck
from benchmarks.feature_cache import FeatureCache
from comp_keras.backbones.dinov2 import DINOV2_SMALL
from comp_keras.core.aliases import Array
from comp_keras.core.files import atomic_write
from comp_keras.data.folders import LabelledImages
from comp_keras.data.resizing import resize_array


def with_masks(crops: LabelledImages, name: str, data: Path, out: Path) -> LabelledImages:
    """Return the crops with masks, which are made once and kept in `out` under the given name."""
    images = [crops.read(row) for row in range(len(crops))]
    if not (path := out / f"masks-{name}.npy").exists():
        model = _mask_model(data, out)
        classes = [model.class_names.index(crops.class_names[label]) for label in crops.labels]
        masks = [_visible(model, *pair) for pair in zip(images, classes, strict=True)]
        with atomic_write(path) as draft, draft.open("wb") as file:
            np.save(file, masks)
    pairs = zip(np.load(path), images, strict=True)
    masks = [resize_array(mask[..., None], image.shape[:2])[..., 0] > 0.5 for mask, image in pairs]
    return ck.data.ImageArrays(images, crops.labels, crops.class_names, masks)


def _visible(model: ck.CompositionalNet, image: Array, class_id: int) -> Array:
    height, width = image.shape[:2]
    return ck.explain_photo(model, image, [[0, 0, width, height]], class_id)["visible"][0]


def _mask_model(data: Path, out: Path) -> ck.CompositionalNet:
    """Masks of a given class do not depend on the compositional head, so it is a tiny one."""
    if not (path := out / "masks.keras").exists():
        photos = ck.data.read_boxes(data / "voc_photos/train")
        model = ck.compositional_net(
            ck.pretrained(DINOV2_SMALL),
            len(photos.class_names),
            preprocess="raw",
            class_names=photos.class_names,
            seed=0,
            recipe="paper",
            num_kernels=8,
            num_mixtures=1,
        )
        with FeatureCache(model.backbone, out / "dinov2.sqlite").serving_adapt():
            model.adapt(photos)
        model.save(path)
    return keras.saving.load_model(path)
