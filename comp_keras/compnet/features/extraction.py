"""Running a model's backbone into a feature store."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import keras
from keras import ops

from comp_keras.compnet.features.store import FeatureStore
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.tracing import traced
from comp_keras.layers.numerics import unit_length


def unit_feature_store(
    features: Callable[[Tensor], Sequence[Tensor]],
    layer_names: Sequence[str],
    sources: Iterable[keras.Layer],
    path: Path | None,
) -> FeatureStore:
    """Return a store of unit-length features, which fit float16 whatever the backbone's scale.

    Args:
        features: Maps a batch of images to one batch of maps per layer.
        layer_names: Those layers.
        sources: The preprocessing and the backbone. A file made with others is not taken over.
        path: As for `FeatureStore`.
    """

    @traced(reduce_retracing=True)
    def unit_features(images: Tensor) -> list[Tensor]:
        return [unit_length(ops.cast(maps, "float32")) for maps in features(images)]

    def extract(images: Array) -> list[Array]:
        return [maps.numpy() for maps in unit_features(images)]

    salt = zlib.crc32(repr(list(layer_names)).encode())
    for source in sources if path else ():
        if not isinstance(source, keras.Model):  # A model's config holds names that vary by run.
            salt = zlib.crc32(repr(source.get_config()).encode(), salt)
        for weight in source.get_weights():
            salt = zlib.crc32(weight.tobytes(), salt)
    return FeatureStore(extract, len(layer_names), path, salt)
