"""Turning photos with boxes into the data of `adapt` and `fit`: crops, and background patches."""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

from comp_keras.compnet.amodal.grid import MASK_SIDE, BoxInfo, CellLayout, layout_of
from comp_keras.compnet.batches import Batch
from comp_keras.compnet.holding_out import HELD_OUT_EVERY
from comp_keras.core.aliases import Array, Size
from comp_keras.core.sequences import batched, stable_key
from comp_keras.core.tensors import BATCH_SIZE, traced
from comp_keras.data.masks import box_window, decode_window
from comp_keras.data.photos import Photo, Photos, marked_hidden
from comp_keras.data.resizing import ANTIALIASED, crop

# All of these were set by hand.
FEWEST_UNMARKED = 10  # A class with fewer unmarked objects is clustered from its marked ones too.
MOST_PATCHES, _MOST_PER_PHOTO = 300, 4  # Background patches, in all and from one photo.
_TRIES = 40  # Random squares that are tried in each photo.
_PATCH_SIDES = (0.15, 0.6)  # The range of a patch's side, as fractions of the photo's short side.
_LARGEST_SIDE = 224  # A larger patch is shrunk to this many pixels.

_BOX, _IMAGE = tf.TensorSpec((4,)), tf.TensorSpec((None, None, 3), "uint8")


