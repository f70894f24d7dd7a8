"""Kernels that follow the classes."""

import keras
import numpy as np
import pytest

import comp_keras as ck
from comp_keras.compnet.examples import Example, FeatureDataset
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.initialize import Initializer
from comp_keras.compnet.recipe import make_recipe
from comp_keras.core.progress import Progress
from comp_keras.layers import CompositionalHead

BASE = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(6, 4, 4)])


@pytest.mark.parametrize(
    ("classes", "settings", "sizes"),
    [
        (64, {}, (1, 384)),
        (81, {}, (1, 452)),
        (81, {"recipe": "quick"}, (1, 452)),
        (300, {}, (1, 1152)),
        (81, {"num_kernels": 16}, (1, 144)),
        (81, {"num_mixtures": 2}, (2, 384)),
        (200, {"recipe": "paper"}, (4, 512)),
    ],
)
def test_the_default_kernels_follow_the_classes(classes, settings, sizes):
    (head,) = ck.compositional_net(BASE, classes, **settings).heads
    assert tuple(head.mixture.mixtures.shape[3:]) == sizes


@pytest.mark.parametrize(("by_class", "expected"), [(True, 2), (False, 1)])
def test_a_small_class_gets_its_share_of_the_kernels(by_class, expected):
    """The second class shows one part, and the first is spread over five."""
    parts, labels = np.eye(7, dtype="float32"), [0] * 50 + [1] * 2
    store = FeatureStore(lambda x: [x[:, None, None]], 1)
    rows = store.extend(parts[[*np.arange(50) % 5, 5, 5, 6]])
    examples = [Example(row, label, False) for row, label in zip(rows, labels, strict=False)]
    settings = {"num_kernels": 4, "background_kernels": 0, "white_and_noise": False}
    recipe = make_recipe("quick", kernels_by_class=by_class, **settings)
    head = CompositionalHead(2, **recipe.head_arguments())
    head.build((None, 1, 1, 7))
    dataset, rng = FeatureDataset(store, examples, rows[-1:], []), np.random.default_rng(0)
    initializer = Initializer(head, dataset, 0, recipe, rng, Progress())
    initializer.initialize(examples)
    own = np.sum(head.vmf.kernels.numpy().argmax(axis=1) == 5)
    assert own == expected if by_class else own <= expected
