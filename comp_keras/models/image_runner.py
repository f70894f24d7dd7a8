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
from comp_keras.backbones.preprocessing import preprocessing_layer
from comp_keras.core.aliases import Array, Size, Tensor
from comp_keras.core.checks import checked_size
from comp_keras.core.class_names import checked_class_names
from comp_keras.core.sequences import batched
from comp_keras.core.tensors import BATCH_SIZE, traced
from comp_keras.data.resizing import resize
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
        from_files: bool = True,
    ) -> None:
        self.model = model
        if isinstance(model, Wrapper):
            model.check_ready()
            shape, own_size, built_in = model.image_shape, model.image_size, model.preprocess
            self.multi_label, self.keep_aspect_ratio = model.multi_label, model.keep_aspect_ratio
            count = model.num_classes
            class_names = model.class_names if class_names is None else class_names
        else:
            shape, own_size, built_in = image_shape(model), None, None
            self.keep_aspect_ratio = False
            count = self._inspect_plain_model()
        self.preprocess = _outer_preprocessing(preprocess, built_in) if from_files else None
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
        return resize(pixels, self.image_size, keep_aspect_ratio=self.keep_aspect_ratio)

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

    def _inspect_plain_model(self) -> int:
        """Find out what a plain model's output means, and return its number of classes."""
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
        return max(shapes[0][1], 2)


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


def class_scores(model: keras.Model, images: Array, batch_size: int = 32) -> Array:
    """Return a model's own outputs for images in its own scale. They may be logits."""
    starts = range(0, len(images), batch_size)
    batches = (images[start : start + batch_size].astype("float32") for start in starts)
    outputs = run_batches(lambda batch: {"scores": model.predict_on_batch(batch)}, batches)
    return outputs["scores"].astype("float32")


def _outer_preprocessing(
    given: str | keras.Layer | None, built_in: keras.Layer | None
) -> keras.Layer | None:
    """Return the preprocessing to apply before a model, or None if the model does it itself."""
    layer = preprocessing_layer(given)
    if built_in is None and layer is None:
        raise ValueError(
            "The model's preprocessing was never declared. Pass `preprocess`: the name of its "
            '`keras.applications` family, a layer, or "raw" if it takes pixels from 0 to 255.'
        )
    if built_in is None or layer is None:
        return layer
    if getattr(built_in, "family", built_in) != getattr(layer, "family", layer):
        raise ValueError("The model has other preprocessing inside. Leave `preprocess` out.")
    return None
