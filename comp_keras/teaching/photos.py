"""Whole photos as the data of teaching."""

import weakref
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from comp_keras.compnet.amodal.explain import add_masks
from comp_keras.data.photos import Photos, count_without_mask
from comp_keras.data.scenes import photo_batches
from comp_keras.models.fit_data import (
    adopted_names,
    matched_photos,
    refuse_beside_photos,
    split_photos,
)

if TYPE_CHECKING:
    from comp_keras.teaching.model import TaughtModel

DEFAULT_SIZE, _BATCH_SIZE = (224, 224), 32
# For each model, the last photos whose masks had to be found, and the same with those masks.
_FOUND: weakref.WeakKeyDictionary[Any, tuple[Photos, Photos]] = weakref.WeakKeyDictionary()


def replace_photos(model: "TaughtModel", arguments: dict[str, Any]) -> list[str]:
    """Put datasets in the place of photos among `fit`'s arguments, and return the class names."""
    given, names = arguments.get("x"), list(model.class_names)
    if isinstance(given, Photos):
        refuse_beside_photos(y=arguments.get("y"), sample_weight=arguments.get("sample_weight"))
        names = adopted_names(names, given)
        _check_classes(model, photos := matched_photos(given, names))
        if count_without_mask(photos):
            if _FOUND.get(model, (None,))[0] is not given:
                options = {"preprocess": model.preprocess, "verbose": arguments.get("verbose", 1)}
                _FOUND[model] = given, add_masks(given, model.base_model, **options)
            photos = _FOUND[model][1].with_classes(names)
        arguments["x"] = photos
    x, validation = split_photos(arguments)
    size = arguments.get("batch_size") or _BATCH_SIZE
    if isinstance(x, Photos):
        batches = _batches_for(model, x, size, arguments.pop("shuffle", True))
        arguments.pop("batch_size", None)
        arguments["x"] = batches.repeat() if arguments.get("steps_per_epoch") else batches
    if isinstance(validation, Photos):
        size = arguments.pop("validation_batch_size", None) or size
        arguments["validation_data"] = evaluation_batches(model, validation, names, size)
    return names


def evaluation_batches(
    model: "TaughtModel", photos: Photos, names: list[str], batch_size: int | None
) -> tf.data.Dataset:
    """Stream photos with their masks if all objects have one, and else as plain images."""
    _check_classes(model, photos := matched_photos(photos, names))
    batches = _batches_for(model, photos, batch_size or _BATCH_SIZE, shuffle=False)
    return batches.map(lambda x, y: (x["images"], y)) if count_without_mask(photos) else batches


def _batches_for(
    model: "TaughtModel", photos: Photos, batch_size: int, shuffle: bool
) -> tf.data.Dataset:
    size = model.image_size or DEFAULT_SIZE
    batches = photo_batches(photos, size, batch_size, shuffle=shuffle, seed=model.seed)
    if model.image_shape[2] == 1:
        to_grey = tf.image.rgb_to_grayscale
        batches = batches.map(lambda x, y: ({**x, "images": to_grey(x["images"])}, y))
    if model.num_outputs < model.num_classes:  # One output stands for the second of two classes.
        batches = batches.map(lambda x, y: (x, y[:, 1:]))
    return batches


def _check_classes(model: "TaughtModel", photos: Photos) -> None:
    if model.image_shape[2] not in (1, 3):
        raise ValueError(f"The model takes {model.image_shape[2]} channels, but photos are RGB.")
    if model.num_outputs < model.num_classes:
        for photo in (photo for photo in photos if len(set(photo.labels)) != 1):
            raise ValueError(
                f"The model's one output tells two classes apart, but {photo.path} shows both or "
                "neither. Give it an output per class, with `multi_label=True`."
            )
