"""The one reader of the data that users pass to `fit`, `evaluate` and `adapt`.

That may be arrays, a list of images, a stream of batches, a folder, or photos with boxes. Its
classes are matched to the model's by name here, and `gate.py` checks its content.
"""

import contextlib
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

from comp_keras.core.aliases import Array
from comp_keras.core.class_names import are_numbers, match_classes, names_to_use, renumbering
from comp_keras.data.datasets import classes_of, is_stream, is_used_up_by_reading, renumbered
from comp_keras.data.folders import ImageSubset, LabelledImages, under_classes
from comp_keras.data.photos import Photos
from comp_keras.models.gate import Gate

DEFAULT_SIZE = (224, 224)  # What files are resized to, if the model has no size.
Files = Photos | LabelledImages  # The data that our readers give. It is RGB from 0 to 255.


@dataclasses.dataclass
class LabelledData:
    """Training or validation data, whose labels are the model's class numbers."""

    x: Any  # An array or a dict of them, a stream of batches, or `Files`.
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
        needs_all: Whether photos must have a box of every class.

    Attributes:
        class_names: Those of the model, or those of the training data if the model has none.
    """

    def __init__(
        self,
        model: keras.Model,
        args: Any,
        kwargs: Any,
        *,
        batch_size: int,
        needs_all: bool = False,
    ) -> None:
        bound = inspect.signature(keras.Model.fit).bind(model, *args, **kwargs).arguments
        self.options = options = {name: value for name, value in bound.items() if name != "self"}
        x, y, weights = (options.pop(name, None) for name in ("x", "y", "sample_weight"))
        self.class_names = class_names_for(model, x)
        if options.get("class_weight") and _is_numbered_otherwise(x, self.class_names):
            raise ValueError(
                "The data numbers its classes otherwise than the model, so it is not clear which "
                f"numbers `class_weight` means. Read it with `class_names={self.class_names}`."
            )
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
            data = read_labelled(model, self.class_names, *fields)
            self.validation = dataclasses.replace(data, **self._validation_settings)

    @property
    def callbacks(self) -> list[keras.callbacks.Callback]:
        callbacks = self.options.get("callbacks")
        return keras.tree.flatten(getattr(callbacks, "callbacks", callbacks) or [])

    def split_off_validation(self) -> None:
        """Carry out `validation_split`: the last images or photos validate, as in Keras.

        A folder is sorted by class, so there it is the last images of each class.
        """
        data = self.training
        if self.validation or is_stream(data.x) or not self.options.get("validation_split"):
            return  # Keras ignores the argument beside validation data, and refuses it for streams.
        fraction = self.options.pop("validation_split")
        count = len(data.x["images"] if isinstance(data.x, dict) else data.x)
        end = math.floor(count * (1 - fraction))
        parts: Any = (slice(end), slice(end, None))
        if isinstance(data.x, LabelledImages):
            is_last = _last_of_each_class(data.x.labels, fraction)
            parts, end = map(np.flatnonzero, (~is_last, is_last)), np.count_nonzero(~is_last)
        first, last = (_sliced(data, rows) for rows in parts)
        is_photos = isinstance(data.x, Photos)
        if not 0 < end < count or (is_photos and not any(last.x.counts().values())):
            raise ValueError(
                f"`validation_split={fraction}` leaves one part of the {count} "
                f"{'photos' if is_photos else 'images'} empty."
            )
        self.training = first
        self.validation = dataclasses.replace(last, **self._validation_settings)

    def replace(self, kind: Any, serve: Callable[[LabelledData], LabelledData]) -> None:
        """Replace training or validation data of some kind with what `serve` makes of it."""
        if isinstance(self.training.x, kind):
            self.training = serve(self.training)
        if self.validation and isinstance(self.validation.x, kind):
            self.validation = serve(self.validation)

    def admit(self, model: keras.Model) -> Gate:
        """Check the training and validation data, and return the gate of the former."""
        self._gates = [gate := Gate(model, labelled=True)]
        self.training.x = gate.admit(self.training.x, self.training.y, look_ahead=True)
        if (data := self.validation) is not None:
            expected = model.pixel_range or (
                gate.pixels.range if gate.pixels.range.magnitude > 0 else None
            )
            self._gates.append(Gate(model, labelled=True, kind="validation", expected=expected))
            data.x = self._gates[1].admit(data.x, data.y, look_ahead=True)
        return gate

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """As `Gate.reporting`, for the data that `admit` has checked."""
        with contextlib.ExitStack() as stack:
            for gate in self._gates:
                stack.enter_context(gate.reporting())
            yield

    def keras_arguments(self) -> dict[str, Any]:
        data = self.training
        # Keras shuffles arrays and a `PyDataset`, and warns if asked to shuffle anything else.
        can_shuffle = not (isinstance(data.x, tf.data.Dataset) or is_used_up_by_reading(data.x))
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
) -> LabelledData:
    """Number the classes of some data as `class_names` does, for one of our models."""
    if isinstance(x, Files):
        refuse_beside_files(y=y, sample_weight=sample_weight)
        check_takes_files(model)
    if isinstance(x, Photos):
        check_known_classes(x, class_names, needs_all)
        return LabelledData(x.with_classes(class_names))
    if isinstance(x, LabelledImages):
        return LabelledData(under_classes(x, class_names))
    check_is_data(x)
    x = under_stream_classes(x, class_names) if is_stream(x) else stacked(x)
    return LabelledData(x, None if y is None else np.asarray(y), sample_weight)


def under_stream_classes(stream: Any, class_names: Sequence[str]) -> Any:
    """Renumber a stream's labels to `class_names`, or refuse it if they may have been changed."""
    if (classes := classes_of(stream)) is None:
        return stream
    if classes.is_certain:
        numbers = renumbering(classes.names, class_names)
        return stream if numbers is None else renumbered(stream, numbers, len(class_names))
    with contextlib.suppress(ValueError):
        if renumbering(classes.names, class_names) is None:
            return stream
    if are_numbers(class_names) and set(classes.names) != set(class_names):
        return stream  # The model has no names that could disagree.
    raise ValueError(
        f"The dataset was read with the classes {classes.names}, but the model has {class_names}, "
        "and a `map` or the like may have changed its labels since. Read it with the model's "
        "`class_names`, or set the final dataset's `class_names` to what its labels mean."
    )


