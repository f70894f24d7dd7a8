"""A pretrained backbone as a multi-label classifier that is ready to be fine-tuned."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from sklearn.linear_model import LogisticRegression

from comp_keras.backbones.copying import copy_up_to
from comp_keras.backbones.features import feature_layers, find_slots
from comp_keras.backbones.graph import Graph
from comp_keras.backbones.preprocessing import preprocessing_layer
from comp_keras.core.aliases import Size
from comp_keras.core.progress import Progress

_PROBE_BATCHES = 200
_CERTAIN = 6.0  # The logit of a class that all probed images have, or minus it if none does.


def multi_label_classifier(
    base: keras.Model,
    num_classes: int,
    image_size: Size,
    batches: tf.data.Dataset,
    preprocess: Any,
    progress: Progress,
) -> keras.Model:
    """Copy `base` up to its last feature map, and add pooling and a dense layer of logits.

    The dense layer starts from logistic regression on some batches of scenes. A random one would
    send large gradients into the pretrained weights during the first steps.
    """
    graph = Graph(base)
    last_map = find_slots(graph, feature_layers(base)[-1].name)
    backbone = copy_up_to(graph, last_map, (*image_size, graph.input_shape[2]))
    pooled = keras.layers.GlobalAveragePooling2D(name="head_pool")(backbone.outputs[0])
    dense = keras.layers.Dense(num_classes, dtype="float32", name="head")
    classifier = keras.Model(backbone.inputs[0], dense(pooled), name="classifier")

    prepare = preprocessing_layer(preprocess) or keras.layers.Identity()
    embed = keras.Model(backbone.inputs[0], pooled)
    probed = progress(batches.take(_PROBE_BATCHES), "Fitting the head", unit="batch")
    pairs = [(embed.predict_on_batch(prepare(x["images"])), y) for x, y in probed]
    features, labels = (np.concatenate(part).astype("float64") for part in zip(*pairs, strict=True))
    scale = max(features.std(), 1e-12)
    kernel, bias = np.zeros(dense.kernel.shape), _CERTAIN * (2 * labels.mean(axis=0) - 1)
    for label in np.flatnonzero(np.ptp(labels, axis=0)):
        probe = LogisticRegression(C=0.1, max_iter=500).fit(features / scale, labels[:, label])
        kernel[:, label], bias[label] = probe.coef_[0] / scale, probe.intercept_[0]
    dense.set_weights([kernel, bias])
    return classifier
