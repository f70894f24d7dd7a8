"""Running any supported model on images. The commands, the measures and the exports all do it here.

`compnet/amodal/explain.py` has the counterpart for photos with boxes.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from comp_keras.backbones.graph import Graph, image_shape
from comp_keras.backbones.outputs import output_activation, to_probabilities
from comp_keras.backbones.preprocessing import (
    network_size,
    output_range,
    preprocessing_for,
    preprocessing_layer,
)
from comp_keras.core.aliases import Array, Size, Tensor
from comp_keras.core.checks import check_choice, check_tensorflow, checked_size
from comp_keras.core.class_names import checked_class_names
from comp_keras.core.sequences import batched
from comp_keras.core.tensors import BATCH_SIZE, traced
from comp_keras.data.resizing import BILINEAR, RESIZINGS, crops, resize
from comp_keras.models.base import Wrapper


class ImageRunner:
    """Turns one of our models, or a plain Keras classifier, into a function from pixels to outputs.

    It resizes and preprocesses RGB images from 0 to 255. `predict`, `evaluate` and `export` all go
    through it, so they give the same answers.

    Args:
        model: One of our models, or a plain Keras classifier.
        preprocess: What the model needs done to pixels, unless it was wrapped with `preprocess`.
        class_names: Replace those of the model.
        image_size: What images are resized to, if the model has no fixed size.
        resizing: How they are resized. It defaults to the model's own way, or else to Keras's.
        from_files: False means that the caller supplies images in the model's own scale and
            channels, so that no preprocessing needs to be known.
    """

    def __init__(
        self,
        model: keras.Model,
        *,
        preprocess: str | keras.Layer | None = None,
        class_names: Sequence[str] | None = None,
        image_size: int | Size | None = None,
        resizing: str | None = None,
        from_files: bool = True,
    ) -> None:
        check_tensorflow("Exporting or measuring a model")
        self.model = model
        if isinstance(model, Wrapper):
            model.check_ready()
            self.preprocess = _outer_preprocessing(model, preprocess) if from_files else None
            shape, own_size, own_resizing = model.image_shape, model.image_size, model.resizing
            self.multi_label, self.keep_aspect_ratio = model.multi_label, model.keep_aspect_ratio
            count = model.num_classes
            class_names = model.class_names if class_names is None else class_names
        else:
            image_shape(model)  # This refuses what is no model of images.
            self.keep_aspect_ratio = False
            count, graph = self._inspect_plain_model()
            self.preprocess = _declared(preprocessing_for(model, preprocess, graph))
            shape, own_resizing = image_shape(model, self.preprocess), BILINEAR
            own_size = network_size(model, self.preprocess)
        self.resizing = check_choice("resizing", resizing or own_resizing, RESIZINGS)
        self.channels = shape[2]
        if from_files and self.channels not in (1, 3):
            raise ValueError(
                f"The model takes {self.channels} channels, but image files give RGB or grey. "
                "Its input must have the channels last."
            )
        self.class_names = checked_class_names(class_names, count)
        size = checked_size(image_size, shape) or own_size
        if size is None:
            raise ValueError("The model takes images of any size. Pass `image_size` to choose one.")
        self.image_size: Size = size
        if self.preprocess is not None:
            self.preprocess(keras.Input((*size, self.channels)))

    def resize(self, pixels: Tensor) -> Tensor:
        size, resizing = self.image_size, self.resizing
        return resize(pixels, size, resizing, keep_aspect_ratio=self.keep_aspect_ratio)

    def crops(self, image: Tensor, boxes: Tensor, margin: float) -> Tensor:
        """Cut (N, 4) boxes out of an image, resized as `resize` does."""
        return crops(image, boxes, self.image_size, margin, self.resizing)

    def prepare(self, resized: Tensor) -> Tensor:
        """Turn one batch of resized images into what the model takes."""
        needs_grey = self.channels == 1 and resized.shape[-1] == 3
        images = tf.image.rgb_to_grayscale(resized) if needs_grey else resized
        return images if self.preprocess is None else self.preprocess(images, training=False)

    def __call__(self, resized: Tensor) -> dict[str, Tensor]:
        """Return `probabilities` and the model's other outputs, for one batch of resized images."""
        images = self.prepare(resized)
        if isinstance(self.model, Wrapper):
            return self.model.serve(images)
        outputs = keras.tree.flatten(self.model(images, training=False))[0]
        return {"probabilities": to_probabilities(outputs, self._activation, self.multi_label)}

    def classify(self, images: Iterable[Array], batch_size: int = BATCH_SIZE) -> dict[str, Any]:
        """Resize and classify RGB images of any sizes. Each output has one entry per image."""
        return self.classify_resized(map(self.resize, images), batch_size)

    def classify_resized(
        self, images: Iterable[Tensor], batch_size: int = BATCH_SIZE
    ) -> dict[str, Any]:
        """As `classify`, for images that have been through `resize`."""
        batches = batched(images, 1 if self.keep_aspect_ratio else batch_size)
        return run_batches(self._compiled, map(tf.stack, batches))

    @functools.cached_property
    def _compiled(self) -> Any:
        size = (None, None) if self.keep_aspect_ratio else self.image_size
        return traced(self.__call__, input_signature=[tf.TensorSpec((None, *size, 3))])

    def _inspect_plain_model(self) -> tuple[int, Graph]:
        """Find out what a plain model's output means. Return its count of classes and graph."""
        try:
            graph = Graph(self.model)
            shapes, activation = [slot.shape for slot in graph.outputs], output_activation(graph)
        except ValueError as error:
            raise ValueError(
                f"Cannot tell whether model {self.model.name!r} puts out logits or probabilities. "
                "Put it in a `keras.Sequential` that ends in the activation that it needs."
            ) from error
        if len(shapes) != 1 or len(shapes[0]) != 2:
            raise ValueError(
                f"A classifier has one output of shape (batch, classes), but got {shapes}. "
                "Pass the model with its head."
            )
        self.multi_label = activation == "sigmoid" and shapes[0][1] > 1
        self._activation = activation
        return max(shapes[0][1], 2), graph


