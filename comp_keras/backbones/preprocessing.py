"""Turning RGB pixels from 0 to 255 into the input that a backbone was trained on."""

from typing import Any

import keras
from keras import ops

from comp_keras.core.aliases import Shape, Tensor

RAW = "raw"  # As `preprocess`, this declares that the backbone takes the pixels as they are.


def preprocessing_layer(preprocess: str | keras.Layer | None) -> keras.Layer | None:
    """Turn a `preprocess` argument into a layer. None means undeclared, and stays None."""
    if preprocess is None or isinstance(preprocess, keras.Layer):
        return preprocess
    if isinstance(preprocess, str):
        return FamilyPreprocessing(preprocess.lower(), name="preprocess")
    raise TypeError(
        f"`preprocess` must be a name or a Keras layer, but got {preprocess!r}. A function cannot "
        'be saved with the model: name its family instead, as in `preprocess="vgg16"`.'
    )


@keras.saving.register_keras_serializable("comp_keras")
class FamilyPreprocessing(keras.layers.Layer):
    """Applies `keras.applications.<family>.preprocess_input`, or nothing if `family` is "raw"."""

    def __init__(self, family: str, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        if family != RAW and family not in _families():
            raise ValueError(
                f'`preprocess` must be a layer, "raw" or one of {", ".join(_families())}, '
                f"but got {family!r}."
            )
        self.family = family

    def call(self, pixels: Tensor) -> Tensor:
        pixels = ops.cast(pixels, self.compute_dtype)
        if self.family == RAW:
            return pixels
        return getattr(keras.applications, self.family).preprocess_input(pixels)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "family": self.family}


def _families() -> list[str]:
    """Name the `keras.applications` modules that have their own preprocessing."""
    return [
        name
        for name in dir(keras.applications)
        if name != "imagenet_utils"
        and hasattr(getattr(keras.applications, name), "preprocess_input")
    ]
