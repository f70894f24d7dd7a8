"""Kernels that follow the classes, and weights files from before they did."""

import h5py
import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import comp_keras as ck
from comp_keras.compnet.examples import Example, FeatureDataset
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.initialize import Initializer
from comp_keras.compnet.packing import round_to_codes
from comp_keras.compnet.recipe import make_recipe, starting_settings
from comp_keras.core.progress import Progress
from comp_keras.layers import CompositionalHead

BASE = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(6, 4, 4)])
IMAGES = np.random.default_rng(0).normal(size=(5, 8, 8, 3)).astype("float32")


@pytest.mark.parametrize(
    ("classes", "settings", "sizes"),
    [
        (64, {}, (4, 384)),
        (81, {}, (1, 452)),
        (81, {"recipe": "quick"}, (1, 452)),
        (300, {}, (1, 1152)),
        (81, {"num_kernels": 16}, (4, 144)),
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
    initializer.initialize(examples, starting_settings(recipe))
    own = np.sum(head.vmf.kernels.numpy().argmax(axis=1) == 5)
    assert own == expected if by_class else own <= expected


def earlier_file(path, rounded=False, **settings):
    """Save random weights with the sizes and groups of format 4, and return their answers."""
    model, rng = ck.compositional_net(BASE, 70, **settings), np.random.default_rng(0)
    for weight in [*model.heads[0].weights, *model.linear_term.weights]:
        weight.assign(rng.uniform(0.1, 0.9, weight.shape))
    kernels = model.heads[0].vmf.kernels
    kernels.assign(rng.normal(size=kernels.shape))
    model.heads[0].set_occlusion_prior(0.01)
    if rounded:
        round_to_codes(alpha := model.heads[0].mixture.mixtures.numpy(), 8)
        alpha[:, :, :, 2:] = 0
        model.heads[0].mixture.mixtures.assign(alpha)
    model._adapted.assign(1)
    model.save_weights(path)
    with h5py.File(path, "r+") as file:
        del file["layers/pooled_term"]
    return model(IMAGES)


@pytest.mark.parametrize(("recipe", "rounded"), [("auto", False), ("auto", True), ("quick", False)])
def test_earlier_weights_load_into_a_default_model_with_other_sizes(recipe, rounded, tmp_path):
    expected = earlier_file(
        path := tmp_path / "m.weights.h5", rounded, recipe=recipe, num_kernels=256
    )
    model = ck.compositional_net(BASE, 70, recipe=recipe)
    if rounded:  # The model has traced graphs and an optimizer's state for its own sizes.
        model._adapted.assign(1)
        model.fit(IMAGES, np.arange(5), verbose=0)
        model.predict(IMAGES, verbose=0)
    model.load_weights(path)
    assert_allclose(model.predict(IMAGES, verbose=0), expected, atol=1e-6)
    model.fit(IMAGES, np.arange(5), verbose=0)
    assert not np.array_equal(model(IMAGES), expected)
    model.save(tmp_path / "m.keras")
    assert_allclose(keras.saving.load_model(tmp_path / "m.keras")(IMAGES), model(IMAGES), atol=1e-6)


def test_weights_of_any_other_size_are_refused(tmp_path):
    earlier_file(tmp_path / "m.weights.h5", num_kernels=100)
    model = ck.compositional_net(BASE, 70)
    with pytest.raises(ValueError, match="could not be loaded"):
        model.load_weights(tmp_path / "m.weights.h5")
    assert model.recipe.num_kernels == 280
