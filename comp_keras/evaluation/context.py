"""The measures of the teaching paper (Stone et al. 2017): how much a CNN relies on context.

- `context_precision` is the mAP with objects in their own scenes, and pasted into other scenes.
- `activation_shift` is how far an object's activations change when its surroundings are removed.
- `guided_backpropagation` traces a class back to the pixels, and `localization_mass` is the
  fraction of that back-trace that lies on the class's objects.

The paper's top-k accuracy and average precisions need no model, and are in `metrics.py`.
"""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from comp_keras.backbones.features import find_slots, topmost_outputs
from comp_keras.backbones.graph import Graph, Step
from comp_keras.backbones.outputs import activation_of, last_step
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.labels import check_labels
from comp_keras.core.sequences import batched
from comp_keras.core.tensors import BATCH_SIZE, shrink_mask, traced
from comp_keras.data.scenes import Scenes
from comp_keras.evaluation.metrics import ranking_precision
from comp_keras.models.image_runner import class_scores
from comp_keras.teaching.model import TaughtModel


def context_precision(model: keras.Model, scenes: Scenes, *, seed: int = 0) -> dict[str, float]:
    """Return the mAP with objects `"in_context"` and `"out_of_context"`.

    For the second, each scene's objects of a class are pasted, at the same position, onto a random
    scene without that class. The scenes without the class are the negatives of both figures.
    """
    scenes = scenes.under_classes(getattr(model, "class_names", None))
    rng, scores = np.random.default_rng(seed), class_scores(model, scenes.images)
    in_context, out_of_context = [], []
    for label, present in enumerate(scenes.labels.T > 0):
        if present.any() and not present.all():
            pasted = class_scores(model, _paste_out_of_context(scenes, label, rng))[:, label]
            in_context.append(ranking_precision(scores[present, label], scores[~present, label]))
            out_of_context.append(ranking_precision(pasted, scores[~present, label]))
    if not in_context:
        raise ValueError("`scenes` needs a class that some scenes show and others do not.")
    return {
        "in_context": float(np.mean(in_context)),
        "out_of_context": float(np.mean(out_of_context)),
    }


def _paste_out_of_context(scenes: Scenes, label: int, rng: np.random.Generator) -> Array:
    """For each scene with the class, return its objects pasted onto a scene without the class."""
    present = scenes.labels[:, label] > 0
    images = scenes.images[rng.choice(np.flatnonzero(~present), present.sum())]
    for image, row in zip(images, np.flatnonzero(present), strict=True):
        mask = scenes.class_mask(row, label)
        image[mask] = scenes.images[row][mask]
    return images


def activation_shift(
    model: keras.Model, images: Array, masks: Array, *, layer: str | None = None
) -> dict[str, Array]:
    """Measure how far the surroundings move the activations on an object.

    Args:
        model: A plain classifier or a taught one.
        images: (N, H, W, 3) scenes.
        masks: (N, H, W) booleans, which mark one object in each scene.
        layer: The layer whose activations are compared. It defaults to the topmost convolution.

    Returns:
        `"maps"` (N, h, w) holds, at each position on the object, the distance between two
        activations: that in the scene, and that of the object alone on black. `"shift"` (N,) is the
        sum of those distances, divided by the sum of the two activations' mean lengths.
    """
    graph = _graph(model)
    (slot,) = find_slots(graph, layer or topmost_outputs(graph)[0])

    @traced(reduce_retracing=True)
    def measure(scenes: Tensor, objects: Tensor) -> tuple[Tensor, Tensor]:
        in_scene, alone = (
            tf.cast(graph.run(_prepare(model, x), [slot], _infer)[slot], "float32")
            for x in (scenes, scenes * objects[..., None])
        )
        on_object = shrink_mask(objects, alone)[..., 0]
        lengths = (tf.norm(in_scene, axis=-1) + tf.norm(alone, axis=-1)) / 2
        maps = on_object * tf.norm(in_scene - alone, axis=-1)
        total = tf.reduce_sum(on_object * lengths, (1, 2))
        return maps, tf.math.divide_no_nan(tf.reduce_sum(maps, (1, 2)), total)

    results = [measure(*batch) for batch in _batches(images, masks > 0)]
    maps, shifts = (np.concatenate(pieces) for pieces in zip(*results, strict=True))
    return {"maps": maps, "shift": shifts}


