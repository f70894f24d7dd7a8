"""What users would try first with boxes: an ellipse, GrabCut, the boxes' geometry and a probe."""

import importlib.util

import numpy as np
from PIL import Image

from benchmarks.feature_cache import FeatureCache
from benchmarks.linear_probe import Choice, LinearProbe, Pooled, best_choice, pool
from comp_keras.compnet.amodal.grid import BORDER, GRID
from comp_keras.compnet.amodal.training_crops import CropStream
from comp_keras.core.aliases import Array, Size
from comp_keras.data.photos import Photos
from comp_keras.data.resizing import MARGIN, crops

HAS_GRABCUT = importlib.util.find_spec("cv2") is not None  # From opencv-python-headless.
_GRABCUT_SIDE = 128


def ellipse(size: Size) -> Array:
    """Return scores for a box's pixels, which exceed a half within its ellipse."""
    y, x = (2 * (np.arange(side) + 0.5) / side - 1 for side in size)
    return 1 - np.hypot(y[:, None], x) / 2


def grabcut(image: Array, box: Array, size: Size) -> Array:
    """Run GrabCut on the box with its margin. Where it finds nothing, the ellipse stands in."""
    import cv2

    pixels = crops(image, box[None], (_GRABCUT_SIDE,) * 2)[0].numpy().round().astype("uint8")
    border, labels = _GRABCUT_SIDE * BORDER // GRID, np.zeros(pixels.shape[:2], "uint8")
    rectangle = (border, border, *[_GRABCUT_SIDE - 2 * border] * 2)
    cv2.setRNGSeed(0)
    cv2.grabCut(pixels, labels, rectangle, None, None, 5, cv2.GC_INIT_WITH_RECT)
    found = (labels[border:-border, border:-border] % 2).astype("float32")
    if found.mean() < 0.05:
        return ellipse(size)
    return np.asarray(Image.fromarray(found).resize(size[::-1], Image.Resampling.BILINEAR))


def covered_by_lower_boxes(boxes: Array) -> Array:
    """Return the share of each of (N, 4) boxes under those whose lower edge is lower."""
    steps, shares = (np.arange(64) + 0.5) / 64, []
    for box in boxes:
        centres = box[:2, None] + steps * (box[2:] - box[:2])[:, None]
        lower = boxes[boxes[:, 3] > box[3]]
        within = (centres >= lower[:, :2, None]) & (centres < lower[:, 2:, None])
        shares.append((within[:, 1, :, None] & within[:, 0, None]).any(axis=0).mean())
    return np.array(shares)


class BoxProbe:
    """A linear probe on the model's own crops, tuned on a fifth of the training photos.

    The choices are the penalty, raw or unit vectors, the layers, and whether the mean is over the
    whole crop, over the box, or both.
    """

    def __init__(self, cache: FeatureCache, train: Photos) -> None:
        self.cache, self.size = cache, (224, 224)
        batches = [
            (self._means(batch.images), batch.labels)
            for batch in CropStream(train, self.size, 3, MARGIN).batches(None)
        ]
        means = [np.concatenate(column) for column in zip(*(b[0] for b in batches), strict=True)]
        numbers = np.repeat(np.arange(len(train)), [len(photo.boxes) for photo in train])
        data = Pooled(means, np.concatenate([b[1] for b in batches]), numbers % 5 == 0)
        trial, validation = data.where(~data.held_out), data.where(data.held_out)

        def accuracy(choice: Choice) -> float:
            found = LinearProbe(trial, *choice)(validation.means).argmax(axis=1)
            return np.mean(found == validation.labels)

        groups = np.arange(len(means)).reshape(2, 2, -1)  # By region, kind of vector, and layer.
        views = [g for kind in (0, 1) for g in (*groups[:, kind], groups[:, kind].ravel())]
        columns = dict.fromkeys(tuple(c.tolist()) for view in views for c in (view, view[-1:]))
        self.probe = LinearProbe(data, *best_choice(accuracy, list(columns))[0])

    def __call__(self, image: Array, boxes: Array) -> Array:
        return self.probe(self._means(crops(image, boxes, self.size))).argmax(axis=1)

    def _means(self, images: Array) -> list[Array]:
        whole = self.cache(images)
        borders = [round(maps.shape[1] * BORDER / GRID) for maps in whole]
        inside = [maps[:, b:-b, b:-b] for maps, b in zip(whole, borders, strict=True)]
        return pool(whole) + pool(inside)
