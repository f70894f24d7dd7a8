"""The serving signatures."""

import warnings
from typing import Any

import tensorflow as tf

from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Tensor
from comp_keras.core.classifier import PixelClassifier
from comp_keras.core.tracing import traced
from comp_keras.serving.boxes import box_function
from comp_keras.serving.decoding import decode
from comp_keras.serving.small_mixtures import is_distributed

_FLAG = tf.TensorSpec((), "bool")


def build_signatures(classifier: PixelClassifier) -> dict[str, Any]:
    """Trace `serving_default`, for encoded files, and `serve_pixels`, for RGB from 0 to 255.

    A CompositionalNet also gets `serve_boxes`.
    """
    size = classifier.image_size

    def describe(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        class_id = tf.argmax(outputs["probabilities"], axis=-1, output_type=tf.int32)
        class_name = tf.gather(tf.constant(classifier.class_names), class_id)
        return {**outputs, "class_id": class_id, "class_name": class_name}

    @traced(input_signature=[tf.TensorSpec((None, None, None, 3), name="images")])
    def serve_pixels(images: Tensor) -> dict[str, Tensor]:
        return describe(classifier(classifier.resize(images)))

    @traced(input_signature=[tf.TensorSpec((None,), tf.string, name="image_bytes")])
    def serve_files(image_bytes: Tensor) -> dict[str, Tensor]:
        def resized(file: Tensor) -> tuple[Tensor, Tensor]:
            pixels, decoded = decode(file)
            return classifier.resize(pixels), decoded

        if classifier.keep_aspect_ratio:
            outputs, decoded = _one_by_one(classifier, image_bytes)
        else:
            specs = (tf.TensorSpec((*size, 3)), _FLAG)
            images, decoded = tf.map_fn(resized, image_bytes, fn_output_signature=specs)
            outputs = classifier(images)
        return {key: _blank(rows, decoded, key) for key, rows in describe(outputs).items()}

    functions = {"serving_default": serve_files, "serve_pixels": serve_pixels}
    if isinstance(classifier.model, CompositionalNet):
        if is_distributed(classifier.model):
            warnings.warn(
                "The export lacks `serve_boxes`, which cannot be traced on distributed weights. "
                "To get it, save the model, and load and export it outside the strategy.",
                stacklevel=4,
            )
        else:
            functions["serve_boxes"] = box_function(classifier)
    return {name: function.get_concrete_function() for name, function in functions.items()}


def _blank(rows: Tensor, answered: Tensor, key: str) -> Tensor:
    """Give the rows without an answer the `class_id` -1, no name, and zeros."""
    filler = tf.constant({"class_id": -1, "class_name": ""}.get(key, 0), rows.dtype)
    return tf.where(answered[(..., *[None] * (len(rows.shape) - 1))], rows, filler)


def _one_by_one(classifier: PixelClassifier, files: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Classify images of differing shapes. Their maps are stretched to one grid, to be stacked."""
    with tf.init_scope():
        graph = traced(classifier.__call__)
        square = graph.get_concrete_function(tf.TensorSpec((1, *classifier.image_size, 3)))
    specs = {
        key: tf.TensorSpec(value.shape[1:]) for key, value in square.structured_outputs.items()
    }

    def classify(file: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        pixels, decoded = decode(file)
        outputs = classifier(classifier.resize(pixels)[None])
        row = {key: batch[0] for key, batch in outputs.items()}
        stretched = tf.image.resize(row["occlusion"][..., None], specs["occlusion"].shape)
        return {**row, "occlusion": stretched[..., 0]}, decoded

    return tf.map_fn(classify, files, fn_output_signature=(specs, _FLAG))
