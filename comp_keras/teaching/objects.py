"""Checking a batch's masks, and choosing the objects that the masked stream sees."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.backbones.stem import Stem
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.distribution import batch_uniform
from comp_keras.core.labels import assert_in_range, has_class_columns, label_columns, single_class

KEYS = ("images", "masks", "object_labels")
_WIDTHS = tuple(4**power for power in range(2, 10))  # What XLA's `object_labels` are padded to.


class Objects(NamedTuple):
    """J objects for each of B images."""

    masks: Tensor  # (B, J, H, W): 1 on the object.
    others: Tensor  # (B, J, H, W): 1 on every other object.
    labels: Tensor  # (B, J)
    weights: Tensor  # (B, J): they sum to 1 over an image's objects, or are 0 if it has none.


def numbered_objects(
    x: dict[str, Tensor], y: Tensor, num_classes: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Check a batch, and return its (B, H, W) object numbers, and (B, K) labels and areas.

    Without `object_labels`, an image's object has the image's class. If the image's label names no
    class or several, the object gets the label -1, and is never shown alone.
    """
    _check_shapes(x)
    masks = ops.cast(x["masks"], "int32")
    if len(masks.shape) == 4:
        masks = masks[..., 0]
    if "object_labels" in x:
        labels = ops.cast(x["object_labels"], "int32")
        labels = labels[:, None] if len(labels.shape) == 1 else labels
        _assert_objects(labels, masks, num_classes)
        if not labels.shape[1]:  # A batch without any object may have no column.
            missing = ops.maximum(1 - ops.shape(labels)[1], 0)
            labels = ops.pad(labels, [[0, 0], [0, missing]], constant_values=-1)
    else:
        masks = ops.minimum(masks, 1)
        if num_classes == 1 or has_class_columns(y, num_classes):
            y = single_class(label_columns(y, num_classes))
        labels = ops.cast(ops.reshape(y, (-1, 1)), "int32")
    numbers = 1 + ops.arange(ops.shape(labels)[1], dtype="int32")[:, None, None]
    return masks, labels, ops.sum(ops.cast(masks[:, None] == numbers, "float32"), axis=(2, 3))


def choose_objects(
    x: dict[str, Tensor], y: Tensor, num_classes: int, how: str, seed: keras.random.SeedGenerator
) -> Objects:
    """Choose among each image's labelled, visible objects: `"all"`, `"random"` or `"largest"`."""
    masks, labels, areas = numbered_objects(x, y, num_classes)
    masks = masks[:, None]
    numbers = ops.ones_like(labels) + ops.arange(ops.shape(labels)[1], dtype="int32")
    usable = ops.cast((labels >= 0) & (areas > 0), "float32")
    if how != "all":
        rank = areas if how == "largest" else 1 + batch_uniform(ops.shape(areas), seed)
        column = ops.argmax(rank * usable, axis=1)[:, None]
        numbers, labels, usable = (
            ops.take_along_axis(values, column, axis=1) for values in (numbers, labels, usable)
        )
    own = ops.cast(masks == numbers[:, :, None, None], "float32")
    return Objects(
        masks=own,
        others=ops.cast(masks > 0, "float32") - own,
        labels=ops.maximum(labels, 0),
        weights=usable / ops.maximum(ops.sum(usable, axis=1, keepdims=True), 1.0),
    )


def through_stem(stem: Stem, images: Tensor, objects: Objects) -> tuple[Tensor, Objects]:
    """Augment, resize or crop images, and move their objects with them."""
    if stem.is_empty:
        return images, objects
    # All masks travel as one map: -2 on any object, and -3, -4 and so on for the chosen ones. The
    # numbers are negative, so that whatever a layer fills a gap with counts as background.
    numbers = -3.0 - ops.arange(ops.shape(objects.weights)[1], dtype="float32")[:, None, None]
    on_any = objects.masks[:, 0] + objects.others[:, 0]
    codes = ops.sum(objects.masks * (numbers + 2), axis=1) - 2 * on_any
    images, codes = stem.run(images, codes)
    own = ops.cast(codes[:, None] == numbers, "float32")
    others = ops.cast(codes[:, None] <= -2, "float32") - own
    weights = objects.weights * ops.max(own, axis=(2, 3))  # An object may have left the image.
    weights = ops.divide_no_nan(weights, ops.sum(weights, axis=1, keepdims=True))
    return images, Objects(own, others, objects.labels, weights)


