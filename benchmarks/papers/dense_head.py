"""The baseline of the CompositionalNets paper: VGG16 with a dense head, trained on frozen pool5."""

from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf
from sklearn.linear_model import LogisticRegression

from benchmarks.linear_probe import PENALTIES, LinearProbe, Pooled, best_choice
from comp_keras.backbones.hub import WEIGHTS_FILE, download
from comp_keras.backbones.vgg import VGG16, load_vgg16
from comp_keras.core.aliases import Array

Head = Callable[[list[Array]], Array]  # Maps the result of `flatten` to class probabilities.
RAW, UNIT = 0, 1  # The two columns of that result.
_RATES, _MOST_EPOCHS, _BATCH_SIZE = (0.003, 0.01), 3, 128  # For SGD with momentum.


def flatten(features: list[Array]) -> list[Array]:
    """Return pool5 as (B, 25088) rows: as it is, and with each position scaled to length 1."""
    maps = features[1]
    units = maps / np.maximum(np.linalg.norm(maps, axis=-1, keepdims=True), 1e-12)
    return [x.reshape(len(maps), -1) for x in (maps, units)]


def tuned_regression(data: Pooled, validation: Pooled, column: int) -> tuple[Head, float]:
    """Return a logistic regression on all the data, and the validation accuracy of its trial."""
    trial = data.where(~data.held_out)
    choice, accuracy = best_choice(
        lambda choice: _accuracy(LinearProbe(trial, *choice), validation),
        [(column,)],
        (10, 3, 1, *PENALTIES[:4]),
    )
    print(f"Regression on column {column}: penalty {choice[1]}, accuracy {accuracy}", flush=True)
    return LinearProbe(data, *choice), accuracy


def tuned_dense_head(data: Pooled, validation: Pooled) -> Head:
    """Return the better on validation of a regression and of VGG16's own layers, trained on."""
    regression, to_beat = tuned_regression(data, validation, RAW)
    found = {
        (rate, epochs): _accuracy(head, validation)
        for rate in _RATES
        for epochs, head in enumerate(_own_layers(data.where(~data.held_out), rate))
    }
    print(f"Fully connected layers, by rate and epochs: {found}", flush=True)
    rate, epochs = max(found, key=found.__getitem__)
    if found[rate, epochs] <= to_beat:
        return regression
    return next(head for done, head in enumerate(_own_layers(data, rate)) if done == epochs)


def _own_layers(data: Pooled, rate: float) -> Iterator[Head]:
    """Fit a new last layer behind fc1 and fc2. Yield the head, and again after each epoch."""
    keras.utils.set_random_seed(0)
    vgg = load_vgg16(download(VGG16, WEIGHTS_FILE), (224, 224), include_top=True)
    first, second = vgg.get_layer("fc1"), vgg.get_layer("fc2")
    rows, last = data.means[RAW], keras.layers.Dense(data.labels.max() + 1)
    hidden = second(first(rows)).numpy()
    start = LogisticRegression(C=0.01, max_iter=300).fit(hidden, data.labels)
    dropouts = keras.layers.Dropout(0.5), keras.layers.Dropout(0.5)
    stack = [keras.Input(rows.shape[1:]), first, dropouts[0], second, dropouts[1], last]
    model = keras.Sequential(stack)
    last.set_weights([start.coef_.T, start.intercept_])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(rate, momentum=0.9), loss)

    def head(columns: list[Array]) -> Array:
        return tf.nn.softmax(model(columns[RAW])).numpy()

    yield head
    for _ in range(_MOST_EPOCHS):
        model.fit(rows, data.labels, _BATCH_SIZE, verbose=0)
        yield head


def _accuracy(head: Head, data: Pooled) -> float:
    return round(float(np.mean(head(data.means).argmax(axis=1) == data.labels)), 4)