def check_takes_files(model: keras.Model) -> None:
    if model.image_shape[2] not in (1, 3):
        raise ValueError(f"The model takes {model.image_shape[2]} channels, but files are RGB.")
    if model.preprocess is None:
        raise ValueError(
            "Files give pixels from 0 to 255, but the model does not say what it takes. Wrap it "
            'with `preprocess`: its `keras.applications` family, a layer, or "raw" for such pixels.'
        )


def class_names_for(model: keras.Model, x: Any) -> list[str]:
    """Return a model's class names, or those of the data `x` if it has none."""
    names = list(model.class_names)
    if not isinstance(x, Photos):
        theirs = data_class_names(x)
        return names if theirs is None else names_to_use(names, theirs, model.numbers_are_names)
    if not are_numbers(names) or set(names) <= set(x.class_names):
        return names
    if len(x.class_names) != len(names):
        raise ValueError(
            f"The model has {len(names)} classes without names, but the photos have "
            f"{len(x.class_names)}. Make it with `class_names=photos.class_names`."
        )
    return list(x.class_names)


def data_class_names(x: Any) -> list[str] | None:
    """Return the names by which a folder or a stream numbers its labels, if it has any."""
    if isinstance(x, LabelledImages):
        return x.class_names
    return classes.names if is_stream(x) and (classes := classes_of(x)) else None


def _is_numbered_otherwise(x: Any, class_names: Sequence[str]) -> bool:
    numbers = match_classes(data_class_names(x) or (), class_names)
    return bool((numbers >= 0).all() and (numbers != np.arange(len(numbers))).any())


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


def refuse_beside_files(**arguments: Any) -> None:
    """Raise an error if any of the arguments is given, since it has no meaning with files."""
    for name in (name for name, value in arguments.items() if value is not None):
        raise ValueError(
            f"Leave `{name}` out: folders and photos bring their labels, and are read whole."
        )


def check_is_data(x: Any) -> None:
    """Refuse a path, or one of the package's readers, where images or batches are needed."""
    if isinstance(x, str | os.PathLike):
        raise TypeError(
            f"Expected images, but got the path {os.fspath(x)!r}. Read it with `comp_keras.data`: "
            "`read_image(file)[None]`, or `ImageFolder(folder)`."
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


def stacked(x: Any) -> Any:
    """Turn a tensor or a list of images into an array. Keras would take a list for many inputs."""
    if isinstance(x, tf.Tensor):
        return np.asarray(x)
    if isinstance(x, dict):
        return {key: stacked(value) for key, value in x.items()}
    if not isinstance(x, list | tuple):
        return x
    if len(x) == 1 and np.ndim(x[0]) == 4:  # This is Keras's way to pass a model's one input.
        return stacked(x[0])
    if len(shapes := {np.shape(row) for row in x}) > 1:
        raise ValueError(
            f"The list holds arrays of several shapes, such as {sorted(shapes)[:2]}. Resize or pad "
            "them to one."
        )
    return np.asarray(x)


def _last_of_each_class(labels: Array, fraction: float) -> Array:
    is_last = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        is_last[rows[max(1, math.floor(len(rows) * (1 - fraction))) :]] = True
    return is_last


def _sliced(data: LabelledData, rows: Any) -> LabelledData:
    def cut(values: Any) -> Any:
        if isinstance(values, LabelledImages):
            return ImageSubset(values, rows)
        if isinstance(values, dict):
            return {key: column[rows] for key, column in values.items()}
        return None if values is None else values[rows]

    return dataclasses.replace(
        data, x=cut(data.x), y=cut(data.y), sample_weight=cut(data.sample_weight)
    )