def padded_for_xla(batches: tf.data.Dataset) -> tf.data.Dataset:
    """Pad `object_labels` to one of few widths, because XLA compiles once per shape."""

    def pad(x: Any, *rest: Tensor) -> Any:
        labels = x.get("object_labels") if isinstance(x, dict) else None
        if labels is None or labels.shape[1:].as_list() != [None]:
            return x, *rest
        width = ops.shape(labels)[1]
        missing = ops.min(tf.boolean_mask(_WIDTHS, width <= _WIDTHS)) - width
        labels = tf.pad(ops.cast(labels, "int32"), [[0, 0], [0, missing]], constant_values=-1)
        return {**x, "object_labels": labels}, *rest

    return batches.map(pad) if isinstance(batches.element_spec, tuple) else batches


def _assert_objects(labels: Tensor, masks: Tensor, num_outputs: int) -> None:
    assert_in_range(labels, -1, max(num_outputs, 2), "`object_labels`")
    assert_in_range(masks, 0, ops.shape(labels)[1] + 1, "`masks` index `object_labels`, so")


def check_masks(x: dict[str, Array], num_classes: int) -> bool:
    """Check one batch. Return whether some mask tells a labelled object from the rest."""
    _check_shapes(x)
    masks = x["masks"].reshape(len(x["masks"]), -1)
    if not masks.size:
        return False
    if masks.dtype.kind == "f" and np.any(masks % 1):
        raise ValueError(
            "`masks` must hold object numbers, but has fractions. Threshold soft masks, and "
            "resize masks with nearest-neighbour interpolation."
        )
    varies = masks.min(axis=1) != masks.max(axis=1)
    if "object_labels" not in x:
        if np.any((masks > 0) & (masks != masks.max(axis=1, keepdims=True))):
            raise ValueError(
                "Some `masks` hold several numbers above 0. If those are several objects, "
                "`object_labels` is needed. For a trimap, set the object to 1 and the rest to 0."
            )
        return bool(np.any(varies & (masks.max(axis=1) > 0)))
    labels = x["object_labels"].reshape(len(masks), -1)
    if labels.size and (labels.min() < -1 or labels.max() >= num_classes):
        raise ValueError(
            f"`object_labels` must be class numbers from 0 to {num_classes - 1}, or -1 for "
            f"padding, but range from {labels.min()} to {labels.max()}."
        )
    if masks.min() < 0 or masks.max() > labels.shape[1]:
        raise ValueError(
            f"`masks` range from {masks.min()} to {masks.max()}, but `object_labels` has "
            f"{labels.shape[1]} columns. Use 0 for background and i for the object in column i - 1."
        )
    is_labelled = np.pad(labels >= 0, [(0, 0), (1, 0)])
    return bool(np.take_along_axis(is_labelled[varies], masks[varies].astype(int), axis=1).any())


def _check_shapes(x: Any) -> None:
    keys = set(x) if isinstance(x, dict) and set(x) != {"images"} else set()
    if not set(KEYS[:2]) <= keys <= set(KEYS):
        raise ValueError(
            'Teaching needs `x={"images": ..., "masks": ..., "object_labels": ...}`, the last only '
            f"for images with several objects, but got {sorted(keys) or 'plain images'}. "
            "Give an `ImageFolder` its `masks`. Only `discount_background` works without masks, "
            "and only for one class per image."
        )
    images, masks = tuple(x["images"].shape), tuple(x["masks"].shape)
    sides_differ = any(a and b and a != b for a, b in zip(images[1:3], masks[1:3], strict=False))
    if len(masks) < 3 or masks[3:] not in ((), (1,)) or sides_differ:
        raise ValueError(
            f"`masks` must have shape (batch, height, width) like the images {images}, but has "
            f"{masks}. Put all objects of an image in one integer map."
        )
