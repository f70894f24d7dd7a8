"""Cutting a box out of a photo, for training, explaining and exported graphs alike."""

import tensorflow as tf

from comp_keras.core.aliases import Size, Tensor
from comp_keras.layers.box_grid import MARGIN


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
