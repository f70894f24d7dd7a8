"""The measures of the teaching paper (Stone et al. 2017): how much a CNN relies on context.

- `context_precision` is the mAP with objects in their own scenes, and pasted into other scenes.
- `activation_shift` is how far an object's activations change when its surroundings are removed.
- `guided_backpropagation` traces a class back to the pixels, and `localization_mass` is the
  fraction of that back-trace that lies on the class's objects.

Each takes `Scenes`, an `ImageFolder`, photos, a dataset, or a pair of arrays `(x, y)` as for `fit`.
A plain classifier gets the images as they are, unless `preprocess` names what to do to them first.

The paper's top-k accuracy and average precisions need no model, and are in `metrics.py`.
"""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from comp_keras.backbones.features import find_slots, topmost_outputs
from comp_keras.backbones.graph import Graph, Step, infer
from comp_keras.backbones.outputs import activation_of, last_step
from comp_keras.backbones.stem import Stem
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.labels import check_labels
from comp_keras.core.sequences import batched
from comp_keras.core.tensors import BATCH_SIZE, shrink_mask, traced
from comp_keras.data.scenes import Scenes
from comp_keras.evaluation.inputs import Measured
from comp_keras.evaluation.metrics import ranking_precision


def context_precision(
    model: keras.Model, scenes: Any, *, seed: int = 0, preprocess: Any = None
) -> dict[str, float]:
    """Return the mAP with objects `"in_context"` and `"out_of_context"`.

    For the second, each scene's objects of a class are pasted, at the same position, onto a random
    scene without that class. The scenes without the class are the negatives of both figures.

    Args:
        model: A plain classifier, or one of our models.
        scenes: Labelled images with masks, such as `Scenes` or photos.
        seed: Seeds the choice of the other scenes.
        preprocess: For a plain classifier, as in `export`.

    Returns:
        Both figures by name, from 0 to 1.

    Examples:
        >>> sorted(ck.evaluation.context_precision(classifier, scenes))
        ['in_context', 'out_of_context']
    """
    measured = Measured(model, preprocess)
    scenes = measured.scenes(scenes)
    rng, scores = np.random.default_rng(seed), measured.scores(scenes.images)
    in_context, out_of_context = [], []
    for label, present in enumerate(scenes.labels.T > 0):
        if present.any() and not present.all():
            pasted = measured.scores(_paste_out_of_context(scenes, label, rng))[:, label]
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
    model: keras.Model,
    images: Any,
    masks: Array | None = None,
    *,
    layer: str | None = None,
    preprocess: Any = None,
) -> dict[str, Array]:
    """Measure how far the surroundings move the activations on an object.

    Args:
        model: A plain classifier or a taught one.
        images: (N, H, W, 3) scenes, or data with masks. Each scene's largest object is then taken.
        masks: (N, H, W) booleans, which mark one object in each scene.
        layer: The layer whose activations are compared. It defaults to the topmost convolution.
        preprocess: For a plain classifier, as in `export`.

    Returns:
        `"maps"` (N, h, w) holds, at each position on the object, the distance between two
        activations: that in the scene, and that of the object alone on black. `"shift"` (N,) is the
        sum of those distances, divided by the sum of the two activations' mean lengths.

    Examples:
        >>> ck.evaluation.activation_shift(classifier, scenes)["shift"].shape
        (6,)
    """
    measured = Measured(model, preprocess)
    if masks is None:
        data = measured.scenes(images)
        images, masks = data.images, _largest_objects(data)
    else:
        images = measured.images(images)
        measured.check_masks(images, masks := np.asarray(masks) > 0)
    graph, masks = measured.graph, np.reshape(masks, images.shape[:3])
    (slot,), stem = find_slots(graph, layer or topmost_outputs(graph)[0]), Stem(graph, False)

    @traced(reduce_retracing=True)
    def measure(scenes: Tensor, objects: Tensor) -> tuple[Tensor, Tensor]:
        in_scene, alone = (
            tf.cast(graph.run(x, [slot], infer)[slot], "float32")
            for x in (scenes, scenes * objects[..., None])
        )
        objects = tf.cast(stem.run(scenes, -objects)[1] == -1, "float32")
        on_object = shrink_mask(objects, alone)[..., 0]
        lengths = (tf.norm(in_scene, axis=-1) + tf.norm(alone, axis=-1)) / 2
        maps = on_object * tf.norm(in_scene - alone, axis=-1)
        total = tf.reduce_sum(on_object * lengths, (1, 2))
        return maps, tf.math.divide_no_nan(tf.reduce_sum(maps, (1, 2)), total)

    results = [measure(*batch) for batch in _batches(images, masks)]
    maps, shifts = (np.concatenate(pieces) for pieces in zip(*results, strict=True))
    return {"maps": maps, "shift": shifts}


