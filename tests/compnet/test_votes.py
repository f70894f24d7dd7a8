"""The votes of the visible positions, and the layer that they read."""

import keras
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import comp_keras as ck
from comp_keras.backbones.features import find_slots, voting_map
from comp_keras.backbones.graph import Graph
from comp_keras.compnet.auto.votes import Votes, fit_prototypes
from comp_keras.compnet.examples import Example
from comp_keras.compnet.feature_store import FeatureStore
from tests.helpers import small_cnn, small_net, small_vit, stripes, tiny_cnn


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def fitted(maps, labels, frame=None):
    store = FeatureStore(lambda x: [unit(x)], 1)
    examples = [Example(row, labels[row], False) for row in store.extend(maps)]
    layer = Votes(labels.max() + 1, maps.shape[1:3], maps.shape[3])
    frame = np.ones((1, 1, 1)) if frame is None else frame
    fit_prototypes(layer, store, examples, frame, np.random.default_rng(0))
    return layer


def textures(labels, rng, side=6):
    """Each class mixes its own two opposite features, so that no mean tells the classes apart."""
    signs = rng.choice([-1, 1], (len(labels), side, side, 1))
    noise = 0.1 * rng.normal(size=(len(labels), side, side, 8))
    return (1 + signs * np.eye(8)[labels, None, None] + noise).astype("float32")


@pytest.mark.parametrize("seed", range(3))
def test_the_shares_follow_a_plain_loop(seed):
    rng, layer = np.random.default_rng(seed), Votes(3, (2, 3), 5)
    center, projection, prototypes, _ = weights = [rng.normal(size=w.shape) for w in layer.weights]
    prototypes /= np.linalg.norm(prototypes, axis=0)
    layer.set_weights(weights)
    maps, visible = rng.normal(size=(2, 2, 3, 5)), rng.random((2, 2, 3))
    expected = np.zeros((2, 3))
    for image, row, column in np.ndindex(2, 2, 3):
        cosines = unit((unit(maps[image, row, column]) - center) @ projection) @ prototypes
        vote = scipy.special.softmax([20 * own.max() for own in np.split(cosines, 3)])
        expected[image] += vote * visible[image, row, column] / visible[image].sum()
    assert_allclose(layer(maps, visible), expected, atol=1e-5)


@pytest.mark.parametrize("side", [6, 18])
def test_a_visible_third_outvotes_another_class_in_front(side):
    rng, labels = np.random.default_rng(0), np.arange(48) % 4
    grow = np.ones((1, side // 6, side // 6, 1), "float32")
    layer = fitted(np.kron(textures(labels, rng), grow), labels)
    maps, visible = textures(labels, rng), np.full((48, 6, 6), 0.05, "float32")
    maps[:, 2:], visible[:, :2] = textures((labels + 1) % 4, rng)[:, 2:], 1
    maps = np.kron(maps, grow)
    assert layer.cells(maps).shape[1] <= 16
    assert np.array_equal(np.argmax(layer(maps, visible), axis=1), labels)
    assert np.array_equal(np.argmax(layer(maps, 1 + 0 * visible), axis=1), (labels + 1) % 4)


def test_no_prototype_is_taken_from_outside_the_frame():
    rng, labels = np.random.default_rng(0), np.arange(8) % 4
    maps, frame = textures(labels, rng), np.pad(np.ones((1, 4, 4)), [(0, 0), (1, 1), (1, 1)])
    other = np.where(frame[..., None], maps, textures(3 - labels, rng))
    first, second = (fitted(x, labels, frame).prototypes.numpy() for x in (maps, other))
    assert first.any() and np.array_equal(first, second)


def test_features_that_never_vary_give_even_shares():
    maps = np.ones((4, 3, 3, 8), "float32")
    assert_allclose(fitted(maps, np.arange(4) % 2)(maps, maps[..., 0]), 0.5, rtol=1e-5)


@pytest.mark.parametrize("classes", [2, 80, 1000, 10_000])
def test_the_layer_is_small_however_many_classes_there_are(classes):
    assert 4 * Votes(classes, (32, 32), 1024).count_params() < 4e6


def test_the_votes_read_the_stage_at_stride_8():
    graph = Graph(keras.applications.VGG16(False, None, input_shape=(64, 64, 3)))
    for heads, expected in (
        (["block4_pool", "block5_pool"], "block3_pool"),
        (["block5_pool"], "block3_pool"),
        (["block3_pool"], "block2_pool"),
    ):
        assert [voting_map(graph, find_slots(graph, heads))] == find_slots(graph, expected)


def test_a_model_has_votes_only_where_they_can_help():
    assert small_net("quick").votes is not None
    without = [
        small_net("paper"),
        small_net("quick", votes=False),
        small_net("quick", linear_term=False),
        small_net("quick", small_vit()),
        small_net("quick", tiny_cnn()),
        ck.compositional_net(small_cnn(), 1),
    ]
    for model in without:
        assert model.sublayers.votes is None and len(model.backbone.outputs) == len(model.heads)


def test_weights_without_votes_switch_them_off(adapted, tmp_path):
    images, plain = stripes(2, seed=1)[0], small_net("auto", votes=False)
    images[:, :16] = 255
    for layer in plain.sublayers.layers:
        twin = next(own for own in adapted.sublayers.layers if own.name == layer.name)
        layer.set_weights(twin.get_weights())
    plain._adapted.assign(1)
    plain.save_weights(path := tmp_path / "plain.weights.h5")
    model = small_net("auto")
    model.load_weights(path)
    assert_allclose(model(images), plain(images), atol=1e-6)
    assert not np.allclose(model(images), adapted(images), atol=1e-4)
