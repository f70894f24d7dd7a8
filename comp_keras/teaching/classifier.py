"""Turning a backbone into the classifier that teaching trains."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from sklearn.linear_model import LogisticRegression

from comp_keras.backbones.copying import copy_up_to
from comp_keras.backbones.features import last_map
from comp_keras.backbones.graph import GLOBAL_POOLS, Graph
from comp_keras.backbones.outputs import head_width
from comp_keras.backbones.preprocessing import preprocessing_layer
from comp_keras.core.aliases import Size, Tensor
from comp_keras.core.checks import check_count
from comp_keras.core.class_names import listed_names
from comp_keras.core.labels import label_columns
from comp_keras.core.progress import loop_bar
from comp_keras.teaching.head import fit_dense
from comp_keras.teaching.regression import balanced

# Both were set by hand.
_PROBE_BATCHES = 200  # A new dense layer is fitted on at most this many batches.
_CERTAIN = 6.0  # The bias of a class that all of those images have. If none has it, minus that.


def with_head(
    graph: Graph,
    num_classes: int | None,
    class_names: Any,
    multi_label: bool,
    seed: int | None,
) -> keras.Model:
    """Return the graph's model if it is a classifier, or else a classifier that shares its layers.

    A new head has `num_classes` outputs, or else one per class name.
    """
    base, names_count = graph.model, None if class_names is None else len(listed_names(class_names))
    if len(graph.outputs) != 1:
        raise ValueError(
            f"Model {base.name!r} has {len(graph.outputs)} outputs. Wrap the classifier alone: "
            "`keras.Model(base.input, base.outputs[i])` shares its weights."
        )
    output, width = graph.outputs[0], head_width(graph)
    is_pooled = isinstance(graph.steps_for([output])[-1].operation, GLOBAL_POOLS)
    if width and (
        num_classes in (None, width) or (width, num_classes, multi_label) == (1, 2, False)
    ):
        return base
    if is_pooled and output.shape[1:] == (
        num_classes or names_count,
    ):  # Its last maps are one per class.
        return base
    if width and not is_pooled:
        raise ValueError(
            f"`num_classes` is {num_classes}, but the model's head has {width} outputs. Leave "
            "`num_classes` out, or pass the model without its top (`include_top=False`)."
        )
    if (num_classes := names_count if num_classes is None else num_classes) is None:
        raise ValueError(
            f"Model {base.name!r} ends in features, not in classes. Pass `num_classes` to give it "
            "a head."
        )
    images = keras.Input(graph.input_shape)
    x = keras.tree.flatten(base(images))[0]
    x = _pooled(x)
    head = keras.layers.Dense(
        check_count("num_classes", num_classes),
        activation="sigmoid" if multi_label or num_classes == 1 else "softmax",
        kernel_initializer=keras.initializers.GlorotUniform(seed),
        dtype="float32",
        name="head",
    )
    return keras.Model(images, head(x), name=f"{base.name}_classifier")


def _pooled(features: Tensor) -> Tensor:
    """Average a map or tokens."""
    kinds = {3: keras.layers.GlobalAveragePooling1D, 4: keras.layers.GlobalAveragePooling2D}
    return kinds[rank](name="head_pool")(features) if (rank := features.ndim) in kinds else features


def fitted_classifier(
    base: keras.Model,
    num_classes: int,
    image_size: Size,
    batches: tf.data.Dataset,
    preprocess: Any,
    multi_label: bool,
    verbose: bool = False,
) -> keras.Model:
    """Copy `base` up to its last map or tokens, and add pooling and a dense layer of logits.

    The dense layer starts from logistic regression on some batches of scenes. A random one would
    send large gradients into the pretrained weights during the first steps. With one class per
    image, all classes count the same.
    """
    graph = Graph(base)
    backbone = copy_up_to(graph, [last_map(graph)[0]], (*image_size, graph.input_shape[2]))
    pooled = _pooled(backbone.outputs[0])
    dense = keras.layers.Dense(num_classes, dtype="float32", name="head")
    classifier = keras.Model(backbone.inputs[0], dense(pooled), name="classifier")

    prepare = preprocessing_layer(preprocess) or keras.layers.Identity()
    embed = keras.Model(backbone.inputs[0], pooled)
    probed = loop_bar(batches.take(_PROBE_BATCHES), "Fitting the head", verbose, unit="batch")
    pairs = [
        (embed.predict_on_batch(prepare(x["images"] if isinstance(x, dict) else x)), y)
        for x, y in probed
    ]
    features, labels = (np.concatenate(part).astype("float64") for part in zip(*pairs, strict=True))
    if not multi_label:
        targets = np.asarray(label_columns(labels, num_classes))
        targets = targets / np.maximum(targets.sum(axis=1, keepdims=True), 1)
        fit_dense(dense, features, targets, balanced(targets), np.zeros(targets.shape), None)
        return classifier
    scale = max(features.std(), 1e-12)
    kernel, bias = np.zeros(dense.kernel.shape), _CERTAIN * (2 * labels.mean(axis=0) - 1)
    for label in np.flatnonzero(np.ptp(labels, axis=0)):
        probe = LogisticRegression(C=0.1, max_iter=500).fit(features / scale, labels[:, label])
        kernel[:, label], bias[label] = probe.coef_[0] / scale, probe.intercept_[0]
    dense.set_weights([kernel, bias])
    return classifier
