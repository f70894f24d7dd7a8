"""The discount and the evidence term, the head's first fit, and the features that are cached."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

import comp_keras as ck
from comp_keras.models.fit_data import LabelledData
from comp_keras.teaching import preparing
from comp_keras.teaching.backgrounds import BackgroundClassifier
from comp_keras.teaching.regression import softmax_regression
from tests.helpers import biased_squares, small_cnn, small_vit, write_images

X, Y, GROUNDS = biased_squares(240)
UNUSUAL, UNUSUAL_Y, _ = biased_squares(200, usual=0, seed=1)
TERMS = {"loss", "accuracy", "discriminative_loss", "unmasked_loss", "evidence_loss"}


class Counter(layers.Layer):
    """Counts the images that pass through it, outside Keras's own state."""

    def __init__(self):
        super().__init__()
        self.seen = tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, 0)

    def call(self, images):
        self.seen.insert(0, self.seen.lookup(tf.constant(0)) + tf.shape(images)[0])
        return images

    def compute_output_shape(self, shape):
        return shape

    def take(self):
        count = int(self.seen.lookup(tf.constant(0)))
        self.seen.insert(0, 0)
        return count


def classifier(*front, frozen=True, units=2, activation="softmax", top=()):
    base = small_cnn()
    base.trainable = not frozen
    head = [layers.GlobalAveragePooling2D(), *top, layers.Dense(units, activation)]
    return keras.Sequential([keras.Input((32, 32, 3)), *front, base, *head])


def unusual_accuracy(taught):
    probabilities = taught.serve(UNUSUAL["images"])["probabilities"]
    return np.mean(np.argmax(probabilities, axis=1) == UNUSUAL_Y)


def plain_unusual_accuracy(model):
    embed = keras.Model(model.inputs[0], model.layers[-2].output)
    train, test = (np.asarray(embed(x["images"].astype("float32"))) for x in (X, UNUSUAL))
    spread = np.sqrt(train.var(axis=0).mean())
    probe = LogisticRegression(C=1 / (2 * 0.03 * len(Y))).fit(train / spread, Y)
    return probe.score(test / spread, UNUSUAL_Y)


@pytest.mark.parametrize(
    ("x", "options", "logged"),
    [
        (X["images"], {}, TERMS),
        (X, {}, TERMS | {"masked_loss"}),
        (X["images"], {"units": 1, "activation": "sigmoid"}, TERMS),
        (X["images"], {"activation": None, "top": [layers.Dropout(0.1)]}, TERMS),
    ],
)
def test_a_frozen_classifier_is_freed_from_its_backgrounds(x, options, logged):
    model = classifier(**options)
    taught = ck.teach_compositionality(model, seed=0)
    assert set(taught.fit(x, Y, verbose=0).history) == logged
    assert unusual_accuracy(taught) > plain_unusual_accuracy(model) + 0.15


@pytest.mark.parametrize("has_masks", [False, True])
def test_both_terms_follow_their_equations_with_the_cache_and_without(has_masks):
    """The map has one layer of 1 x 1 kernels, so it is both the early and the last one."""
    rng = np.random.default_rng(0)
    conv, dense = layers.Conv2D(5, 1, activation="tanh", trainable=False), layers.Dense(2)
    stack = [layers.Rescaling(1 / 128, -1), conv, layers.GlobalAveragePooling2D(), dense]
    model = keras.Sequential([keras.Input((32, 32, 3)), *stack])
    dense.set_weights([kernel := rng.normal(0, 3, (5, 2)), np.zeros(2)])
    taught = ck.teach_compositionality(model, gamma=0, swap_share=0)
    taught.compile(keras.optimizers.SGD(0.0))
    taught.has_trained = True

    maps = np.tanh((X["images"] / 128 - 1) @ conv.get_weights()[0][0, 0])
    ring = np.pad(np.zeros((30, 30), bool), 1, constant_values=True)
    grounds = maps[:, X["masks"][0] == 0 if has_masks else ring].mean(axis=1)
    fitted = BackgroundClassifier.fit(grounds, np.eye(2)[Y])
    says = log_softmax(grounds @ fitted.model.kernel + fitted.model.bias, axis=1)
    logits = maps.mean(axis=(1, 2)) @ kernel
    discounted = log_softmax(logits + np.maximum(says, np.log(0.025)), axis=1)
    alone = grounds @ kernel
    expected = {
        "discriminative_loss": -discounted[np.arange(len(Y)), Y].mean(),
        "evidence_loss": fitted.evidence_weight * (alone.T - alone.mean(axis=1)).var(axis=1).mean(),
        "accuracy": np.mean(logits.argmax(axis=1) == Y),  # The metrics see no discount.
    }
    expected["unmasked_loss"] = expected["discriminative_loss"]
    expected["loss"] = expected["discriminative_loss"] + expected["evidence_loss"]
    x = X if has_masks else X["images"]
    for data, options in (
        ((x, Y), {"batch_size": len(Y), "shuffle": False}),
        ([tf.data.Dataset.from_tensors((x, Y))], {}),
    ):
        logs = taught.fit(*data, verbose=0, **options).history
        assert {key: x[0] for key, x in logs.items()} == pytest.approx(expected, rel=2e-3)


