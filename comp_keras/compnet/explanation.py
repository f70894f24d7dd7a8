"""What `CompositionalNet.explain` does: answer for any number of images, batch by batch."""

from typing import TYPE_CHECKING, Any

import numpy as np

from comp_keras.compnet.batches import read_batches
from comp_keras.compnet.inference import CALIBRATED_OUTPUTS
from comp_keras.core.aliases import Array
from comp_keras.core.labels import check_labels

if TYPE_CHECKING:
    from comp_keras.compnet.model import CompositionalNet

_MISMATCH = "`explain` needs some images, and one `class_id` or one per image."


def explain_images(
    model: "CompositionalNet", images: Any, class_id: Any, batch_size: int
) -> dict[str, Array]:
    """Join the model's answers for arrays or a stream, whose length may show only at its end."""
    class_ids = None if class_id is None else np.reshape(class_id, -1)
    if class_ids is not None:
        check_labels(class_ids, model.num_classes, "`class_id`")
    if isinstance(images, np.ndarray):
        model.check_image_shape(images.shape)  # Before it is cut into batches along a wrong axis.
    answers, done = [], 0
    for batch in read_batches(images, batch_size=batch_size):
        model.check_images(batch.images)
        answers.append(
            model.explain_batch(batch.images, _for_rows(class_ids, done, len(batch.images)))
        )
        done += len(batch.images)
    if not done or (class_ids is not None and len(class_ids) not in (1, done)):
        raise ValueError(_MISMATCH)
    joined = {key: np.concatenate([answer[key] for answer in answers]) for key in answers[0]}
    return joined | {
        key: np.full(done, np.nan, "float32") for key in CALIBRATED_OUTPUTS if key not in joined
    }


def _for_rows(class_ids: Array | None, start: int, count: int) -> Array | None:
    """Return the (count,) classes to explain for one batch. A lone number stands for all."""
    if class_ids is None:
        return None
    if len(class_ids) == 1:
        return np.repeat(class_ids, count)
    if len(class_ids) < start + count:
        raise ValueError(_MISMATCH)
    return class_ids[start : start + count]
