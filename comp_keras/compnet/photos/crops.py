"""Streaming the objects of photos as crops with a margin."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from PIL import Image

from comp_keras.compnet.amodal.grid import MASK_SIDE, CellLayout, layout_of
from comp_keras.compnet.batches import Batch, Framing
from comp_keras.core.aliases import Array, Size
from comp_keras.core.tensors import traced
from comp_keras.data.photos import Photo, Photos, marked_hidden
from comp_keras.data.resizing import crop

FEWEST_PLAIN_OBJECTS = 10  # In a class with fewer, the difficult ones must teach its parts too.
_BATCH_SIZE = 16
_BOX, _IMAGE = tf.TensorSpec((4,)), tf.TensorSpec((None, None, 3), "uint8")


class CropStream:
    """The crops of photos, in batches of one size.

    Args:
        photos: Numbered as the model's classes.
        size: Of a crop.
        channels: 3, or 1 for grey.
        margin: Around the box, as a share of its sides.
    """

    def __init__(self, photos: Photos, size: Size, channels: int, margin: float) -> None:
        self.photos, self.shape = photos, (*size, channels)
        self._plain = Counter(
            label for photo in photos for label in photo.labels[~_is_doubtful(photo)].tolist()
        )

        def cut(image: Array, box: Array) -> Array:
            pixels = tf.clip_by_value(crop(image, box, size, margin), 0, 255)
            return tf.image.rgb_to_grayscale(pixels) if channels == 1 else pixels

        self._cut = traced(cut, input_signature=[_IMAGE, _BOX])

    def batches(self, rng: np.random.Generator | None, size: int = _BATCH_SIZE) -> Iterator[Batch]:
        """Decode one photo at a time, in a random order if there is an `rng`."""
        order = rng.permutation(len(self.photos)) if rng else range(len(self.photos))
        objects = (entry for row in order for entry in self._objects(self.photos[int(row)]))
        while batch := list(itertools.islice(objects, size)):
            images, labels, framings = zip(*batch, strict=True)
            yield Batch(np.stack(images), np.array(labels), None, framings)

    def dataset(self, batch_size: int, rng: np.random.Generator | None) -> tf.data.Dataset:
        """Serve `(images, labels)` batches, which `rng` shuffles anew in each epoch."""
        batches = tf.data.Dataset.from_generator(
            lambda: (batch[:2] for batch in self.batches(rng, batch_size)),
            output_signature=(tf.TensorSpec((None, *self.shape)), tf.TensorSpec((None,), "int32")),
        )
        count = -(-sum(self.photos.counts().values()) // batch_size)
        return batches.apply(tf.data.experimental.assert_cardinality(count)).prefetch(2)

    def _objects(self, photo: Photo) -> Iterator[tuple[Array, int, Framing]]:
        if not len(photo.boxes):
            return
        image, regions = tf.constant(photo.read()), np.concatenate([photo.boxes, photo.ignored])
        doubtful = _is_doubtful(photo)
        whole = ~doubtful & ~_marked(photo.truncated, photo)
        for row, (box, label) in enumerate(zip(photo.boxes, photo.labels, strict=True)):
            layout = _layout()(box, np.delete(regions, row, axis=0), photo.size)
            framing = Framing(
                CellLayout(*(np.asarray(cells, bool) for cells in layout)),
                _box_mask(photo, row),
                bool(whole[row]),
                bool(doubtful[row]) and self._plain[label] >= FEWEST_PLAIN_OBJECTS,
            )
            yield self._cut(image, box).numpy(), label, framing


@functools.cache
def _layout() -> tf.types.experimental.PolymorphicFunction:
    signature = [_BOX, tf.TensorSpec((None, 4)), tf.TensorSpec((2,), "int32")]
    return traced(layout_of, input_signature=signature)


def _is_doubtful(photo: Photo) -> Array:
    """Tell the objects that are marked as difficult, or as hidden in part."""
    return _marked(photo.difficult, photo) | _marked(marked_hidden(photo), photo)


def _marked(column: Array | None, photo: Photo) -> Array:
    return np.zeros(len(photo.boxes), bool) if column is None else column > 0


def _box_mask(photo: Photo, row: int) -> Array | None:
    if (mask := photo.mask(row)) is None:
        return None
    image, box = Image.fromarray(mask.astype("uint8") * 255), tuple(photo.boxes[row].tolist())
    return np.asarray(image.resize((MASK_SIDE,) * 2, Image.Resampling.BILINEAR, box)) > 127