def _largest_objects(scenes: Scenes) -> Array:
    """Return the mask of each scene's largest labelled object."""
    masks = np.zeros(scenes.masks.shape, bool)
    for row, (numbers, labels) in enumerate(zip(scenes.masks, scenes.object_labels, strict=True)):
        areas = np.bincount(numbers.ravel(), minlength=len(labels) + 1)[1:] * (labels >= 0)
        masks[row] = areas.any() and numbers == 1 + areas.argmax()
    return masks


def guided_backpropagation(
    model: keras.Model, images: Any, class_ids: Array | None = None, *, preprocess: Any = None
) -> Array:
    """Trace the logit of one class per image back to the pixels.

    Only positive gradients pass back through each ReLU (Springenberg et al. 2015).

    Args:
        model: A plain classifier or a taught one.
        images: (N, H, W, 3) images, or labelled data.
        class_ids: The class to trace in each. The default is each labelled image's first class.
        preprocess: For a plain classifier, as in `export`.

    Returns:
        (N, H, W) absolute gradients, summed over the colour channels.

    Examples:
        >>> ck.evaluation.guided_backpropagation(classifier, images, labels).shape
        (6, 32, 32)
    """
    measured = Measured(model, preprocess)
    if class_ids is None:
        scenes = measured.scenes(images, needs_masks=False)
        return _back_traces(measured.graph, scenes.images, scenes.labels.argmax(axis=1))
    return _back_traces(measured.graph, measured.images(images), class_ids)


def _back_traces(graph: Graph, images: Array, class_ids: Array) -> Array:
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
            return tf.math.log(infer(step, args, kwargs) + 1e-30)
        result = infer(step, args, kwargs)
        return _positive_gradients(result) if name in ("relu", "relu6") else result

    @traced(reduce_retracing=True)
    def trace(pixels: Tensor, classes: Tensor) -> Tensor:
        logits = graph.run(pixels, [output], guided)[output]
        if output.shape[-1] == 1:  # A single logit stands for two classes.
            logits = tf.concat([-logits / 2, logits / 2], axis=-1)
        chosen = tf.gather(logits, tf.cast(classes, "int32"), batch_dims=1)
        return tf.reduce_sum(tf.abs(tf.gradients(chosen, pixels)[0]), axis=-1)

    return np.concatenate([trace(*batch) for batch in _batches(images, class_ids)])


def localization_mass(model: keras.Model, scenes: Any, *, preprocess: Any = None) -> float:
    """Return the mean fraction of a class's guided back-trace that falls inside its mask.

    Args:
        model: A plain classifier or a taught one.
        scenes: Labelled images with masks, such as `Scenes` or photos.
        preprocess: For a plain classifier, as in `export`.

    Returns:
        A number from 0 to 1.

    Examples:
        >>> mass = ck.evaluation.localization_mass(classifier, scenes)
    """
    measured = Measured(model, preprocess)
    scenes = measured.scenes(scenes)
    rows, labels = np.nonzero(scenes.labels)
    traces = _back_traces(measured.graph, scenes.images[rows], labels)
    masks = np.stack([scenes.class_mask(*pair) for pair in zip(rows, labels, strict=True)])
    totals = np.maximum(traces.sum(axis=(1, 2)), np.finfo("float32").tiny)
    return float(np.mean((traces * masks).sum(axis=(1, 2)) / totals))


@tf.custom_gradient
def _positive_gradients(x: Tensor) -> Any:
    """Return `x` unchanged, and let only positive gradients pass back."""
    return tf.identity(x), tf.nn.relu


def _batches(*arrays: Array) -> Iterator[list[Array]]:
    """Yield the same rows of each array, as float32."""
    for rows in batched(range(len(arrays[0])), BATCH_SIZE):
        yield [np.asarray(array[rows[0] : rows[-1] + 1], "float32") for array in arrays]
