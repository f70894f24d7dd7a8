"""The one reader of the data that users pass to `fit`, `evaluate` and `adapt`.

That may be arrays, a list of images, a stream of batches, or photos with boxes. Its labels are
checked, and its classes are matched to the model's by name.
"""

import dataclasses
import inspect
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from comp_keras.core.class_names import checked_class_names, match_classes, renumber_dataset
from comp_keras.core.labels import check_labels
from comp_keras.data.photos import Photos

DEFAULT_SIZE = (224, 224)  # What photos and their crops are resized to, if the model has no size.


@dataclasses.dataclass
class LabelledData:
    """Training or validation data, whose labels are the model's class numbers."""

    x: Any  # An array or a dict of them, a stream of batches, or `Photos`.
    y: Any = None
    sample_weight: Any = None
    batch_size: int | None = None  # It is None only for a stream that keeps its own batches.
    steps: int | None = None  # The number of batches in one epoch, if the user gave it.
    shuffle: bool | None = None  # None if the user did not say.

    @property
    def shuffles(self) -> bool:
        return self.shuffle is None or bool(self.shuffle)

    def served_as(self, batches: tf.data.Dataset) -> "LabelledData":
        """Return this data in the form of a dataset, which does the batching and the shuffling."""
        return LabelledData(batches.repeat() if self.steps else batches, steps=self.steps)


class FitCall:
    """The arguments of one call of `fit`: `training` and `validation` data, and other `options`.

    A model reads them here, replaces the data with what its training step takes, and passes
    `keras_arguments` on to Keras.

    Args:
        model: One of our models. It is not changed.
        args: The positional arguments, as for Keras's `fit`.
        kwargs: The keyword arguments.
        batch_size: The batch size for arrays and photos, if the call gives none.
        takes_names: Whether a model without class names takes those of the photos. The result is
            in `class_names`.
        needs_all: Whether the photos must have a box of every class.
    """

    def __init__(
        self,
        model: keras.Model,
        args: Any,
        kwargs: Any,
        *,
        batch_size: int,
        takes_names: bool,
        needs_all: bool = False,
    ) -> None:
        bound = inspect.signature(keras.Model.fit).bind(model, *args, **kwargs).arguments
        self.options = options = {name: value for name, value in bound.items() if name != "self"}
        x, y, weights = (options.pop(name, None) for name in ("x", "y", "sample_weight"))
        self.class_names = class_names_for(model, x) if takes_names else list(model.class_names)
        given_size = options.pop("batch_size", None)
        self.training = read_labelled(model, self.class_names, x, y, weights, needs_all=needs_all)
        self.training.batch_size = given_size or (None if is_stream(x) else batch_size)
        self.training.steps = options.pop("steps_per_epoch", None)
        self.training.shuffle = options.pop("shuffle", None)

        self.validation: LabelledData | None = None
        self._validation_settings = {
            "batch_size": options.pop("validation_batch_size", None) or given_size or batch_size,
            "steps": options.pop("validation_steps", None),
            "shuffle": False,
        }
        if (validation := options.pop("validation_data", None)) is not None:
            fields = keras.utils.unpack_x_y_sample_weight(validation)
            data = read_labelled(model, self.class_names, *fields, what="Validation label")
            self.validation = dataclasses.replace(data, **self._validation_settings)

    @property
    def callbacks(self) -> list[keras.callbacks.Callback]:
        callbacks = self.options.get("callbacks")
        return keras.tree.flatten(getattr(callbacks, "callbacks", callbacks) or [])

    def split_off_validation(self) -> None:
        """Carry out `validation_split`: the last images or photos validate, as in Keras."""
        data = self.training
        if self.validation or is_stream(data.x) or not self.options.get("validation_split"):
            return  # Keras ignores the argument beside validation data, and refuses it for streams.
        fraction = self.options.pop("validation_split")
        count = len(data.x["images"] if isinstance(data.x, dict) else data.x)
        end = math.floor(count * (1 - fraction))
        first, last = (_sliced(data, rows) for rows in (slice(end), slice(end, None)))
        is_photos = isinstance(data.x, Photos)
        if not 0 < end < count or (is_photos and not any(last.x.counts().values())):
            raise ValueError(
                f"`validation_split={fraction}` leaves one part of the {count} "
                f"{'photos' if is_photos else 'images'} empty."
            )
        self.training = first
        self.validation = dataclasses.replace(last, **self._validation_settings)

    def replace_photos(self, serve: Callable[[LabelledData], LabelledData]) -> None:
        """Replace photos in the training or validation data with what `serve` makes of them."""
        if isinstance(self.training.x, Photos):
            self.training = serve(self.training)
        if self.validation and isinstance(self.validation.x, Photos):
            self.validation = serve(self.validation)

    def keras_arguments(self) -> dict[str, Any]:
        data = self.training
        # Keras shuffles arrays and a `PyDataset`, and warns if asked to shuffle anything else.
        can_shuffle = not isinstance(data.x, tf.data.Dataset | Iterator)
        arguments = {
            **self.options,
            "x": data.x,
            "y": data.y,
            "sample_weight": data.sample_weight,
            "batch_size": data.batch_size,
            "steps_per_epoch": data.steps,
            "shuffle": can_shuffle if data.shuffle is None else data.shuffle,
        }
        if (validation := self.validation) is None:
            return arguments
        return arguments | {
            "validation_data": (validation.x, validation.y, validation.sample_weight),
            "validation_batch_size": validation.batch_size,
            "validation_steps": validation.steps,
        }


