"""How much a classifier leans on an object's surroundings.

Looking inside a CNN: activation shifts and guided backpropagation.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from comp_keras.backbones.features import find_slots, topmost_outputs
from comp_keras.backbones.graph import Graph, Step
from comp_keras.backbones.outputs import last_step, squash_of
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.labels import check_labels
from comp_keras.core.tensors import shrink_mask, traced
from comp_keras.data.scenes import Scenes
from comp_keras.evaluation.metrics import ranking_precision
from comp_keras.models.image_runner import class_scores
from comp_keras.teaching.model import TaughtModel


def context_precision(model: keras.Model, scenes: Scenes, *, seed: int = 0) -> dict[str, float]:
    """Return the mAP with objects `"in_context"` and `"out_of_context"`.

    Out of context, a class's objects are pasted, at their own place, on a random one of the scenes
    without that class. Those scenes are the negatives both times.
    """
    scenes = scenes.under_classes(getattr(model, "class_names", None))
    rng, scores = np.random.default_rng(seed), class_scores(model, scenes.images)
    inside, outside = [], []
    for label, present in enumerate(scenes.labels.T > 0):
        if present.any() and not present.all():
            moved = class_scores(model, out_of_context(scenes, label, rng))[:, label]
            inside.append(ranking_precision(scores[present, label], scores[~present, label]))
            outside.append(ranking_precision(moved, scores[~present, label]))
    if not inside:
        raise ValueError("`scenes` needs a class that some scenes show and others do not.")
    return {"in_context": float(np.mean(inside)), "out_of_context": float(np.mean(outside))}


def out_of_context(scenes: Scenes, label: int, rng: np.random.Generator) -> Array:
    """Return one image per scene with the class: its objects on a scene without the class."""
    present = scenes.labels[:, label] > 0
    images = scenes.images[rng.choice(np.flatnonzero(~present), present.sum())]
    for image, row in zip(images, np.flatnonzero(present), strict=True):
        mask = scenes.class_mask(row, label)
        image[mask] = scenes.images[row][mask]
    return images


_BATCH_SIZE = 16


def activation_shift(
    model: keras.Model, images: Array, masks: Array, *, layer: str | None = None
) -> dict[str, Array]:
    """Measure how far the surroundings move the activations on an object.

    Args:
        model: A plain classifier or a taught one.
        images: (N, H, W, 3) scenes.
        masks: (N, H, W), true on one object each.
        layer: Defaults to the topmost convolution.

    Returns:
        `"maps"` (N, h, w): on the object, the distance between its activations alone on black and
        in the scene. `"shift"` (N,): their sum, over that of the two activations' mean length.
    """
    graph = _graph(model)
    (slot,) = find_slots(graph, layer or topmost_outputs(graph)[0])

    @traced(reduce_retracing=True)
    def measure(scenes: Tensor, objects: Tensor) -> tuple[Tensor, Tensor]:
        in_scene, alone = (
            tf.cast(graph.run(_prepare(model, x), [slot], _infer)[slot], "float32")
            for x in (scenes, scenes * objects[..., None])
        )
        weights = shrink_mask(objects, alone)[..., 0]
        lengths = (tf.norm(in_scene, axis=-1) + tf.norm(alone, axis=-1)) / 2
        maps = weights * tf.norm(in_scene - alone, axis=-1)
        total = tf.reduce_sum(weights * lengths, (1, 2))
        return maps, tf.math.divide_no_nan(tf.reduce_sum(maps, (1, 2)), total)

    results = [measure(*batch) for batch in _batches(images, masks > 0)]
    maps, shifts = (np.concatenate(part) for part in zip(*results, strict=True))
    return {"maps": maps, "shift": shifts}


def guided_backpropagation(model: keras.Model, images: Array, class_ids: Array) -> Array:
    """Trace one class's logit per image back to the pixels: (N, H, W) absolute gradients.

    Only positive gradients pass through each ReLU (Springenberg et al. 2015).
    """
    graph = _graph(model)
    output, last = graph.outputs[0], last_step(graph)
    squashes = squash_of(last) is not None
    check_labels(class_ids, max(output.shape[-1], 2), "`class_ids`")

    def guided(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer = step.operation
        activation = getattr(layer, "activation", None)
        name = getattr(activation, "__name__", type(layer).__name__).lower()
        if step is last and squashes:
            if isinstance(layer, keras.layers.Dense):
                return tf.cast(args[0], "float32") @ layer.kernel  # The bias has no gradient.
            if not getattr(layer, "weights", None):
                return args[0]
            return tf.math.log(_infer(step, args, kwargs) + 1e-30)  # Its logits are out of reach.
        result = _infer(step, args, kwargs)
        return _positive_gradients(result) if name in ("relu", "relu6") else result

    @traced(reduce_retracing=True)
    def trace(pixels: Tensor, classes: Tensor) -> Tensor:
        logits = graph.run(_prepare(model, pixels), [output], guided)[output]
        if output.shape[-1] == 1:  # It stands for two classes.
            logits = tf.concat([-logits / 2, logits / 2], axis=-1)
        chosen = tf.gather(logits, tf.cast(classes, "int32"), batch_dims=1)
        return tf.reduce_sum(tf.abs(tf.gradients(chosen, pixels)[0]), axis=-1)

    return np.concatenate([trace(*batch) for batch in _batches(images, class_ids)])


def localization_mass(model: keras.Model, scenes: Scenes) -> float:
    """Return the mean share of a class's guided back-trace that falls inside its mask."""
    scenes = scenes.under_classes(getattr(model, "class_names", None))
    rows, labels = np.nonzero(scenes.labels)
    traces = guided_backpropagation(model, scenes.images[rows], labels)
    masks = np.stack([scenes.class_mask(*pair) for pair in zip(rows, labels, strict=True)])
    totals = np.maximum(traces.sum(axis=(1, 2)), np.finfo("float32").tiny)
    return float(np.mean((traces * masks).sum(axis=(1, 2)) / totals))


@tf.custom_gradient
def _positive_gradients(x: Tensor) -> Any:
    return tf.identity(x), tf.nn.relu


def _graph(model: keras.Model) -> Graph:
    return model.graph if isinstance(model, TaughtModel) else Graph(model)


def _prepare(model: keras.Model, images: Tensor) -> Tensor:
    return model.prepare(images) if isinstance(model, TaughtModel) else images


def _infer(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(step.operation, keras.Layer):
        kwargs = {**kwargs, "training": False}
    return step.operation(*args, **kwargs)


def _batches(*arrays: Array) -> Any:
    for start in range(0, len(arrays[0]), _BATCH_SIZE):
        yield [np.asarray(array[start : start + _BATCH_SIZE], "float32") for array in arrays]
