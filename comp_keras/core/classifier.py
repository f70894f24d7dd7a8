"""Any supported model, seen as a function from RGB pixels to named outputs."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from comp_keras.backbones.graph import Graph, image_shape
from comp_keras.backbones.outputs import output_activation, to_probabilities
from comp_keras.backbones.preprocessing import preprocessing_layer
from comp_keras.core.aliases import Array, Size, Tensor
from comp_keras.core.arguments import checked_class_names, checked_size
from comp_keras.core.tracing import traced
from comp_keras.core.wrapper import Wrapper
from comp_keras.pixels.resizing import resize

BATCH_SIZE = 16


class PixelClassifier:
    """What `predict`, `evaluate` and `export` run, so that all three give one answer.

    Args:
        model: A wrapper or a plain Keras classifier.
        preprocess: Needed unless the model was wrapped with it.
        class_names: Replace those of the model.
        image_size: Needed where the model has no fixed size.
    """

    def __init__(
        self,
        model: keras.Model,
        *,
        preprocess: str | keras.Layer | None = None,
        class_names: Sequence[str] | None = None,
        image_size: int | Size | None = None,
    ) -> None:
        self.model, self.preprocess = model, preprocessing_layer(preprocess)
        if isinstance(model, Wrapper):
            model.check_ready()
            shape, own_size, declared = model.image_shape, model.image_size, model.preprocess
            self.multi_label, self.keep_aspect_ratio = model.multi_label, model.keep_aspect_ratio
            count, self._run = model.num_classes, model.serve
            class_names = model.class_names if class_names is None else class_names
        else:
            shape, own_size, declared = image_shape(model), None, None
            self.keep_aspect_ratio = False
            count = self._adopt_plain_model()
        if declared is None and self.preprocess is None:
            raise ValueError(
                "The model's preprocessing was never declared. Pass `preprocess`: the name of its "
                '`keras.applications` family, a layer, or "raw" if it takes pixels from 0 to 255.'
            )
        if declared is not None and self.preprocess is not None:
            if getattr(declared, "family", declared) != getattr(
                self.preprocess, "family", preprocess
            ):
                raise ValueError(
                    "The model has other preprocessing inside. Leave `preprocess` out."
                )
            self.preprocess = None
        if shape[2] not in (1, 3):
            raise ValueError(
                f"The model takes {shape[2]} channels, but image files give RGB or grey. "
                "Its input must have the channels last."
            )
        self.channels = shape[2]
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
        """Turn one RGB batch into what the model takes."""
        images = tf.image.rgb_to_grayscale(resized) if self.channels == 1 else resized
        return images if self.preprocess is None else self.preprocess(images, training=False)

    def __call__(self, resized: Tensor) -> dict[str, Tensor]:
        """Return `probabilities`, and whatever else the model serves, for one RGB batch."""
        return self._run(self.prepare(resized))

    def classify(self, images: Iterable[Array], batch_size: int = BATCH_SIZE) -> dict[str, Any]:
        """Resize and classify RGB images of any sizes. Each output has one entry per image."""
        return self.classify_resized(map(self.resize, images), batch_size)

    def classify_resized(
        self, images: Iterable[Tensor], batch_size: int = BATCH_SIZE
    ) -> dict[str, Any]:
        step, remaining, outputs = 1 if self.keep_aspect_ratio else batch_size, iter(images), []
        while batch := list(itertools.islice(remaining, step)):
            outputs.append(self._compiled(tf.stack(batch)))
        rows = {key: [row for out in outputs for row in out[key].numpy()] for key in outputs[0]}
        return {**rows, "probabilities": np.stack(rows["probabilities"])}

    @functools.cached_property
    def _compiled(self) -> Any:
        size = (None, None) if self.keep_aspect_ratio else self.image_size
        return traced(self.__call__, input_signature=[tf.TensorSpec((None, *size, 3))])

    def _adopt_plain_model(self) -> int:
        """Learn what a plain model's output means, and return its number of classes."""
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

        def run(images: Tensor) -> dict[str, Tensor]:
            outputs = keras.tree.flatten(self.model(images, training=False))[0]
            return {"probabilities": to_probabilities(outputs, activation, self.multi_label)}

        self._run = run
        return max(shapes[0][1], 2)