def read_labelled(
    model: keras.Model,
    class_names: Sequence[str],
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    needs_all: bool = False,
    what: str = "Label",
) -> LabelledData:
    """Check some data for one of our models, and number its classes as `class_names` does."""
    if not isinstance(x, Photos):
        check_is_data(x)
        if y is not None:
            check_labels(y := np.asarray(y), model.label_columns, what)
        return LabelledData(renumber_dataset(stacked(x), class_names), y, sample_weight)
    refuse_beside_photos(y=y, sample_weight=sample_weight)
    check_takes_photos(model)
    check_known_classes(x, class_names, needs_all)
    return LabelledData(x.with_classes(class_names))


def check_takes_photos(model: keras.Model) -> None:
    if model.image_shape[2] not in (1, 3):
        raise ValueError(f"The model takes {model.image_shape[2]} channels, but photos are RGB.")


def class_names_for(model: keras.Model, x: Any) -> list[str]:
    """Return a model's class names. If it has none and `x` is photos, return the photos' names."""
    names = list(model.class_names)
    unnamed = names == checked_class_names(None, len(names))
    if not isinstance(x, Photos) or not unnamed or set(names) <= set(x.class_names):
        return names
    if len(x.class_names) != len(names):
        raise ValueError(
            f"The model has {len(names)} classes without names, but the photos have "
            f"{len(x.class_names)}. Make it with `class_names=photos.class_names`."
        )
    return list(x.class_names)


def check_known_classes(
    photos: Photos, class_names: Sequence[str], needs_all: bool = False
) -> None:
    """Refuse photos without a box of a model's classes, and warn of boxes of other classes."""
    counts = photos.counts()
    numbers = dict(zip(counts, match_classes(list(counts), class_names), strict=True))
    found = [name for name, count in counts.items() if count]
    covered = {numbers[name] for name in found}
    missing = [name for number, name in enumerate(class_names) if number not in covered]
    if len(missing) == len(class_names):
        raise ValueError(
            f"{photos.source} has none of the model's classes {missing}, but {found}. Classes are "
            "matched by name: rename them, name numbered ones (`classes`, or --classes), or make "
            "the model with these `class_names`."
        )
    if missing and needs_all:
        raise ValueError(
            f"{photos.source} has no box of the model's classes {missing}. Classes are matched by "
            f"name: make the model with `class_names` from {found}."
        )
    if others := {name: counts[name] for name in found if numbers[name] < 0}:
        warnings.warn(
            f"Left out the boxes of classes that the model lacks: {others}.", stacklevel=4
        )


def refuse_beside_photos(**arguments: Any) -> None:
    """Raise an error if any of the arguments is given, since it has no meaning with photos."""
    for name in (name for name, value in arguments.items() if value is not None):
        raise ValueError(f"Leave `{name}` out: photos bring their labels, and are read whole.")


def check_is_data(x: Any) -> None:
    """Refuse a path, or one of the package's readers, where images or batches are needed."""
    if isinstance(x, str | os.PathLike):
        raise TypeError(
            f"Expected images, but got the path {os.fspath(x)!r}. Read it with `comp_keras.data`: "
            "`read_image(file)[None]`, or `ImageFolder(folder).dataset(image_size)`."
        )
    if isinstance(x, Photos):
        raise TypeError(
            "Expected images or batches, but got photos with boxes. Pass each photo's `read()` and "
            "`boxes` to `explain_photo`."
        )
    if callable(getattr(x, "dataset", None)):
        raise TypeError(
            f"Expected images or batches. Pass this {type(x).__name__}'s `.dataset(...)`."
        )


def is_stream(x: Any) -> bool:
    """Return whether data comes in batches of its own, unlike arrays and photos."""
    return isinstance(x, tf.data.Dataset | keras.utils.PyDataset | Iterator)


def stacked(x: Any) -> Any:
    """Turn a list of images into an array. Keras would take each image for a separate input."""
    if isinstance(x, dict):
        return {key: stacked(value) for key, value in x.items()}
    if not isinstance(x, list | tuple):
        return x
    if len(x) == 1 and np.ndim(x[0]) == 4:  # This is Keras's way to pass a model's one input.
        return x[0]
    if len(shapes := {np.shape(row) for row in x}) > 1:
        raise ValueError(
            f"The list holds arrays of several shapes, such as {sorted(shapes)[:2]}. Resize or pad "
            "them to one."
        )
    return np.asarray(x)


def _sliced(data: LabelledData, rows: slice) -> LabelledData:
    def cut(values: Any) -> Any:
        if isinstance(values, dict):
            return {key: column[rows] for key, column in values.items()}
        return None if values is None else values[rows]

    return dataclasses.replace(
        data, x=cut(data.x), y=cut(data.y), sample_weight=cut(data.sample_weight)
    )
