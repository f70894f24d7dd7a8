"""Turning photos with boxes or masks into the batches that teaching takes."""

import weakref
from typing import Any

import tensorflow as tf

from comp_keras.compnet.amodal.explain import add_masks
from comp_keras.core.tensors import BATCH_SIZE
from comp_keras.data.photos import Photos, count_without_mask
from comp_keras.data.scenes import photo_batches
from comp_keras.models.base import Wrapper
from comp_keras.models.fit_data import LabelledData

# Finding masks takes long. So this keeps, for each model, the last photos that it was given, and
# the same photos with masks.
_FOUND: weakref.WeakKeyDictionary[Any, tuple[Photos, Photos]] = weakref.WeakKeyDictionary()


def with_masks(model: Wrapper, photos: Photos, verbose: Any) -> Photos:
    """Give each box a mask, from a CompositionalNet on the taught model's own network."""
    if _FOUND.get(model, (None,))[0] is not photos:
        found = add_masks(photos, model.base_model, preprocess=model.preprocess, verbose=verbose)
        _FOUND[model] = photos, found
    return _FOUND[model][1]


def image_batches(model: Wrapper, data: LabelledData) -> tf.data.Dataset:
    """Serve photos at the model's size and channels, with their masks and multi-hot labels."""
    batches = photo_batches(
        data.x,
        model.file_size,
        data.batch_size or BATCH_SIZE,
        shuffle=data.shuffles,
        seed=model.seed,
        resizing=model.resizing,
    )
    return model.with_own_channels(batches)


def labelled_batches(model: Wrapper, data: LabelledData, takes_boxes: bool) -> tf.data.Dataset:
    """As `image_batches`, with the model's labels.

    Unless the model `takes_boxes` for masks, it gets masks only if every object has one.
    """
    batches = image_batches(model, data)
    if model.num_outputs < model.num_classes:  # One output stands for the second of two classes.
        batches = batches.map(lambda x, y: (x, y[:, 1:]))
    has_masks = takes_boxes or not count_without_mask(data.x)
    return batches if has_masks else batches.map(lambda x, y: (x["images"], y))


def check_one_class_each(model: Wrapper, photos: Photos) -> None:
    """Refuse a photo that a model with one output for two classes cannot describe."""
    if model.num_outputs < model.num_classes:
        for photo in (photo for photo in photos if len(set(photo.labels)) != 1):
            raise ValueError(
                f"The model's one output tells two classes apart, but {photo.path} shows both or "
                "neither. Give it an output per class, with `multi_label=True`."
            )
