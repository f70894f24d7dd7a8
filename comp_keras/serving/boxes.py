"""The `serve_boxes` signature."""

from typing import Any

import tensorflow as tf

from comp_keras.core.aliases import Tensor
from comp_keras.core.classifier import PixelClassifier
from comp_keras.core.photos import MAX_BOXES
from comp_keras.core.tracing import traced
from comp_keras.scenes.scene import LEAST_SIDE, clipped, explain_scene, scene_specs
from comp_keras.serving.decoding import decode

_UNANSWERED = {"class_id": -1, "in_front": 0.5}  # Any other output is 0.


def box_function(classifier: PixelClassifier) -> Any:
    """Return a function from (B,) encoded photos and their (B, N, 4) boxes to (B, N, ...) outputs.

    A box that is empty within its photo or not finite gets the `class_id` -1, as do all boxes of
    a file that is declined. So rows of zeros pad photos to one N.
    """
    model, size, specs = classifier.model, classifier.image_size, scene_specs(classifier.model)

    def explain(row: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        (image, decoded), count = decode(row[0]), tf.shape(row[1], "int64")[0]
        boxes = clipped(row[1], tf.shape(image)[:2])
        finite = decoded & tf.reduce_all(tf.math.is_finite(row[1]), axis=1)
        usable = finite & tf.reduce_all(boxes[:, 2:] - boxes[:, :2] >= LEAST_SIDE, axis=1)
        boxes = tf.boolean_mask(boxes, usable)
        winners = tf.fill(tf.shape(boxes)[:1], -1)
        scene = explain_scene(model, image, boxes, winners, size, classifier.prepare)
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
