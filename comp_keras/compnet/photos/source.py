"""Matching photos to a model, as the data of `adapt` or `fit`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from comp_keras.compnet.batches import Batch, read_backgrounds
from comp_keras.compnet.photos.backgrounds import background_patches
from comp_keras.compnet.photos.crops import CropStream
from comp_keras.core.aliases import Array
from comp_keras.data.photos import Photos
from comp_keras.data.resizing import MARGIN
from comp_keras.models.fit_data import (
    adopted_names,
    matched_photos,
    refuse_beside_photos,
    split_photos,
)

if TYPE_CHECKING:
    from comp_keras.compnet.model import CompositionalNet

DEFAULT_SIZE = (224, 224)  # Of the crops, for a model that has no size yet.


class PhotoSource:
    """Photos under a model's classes. A model that is yet to be adapted may take their names.

    Args:
        model: It is not changed.
        photos: From `read_boxes`.
        adapts: Whether the model will be adapted on them. Else they are framed as it is used to.
        names: The classes, if those are not the model's.
        **refused: The call's arguments that make no sense with photos.
    """

    def __init__(
        self,
        model: "CompositionalNet",
        photos: Photos,
        *,
        adapts: bool,
        names: list[str] | None = None,
        **refused: Any,
    ) -> None:
        refuse_beside_photos(**refused)
        self._seed, self._channels = model.seed, model.image_shape[2]
        if self._channels not in (1, 3):
            raise ValueError(f"The model takes {self._channels} channels, but photos are RGB.")
        self.class_names = names or (
            adopted_names(model.class_names, photos) if adapts else list(model.class_names)
        )
        self.photos = matched_photos(photos, self.class_names, adapts and not names)
        margin = MARGIN if adapts or model.knows_boxes else 0
        size = model.image_size or DEFAULT_SIZE
        self._crops = CropStream(self.photos, size, self._channels, margin)

    def batches(self) -> Iterator[Batch]:
        return self._crops.batches(np.random.default_rng(self._seed))

    def dataset(self, batch_size: int, shuffle: bool) -> tf.data.Dataset:
        return self._crops.dataset(
            batch_size, np.random.default_rng(self._seed) if shuffle else None
        )

    def backgrounds(self, given: Any) -> list[Array]:
        """Return the user's backgrounds, and patches of the photos."""
        patches = background_patches(self.photos, np.random.default_rng(self._seed))
        return read_backgrounds(given, self._channels) + patches


def replace_photos(model: "CompositionalNet", arguments: dict[str, Any]) -> PhotoSource | None:
    """Put datasets of crops in the place of photos among `fit`'s arguments, and return `x`'s."""
    x, validation = split_photos(arguments)
    adapts, source = isinstance(x, Photos) and not model.adapted, None
    size = arguments.get("batch_size") or model.recipe.batch_size
    if isinstance(x, Photos):
        refused = {name: arguments.get(name) for name in ("y", "sample_weight")}
        source = PhotoSource(model, x, adapts=adapts, names=None, **refused)
        crops = source.dataset(size, arguments.get("shuffle", True))
        arguments.pop("batch_size", None)
        arguments["x"] = crops.repeat() if arguments.get("steps_per_epoch") else crops
    if isinstance(validation, Photos):
        names = source.class_names if source else model.class_names
        held_out = PhotoSource(model, validation, adapts=adapts, names=names)
        size = arguments.pop("validation_batch_size", None) or size
        arguments["validation_data"] = held_out.dataset(size, shuffle=False)
    return source
