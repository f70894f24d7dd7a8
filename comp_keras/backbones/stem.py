"""The layers that augment, resize or crop a model's images, and how to move masks through them.

Keras's image layers move masks themselves, when they are called with a dict. Any other layer is
tried on a test image, to see whether it moves pixels and how a mask can follow them.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.backbones.graph import PROBE_SIDE, Graph, Step, all_layers, image_shape, infer
from comp_keras.backbones.preprocessing import FamilyPreprocessing
from comp_keras.core.aliases import Array, Size, Tensor

# Takes a layer, its images and their (B, H, W, 1) masks. Returns what becomes of both.
Mover = Callable[[Callable[[Any], Any], Tensor, Tensor], tuple[Tensor, Tensor]]

_MIXING_LAYERS = ("AugMix", "CutMix", "MixUp", "Mosaic")  # Not every version of Keras has all.
# The next three were set by hand.
_CONVOLUTION_PADDING = 3  # A padding of at most this many pixels belongs to a convolution.
_DRAWS = 8  # A random layer is tried this often, since it may leave the image as it is by chance.
_ALIGNED = 0.8  # Two pictures of the test pattern line up if their correlation is above this.


def image_graph(
    model: keras.Model, preprocess: keras.Layer | None, size: Size | None = None
) -> Graph:
    """Trace a model and its preprocessing for a `Stem`.

    Images of any size are traced as oblong ones, on which a crop to a square shows.
    """
    height, width, _ = image_shape(model, preprocess)
    size = size or (height or PROBE_SIDE, width or PROBE_SIDE * 5 // 4)
    return Graph(model, size, preprocess=preprocess, opens_pipelines=True)


class Stem:
    """The steps of a graph up to the last one that augments the images or moves their pixels.

    Resizing a whole image does not count, since a mask of any size spans its whole image.

    Args:
        graph: From `image_graph`.
        training: The mode in which the steps will run.

    Attributes:
        end: The slot of the last such step, or the graph's input if there is none.
    """

    def __init__(self, graph: Graph, training: bool) -> None:
        self._graph, self._training = graph, training
        self._movers: dict[int, Mover] = {}
        self.end = graph.input
        for step in graph.steps_for(graph.outputs):
            # The tests must run now, even within a graph, and must not use up the layers' seeds.
            with tf.init_scope(), keras.StatelessScope():
                mover = self._mover_for(step)
            if mover is not None:
                self._movers[id(step)], self.end = mover, step.outputs[0]

    @property
    def is_empty(self) -> bool:
        return not self._movers

    def run(self, images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """Return the value of `end`, and the (B, H, W) masks of whole numbers moved to match it."""
        moved = ops.cast(masks, "float32")[..., None]

        def call(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            nonlocal moved
            if id(step) not in self._movers:
                return step.operation(*args, **self._with_mode(step, kwargs))
            layer = self._as_function(step)
            outputs, moved = self._movers[id(step)](layer, args[0], _resized_like(moved, args[0]))
            return outputs

        outputs = self._graph.run(images, [self.end], call)[self.end]
        return outputs, ops.round(ops.cast(moved[..., 0], "float32"))

    def black(self, images: Tensor) -> Tensor:
        """Return what a black pixel of such images has become at `end`, as (1, 1, 1, channels)."""
        outputs = self._graph.run(ops.zeros_like(images[:1]), [self.end], infer)[self.end]
        return ops.mean(ops.nan_to_num(ops.cast(outputs, "float32")), (0, 1, 2), keepdims=True)

    def _with_mode(self, step: Step, kwargs: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(step.operation, keras.Layer):
            return kwargs
        return {**kwargs, "training": self._training and kwargs.get("training", True)}

    def _as_function(self, step: Step) -> Callable[[Any], Any]:
        """Return a step as a function of its first argument."""
        (_, *others), kwargs = step.arguments
        return lambda inputs: step.operation(inputs, *others, **self._with_mode(step, kwargs))

    def _mover_for(self, step: Step) -> Mover | None:
        layer, (args, _) = step.operation, step.arguments
        inside = all_layers(layer) if isinstance(layer, keras.Layer) else []
        for mixing in filter(_mixes_images, inside if self._training else ()):
            raise ValueError(
                f"Layer {step.name!r} ({type(mixing).__name__}) mixes images, so no mask fits its "
                "result. Take it out of the model."
            )
        if isinstance(layer, keras.layers.Resizing) and not (
            layer.crop_to_aspect_ratio or layer.pad_to_aspect_ratio
        ):
            return None
        if is_keras_image_layer(layer):
            return _move_by_keras if self._training or _acts_at_inference(step) else _leave_masks
        if step.inputs != list(args[:1]) or not _may_move_pixels(step):
            return None
        function, pattern = self._as_function(step), _test_pattern(step.inputs[0].shape)
        results = [_as_array(function(tf.constant(pattern))) for _ in range(_DRAWS)]
        stretched = np.asarray(_resized_like(pattern, results[0]))
        if all(_line_up(stretched, result) for result in results):
            return None
        if all(np.array_equal(result, results[0]) for result in results):
            return _move_by_coordinates
        inputs = tf.constant(pattern), tf.constant(pattern[..., :1] / -255)
        for mover in (functools.partial(_move_inside, inside), _move_as_channel):
            with contextlib.suppress(ValueError, TypeError, tf.errors.OpError):
                pairs = (map(_as_array, mover(function, *inputs)) for _ in range(_DRAWS))
                if all(_line_up(images, masks.round() == -1) for images, masks in pairs):
                    return mover
        if not self._training:
            return None
        raise ValueError(
            f"Layer {step.name!r} moves the images at random, and their masks cannot follow. Move "
            "them with Keras's augmentation layers instead, or in the data pipeline."
        )


def is_keras_image_layer(layer: Any) -> bool:
    """Recognise Keras's layers that augment, resize or crop. Their base class is not public."""
    return hasattr(layer, "transform_segmentation_masks")


