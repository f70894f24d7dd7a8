"""`CocoInstances` and `CocoCrops`: views of a COCO file with masks, for the papers' experiments.

Both are views of `Photos`. The first gives whole images with their masks, and the second one crop
per object. This module also estimates from masks how much of an object is occluded.
"""

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from pycocotools import mask as mask_tools
from scipy.spatial import ConvexHull

from comp_keras.core.aliases import Array, PathLike, Size
from comp_keras.core.checks import as_size
from comp_keras.core.class_names import match_classes
from comp_keras.data.datasets import described
from comp_keras.data.folders import PhotoCrops
from comp_keras.data.formats.read import read_boxes
from comp_keras.data.masks import RunLengths, box_window, decode_window, mask_box
from comp_keras.data.photos import Photo, count_without_mask, largest_areas
from comp_keras.data.resizing import ANTIALIASED
from comp_keras.data.scenes import Scenes, photo_scene, scene_batches, stacked_scenes

# COCO-sub, as Stone et al. (2017) define it: the first 20 classes after person, and only objects of
# at least 7,000 pixels.
COCO_SUB_CLASSES = (
    *("bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat"),
    *("traffic light", "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat"),
    *("dog", "horse", "sheep", "cow", "elephant"),
)
COCO_SUB_MIN_AREA = 7000
# The occluded fraction at which each level starts, as in the CompositionalNets paper.
LEVEL_STARTS = {"L0": 0.0, "L1": 0.2, "L2": 0.4, "L3": 0.6}


class CocoInstances:
    """The images of a COCO file. Pixels and masks are decoded only while they are streamed.

    Args:
        annotations: The JSON file. It is read as by `read_boxes`.
        images: A folder that holds its images. Defaults to the usual places.
        classes: The class names to keep, in this order and in any letter case. Defaults to all, in
            the order of their ids.
        min_area: Objects with fewer pixels are not labelled.
        keep_empty: Whether to keep images without a labelled object, as negatives.

    Crowds, small objects and objects of other classes get the label -1. They keep their masks and
    can occlude other objects, but they are never cropped or shown alone.

    `records` has one `Photo` per image, and `skipped` counts by cause what was dropped.

    Examples:
        >>> coco = ck.data.CocoInstances("coco/annotations.json", "coco/images")
        >>> coco.scenes(32).masks.shape
        (6, 32, 32)
    """

    def __init__(
        self,
        annotations: PathLike,
        images: PathLike | None = None,
        *,
        classes: Sequence[str] | None = None,
        min_area: float = 0,
        keep_empty: bool = True,
    ) -> None:
        photos = read_boxes(annotations, images=images)
        boxes_alone = count_without_mask(photos)
        if boxes_alone == sum(photos.counts().values()):
            raise ValueError(
                f"{annotations} has boxes only, but object masks are needed. Export it as instance "
                f"segmentation, with polygons or RLE. {' '.join(photos.skipped.lines('Skipped '))}"
            )
        self.skipped = photos.skipped
        self.class_names = list(photos.class_names if classes is None else classes)
        if boxes_alone:
            self.skipped.add("annotations without a usable mask", "", boxes_alone)
        labels = match_classes(photos.class_names, self.class_names)
        records = [_of_masks(photo, labels, min_area) for photo in photos]
        kept = [photo for photo in records if keep_empty or (photo.labels >= 0).any()]
        if dropped := len(records) - len(kept):
            self.skipped.add("images without a labelled object", "", dropped)
        self.records = photos.replace(kept, self.class_names)
        if not self.labels.any():
            raise ValueError(
                f"No object in {annotations} is of the chosen classes and has {min_area:g} pixels. "
                f"Choose from {photos.class_names}, or lower the least area."
            )

    @classmethod
    def coco_sub(cls, annotations: PathLike, images: PathLike | None = None) -> "CocoInstances":
        """Read MS-COCO as the paper's COCO-sub: 20 classes, and objects of at least 7,000 px.

        Args:
            annotations: The JSON file.
            images: A folder that holds its images.

        Returns:
            The images that have such an object.
        """
        return cls(
            annotations,
            images,
            classes=COCO_SUB_CLASSES,
            min_area=COCO_SUB_MIN_AREA,
            keep_empty=False,
        )

    def __len__(self) -> int:
        return len(self.records)

    @property
    def areas(self) -> Array:
        """The area of each class's largest object as (images, classes), with 0 for none."""
        return largest_areas(self.records)

    @property
    def labels(self) -> Array:
        """The multi-hot labels as (images, classes), with 1 where an image shows the class."""
        return (self.areas > 0).astype("float32")

    def summary(self) -> str:
        """Say what was read and what was skipped."""
        return self.records.summary()

    def read_pixels(self, record: Photo) -> Array:
        """Decode the image of one of the `records`, which its masks fit."""
        return record.read()

    def read_scene(self, row: int, image_size: Size) -> tuple[Array, Array, Array]:
        """Return one resized image, its instance map and its objects' labels, as in `Scenes`."""
        record = self.records[row]
        image, instances, labels = photo_scene(record, self.read_pixels(record), image_size)
        # The last label is that of ignored regions, which records do not have. It stays only as
        # padding for an image without objects.
        return image, instances, labels[: max(1, len(record.labels))]

    def dataset(
        self,
        image_size: int | Size,
        batch_size: int = 32,
        *,
        shuffle: bool = False,
        flip: bool = False,
        seed: int | None = None,
    ) -> tf.data.Dataset:
        """Stream the images with their masks.

        Args:
            image_size: A side, or (height, width).
            batch_size: The number of images in a batch.
            shuffle: Whether each pass has a new random order.
            flip: Whether to mirror a random half of the images, with their masks.
            seed: Seeds both.

        Returns:
            Batches of `({"images", "masks", "object_labels"}, multi-hot labels)`.
        """
        size = as_size(image_size)
        read = functools.partial(self.read_scene, image_size=size)
        batches = scene_batches(
            read, self.labels, size, batch_size, shuffle=shuffle, flip=flip, seed=seed
        )
        return described(batches, self.class_names, ANTIALIASED, [p.path for p in self.records])

    def scenes(self, image_size: int | Size) -> Scenes:
        """Load all images and masks into memory, for the measures of context and localisation.

        Args:
            image_size: A side, or (height, width).

        Returns:
            One scene per image.
        """
        read = functools.partial(self.read_scene, image_size=as_size(image_size))
        return Scenes(*stacked_scenes(read, len(self)), self.class_names)


