"""An image as a worse box would show it: cut off, or far away."""

import numpy as np

from comp_keras.core.aliases import Array
from comp_keras.pixels.occluders import whole_size
from comp_keras.pixels.resizing import resize_array

_FEWEST_PIXELS = 14  # Along a side of a distant object.


def truncate(image: Array, rng: np.random.Generator) -> Array:
    """Keep 40% to 80% of one side, or sometimes of both, and enlarge that to the image's size."""
    size = (image.shape[0], image.shape[1])
    for axis in rng.permutation(2)[: 1 + (rng.random() < 0.3)]:
        kept = max(1, round(size[axis] * rng.uniform(0.4, 0.8)))
        start = rng.integers(2) * (size[axis] - kept)
        image = image.take(range(start, start + kept), axis)
    return resize_array(image, size)


def coarsen(image: Array, rng: np.random.Generator) -> Array:
    """Shrink an image to between 8% and 25% of each side, and enlarge it again."""
    size = (image.shape[0], image.shape[1])
    sides = np.multiply(size, rng.uniform(0.1, 0.2) * rng.uniform(0.8, 1.25, 2))
    return resize_array(resize_array(image, whole_size(np.maximum(sides, _FEWEST_PIXELS))), size)