def _mixes_images(layer: keras.Layer) -> bool:
    return any(kind.__name__ in _MIXING_LAYERS for kind in type(layer).__mro__)


def _acts_at_inference(step: Step) -> bool:
    """Try a layer on a test image. Keras 3.15 crops a mask at inference even if the image stays."""
    pattern = _test_pattern(step.inputs[0].shape)
    return not _line_up(pattern, _as_array(step.operation(pattern, training=False)))


def _may_move_pixels(step: Step) -> bool:
    """Tell whether a step turns images into images, and is not known to leave them in place."""
    layer, source, result = step.operation, step.inputs[0], step.outputs[0]
    if len(step.outputs) > 1 or result.learned or not (source.stride and result.stride):
        return False
    if isinstance(layer, keras.layers.ZeroPadding2D):
        return np.max(layer.padding) > _CONVOLUTION_PADDING
    is_stock = isinstance(layer, keras.Layer) and type(layer).__module__.startswith("keras.")
    is_known = (is_stock and not isinstance(layer, keras.layers.Lambda)) or isinstance(
        layer, FamilyPreprocessing
    )
    return source.stride == result.stride and (not is_known or source.shape != result.shape)


def _leave_masks(layer: Any, images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    return layer(images), masks


def _move_by_keras(layer: Any, images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    outputs = layer({"images": images, "segmentation_masks": masks})
    return outputs["images"], outputs["segmentation_masks"]


def _move_inside(
    inside: Sequence[keras.Layer], layer: Any, images: Tensor, masks: Tensor
) -> tuple[Tensor, Tensor]:
    """Hand the masks to each of Keras's image layers that a user's own layer calls."""

    def call_with_masks(inner: keras.Layer, data: Any, **kwargs: Any) -> Any:
        nonlocal masks
        call = functools.partial(type(inner).call, inner, **kwargs)
        outputs, masks = _move_by_keras(call, data, masks)
        return outputs

    found = list(filter(is_keras_image_layer, inside))
    nested = {id(part) for inner in found for part in all_layers(inner)[1:]}
    with contextlib.ExitStack() as stack:
        for inner in (inner for inner in found if id(inner) not in nested):
            inner.call = functools.partial(call_with_masks, inner)
            stack.callback(delattr, inner, "call")
        outputs = layer(images)
    return outputs, masks


def _move_as_channel(layer: Any, images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Let the masks pass through a random layer as one more channel of the images."""
    outputs = layer(ops.concatenate([images, ops.cast(masks, images.dtype)], axis=-1))
    return outputs[..., :-1], outputs[..., -1:]


def _move_by_coordinates(layer: Any, images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Find where a fixed layer takes each pixel from, by giving it images of coordinates."""
    ones, sides = tf.ones_like(images[0], "float32"), tf.shape(images)[1:3]
    # The coordinates count from 1, so 0 marks what the layer has filled in.
    ramps = [tf.cumsum(ones, axis) / tf.cast(sides[axis], "float32") for axis in (0, 1)]
    outputs = layer(ops.cast(255 * tf.stack([0 * ones, ones, *ramps]), images.dtype))
    black, white, *shades = tf.unstack(ops.mean(ops.cast(outputs, "float32"), axis=-1), 4)
    fractions = tf.math.divide_no_nan(
        tf.stack(shades, -1) - black[..., None], (white - black)[..., None]
    )
    places = tf.cast(tf.round(fractions * tf.cast(sides, "float32")), "int32")
    padded = tf.pad(tf.transpose(masks, (1, 2, 0, 3)), [[1, 0], [1, 0], [0, 0], [0, 0]])
    moved = tf.gather_nd(padded, tf.clip_by_value(places, 0, sides))
    return layer(images), tf.transpose(moved, (2, 0, 1, 3))


def _resized_like(masks: Tensor, images: Tensor) -> Tensor:
    """Follow the steps that only resize the whole image."""
    if masks.shape[1:3] == images.shape[1:3] and None not in masks.shape[1:3]:
        return masks
    resized = tf.image.resize(masks, tf.shape(images)[1:3], "nearest")
    return tf.ensure_shape(resized, (None, *images.shape[1:3], masks.shape[3]))


def _test_pattern(shape: tuple[Any, ...]) -> Array:
    """Return two images of random black and white blocks."""
    blocks = 255.0 * np.random.default_rng(0).integers(0, 2, (2, 8, 8, 1))
    return np.repeat(tf.image.resize(blocks, shape[1:3], "nearest"), shape[3], 3).astype("float32")


def _as_array(values: Tensor) -> Array:
    return np.asarray(ops.cast(values, "float32"))


def _line_up(first: Array, second: Array) -> bool:
    """Tell whether two batches show the same patterns in the same places, in whatever shades."""
    if first.shape[:3] != second.shape[:3]:
        return False
    greys = (batch.mean(axis=-1).reshape(len(batch), -1) for batch in (first, second))
    return all(
        not (a.std() and b.std()) or abs(np.corrcoef(a, b)[0, 1]) > _ALIGNED
        for a, b in zip(*greys, strict=True)
    )
