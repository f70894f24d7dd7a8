"""Resizing images and cropping boxes.

Training, explaining and exported graphs all use these functions, so a model gets the same pixels
in each of them.
"""

import numpy as np
import tensorflow as tf
from PIL import Image

from comp_keras.core.aliases import Array, Size, Tensor

# Longer images are squashed to this ratio, which bounds the size of the mixtures. Set by hand.
MAX_ASPECT_RATIO = 3
# The context that a crop includes on each side of a box, as a fraction of the box's side. With a
# sixth, the box fills exactly the central 12 x 12 cells of a 16 x 16 grid, which is DINOv2's at
# 224 px. Saved models depend on this value.
MARGIN = 1 / 6
# The ways to resize. Ours is bilinear with antialiasing. Keras's folder datasets leave that out,
# and its older iterators take the nearest pixel.
ANTIALIASED, BILINEAR, NEAREST = RESIZINGS = ("antialiased", "bilinear", "nearest")


def resize(
    image: Tensor,
    size: Size | Tensor,
    resizing: str = ANTIALIASED,
    *,
    keep_aspect_ratio: bool = False,
) -> Tensor:
    """Resize in one of the `RESIZINGS`, to float32.

    With `keep_aspect_ratio`, the image's short side becomes the short side of `size`.
    """
    if keep_aspect_ratio:
        sides = tf.cast(tf.shape(image)[-3:-1], "float32")
        ratios = tf.minimum(sides / tf.reduce_min(sides), MAX_ASPECT_RATIO)
        size = tf.cast(tf.round(ratios * min(size)), "int32")
    method = NEAREST if resizing == NEAREST else BILINEAR
    return tf.cast(
        tf.image.resize(image, size, method, antialias=resizing == ANTIALIASED), "float32"
    )


def resize_array(image: Array, size: Size, resizing: str = ANTIALIASED) -> Array:
    """Resize one array as `resize` does. Pillow antialiases, and is quicker on small images."""
    if resizing != ANTIALIASED:
        return np.asarray(resize(image, size, resizing))
    planes = np.ascontiguousarray(np.moveaxis(image, -1, 0), "float32")
    resized = [Image.fromarray(p).resize(size[::-1], Image.Resampling.BILINEAR) for p in planes]
    return np.stack([np.asarray(plane) for plane in resized], axis=-1)


def shrink_array(mask: Array, size: Size) -> Array:
    """Shrink a (height, width) mask to a grid, giving the fraction of each cell that it covers."""
    image = Image.fromarray(mask.astype("float32"))
    return np.asarray(image.resize(size[::-1], Image.Resampling.BOX))


def crop(
    image: Tensor, box: Tensor, size: Size, margin: float = MARGIN, resizing: str = ANTIALIASED
) -> Tensor:
    """Cut a box and its margin out of an (H, W, channels) image, and resize it to float32.

    The filter is that of `resize`. Where the margin lies outside the image, it is filled with the
    mean colour of the rest of the crop, so the box always has the same place in the crop.
    """
    corners = tf.reverse(tf.reshape(box, (2, 2)), [1])  # Each corner becomes (row, column).
    sides = corners[1] - corners[0]
    start, scale = corners[0] - margin * sides, size / ((1 + 2 * margin) * sides)
    reach = tf.maximum(1 / scale, 1)  # The radius of the filter, in pixels of the image.
    first = tf.cast(tf.maximum(start - reach, 0), "int32")
    last = tf.cast(tf.math.ceil(corners[1] + margin * sides + reach), "int32")
    window = tf.cast(image[first[0] : last[0], first[1] : last[1]], "float32")
    mean = tf.reduce_mean(tf.reduce_mean(window, axis=0), axis=0)
    # The operation fills with zeros, so subtracting the mean first makes it fill with the mean.
    scaled = tf.raw_ops.ScaleAndTranslate(
        images=(window - mean)[None],
        size=size,
        scale=scale,
        translation=(tf.cast(first, "float32") - start) * scale,
        kernel_type="box" if resizing == NEAREST else "triangle",
        antialias=resizing == ANTIALIASED,
    )
    return tf.ensure_shape(scaled[0] + mean, (*size, image.shape[-1]))


def crops(
    image: Tensor, boxes: Tensor, size: Size, margin: float = MARGIN, resizing: str = ANTIALIASED
) -> Tensor:
    """Apply `crop` to each of (N, 4) boxes, giving (N, height, width, channels)."""
    spec = tf.TensorSpec((*size, image.shape[-1]))
    return tf.map_fn(
        lambda box: crop(image, box, size, margin, resizing), boxes, fn_output_signature=spec
    )


def box_of_crop(pixels: Array) -> Array:
    """Cut the `MARGIN` off the pixels of one crop."""
    top, left = (side // round(2 + 1 / MARGIN) for side in pixels.shape[:2])
    return pixels[top : len(pixels) - top, left : pixels.shape[1] - left]
