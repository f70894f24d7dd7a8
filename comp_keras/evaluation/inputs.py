"""Reading the data of a measure, in whichever form it comes, with the checks that `fit` makes.

Arrays and datasets are read into memory, since a measure goes through its images many times.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from comp_keras.backbones.graph import Graph, image_shape
from comp_keras.backbones.outputs import output_activation
from comp_keras.backbones.preprocessing import network_size, preprocessing_for, scales_its_input
from comp_keras.backbones.stem import image_graph
from comp_keras.core.aliases import Array
from comp_keras.core.checks import check_tensorflow, checked_size
from comp_keras.core.class_names import checked_class_names, names_to_use
from comp_keras.core.labels import check_labels, class_numbers, has_class_columns, has_one_class
from comp_keras.core.pixels import RAW_PIXELS, WHITE, PixelRange, check_scale
from comp_keras.core.tensors import BATCH_SIZE
from comp_keras.data.datasets import count_batches, is_stream, iterate
from comp_keras.data.folders import ImageArrays, LabelledImages, PhotoCrops, under_classes
from comp_keras.data.photos import Photos
from comp_keras.data.resizing import BILINEAR, MARGIN
from comp_keras.data.scenes import Scenes, photo_batches
from comp_keras.models.base import Wrapper
from comp_keras.models.fit_data import (
    DEFAULT_SIZE,
    Files,
    check_is_data,
    check_known_classes,
    data_class_names,
    stacked,
    under_stream_classes,
)
from comp_keras.models.image_runner import ImageRunner, class_scores
from comp_keras.teaching.model import TaughtModel
from comp_keras.teaching.objects import check_masks

Batch = tuple[dict[str, Array], Array]  # `images` with any `masks` and `object_labels`, and labels.


def as_object_images(runner: ImageRunner, data: Any) -> LabelledImages:
    """Return one image per object, numbered as the runner's classes.

    The boxes of photos are cropped with a margin if the model was trained on one.
    """
    names = _names_for(runner.model, runner.class_names, data)
    if isinstance(data, Photos):
        check_known_classes(data, names)
        margin = MARGIN if getattr(runner.model, "knows_boxes", False) else 0
        data = PhotoCrops(data.with_classes(names), margin)
    elif not isinstance(data, LabelledImages):
        batches = _read(data, names, RAW_PIXELS)
        if not all(has_one_class(y, len(names)).all() for _, y in batches):
            raise ValueError("Each image of `data` must have exactly one class.")
        images = [x.clip(0, WHITE).round().astype("uint8") for b, _ in batches for x in b["images"]]
        masks = [mask for x, _ in batches for mask in x.get("masks", ())]
        labels = np.concatenate([class_numbers(y, len(names)) for _, y in batches])
        data = ImageArrays(images, labels, names, masks or None)
    runner.class_names = names
    return under_classes(data, names)


class Measured:
    """One of our models or a plain classifier, as the teaching paper's measures use it.

    Args:
        model: The model.
        preprocess: For a plain classifier, what to do to pixels from 0 to 255 before it.
    """

    def __init__(self, model: keras.Model, preprocess: Any) -> None:
        check_tensorflow("Measuring a model")
        self._model = model
        if isinstance(model, Wrapper):
            if preprocess is not None:
                raise ValueError("Leave `preprocess` out: it is for a plain Keras classifier.")
            self._preprocess, self._shape = None, model.image_shape
            self._range, self._names = model.pixel_range, model.class_names
            self._takes_files, self.multi_label = model.preprocess is not None, model.multi_label
            self._size, self._resizing = model.file_size, model.resizing
            return
        graph = Graph(model)
        self._preprocess = preprocessing_for(model, preprocess, graph)
        self._shape = image_shape(model, self._preprocess)
        self._takes_files = self._preprocess is not None or scales_its_input(graph)
        self._range = RAW_PIXELS if self._takes_files else None
        self._names = checked_class_names(None, max(graph.outputs[0].shape[-1], 2))
        self.multi_label = output_activation(graph) == "sigmoid" and graph.outputs[0].shape[-1] > 1
        size = checked_size(None, self._shape) or network_size(model, self._preprocess)
        self._size, self._resizing = size or DEFAULT_SIZE, BILINEAR

    @property
    def num_classes(self) -> int:
        return len(self._names)

    @functools.cached_property
    def graph(self) -> Graph:
        """The steps from the images to the outputs."""
        if isinstance(self._model, TaughtModel):
            return self._model.graph
        if isinstance(self._model, Wrapper):
            return image_graph(self._model.network, self._model.preprocess)
        return image_graph(self._model, self._preprocess)

    def scores(self, images: Array) -> Array:
        """Return one score per class, which may be a logit."""
        scores = class_scores(self._model, images, preprocess=self._preprocess)
        return np.hstack([-scores, scores]) if scores.shape[1] < len(self._names) else scores

    def images(self, images: Any) -> Array:
        """Return the checked images of an array or of any data."""
        if isinstance(images, Scenes | Files) or is_stream(images):
            return self.scenes(images, needs_masks=False).images
        check_scale([images := np.asarray(images)], self._range, "images")
        return images

    def check_masks(self, images: Array, masks: Array) -> None:
        _check_masks([{"images": images, "masks": masks}], len(self._names))

    def scenes(self, data: Any, needs_masks: bool = True) -> Scenes:
        """Return any data as checked scenes, numbered as the model's classes."""
        names = _names_for(self._model, self._names, data)
        if isinstance(data, Scenes):
            data = data.under_classes(names if isinstance(self._model, Wrapper) else None)
            check_scale([data.images], self._range, "images")
            if needs_masks:
                _check_masks([data.inputs], len(data.class_names))
            return data
        is_files = isinstance(data, Files)
        batches = _read(self._stream(data, names) if is_files else data, names, self._range)
        if needs_masks and "masks" not in batches[0][0]:
            raise ValueError(
                "This measure needs object masks. Pass `Scenes`, photos, an `ImageFolder` with "
                '`masks`, or `({"images": ..., "masks": ...}, labels)`.'
            )
        images, masks, labels = zip(*(_as_scenes(*b, len(names)) for b in batches), strict=True)
        pixels, width = np.concatenate(images), max(rows.shape[1] for rows in labels)
        if is_files and self._shape[2] == 1:
            pixels = np.asarray(keras.ops.image.rgb_to_grayscale(pixels))
        padded = [np.pad(x, [(0, 0), (0, width - x.shape[1])], constant_values=-1) for x in labels]
        pixels = pixels.round().astype("uint8") if is_files else pixels
        return Scenes(pixels, np.concatenate(masks), np.concatenate(padded), names)

    def batches(self, data: Any) -> Iterator[Batch]:
        """Yield any data as batches with the model's class numbers. Files are read as needed."""
        if not isinstance(data, Files):
            scenes = self.scenes(data, needs_masks=False)
            parts = (
                scenes[start : start + BATCH_SIZE] for start in range(0, len(scenes), BATCH_SIZE)
            )
            return ((part.inputs, part.labels) for part in parts)
        names = _names_for(self._model, self._names, data)
        stream = under_stream_classes(self._stream(data, names), names)
        return file_batches(stream, grey=self._shape[2] == 1)

    def _stream(self, data: Files, names: Sequence[str]) -> Any:
        if not self._takes_files:
            raise ValueError(
                "Files give pixels from 0 to 255, but the model does not say what it takes. Give "
                'it `preprocess`: its `keras.applications` family, a layer, or "raw".'
            )
        if isinstance(data, Photos):
            check_known_classes(data, names)
            photos = data.with_classes(names)
            return photo_batches(photos, self._size, BATCH_SIZE, resizing=self._resizing)
        return data.dataset(self._size, BATCH_SIZE, resizing=self._resizing, masks=data.has_masks)


