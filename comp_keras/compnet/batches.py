"""Reading the user's images and backgrounds as NumPy batches, for `adapt` and `explain`."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from comp_keras.compnet.amodal.grid import BoxInfo
from comp_keras.core.aliases import Array
from comp_keras.core.sequences import at_most
from comp_keras.core.tensors import BATCH_SIZE
from comp_keras.data.datasets import count_batches, is_stream, is_used_up_by_reading, iterate
from comp_keras.data.photos import Photos
from comp_keras.models.fit_data import LabelledData, check_is_data

MAX_BACKGROUNDS = 1000  # No more are read, which bounds the memory that they take.


class Batch(NamedTuple):
    """Some of the user's data, as arrays."""

    images: Array  # (B, H, W, channels) float32
    labels: Any  # (B,), (B, 1) or (B, classes), or None if there are none.
    weights: Array | None  # One sample weight per image, if any were given.
    boxes: Sequence[BoxInfo] | None = None  # One per image, if the images were cut from photos.
    rows: Sequence[int] | None = None  # Their rows in the feature store, if they are in it already.

    def row_weights(self) -> Array:
        """Return the (B,) sample weights, which default to 1."""
        return np.ones(len(self.images)) if self.weights is None else self.weights.reshape(-1)


def expected_batches(x: Any, batch_size: int | None = None, steps: int | None = None) -> int | None:
    """Return how many batches one pass over some data has, or None if that cannot be known."""
    if isinstance(x, Photos):
        return math.ceil(sum(x.counts().values()) / BATCH_SIZE)
    count = count_batches(x) if is_stream(x) else math.ceil(len(x) / (batch_size or 32))
    known = [int(number) for number in (count, steps) if number not in (None, np.inf)]
    return min(known, default=None)


def read_batches(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    batch_size: int | None = None,
    steps: int | None = None,
) -> Iterator[Batch]:
    """Go through arrays, a `tf.data.Dataset`, a `PyDataset` or an iterator once."""
    check_is_data(x)
    if is_stream(x):
        if y is not None:
            raise ValueError("`y` must be left out when `x` yields `(images, labels)` batches.")
        if steps is None and count_batches(x) == np.inf:
            raise ValueError(
                "The data never ends. Pass `steps` to `adapt`, or `steps_per_epoch` and "
                "`validation_steps` to `fit`."
            )
        batches = (keras.utils.unpack_x_y_sample_weight(batch) for batch in iterate(x))
    else:
        if y is not None and len(y) != len(x):
            raise ValueError(f"There are {len(x)} images but {len(y)} labels. Give each image one.")
        size, columns = batch_size or 32, (x, y, sample_weight)
        batches = (
            [None if column is None else column[start : start + size] for column in columns]
            for start in range(0, len(x), size)
        )
    for images, labels, weights in itertools.islice(batches, steps):
        yield Batch(np.asarray(images, "float32"), _array(labels), _array(weights))


def read_epoch(data: LabelledData, is_training: bool) -> Iterator[Batch]:
    """Go once through `fit`'s data, or through one epoch of data that may never end."""
    if is_training and is_used_up_by_reading(data.x):
        raise ValueError(
            "Adapting would use up this generator before training starts. Pass a "
            "`tf.data.Dataset` or `PyDataset`, or call `adapt` with another generator first."
        )
    if not is_training:
        size, steps = data.batch_size, data.steps
    else:  # With `steps_per_epoch`, later epochs reach the rest of finite data, so all is read.
        may_be_endless = is_stream(data.x) and count_batches(data.x) in (None, np.inf)
        size, steps = None, data.steps if may_be_endless else None
    return read_batches(data.x, data.y, data.sample_weight, batch_size=size, steps=steps)


def with_class_ids(
    batches: Iterable[Batch], class_ids: Array | None
) -> Iterator[tuple[Array, Array | None]]:
    """Yield each batch's images with the classes to explain. A single class stands for all."""
    mismatch, done = "`explain` needs some images, and one `class_id` or one per image.", 0
    for batch in batches:
        own, count = class_ids, len(batch.images)
        if class_ids is not None:
            own = class_ids.repeat(count) if len(class_ids) == 1 else class_ids[done : done + count]
            if len(own) < count:
                raise ValueError(mismatch)
        yield batch.images, own
        done += count
    if not done or (class_ids is not None and len(class_ids) not in (1, done)):
        raise ValueError(mismatch)


def read_backgrounds(backgrounds: Any, channels: int) -> list[Array]:
    """Return at most 1,000 images, which may differ in size. RGBA ones are cut-outs."""
    if backgrounds is None:
        return []
    if isinstance(backgrounds, str) or not (
        is_stream(backgrounds) or hasattr(backgrounds, "__len__")
    ):
        raise TypeError(
            f"`backgrounds` must be images, but got {backgrounds!r}. Read a folder with "
            "`comp_keras.data.read_images`."
        )
    if is_stream(backgrounds):
        batches = read_batches(backgrounds, steps=MAX_BACKGROUNDS)
        rows = itertools.chain.from_iterable(batch.images for batch in batches)
        images = list(itertools.islice(rows, MAX_BACKGROUNDS))
    else:  # They are taken evenly, because a list may hold one folder after another.
        images = [np.asarray(image) for image in at_most(MAX_BACKGROUNDS, backgrounds)]
    for image in images:
        if image.ndim != 3 or image.shape[-1] not in (channels, 3, 4):
            raise ValueError(
                f"Each of the `backgrounds` must have shape (height, width, {channels}), or be an "
                f"RGBA cut-out, but one has shape {image.shape}. Read files with "
                "`comp_keras.data.read_images`."
            )
    return images


def _array(values: Any) -> Array | None:
    return None if values is None else np.asarray(values)
