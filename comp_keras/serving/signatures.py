"""The three functions that a SavedModel offers: on pixels, on files, and on photos with boxes.

They wrap the runners that the commands use, and add only what a server needs: the decoding of
files, the class names, and a blank answer for input that cannot be used.
"""

import warnings
from collections.abc import Sequence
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

_DECODED = tf.TensorSpec((), "bool")  # Whether one file could be decoded.
# A file or box that gets no answer has these values in its rows, and 0 in all other outputs.
_NO_ANSWER = {"class_id": -1, "class_name": "", "in_front": 0.5}


def build_signatures(runner: ImageRunner) -> dict[str, Any]:
    """Trace the signatures of a SavedModel, and return them by name."""
    functions = {
        "serving_default": _files_function(runner),
        "serve_pixels": _pixels_function(runner),
    }
    if isinstance(runner.model, CompositionalNet):
        if is_distributed(runner.model):
            warnings.warn(
                "The export lacks `serve_boxes`, which cannot be traced on distributed weights. "
                "To get it, save the model, and load and export it outside the strategy.",
                stacklevel=4,
            )
        else:
            functions["serve_boxes"] = _boxes_function(PhotoRunner(runner))
    return {name: function.get_concrete_function() for name, function in functions.items()}


def _pixels_function(runner: ImageRunner) -> Any:
    """Return `serve_pixels`, which takes a batch of RGB images from 0 to 255, of any one size."""

    @traced(input_signature=[tf.TensorSpec((None, None, None, 3), name="images")])
    def serve_pixels(images: Tensor) -> dict[str, Tensor]:
        return _with_top_class(runner(runner.resize(images)), runner.class_names)

    return serve_pixels


def _files_function(runner: ImageRunner) -> Any:
    """Return `serving_default`, which takes encoded files that may differ in size and format."""

    @traced(input_signature=[tf.TensorSpec((None,), tf.string, name="image_bytes")])
    def serve_files(image_bytes: Tensor) -> dict[str, Tensor]:
        classify = _classify_one_by_one if runner.keep_aspect_ratio else _classify_as_batch
        outputs, decoded = classify(runner, image_bytes)
        outputs = _with_top_class(outputs, runner.class_names)
        return {key: _blank_declined(rows, decoded, key) for key, rows in outputs.items()}

    return serve_files


def _classify_as_batch(runner: ImageRunner, files: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Resize all files to the model's size. Return the outputs, and which files were decoded."""

    def read(file: Tensor) -> tuple[Tensor, Tensor]:
        pixels, decoded = decode_image(file)
        return runner.resize(pixels), decoded

    specs = (tf.TensorSpec((*runner.image_size, 3)), _DECODED)
    images, decoded = tf.map_fn(read, files, fn_output_signature=specs)
    return runner(images), decoded


def _classify_one_by_one(runner: ImageRunner, files: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Do as `_classify_as_batch` for a model that keeps each image's aspect ratio.

    The occlusion maps then differ in shape. To stack them, we stretch each one to the grid of an
    image of the model's own size.
    """
    with tf.init_scope():
        image = tf.TensorSpec((1, *runner.image_size, 3))
        usual_outputs = traced(runner.__call__).get_concrete_function(image).structured_outputs
    specs = {key: tf.TensorSpec(batch.shape[1:]) for key, batch in usual_outputs.items()}

    def classify(file: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        pixels, decoded = decode_image(file)
        row = {key: batch[0] for key, batch in runner(runner.resize(pixels)[None]).items()}
        stretched = tf.image.resize(row["occlusion"][..., None], specs["occlusion"].shape)
        return {**row, "occlusion": stretched[..., 0]}, decoded

    return tf.map_fn(classify, files, fn_output_signature=(specs, _DECODED))


def _with_top_class(outputs: dict[str, Tensor], class_names: Sequence[str]) -> dict[str, Tensor]:
    class_id = tf.argmax(outputs["probabilities"], axis=-1, output_type=tf.int32)
    class_name = tf.gather(tf.constant(class_names), class_id)
    return {**outputs, "class_id": class_id, "class_name": class_name}


def _blank_declined(rows: Tensor, decoded: Tensor, key: str) -> Tensor:
    """Overwrite the rows of one output that belong to files which could not be decoded."""
    filler = tf.constant(_NO_ANSWER.get(key, 0), rows.dtype)
    return tf.where(decoded[(..., *[None] * (len(rows.shape) - 1))], rows, filler)


def _boxes_function(runner: PhotoRunner) -> Any:
    """Return `serve_boxes`, which takes (B,) encoded photos and their (B, N, 4) boxes.

    Each output starts with the axes (B, N). A box that is not finite, or is empty within its photo,
    gets the `class_id` -1. So a client can pad all photos to the same N with rows of zeros. All
    boxes of a file that cannot be decoded get -1 too.
    """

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
        outputs = tf.map_fn(
            lambda photo: _explain_file(runner, *photo),
            (image_bytes, boxes),
            fn_output_signature=runner.output_specs,
        )
        names = tf.constant([_NO_ANSWER["class_name"], *runner.image_runner.class_names])
        return {**outputs, "class_name": tf.gather(names, outputs["class_id"] + 1)}

    return serve_boxes


def _explain_file(runner: PhotoRunner, file: Tensor, boxes: Tensor) -> dict[str, Tensor]:
    """Explain the usable boxes of one photo, and fill in the rows of the other boxes."""
    image, decoded = decode_image(file)
    inside = clipped(boxes, tf.shape(image)[:2])
    usable = decoded & tf.reduce_all(tf.math.is_finite(boxes), axis=1)
    usable &= tf.reduce_all(inside[:, 2:] - inside[:, :2] >= LEAST_SIDE, axis=1)
    outputs = runner.run(image, tf.boolean_mask(inside, usable))
    # Each output gets a filler as its row 0, so the usable boxes have the rows from 1 on.
    rows = tf.where(usable, tf.cumsum(tf.cast(usable, "int32")), 0)

    def for_all_boxes(key: str, axis: int) -> Tensor:
        padding = [[int(other == axis), 0] for other in range(len(outputs[key].shape))]
        padded = tf.pad(outputs[key], padding, constant_values=_NO_ANSWER.get(key, 0))
        return tf.gather(padded, rows, axis=axis)

    outputs["in_front"] = for_all_boxes("in_front", axis=1)  # It also has one column per box.
    return {key: for_all_boxes(key, axis=0) for key in runner.output_specs}