def file_batches(stream: Any, grey: bool = False) -> Iterator[Batch]:
    """Yield the batches of one of our readers as arrays."""
    for x, y in stream.as_numpy_iterator():
        x = x if isinstance(x, dict) else {"images": x}
        if grey:
            x["images"] = np.asarray(keras.ops.image.rgb_to_grayscale(x["images"]))
        yield x, y


def _names_for(model: keras.Model, names: Sequence[str], data: Any) -> list[str]:
    """Return a model's class names. One without any is taken to have those of the data."""
    theirs = data.class_names if isinstance(data, Photos | Scenes) else data_class_names(data)
    if theirs is None:
        return list(names)
    return names_to_use(names, theirs, getattr(model, "numbers_are_names", False))


def _read(data: Any, names: Sequence[str], expected: PixelRange | None) -> list[Batch]:
    """Read a pair of arrays or a stream, and check it."""
    batches = []
    for x, y, _ in map(keras.utils.unpack_x_y_sample_weight, _batches_of(data, names)):
        if y is None:
            raise ValueError("The data has no labels. Yield `(images, labels)` batches.")
        x = stacked(x if isinstance(x, dict) else {"images": x})
        if np.ndim(x["images"]) != 4 or len(x["images"]) != len(y):
            raise ValueError(
                "Expected images of shape (batch, height, width, channels) and a label for each, "
                f"but got {np.shape(x['images'])} and {np.shape(y)}."
            )
        check_labels(y := np.asarray(y), len(names))
        batches.append((x, y))
    if not batches:
        raise ValueError("The data has no images.")
    check_scale((x["images"] for x, _ in batches), expected, "images")
    _check_masks([x for x, _ in batches if "masks" in x], len(names))
    return batches


def _batches_of(data: Any, names: Sequence[str]) -> Iterator[Any]:
    if is_stream(data):
        if count_batches(data) == np.inf:
            raise ValueError("The data never ends. Pass a part of it, such as `data.take(100)`.")
        return iterate(under_stream_classes(data, names))
    check_is_data(data)
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(
            "The data must be an `ImageFolder`, `ImageArrays`, `Scenes`, photos, a dataset or "
            f"a pair `(images, labels)`, but is a {type(data).__name__}."
        )
    return iter([tuple(data)])


def _check_masks(batches: Sequence[dict[str, Array]], num_classes: int) -> None:
    if batches and not sum(check_masks(x, num_classes) for x in batches):
        raise ValueError(
            "The `masks` all mark nothing, or the whole image. Use 0 for the background and other "
            "numbers for labelled objects."
        )


def _as_scenes(x: dict[str, Array], y: Array, num_classes: int) -> tuple[Array, Array, Array]:
    """Return a batch's images, instance maps and object labels."""
    images = x["images"]
    masks = np.reshape(x["masks"], images.shape[:3]) if "masks" in x else np.zeros(images.shape[:3])
    if "object_labels" in x:
        return images, masks.astype("int32"), x["object_labels"].reshape(len(images), -1)
    labels = class_numbers(y, num_classes)
    if has_class_columns(y, num_classes) and "masks" in x:
        labels = np.where(has_one_class(y, num_classes), labels, -1)
    return images, (masks > 0).astype("uint8"), labels[:, None]