class CocoCrops(PhotoCrops):
    """One tight crop per labelled object.

    Args:
        coco: The COCO file. Its `classes` and `min_area` choose the objects.
        all_classes: Whether to keep the names of classes that have no object. This keeps the
            labels equal to those of a model that was trained on all classes.

    Examples:
        >>> coco = ck.data.CocoInstances("coco/annotations.json", "coco/images")
        >>> len(ck.data.CocoCrops(coco).levels())
        12
    """

    def __init__(self, coco: CocoInstances, *, all_classes: bool = True) -> None:
        super().__init__(coco.records)
        self.coco = coco
        if not all_classes:
            kept, labels = np.unique(self.labels, return_inverse=True)
            self.class_names = [coco.class_names[label] for label in kept]
            self.labels = labels.astype("int32")

    def summary(self) -> str:
        return self.coco.summary()

    def hidden_shares(self) -> Array:
        """Estimate the occluded fraction of each object, by `mask_hidden_share`."""
        fractions = []
        for photo, index in self.objects:
            others = [] if photo.run_lengths is None else list(photo.run_lengths)
            own = others.pop(index)
            fractions.append(mask_hidden_share(own, others))
        return np.array(fractions)

    def levels(self) -> Array:
        """Return each object's occlusion level, `"L0"` to `"L3"`: from 0, 20, 40 or 60% hidden."""
        return level_of(self.hidden_shares())


def level_of(shares: Array | float) -> Array:
    """Return the name of the occlusion level for each occluded fraction."""
    return np.array(list(LEVEL_STARTS))[np.digitize(shares, list(LEVEL_STARTS.values())[1:])]


def mask_hidden_share(own: RunLengths, others: list[RunLengths]) -> float:
    """Estimate which fraction of an object is occluded by the other annotated objects.

    Pixels of other objects count as occluding where they lie within the convex hull of this
    object's mask. The estimate therefore misses occluders that are not annotated or that cover a
    whole end of the object. It wrongly counts objects that are seen through a gap.
    """
    if not others:
        return 0.0
    box = mask_box(own)
    visible = decode_window(own, box_window(box))
    (height, width), covered = visible.shape, np.zeros_like(visible)
    starts, sides = np.split(mask_tools.toBbox(others), 2, axis=1)
    for row in np.flatnonzero(((starts < box[2:]) & (starts + sides > box[:2])).all(axis=1)):
        covered |= decode_window(others[row], box_window(box))
    # The hull is taken over the corners of pixels, so that even a line one pixel wide has an area.
    rows = np.flatnonzero(visible.any(axis=1))
    ends = (visible[rows].argmax(axis=1), width - visible[rows, ::-1].argmax(axis=1))
    corners = np.concatenate([np.stack([x, rows + dy], 1) for x in ends for dy in (0, 1)])
    outline = corners[ConvexHull(corners).vertices].ravel().astype(float).tolist()
    hull = mask_tools.decode(mask_tools.frPyObjects([outline], height, width))[..., 0] > 0
    hidden = np.count_nonzero(hull & covered & ~visible)
    return hidden / (hidden + np.count_nonzero(visible))


def _of_masks(photo: Photo, new_labels: Array, min_area: float) -> Photo:
    """Keep a photo's objects and crowds that have a mask, largest first, each in its mask's bounds.

    Each label is replaced by its entry in `new_labels`. Crowds and small objects get -1.
    """
    own = [] if photo.run_lengths is None else zip(photo.run_lengths, photo.labels, strict=True)
    pairs = [(mask, new_labels[label]) for mask, label in own if mask is not None]
    pairs += [(mask, -1) for mask in photo.crowds]
    pairs.sort(key=lambda pair: -int(mask_tools.area(pair[0])))
    return Photo(
        photo.path,
        photo.size,
        np.array([mask_box(mask) for mask, _ in pairs], "float32").reshape(-1, 4),
        np.array([n if mask_tools.area(mask) >= min_area else -1 for mask, n in pairs], "int32"),
        run_lengths=np.array([mask for mask, _ in pairs], object),
        image_id=photo.image_id,
    )
