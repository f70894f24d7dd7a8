"""Running any classifier on arrays of images."""

import keras
import numpy as np

from comp_keras.core.aliases import Array


def class_scores(model: keras.Model, images: Array, batch_size: int = 32) -> Array:
    """Return a model's outputs as they are: enough to rank images or classes."""
    starts = range(0, len(images), batch_size)
    batches = (images[start : start + batch_size].astype("float32") for start in starts)
    return np.concatenate([model.predict_on_batch(batch) for batch in batches]).astype("float32")
