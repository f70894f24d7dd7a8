"""The serving signatures.

The `serve_boxes` signature.
"""

import warnings
from typing import Any

import tensorflow as tf

from comp_keras.compnet.amodal.explain import PhotoRunner
from comp_keras.compnet.amodal.pipeline import LEAST_SIDE, clipped
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Tensor
from comp_keras.core.tensors import traced
from comp_keras.data.photos import MAX_BOXES
from comp_keras.models.image_runner import ImageRunner
from comp_keras.serving.decoding import decode_image
from comp_keras.serving.small_mixtures import is_distributed

_FLAG = tf.TensorSpec((), "bool")


def build_signatures(classifier: ImageRunner) -> dict[str, Any]:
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
            pixels, decoded = decode_image(file)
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


def _one_by_one(classifier: ImageRunner, files: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Classify images of differing shapes. Their maps are stretched to one grid, to be stacked."""
    with tf.init_scope():
        graph = traced(classifier.__call__)
        square = graph.get_concrete_function(tf.TensorSpec((1, *classifier.image_size, 3)))
    specs = {
        key: tf.TensorSpec(value.shape[1:]) for key, value in square.structured_outputs.items()
    }

    def classify(file: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        pixels, decoded = decode_image(file)
        outputs = classifier(classifier.resize(pixels)[None])
        row = {key: batch[0] for key, batch in outputs.items()}
        stretched = tf.image.resize(row["occlusion"][..., None], specs["occlusion"].shape)
        return {**row, "occlusion": stretched[..., 0]}, decoded

    return tf.map_fn(classify, files, fn_output_signature=(specs, _FLAG))


_UNANSWERED = {"class_id": -1, "in_front": 0.5}  # Any other output is 0.


def box_function(classifier: ImageRunner) -> Any:
    """Return a function from (B,) encoded photos and their (B, N, 4) boxes to (B, N, ...) outputs.

    A box that is empty within its photo or not finite gets the `class_id` -1, as do all boxes of
    a file that is declined. So rows of zeros pad photos to one N.
    """
    runner = PhotoRunner(classifier)
    specs = runner.output_specs

    def explain(row: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        (image, decoded), count = decode_image(row[0]), tf.shape(row[1], "int64")[0]
        boxes = clipped(row[1], tf.shape(image)[:2])
        finite = decoded & tf.reduce_all(tf.math.is_finite(row[1]), axis=1)
        usable = finite & tf.reduce_all(boxes[:, 2:] - boxes[:, :2] >= LEAST_SIDE, axis=1)
        boxes = tf.boolean_mask(boxes, usable)
        scene = runner.run(image, boxes)
        places = tf.where(usable, tf.cumsum(tf.cast(usable, "int32")), tf.zeros([count], "int32"))

        def spread(values: Tensor, filler: float, axis: int = 0) -> Tensor:
            padding = [[int(a == axis), 0] for a in range(len(values.shape))]
            return tf.gather(tf.pad(values, padding, constant_values=filler), places, axis=axis)

        scene["in_front"] = spread(scene["in_front"], 0.5, axis=1)
        return {key: spread(scene[key], _UNANSWERED.get(key, 0)) for key in specs}

    @traced(
        input_signature=[
            tf.TensorSpec((None,), tf.string, name="image_bytes"),
            tf.TensorSpec((None, None, 4), name="boxes"),
        ]
    )
    def serve_boxes(image_bytes: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        photos, count = tf.unstack(tf.shape(boxes)[:2])
        tf.debugging.assert_equal(photos, tf.size(image_bytes), "Give each photo one row of boxes.")
        tf.debugging.assert_less_equal(count, MAX_BOXES, f"Send at most {MAX_BOXES} boxes a photo.")
        outputs = tf.map_fn(explain, (image_bytes, boxes), fn_output_signature=specs)
        names = tf.constant(["", *classifier.class_names])
        return {**outputs, "class_name": tf.gather(names, outputs["class_id"] + 1)}

    return serve_boxes