def run_batches(run: Callable[[Any], dict[str, Tensor]], batches: Iterable[Any]) -> dict[str, Any]:
    """Run a function on each batch, and join each of its named outputs into one array.

    An output whose shape differs between batches, such as the occlusion maps of images that keep
    their aspect ratio, becomes a list with one array per image.
    """
    pieces: dict[str, list[Array]] = {}
    for batch in batches:
        for key, values in run(batch).items():
            pieces.setdefault(key, []).append(np.asarray(values))
    return {
        key: np.concatenate(arrays)
        if len({array.shape[1:] for array in arrays}) == 1
        else [row for array in arrays for row in array]
        for key, arrays in pieces.items()
    }


def class_scores(
    model: keras.Model, images: Array, batch_size: int = 32, preprocess: keras.Layer | None = None
) -> Array:
    """Return a model's own outputs for images in its own scale, or in that of `preprocess`."""

    def score(start: int) -> dict[str, Tensor]:
        batch = images[start : start + batch_size].astype("float32")
        batch = batch if preprocess is None else preprocess(batch, training=False)
        # A KerasHub classifier's own method would apply its `preprocessor` once more.
        return {"scores": keras.Model.predict_on_batch(model, batch)}

    return run_batches(score, range(0, len(images), batch_size))["scores"].astype("float32")


def _outer_preprocessing(model: Wrapper, given: str | keras.Layer | None) -> keras.Layer | None:
    """Return the preprocessing to apply before one of our models, or None if it has its own."""
    if (built_in := model.preprocess) is not None:
        layer = preprocessing_layer(given) or built_in
        if getattr(built_in, "family", built_in) != getattr(layer, "family", layer):
            raise ValueError("The model has other preprocessing inside. Leave `preprocess` out.")
        return None
    layer, trained = _declared(preprocessing_for(model.network, given)), model.pixel_range
    if trained and not (gives := output_range(layer, model.image_shape)).resembles(trained):
        raise ValueError(
            f"The model was trained on images {trained}, but that `preprocess` gives values "
            f'{gives}. Name the preprocessing that its training images had, or "raw" for none.'
        )
    return layer


def _declared(preprocess: keras.Layer | None) -> keras.Layer:
    if preprocess is None:
        raise ValueError(
            "The model's preprocessing was never declared. Pass `preprocess`: the name of its "
            '`keras.applications` family, a layer, or "raw" if it takes pixels from 0 to 255.'
        )
    return preprocess
