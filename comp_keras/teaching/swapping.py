"""Putting the objects of some scenes on the background of another scene of their batch."""

import keras
import tensorflow as tf
from keras import ops

from comp_keras.core.aliases import Tensor
from comp_keras.core.distribution import batch_uniform, next_rows
from comp_keras.core.labels import label_columns
from comp_keras.teaching.objects import numbered_objects

_MOST_COVERED = 0.8  # The share of an image that objects may take, if it is to give its background.


def swap_backgrounds(
    x: dict[str, Tensor],
    y: Tensor,
    num_outputs: int,
    share: float,
    seed: keras.random.SeedGenerator,
) -> Tensor:
    """Return float32 images, of which a random share has the next image's background.

    An image that shows a class without a mask of it neither gives nor gets a background.
    """
    masks, labels, areas = numbered_objects(x, y, num_outputs)
    images, on_object = ops.cast(x["images"], "float32"), (masks > 0)[..., None]
    outlined = ops.any((labels[..., None] == ops.arange(num_outputs)) & (areas[..., None] > 0), 1)
    if num_outputs == 1:  # Its label 0 is a class too.
        outlined |= ops.any((labels >= 0) & (areas > 0), axis=1, keepdims=True)
    clean = ops.all(outlined | (label_columns(y, num_outputs) < 0.5), axis=1)
    clean = ops.cast(clean, "float32")
    has_ground = ops.cast(ops.mean(on_object, axis=(1, 2, 3)) < _MOST_COVERED, "float32")
    drawn = batch_uniform(ops.shape(clean), seed) < share * clean * next_rows(clean * has_ground)
    ground = next_rows(without_objects(images, ops.cast(on_object, "float32")))
    return ops.where(drawn[:, None, None, None] & ~on_object, ground, images)


def without_objects(images: Tensor, masks: Tensor) -> Tensor:
    """Paint over (B, H, W, 1) masks with the image's other parts, and last with its mean colour."""
    half_height, half_width = (side // 2 for side in ops.shape(images)[1:3])
    rim = 1 + (images.shape[1] or 0) // 64  # Pixels beside a mask often hold some of its object.
    known = 1 - ops.max_pool(masks, 2 * rim + 1, 1, "same", "channels_last")
    painted = images * known
    mean = ops.divide_no_nan(*(ops.sum(x, (1, 2), keepdims=True) for x in (painted, known)))
    for move in (
        lambda x: x[:, :, ::-1],
        lambda x: tf.roll(x, (half_height, half_width), (1, 2)),
        lambda x: tf.roll(x, half_height, 1),
        lambda x: tf.roll(x, half_width, 2),
    ):
        painted, known = painted + (1 - known) * move(painted), ops.maximum(known, move(known))
    return painted + (1 - known) * mean
