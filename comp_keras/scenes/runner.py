"""Any classifier of the commands, as a function of a photo and its boxes."""

import numpy as np
import tensorflow as tf

from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.classifier import PixelClassifier
from comp_keras.core.tracing import traced
from comp_keras.pixels.cropping import crops
from comp_keras.scenes.explain import Scene
from comp_keras.scenes.scene import explain_scene, in_batches


class SceneRunner:
    """Gives what `explain_photo` does, or for other models `class_id` and `probabilities`."""

    def __init__(self, classifier: PixelClassifier) -> None:
        self.classifier = classifier
        signature = [tf.TensorSpec((None, None, 3), "uint8"), tf.TensorSpec((None, 4))]
        self._run = traced(self._explain, input_signature=signature)

    def __call__(self, image: Array, boxes: Array) -> Scene:
        """Explain at least one box, as `read_boxes` gives them."""
        outputs = {key: values.numpy() for key, values in self._run(image, boxes).items()}
        if "visible" in outputs:
            outputs.setdefault("familiarity", np.full(len(boxes), np.nan, "float32"))
        return Scene(outputs, self.classifier.class_names)

    def _explain(self, image: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        classifier, size = self.classifier, self.classifier.image_size
        if isinstance(classifier.model, CompositionalNet):
            winners = tf.fill(tf.shape(boxes)[:1], -1)
            return explain_scene(classifier.model, image, boxes, winners, size, classifier.prepare)
        probabilities = in_batches(
            lambda batch: classifier(crops(image, batch, size, margin=0))["probabilities"], (boxes,)
        )
        return {"class_id": tf.argmax(probabilities, axis=-1), "probabilities": probabilities}
