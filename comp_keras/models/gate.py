"""The checks that all images, labels and masks pass on their way into a model.

Arrays are checked whole, before anything runs. A stream's every batch is checked as it passes, for
its shape, its labels and NaN. Its scale and its masks are judged by its first batches.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from comp_keras.core.aliases import Size
from comp_keras.core.labels import check_labels
from comp_keras.core.pixels import PixelRange, PixelSample, finite_range
from comp_keras.data.datasets import is_stream, is_used_up_by_reading, iterate, mapped

# A stream passes as soon as this many images look right. It fails if that many still look wrong,
# which leaves room for a run of dark photos, or of photos without objects. Both were set by hand.
_ENOUGH_TO_PASS, _ENOUGH_TO_FAIL = 32, 256
_ROWS_AT_ONCE = 64  # Arrays are read in pieces, since they may lie on disk.


class Gate:
    """Checks one data set for one of our models.

    Args:
        model: The model.
        labelled: Whether the labels and masks are used, and so checked too.
        kind: A word for error messages, such as "validation".
        expected: The range of the pixels, if it is not the model's `pixel_range`.

    Attributes:
        pixels: What has been seen of the images' values.
        sizes: The heights and widths that have been seen.
    """

    def __init__(
        self, model: Any, *, labelled: bool, kind: str = "", expected: PixelRange | None = None
    ) -> None:
        self._model, self._labelled, self._kind = model, labelled, f"{kind} ".lstrip()
        self._expected = expected or model.pixel_range
        self.pixels = PixelSample(f"{self._kind}images")
        self.sizes: set[Size] = set()
        self._has_masks = self._masks_mark_objects = self._has_passed = False
        self._error: ValueError | None = None

    def admit(self, x: Any, y: Any = None, *, look_ahead: bool) -> Any:
        """Check arrays and return them, or return a stream that checks each of its batches.

        Args:
            x: The data.
            y: The labels of arrays.
            look_ahead: Whether to judge a `tf.data.Dataset` now. Otherwise that happens as it is
                read, because reading may use up a generator behind it.
        """
        if not is_stream(x):
            self._check_arrays(x, y)
            return x
        if look_ahead or not isinstance(x, tf.data.Dataset):
            batches, first = iterate(x), []
            for batch in batches:
                first += [batch] * is_used_up_by_reading(x)
                self._check_batch(batch)
                if self._has_passed:
                    break
            self.judge()
            x = itertools.chain(first, batches) if is_used_up_by_reading(x) else x
        return mapped(x, self._pass_on)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Around a block that reads an admitted stream: raise the gate's errors as they are."""
        try:
            yield
        except tf.errors.OpError:
            if self._error is None:
                raise
            raise self._error from None
        self.judge()

    def judge(self) -> None:
        """Raise an error if what has been seen has the wrong scale, or masks that say nothing."""
        if not self._has_passed and (fault := self._fault()):
            raise ValueError(fault)
        self._has_passed = True

    def _fault(self) -> str | None:
        if self._has_masks and not self._masks_mark_objects:
            return (
                f"The {self._kind}`masks` of {self.pixels.count} images all mark nothing, or the "
                "whole image. Use 0 for the background and other numbers for labelled objects. "
                "Shuffle data that starts with many images without an object."
            )
        return self.pixels.fault(self._expected)

    def _check_arrays(self, x: Any, y: Any) -> None:
        columns = x if isinstance(x, dict) else {"images": x}
        if "images" not in columns or not all(hasattr(a, "shape") for a in columns.values()):
            return  # Photos are decoded by our own readers, and Keras names what it cannot read.
        self._model.check_image_shape(columns["images"].shape)
        for start in range(0, len(columns["images"]), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            self._check(keras.tree.map_structure(lambda values, rows=rows: values[rows], x), None)
        self._check_labels(y)
        self.judge()

    def _check_batch(self, batch: Any) -> None:
        self._check(*keras.utils.unpack_x_y_sample_weight(batch)[:2])
        count = self.pixels.count
        if not self._has_passed and count >= _ENOUGH_TO_PASS:
            self._has_passed = not self._fault()
            if count >= _ENOUGH_TO_FAIL:
                self.judge()

    def _check(self, x: Any, y: Any) -> None:
        if isinstance(x, list | tuple) and len(x) == 1:  # Keras's way to pass a model's one input.
            (x,) = x
        if isinstance(x, dict) and self._labelled:
            marks_objects = self._model.check_masks({key: np.asarray(x[key]) for key in x})
            self._has_masks |= "masks" in x
            self._masks_mark_objects |= marks_objects
        images = np.asarray(x["images"] if isinstance(x, dict) else x)
        self._model.check_image_shape(images.shape)
        self._check_labels(y)
        if not self._has_passed:
            self.pixels.add(images)
            self.sizes.add((images.shape[1], images.shape[2]))
        elif images.size:
            finite_range(images, self.pixels.what)

    def _check_labels(self, y: Any) -> None:
        if self._labelled and y is not None:
            check_labels(y, self._model.label_columns, f"{self._kind}label".capitalize())

    def _pass_on(self, batch: Any) -> Any:
        """Check a batch of arrays now, or one of symbolic tensors whenever its dataset runs."""
        x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
        used = (x, y) if self._labelled and y is not None else (x,)
        values = tf.nest.flatten(used)

        def check(*arrays: Any) -> bool:
            try:
                self._check_batch(tf.nest.pack_sequence_as(used, arrays))
            except ValueError as error:
                self._error = error
                raise
            return True

        if not tf.is_symbolic_tensor(values[0]):
            check(*values)
            return batch
        with tf.control_dependencies([tf.numpy_function(check, values, "bool")]):
            return tf.nest.map_structure(lambda x: None if x is None else tf.identity(x), batch)
