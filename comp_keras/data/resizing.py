"""The one definition of resizing, for files, occluders and exported graphs alike.

Cutting a box out of a photo, for training, explaining and exported graphs alike.
"""

import numpy as np
import tensorflow as tf
from PIL import Image

from comp_keras.core.aliases import Array, Size, Tensor

MAX_ASPECT_RATIO = 3  # Longer images are squashed to this, which bounds the mixtures' size.


def resize(image: Tensor, size: Size | Tensor, *, keep_aspect_ratio: bool = False) -> Tensor:
    """Resize bilinearly with antialiasing, to float32.

    With `keep_aspect_ratio`, the image's short side becomes the short side of `size`.
    """
    if keep_aspect_ratio:
        sides = tf.cast(tf.shape(image)[-3:-1], "float32")
        ratios = tf.minimum(sides / tf.reduce_min(sides), MAX_ASPECT_RATIO)
        size = tf.cast(tf.round(ratios * min(size)), "int32")
    return tf.image.resize(image, size, antialias=True)


def resize_array(image: Array, size: Size) -> Array:
    """As `resize`, for one array. Pillow has the same filter, and is quicker on small images."""
    planes = np.ascontiguousarray(np.moveaxis(image, -1, 0), "float32")
    resized = [Image.fromarray(p).resize(size[::-1], Image.Resampling.BILINEAR) for p in planes]
    return np.stack([np.asarray(plane) for plane in resized], axis=-1)


def shrink_array(mask: Array, size: Size) -> Array:
    """Return the share of each cell of a grid that a (height, width) mask covers."""
    image = Image.fromarray(mask.astype("float32"))
    return np.asarray(image.resize(size[::-1], Image.Resampling.BOX))


MARGIN = 1 / 6  # Of the box's side, on each side. Saved models depend on it, and on the grid.


def crop(image: Tensor, box: Tensor, size: Size, margin: float = MARGIN) -> Tensor:
    """Resize a box and its margin to float32 of a size, as `resize` would.

    What lies outside the (H, W, channels) image gets the mean colour of the rest.
    """
    corners = tf.reverse(tf.reshape(box, (2, 2)), [1])  # As rows and columns.
    sides = corners[1] - corners[0]
    start, scale = corners[0] - margin * sides, size / ((1 + 2 * margin) * sides)
    reach = tf.maximum(1 / scale, 1)  # Of the filter.
    first = tf.cast(tf.maximum(start - reach, 0), "int32")
    last = tf.cast(tf.math.ceil(corners[1] + margin * sides + reach), "int32")
    window = tf.cast(image[first[0] : last[0], first[1] : last[1]], "float32")
    mean = tf.reduce_mean(tf.reduce_mean(window, axis=0), axis=0)
    scaled = tf.raw_ops.ScaleAndTranslate(
        images=(window - mean)[None],
        size=size,
        scale=scale,
        translation=(tf.cast(first, "float32") - start) * scale,
        kernel_type="triangle",
    )
    return tf.ensure_shape(scaled[0] + mean, (*size, image.shape[-1]))


def crops(image: Tensor, boxes: Tensor, size: Size, margin: float = MARGIN) -> Tensor:
    """Map (N, 4) boxes to (N, height, width, channels) crops."""
    spec = tf.TensorSpec((*size, image.shape[-1]))
    return tf.map_fn(lambda box: crop(image, box, size, margin), boxes, fn_output_signature=spec)
