"""Object crops from a COCO file, sorted by an estimate of how much of each is hidden."""

import numpy as np
from pycocotools import mask as mask_tools
from scipy.spatial import ConvexHull

from comp_keras.core.aliases import Array
from comp_keras.core.photos import RunLengths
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
        """Estimate the hidden share of each object; see `mask_hidden_share`."""
        return np.array([hidden_share(record, index) for record, index in self.objects])

    def levels(self) -> Array:
        """Return `"L0"` to `"L3"` for each object: under 20%, 20-40%, 40-60% or more hidden."""
        return level_of(self.hidden_shares())

    def _box(self, row: int) -> tuple[slice, slice]:
        record, index = self.objects[row]
        left, top, width, height = mask_tools.toBbox(record.instances[index].rle).astype(int)
        return slice(top, top + height), slice(left, left + width)


def level_of(shares: Array | float) -> Array:
    return np.array(list(LEVEL_STARTS))[np.digitize(shares, list(LEVEL_STARTS.values())[1:])]


def hidden_share(record: Record, index: int) -> float:
    masks = [instance.rle for instance in record.instances]
    return mask_hidden_share(masks[index], masks[:index] + masks[index + 1 :])


def mask_hidden_share(own: RunLengths, others: list[RunLengths]) -> float:
    """Estimate how much of an object other annotated objects hide.

    Their pixels within the convex hull of its mask count as hidden parts of it. So an occluder
    that has no annotation or covers a whole end is missed, and one seen through a gap counts.
    """
    if not others:
        return 0.0
    left, top, width, height = mask_tools.toBbox(own).astype(int)
    visible, covered = (
        mask_tools.decode([mask])[top : top + height, left : left + width, 0] > 0
        for mask in (own, mask_tools.merge(others))
    )
    # The four corners of each pixel give even a one-pixel line an area.
    rows = np.flatnonzero(visible.any(axis=1))
    ends = (visible[rows].argmax(axis=1), width - visible[rows, ::-1].argmax(axis=1))
    corners = np.concatenate([np.stack([x, rows + dy], 1) for x in ends for dy in (0, 1)])
    outline = corners[ConvexHull(corners).vertices].ravel().astype(float).tolist()
    hull = mask_tools.decode(mask_tools.frPyObjects([outline], height, width))[..., 0] > 0
    hidden = np.count_nonzero(hull & covered & ~visible)
    return hidden / (hidden + np.count_nonzero(visible))
