"""Background swapping, our addition: some objects get the background of another scene."""

import keras
import tensorflow as tf
from keras import ops

from comp_keras.core.aliases import Tensor
from comp_keras.core.distribution import batch_uniform, next_rows
from comp_keras.core.labels import label_columns
from comp_keras.teaching.objects import numbered_objects

# If objects cover a larger fraction of an image, it has too little background to give. Set by hand.
_MOST_COVERED = 0.8


def swap_backgrounds(
    x: dict[str, Tensor],
    y: Tensor,
    num_outputs: int,
    probability: float,
    seed: keras.random.SeedGenerator,
) -> Tensor:
    """Return float32 images, each of which gets the next one's background with a `probability`.

    If one of an image's classes has no mask, swapping could move that object. Such an image neither
    gives nor gets a background.
    """
    masks, labels, areas = numbered_objects(x, y, num_outputs)
    images, on_object = ops.cast(x["images"], "float32"), (masks > 0)[..., None]
    has_mask = ops.any((labels[..., None] == ops.arange(num_outputs)) & (areas[..., None] > 0), 1)
    if num_outputs == 1:  # With one output, the label 0 is a class too.
        has_mask |= ops.any((labels >= 0) & (areas > 0), axis=1, keepdims=True)
    clean = ops.all(has_mask | (label_columns(y, num_outputs) < 0.5), axis=1)
    clean = ops.cast(clean, "float32")
    has_background = ops.cast(ops.mean(on_object, axis=(1, 2, 3)) < _MOST_COVERED, "float32")
    drawn = batch_uniform(ops.shape(clean), seed) < probability * clean * next_rows(
        clean * has_background
    )
    background = next_rows(without_objects(images, ops.cast(on_object, "float32")))
    return ops.where(drawn[:, None, None, None] & ~on_object, background, images)


def without_objects(images: Tensor, masks: Tensor) -> Tensor:
    """Fill (B, H, W, 1) masks with other areas of the image, and what is left with its mean."""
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