def test_the_regression_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    labels, weights = rng.integers(3, size=90), rng.uniform(0.2, 2, 90)
    features = 5 + 3 * (rng.normal(size=(90, 4)) + np.eye(4)[labels])
    kernel, bias = softmax_regression(features, np.eye(3)[labels], weights, 0.02)
    scaled = features / np.sqrt(features.var(axis=0).mean())
    oracle = LogisticRegression(C=1 / (2 * 0.02 * weights.sum()), tol=1e-8)
    expected = oracle.fit(scaled, labels, weights).predict_log_proba(scaled)
    assert_allclose(log_softmax(features @ kernel + bias, axis=1), expected, atol=0.01)


def test_backgrounds_that_say_nothing_are_left_alone():
    x, y, _ = biased_squares(240, usual=0.5)
    taught = ck.teach_compositionality(classifier())
    assert "evidence_loss" not in taught.fit(x["images"], y, verbose=0).history
    assert taught.discount is None


def test_fixed_features_are_computed_once(tmp_path):
    counter = Counter()
    taught = ck.teach_compositionality(classifier(counter), preprocess="raw")
    folder = ck.data.ImageFolder(write_images(tmp_path, X["images"][:60], Y[:60]))
    for data, passes in (((X, Y), 2 * len(Y)), ([folder], 60)):
        counter.take()
        history = taught.fit(*data, epochs=4, validation_split=0.2, verbose=0).history
        assert passes <= counter.take() <= passes + 16  # A few blank images probe the layers.
        assert len(history["val_accuracy"]) == 4


@pytest.mark.parametrize(
    "make",
    [lambda: classifier(layers.RandomFlip()), lambda: classifier(frozen=False)],
)
def test_features_that_vary_are_not_cached(make):
    taught = ck.teach_compositionality(make())
    given = [LabelledData(X, Y), None]
    assert preparing._cacheable(taught, (32, 32), given) is None


def test_only_the_first_fit_sets_the_head_and_it_honours_class_weights(tmp_path):
    def share_of_first_class(class_weight):
        taught = ck.teach_compositionality(classifier(), seed=0)
        taught.compile(keras.optimizers.SGD(0.0))
        taught.fit(X["images"], Y, class_weight=class_weight, verbose=0)
        return taught, np.mean(taught(X["images"])[:, 0])

    taught, even = share_of_first_class(None)
    assert share_of_first_class({0: 10, 1: 1})[1] > even + 0.1
    taught.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    loaded.fit(X["images"], 1 - Y, verbose=0)
    assert_array_equal(loaded.get_weights()[-2], taught.get_weights()[-2])


@pytest.mark.parametrize(
    ("rows", "options"),
    [((Y == 0) | (np.arange(240) < 30), {}), (Y >= 0, {"discount_background": False})],
)
def test_a_small_class_or_the_papers_method_leaves_the_head_alone(rows, options):
    model = classifier()
    before = model.get_weights()
    taught = ck.teach_compositionality(model, **options)
    taught.compile(keras.optimizers.SGD(0.0))
    taught.fit({key: x[rows] for key, x in X.items()}, Y[rows], verbose=0)
    assert_array_equal(model.get_weights()[-2], before[-2])


def test_a_trainable_network_gets_every_term_from_a_generator_too():
    taught = ck.teach_compositionality(classifier(frozen=False), seed=0)
    batches = (({k: x[n : n + 40] for k, x in X.items()}, Y[n : n + 40]) for n in range(0, 240, 40))
    history = taught.fit(batches, steps_per_epoch=6, verbose=0).history
    assert set(history) == TERMS | {"masked_loss", "compositional_loss"}
    assert int(taught.optimizer.iterations) == 6


def test_a_transformer_gets_the_additions(tmp_path):
    x, y, _ = biased_squares(150, classes=3)
    taught = ck.teach_compositionality(small_vit())
    assert set(taught.fit(x, y, verbose=0).history) == TERMS
    taught.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert_allclose(loaded(x["images"][:4]), taught(x["images"][:4]), atol=1e-6)
    with pytest.raises(ValueError, match="no feature maps"):
        ck.teach_compositionality(small_vit(), layers="block")


@pytest.mark.parametrize("options", [{"discount_background": False}, {"multi_label": True}])
def test_without_the_additions_masks_are_needed(options):
    taught = ck.teach_compositionality(classifier(activation=None), **options)
    with pytest.raises(ValueError, match="plain images"):
        taught.fit(X["images"], np.eye(2)[Y], verbose=0)
