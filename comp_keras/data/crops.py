"""Object crops from a COCO file, sorted by an estimate of how much of each is hidden."""

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as mask_tools
from scipy.spatial import ConvexHull

from comp_keras.core.aliases import Array
from comp_keras.data.coco import CocoInstances, Record, decode_mask
from comp_keras.data.folders import LabelledImages

LEVEL_STARTS = {"L0": 0.0, "L1": 0.2, "L2": 0.4, "L3": 0.6}


class CocoCrops(LabelledImages):
    """One tight crop per labelled object.

    Args:
        coco: The file. Its `classes` and `min_area` choose the objects.
        all_classes: Whether to keep the names of classes that have no object, as is needed to
            match a model's numbering.
    """

    def __init__(self, coco: CocoInstances, *, all_classes: bool = True) -> None:
        self.coco = coco
        self.objects = [
            (record, index)
            for record in coco.records
            for index, instance in enumerate(record.instances)
            if instance.label >= 0
        ]
        labels = np.array([record.instances[index].label for record, index in self.objects])
        kept = np.arange(len(coco.class_names)) if all_classes else np.unique(labels)
        self.class_names = [coco.class_names[number] for number in kept]
        self.labels = np.searchsorted(kept, labels).astype("int32")

    def read(self, row: int) -> Array:
        return self.coco.read_pixels(self.objects[row][0])[self._box(row)]

    def read_mask(self, row: int) -> Array:
        record, index = self.objects[row]
        return decode_mask(record.instances[index])[self._box(row)]

    def summary(self) -> str:
        return self.coco.summary()

    def hidden_shares(self) -> Array:
        """Estimate the hidden share of each object; see `hidden_share`."""
        return np.array([hidden_share(record, index) for record, index in self.objects])

    def levels(self) -> Array:
        """Return `"L0"` to `"L3"` for each object: under 20%, 20-40%, 40-60% or more hidden."""
        steps = np.digitize(self.hidden_shares(), list(LEVEL_STARTS.values())[1:])
        return np.array(list(LEVEL_STARTS))[steps]

    def _box(self, row: int) -> tuple[slice, slice]:
        record, index = self.objects[row]
        left, top, width, height = mask_tools.toBbox(record.instances[index].rle).astype(int)
        return slice(top, top + height), slice(left, left + width)


def hidden_share(record: Record, index: int) -> float:
    """Estimate how much of an object other annotated objects hide.

    Their pixels within the convex hull of its mask count as hidden parts of it. So an occluder
    that has no annotation or covers a whole end is missed, and one seen through a gap counts.
    """
    visible = decode_mask(record.instances[index])
    others = [other.rle for number, other in enumerate(record.instances) if number != index]
    if not others:
        return 0.0
    # The four corners of each pixel give even a one-pixel line an area.
    rows = np.flatnonzero(visible.any(axis=1))
    ends = (visible[rows].argmax(axis=1), visible.shape[1] - visible[rows, ::-1].argmax(axis=1))
    corners = np.concatenate([np.stack([x, rows + dy], 1) for x in ends for dy in (0, 1)])
    hull = Image.new("1", visible.shape[::-1])
    ImageDraw.Draw(hull).polygon(corners[ConvexHull(corners).vertices].ravel().tolist(), fill=1)
    covered = mask_tools.decode([mask_tools.merge(others)])[..., 0] > 0
    hidden = np.count_nonzero(np.asarray(hull) & covered & ~visible)
    return hidden / (hidden + np.count_nonzero(visible))