def guided_backpropagation(model: keras.Model, images: Array, class_ids: Array) -> Array:
    """Trace the logit of one class per image back to the pixels.

    Only positive gradients pass back through each ReLU (Springenberg et al. 2015). The result is
    (N, H, W): the absolute gradients, summed over the colour channels.
    """
    graph = _graph(model)
    output, last = graph.outputs[0], last_step(graph)
    gives_probabilities = activation_of(last) is not None
    check_labels(class_ids, max(output.shape[-1], 2), "`class_ids`")

    def guided(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one layer, with the guided gradient for a ReLU and without a final softmax."""
        layer = step.operation
        activation = getattr(layer, "activation", None)
        name = getattr(activation, "__name__", type(layer).__name__).lower()
        if step is last and gives_probabilities:
            if isinstance(layer, keras.layers.Dense):  # Its bias does not change the gradient.
                return tf.cast(args[0], "float32") @ layer.kernel
            if not getattr(layer, "weights", None):  # It is a bare softmax or sigmoid.
                return args[0]
            # Any other layer keeps its logits inside, so log probabilities stand in for them.
            return tf.math.log(_infer(step, args, kwargs) + 1e-30)
        result = _infer(step, args, kwargs)
        return _positive_gradients(result) if name in ("relu", "relu6") else result

    @traced(reduce_retracing=True)
    def trace(pixels: Tensor, classes: Tensor) -> Tensor:
        logits = graph.run(_prepare(model, pixels), [output], guided)[output]
        if output.shape[-1] == 1:  # A single logit stands for two classes.
            logits = tf.concat([-logits / 2, logits / 2], axis=-1)
        chosen = tf.gather(logits, tf.cast(classes, "int32"), batch_dims=1)
        return tf.reduce_sum(tf.abs(tf.gradients(chosen, pixels)[0]), axis=-1)

    return np.concatenate([trace(*batch) for batch in _batches(images, class_ids)])


def localization_mass(model: keras.Model, scenes: Scenes) -> float:
    """Return the mean fraction of a class's guided back-trace that falls inside its mask."""
    scenes = scenes.under_classes(getattr(model, "class_names", None))
    rows, labels = np.nonzero(scenes.labels)
    traces = guided_backpropagation(model, scenes.images[rows], labels)
    masks = np.stack([scenes.class_mask(*pair) for pair in zip(rows, labels, strict=True)])
    totals = np.maximum(traces.sum(axis=(1, 2)), np.finfo("float32").tiny)
    return float(np.mean((traces * masks).sum(axis=(1, 2)) / totals))


@tf.custom_gradient
def _positive_gradients(x: Tensor) -> Any:
    """Return `x` unchanged, and let only positive gradients pass back."""
    return tf.identity(x), tf.nn.relu


def _graph(model: keras.Model) -> Graph:
    return model.graph if isinstance(model, TaughtModel) else Graph(model)


def _prepare(model: keras.Model, images: Tensor) -> Tensor:
    return model.prepare(images) if isinstance(model, TaughtModel) else images


def _infer(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run one step of a graph in inference mode."""
    if isinstance(step.operation, keras.Layer):
        kwargs = {**kwargs, "training": False}
    return step.operation(*args, **kwargs)


def _batches(*arrays: Array) -> Iterator[list[Array]]:
    """Yield the same rows of each array, as float32."""
    for rows in batched(range(len(arrays[0])), BATCH_SIZE):
        yield [np.asarray(array[rows[0] : rows[-1] + 1], "float32") for array in arrays]