class CropStream:
    """Streams the objects of photos as crops of one size.

    Args:
        photos: Photos whose labels are the model's class numbers.
        size: The height and width of a crop.
        channels: 3, or 1 for grey.
        margin: What a crop adds around its box, as a fraction of the box's sides.
        seed: Decides which photos are held out.
        resizing: How a crop is resized.
    """

    def __init__(
        self,
        photos: Photos,
        size: Size,
        channels: int,
        margin: float,
        seed: int = 0,
        resizing: str = ANTIALIASED,
    ) -> None:
        self.photos, self.shape, self._seed = photos, (*size, channels), seed
        self._unmarked = Counter(
            label for photo in photos for label in photo.labels[~_is_marked(photo)].tolist()
        )

        def cut(image: Array, box: Array) -> Array:
            pixels = tf.clip_by_value(crop(image, box, size, margin, resizing), 0, 255)
            return tf.image.rgb_to_grayscale(pixels) if channels == 1 else pixels

        self._cut = traced(cut, input_signature=[_IMAGE, _BOX])

    def cut(self, image: Array, boxes: Array) -> Array:
        """Return the crops of (N, 4) boxes of any RGB uint8 image."""
        pixels = tf.constant(image)
        return np.stack([self._cut(pixels, box) for box in boxes])

    def batches(self, rng: np.random.Generator | None, size: int = BATCH_SIZE) -> Iterator[Batch]:
        """Decode one photo at a time, in a random order if there is an `rng`."""
        order = rng.permutation(len(self.photos)) if rng else range(len(self.photos))
        photos = [self.photos[int(row)] for row in order]
        held_out = self._held_out()
        objects = (
            entry for photo in photos for entry in self._objects(photo, held_out[photo.path])
        )
        for batch in batched(objects, size):
            images, labels, boxes = zip(*batch, strict=True)
            yield Batch(np.stack(images), np.array(labels), None, boxes)

    def dataset(self, batch_size: int, rng: np.random.Generator | None) -> tf.data.Dataset:
        """Serve `(images, labels)` batches, which `rng` shuffles anew in each epoch."""
        batches = tf.data.Dataset.from_generator(
            lambda: (batch[:2] for batch in self.batches(rng, batch_size)),
            output_signature=(tf.TensorSpec((None, *self.shape)), tf.TensorSpec((None,), "int32")),
        )
        count = -(-sum(self.photos.counts().values()) // batch_size)
        return batches.apply(tf.data.experimental.assert_cardinality(count)).prefetch(2)

    def _held_out(self) -> dict[Path, bool]:
        """Choose whole photos to hold out, so that they have about a fifth of each class's objects.

        A photo is held out if that brings its classes nearer to a fifth, and leaves each of them
        two objects for training. The photos' names decide their order, so adding photos changes
        few of the choices.
        """
        labels: dict[Path, list[int]] = defaultdict(list)
        for photo in self.photos:
            labels[photo.path] += photo.labels[~self._is_difficult(photo)].tolist()
        count = functools.partial(np.bincount, minlength=len(self.photos.class_names))
        total = count([label for own in labels.values() for label in own])
        keys = {path: stable_key(self._seed, os.fsencode(path.stem)) for path in labels}
        held, chosen = np.zeros_like(total), {}
        for path in sorted(keys, key=keys.__getitem__):
            if (counts := count(labels[path])).any():
                shortfall = total / HELD_OUT_EVERY - (held + counts / 2)
                left = (total - held - counts)[counts > 0]
                chosen[path] = bool(counts @ shortfall >= 0 and left.min() >= 2)
            else:
                chosen[path] = keys[path] % HELD_OUT_EVERY == 0
            held += chosen[path] * counts
        return chosen

    def _is_difficult(self, photo: Photo) -> Array:
        """Return which objects are marked, in a class that has enough unmarked ones."""
        can_spare = [self._unmarked[label] >= FEWEST_UNMARKED for label in photo.labels.tolist()]
        return _is_marked(photo) & np.array(can_spare, bool)

    def _objects(self, photo: Photo, held_out: bool) -> Iterator[tuple[Array, int, BoxInfo]]:
        if not len(photo.boxes):
            return
        image, regions = tf.constant(photo.read()), np.concatenate([photo.boxes, photo.ignored])
        marked, difficult = _is_marked(photo), self._is_difficult(photo)
        whole = ~marked & ~_is_set(photo.truncated, photo)
        for row, (box, label) in enumerate(zip(photo.boxes, photo.labels, strict=True)):
            info = BoxInfo(
                photo,
                row,
                crop_layout(regions, row, photo.size),
                mask=_box_mask(photo, row),
                whole=bool(whole[row]),
                marked=bool(marked[row]),
                difficult=bool(difficult[row]),
                held_out=held_out,
            )
            yield self._cut(image, box).numpy(), label, info


def crop_layout(boxes: Array, row: int, size: Sequence[int]) -> CellLayout:
    """Return the boolean layout of one of (N, 4) boxes, in a photo of a height and width."""
    layout = _traced_layout()(boxes[row], np.delete(boxes, row, axis=0), size)
    return CellLayout(*(np.asarray(cells, bool) for cells in layout))


def background_patches(photos: Photos, rng: np.random.Generator) -> list[Array]:
    """Return at most 300 RGB squares that touch no box, crowd or `DontCare` region."""
    per_photo = int(np.clip(MOST_PATCHES // max(len(photos), 1), 1, _MOST_PER_PHOTO))
    patches: list[Array] = []
    for row in rng.permutation(len(photos)):
        photo = photos[int(row)]
        if len(windows := _free_windows(photo, rng)[:per_photo]):
            image = Image.fromarray(photo.read())
            for window in windows.tolist():
                side = min(window[2] - window[0], _LARGEST_SIDE)
                patches.append(np.asarray(image.resize((side, side), box=window)))
        if len(patches) >= MOST_PATCHES:
            break
    return patches[:MOST_PATCHES]


def _free_windows(photo: Photo, rng: np.random.Generator) -> Array:
    """Try squares at random, and return the (K, 4) that touch no box, the largest first."""
    sides = np.ceil(min(photo.size) * np.sort(rng.uniform(*_PATCH_SIDES, _TRIES))[::-1, None])
    corners = np.floor(rng.random((_TRIES, 2)) * (photo.size[::-1] - sides))
    windows = np.hstack([corners, corners + sides]).astype(int)
    taken = np.concatenate([photo.boxes, photo.ignored])
    apart = (windows[:, None, 2:] <= taken[:, :2]) | (windows[:, None, :2] >= taken[:, 2:])
    return windows[np.all(np.any(apart, axis=2), axis=1)]


@functools.cache
def _traced_layout() -> tf.types.experimental.PolymorphicFunction:
    signature = [_BOX, tf.TensorSpec((None, 4)), tf.TensorSpec((2,), "int32")]
    return traced(layout_of, input_signature=signature)


def _is_marked(photo: Photo) -> Array:
    """Return which objects the label file marks as difficult or as occluded."""
    return _is_set(photo.difficult, photo) | _is_set(marked_hidden(photo), photo)


def _is_set(column: Array | None, photo: Photo) -> Array:
    return np.zeros(len(photo.boxes), bool) if column is None else column > 0


def _box_mask(photo: Photo, row: int) -> Array | None:
    """Return the label file's mask of one object, resized to span its box."""
    if photo.run_lengths is None or photo.run_lengths[row] is None:
        return None
    box = photo.boxes[row]
    reach = np.tile((box[2:] - box[:2]) / MASK_SIDE + 1, 2)  # The filter reads this far outside.
    rows, columns = window = box_window(box + reach * [-1, -1, 1, 1])
    image = Image.fromarray(decode_window(photo.run_lengths[row], window).astype("uint8") * 255)
    inside = tuple((box - [columns.start, rows.start] * 2).tolist())
    return np.asarray(image.resize((MASK_SIDE,) * 2, Image.Resampling.BILINEAR, inside)) > 127
