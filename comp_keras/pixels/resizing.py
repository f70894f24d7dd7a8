"""The one definition of resizing, for files, occluders and exported graphs alike."""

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
