"""The training methods that Stone et al. (2017) compare, background swapping, and our default."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from comp_keras.core.aliases import Tensor
from comp_keras.core.labels import Crossentropy
from comp_keras.teaching.model import teach_compositionality
from comp_keras.teaching.objects import choose_objects
from comp_keras.teaching.swapping import swap_backgrounds


class Method(NamedTuple):
    teaching: dict[str, Any] | None = None  # For `teach_compositionality`; None for a baseline.
    augmented: bool = False
    swap_share: float = 0  # Of a baseline.


_AS_PUBLISHED = {"swap_share": 0, "discount_background": False}
METHODS = {
    "DEFAULT": Method({}),
    "COMP-FULL": Method({"variant": "full", **_AS_PUBLISHED}),
    "COMP-OBJ-ONLY": Method({"variant": "object_only", **_AS_PUBLISHED}),
    "COMP-NO-MASK": Method({"variant": "no_mask", **_AS_PUBLISHED}),
    "BASELINE": Method(),
    "BASELINE-AUG": Method(augmented=True),
    "BASELINE-SWAP": Method(swap_share=0.5),
}


def prepare_method(
    name: str,
    network: Callable[[], keras.Model],
    batches: tf.data.Dataset,
    *,
    multi_label: bool = False,
    learning_rate: Any = 1e-3,
    seed: int = 0,
    **options: Any,
) -> tuple[keras.Model, tf.data.Dataset]:
    """Return a compiled model and its training data for one of `METHODS`.

    Args:
        name: The method.
        network: Builds a classifier from pixels to logits.
        batches: Scenes with masks and multi-hot labels.
        multi_label: Whether classes are independent.
        learning_rate: Adam's rate or schedule.
        seed: Seeds the weights and the drawing of objects. It is set as Keras's global seed.
        **options: Passed to `teach_compositionality`. A baseline heeds `swap_share` alone.
    """
    if name not in METHODS:
        raise ValueError(f"`name` must be one of {list(METHODS)}, but got {name!r}.")
    method = METHODS[name]
    keras.utils.set_random_seed(seed)
    model = network()
    if method.teaching is not None:
        options = {"multi_label": multi_label, "seed": seed, **method.teaching, **options}
        model = teach_compositionality(model, **options)
    elif method.augmented:
        batches = with_objects_on_black(batches, seed)
    elif share := options.get("swap_share", method.swap_share):
        generator = keras.random.SeedGenerator(seed)
        batches = batches.map(
            lambda x, y: (swap_backgrounds(x, y, y.shape[-1], share, generator), y)
        )
    else:
        batches = batches.map(lambda x, y: (x["images"], y))
    loss = Crossentropy(from_logits=True, sigmoid=multi_label)
    model.compile(keras.optimizers.Adam(learning_rate), loss)
    return model, batches.prefetch(2)


def with_objects_on_black(batches: tf.data.Dataset, seed: int = 0) -> tf.data.Dataset:
    """Add one random object of each scene, alone on black: the images that teaching sees."""
    generator = keras.random.SeedGenerator(seed)

    def extend(x: dict[str, Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
        scenes, classes = tf.cast(x["images"], "float32"), y.shape[-1]
        objects = choose_objects(x, y, classes, "random", generator)
        found = objects.weights[:, 0] > 0
        alone = (scenes * objects.masks[:, 0, :, :, None])[found]
        labels = tf.one_hot(objects.labels[:, 0], classes)[found]
        return tf.concat([scenes, alone], 0), tf.concat([y, labels], 0)

    return batches.map(extend)
