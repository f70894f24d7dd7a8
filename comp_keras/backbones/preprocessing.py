"""Turning RGB pixels from 0 to 255 into the input that a backbone was trained on."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.backbones.graph import PROBE_SIDE, Graph, image_shape, infer
from comp_keras.core.aliases import Array, Shape, Size, Tensor
from comp_keras.core.checks import checked_size
from comp_keras.core.pixels import WHITE, PixelRange
from comp_keras.core.tensors import traced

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


def preprocessing_for(
    model: keras.Model, preprocess: str | keras.Layer | None, graph: Graph | None = None
) -> keras.Layer | None:
    """As `preprocessing_layer`, for a plain model. It refuses to preprocess pixels twice.

    A KerasHub classifier keeps its preprocessing in `preprocessor`, which a call does not apply.
    That layer is then the result. `graph` is the model's, if it has been traced already.
    """
    layer, own = preprocessing_layer(preprocess), getattr(model, "preprocessor", None)
    if own is not None:
        if not isinstance(own, keras.Layer):
            raise ValueError(
                f"The `preprocessor` of model {model.name!r} is no Keras layer, so it cannot be "
                "saved. Set it to None, and pass a layer that does the same as `preprocess`."
            )
        converter = getattr(own, "image_converter", own)  # The rest of it only passes labels on.
        if layer not in (None, own, converter) and getattr(layer, "family", None) != RAW:
            raise ValueError(
                f"Model {model.name!r} has its own `preprocessor`, so `preprocess` would be a "
                "second one. Leave `preprocess` out."
            )
        return layer if converter is None else converter
    if layer is None or getattr(layer, "family", None) == RAW:
        return layer
    given = output_range(layer, image_shape(model, layer))
    if (
        given.is_preprocessed
        and not layer.trainable_weights
        and scales_its_input(graph or Graph(model))
    ):
        raise ValueError(
            f"Model {model.name!r} scales its pixels itself, as the networks of `pretrained` do, "
            f"so the preprocessing {getattr(layer, 'family', layer.name)!r} would be applied on "
            'top of that. Pass `preprocess="raw"`, or `--preprocess raw`.'
        )
    return layer


def output_shape(preprocess: keras.Layer | None, shape: Shape) -> Shape:
    """Return what a layer makes of an image's shape at inference.

    The layer is traced, because a `RandomCrop` may state a shape that holds only in training.
    """
    if preprocess is None or isinstance(preprocess, FamilyPreprocessing):
        return shape
    if None in shape:
        return tuple(preprocess(keras.Input(shape)).shape[1:])
    run = traced(lambda images: preprocess(images, training=False))
    return tuple(run.get_concrete_function(tf.TensorSpec((None, *shape))).output_shapes[1:])


def network_size(model: keras.Model, preprocess: keras.Layer | None) -> Size | None:
    """Return the fixed size that a model takes or that its preprocessing gives it, or None."""
    shape = image_shape(model)
    return checked_size(None, shape) or checked_size(None, output_shape(preprocess, shape))


def output_range(preprocess: keras.Layer, shape: Shape) -> PixelRange:
    """Return the range into which a layer turns pixels from 0 to 255, in images of that shape."""
    values = np.asarray(ops.cast(preprocess(_stripes(shape), training=False), "float32"))
    return PixelRange(float(values.min()), float(values.max()))


def scales_its_input(graph: Graph) -> bool:
    """Tell whether a model scales or centres pixels from 0 to 255 before its first weights.

    There are many ways to write that, so the steps before those weights are run on a test image.
    """
    first = next((step for step in graph.steps if _has_trained_weights(step.operation)), None)
    slot = first.inputs[0] if first and first.inputs else graph.input
    if slot == graph.input:
        return False
    pixels = _stripes(graph.input.shape[1:])
    with keras.StatelessScope():
        outputs = graph.run(ops.convert_to_tensor([pixels[0], pixels[0] / WHITE]), [slot], infer)
    bright, dim = np.asarray(ops.cast(outputs[slot], "float32")).reshape(2, -1)
    given = PixelRange(float(bright.min()), float(bright.max()))
    # A model that standardises each image by itself takes any scale.
    depends_on_scale = not np.allclose(bright, dim, atol=0.1 * given.magnitude)
    return depends_on_scale and given.is_preprocessed


def _has_trained_weights(layer: Any) -> bool:
    is_scaling = isinstance(layer, keras.layers.Normalization | keras.layers.Pipeline)
    return bool(getattr(layer, "weights", None)) and not is_scaling


def _stripes(shape: Shape) -> Array:
    """Return a batch of one image of black and white stripes, which survive cropping."""
    height, width = (side or PROBE_SIDE for side in shape[:2])
    columns = np.arange(width) * 8 // width % 2 * np.float32(WHITE)
    return np.tile(columns[:, None], (1, height, 1, shape[2])).astype("float32")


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
