"""Ld, Lc and their gradients against the paper's equations in float64 NumPy."""

import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose
from scipy.special import expit, log_softmax

import comp_keras as ck
from comp_keras.teaching.objects import choose_objects
from tests.helpers import two_object_scenes

GAMMA, LAMBDAS = 0.3, (0.7, 2.0)
X, Y = two_object_scenes(3, side=8)
X["object_labels"][2, 1] = -1  # A crowd: another object, but never the drawn one.


def network(activation=None):
    return keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            layers.Conv2D(3, 1, activation="tanh", bias_initializer="random_normal", name="conv"),
            layers.AveragePooling2D(2, name="pool"),
            layers.Flatten(),
            layers.Dense(3, activation),
        ]
    )


def halve(maps):
    return maps.reshape(4, 2, 4, 2, -1).mean(axis=(1, 3))


def shrunk(mask, shrink):
    return np.ceil(halve(mask)) if shrink == "any" else halve(mask)


def forward(weights, pixels, mask=None, shrink="any"):
    kernel, bias, dense, offset = weights
    first = np.tanh((pixels / 127.5 - 1) @ kernel[0, 0] + bias)
    first = first if mask is None else first * mask
    second = halve(first) if mask is None else halve(first) * shrunk(mask, shrink)
    return first, second, second.ravel() @ dense + offset


def oracle(weights, variant, multi_label=False, image_weights=(1, 1, 1), shrink="any"):
    def entropy(logits, truth):
        if multi_label:
            return -np.mean(np.log(np.where(truth, expit(logits), expit(-logits))))
        return -log_softmax(logits) @ truth / truth.sum()

    terms = np.zeros(3)
    for image, numbers, labels, truth, weight in zip(*X.values(), Y, image_weights, strict=True):
        image = image.astype("float64")
        *scene, logits = forward(weights, image)
        terms[0] += weight * entropy(logits, truth)
        for column in (drawable := np.flatnonzero(labels >= 0)):
            mask = (numbers == column + 1)[..., None].astype(float)
            reapplied = None if variant == "no_mask" else mask
            *alone, logits = forward(weights, image * mask, reapplied, shrink)
            others = (numbers > 0)[..., None] - mask
            keeps = [1 - others, 1 - shrunk(others, shrink)]
            if variant == "object_only":
                keeps = [mask, shrunk(mask, shrink)]
            elif shrink == "any":  # A cell that it shares with another object stays its own.
                keeps[1][shrunk(mask, shrink) > 0] = 1
            errors = [
                np.mean((a - s * k) ** 2) for a, s, k in zip(alone, scene, keeps, strict=True)
            ]
            own = entropy(logits, np.eye(3)[labels[column]]), np.dot(LAMBDAS, errors)
            terms[1:] += weight * np.array(own) / len(drawable)
    unmasked, masked, compositional = terms / len(Y)
    discriminative = GAMMA * masked + (1 - GAMMA) * unmasked
    return {
        "loss": discriminative + compositional,
        "discriminative_loss": discriminative,
        "compositional_loss": compositional,
        "masked_loss": masked,
        "unmasked_loss": unmasked,
    }


def teach(base, **arguments):
    settings = {"gamma": GAMMA, "compositional_weight": LAMBDAS, "objects": "all", **arguments}
    return ck.teach_compositionality(base, preprocess="mobilenet", swap_share=0, **settings)


@pytest.mark.parametrize("variant", ["full", "object_only", "no_mask"])
@pytest.mark.parametrize("shrink", ["any", "area"])
def test_losses_and_gradients(variant, shrink):
    base = network()
    before = [w.astype("float64") for w in base.get_weights()]
    taught = teach(base, variant=variant, mask_shrink=shrink)
    taught.compile(keras.optimizers.SGD(1.0))
    logs = taught.train_on_batch(X, Y, return_dict=True)
    del logs["accuracy"]
    assert logs == pytest.approx(oracle(before, variant, shrink=shrink), rel=1e-4)
    for old, new in zip(before, base.get_weights(), strict=True):
        slopes = np.zeros_like(old)
        for index in np.ndindex(old.shape):
            for step in (1e-5, -1e-5):
                old[index] += step
                slopes[index] += oracle(before, variant, shrink=shrink)["loss"] / (2 * step)
                old[index] -= step
        assert_allclose(old - new, slopes, atol=2e-5)


@pytest.mark.parametrize(
    ("activation", "multi_label"), [("softmax", False), ("sigmoid", True), (None, True)]
)
def test_each_kind_of_head_with_sample_weights(activation, multi_label):
    base, weights = network(activation), np.array([0.5, 0, 2])
    taught = teach(base, multi_label=multi_label)
    logs = taught.evaluate(X, Y, sample_weight=weights, return_dict=True, verbose=0)
    del logs["accuracy"]
    assert logs == pytest.approx(oracle(base.get_weights(), "full", multi_label, weights), rel=1e-4)


def test_random_objects_average_to_all_objects():
    base = network()
    taught = teach(base, objects="random", seed=0)
    taught.compile(keras.optimizers.SGD(0.0))
    many = {key: np.repeat(value, 400, axis=0) for key, value in X.items()}
    losses = taught.fit(
        many, np.repeat(Y, 400, axis=0), batch_size=1200, epochs=3, verbose=0
    ).history
    assert len(set(losses["masked_loss"])) == 3
    expected = oracle(base.get_weights(), "full")
    for key in ("masked_loss", "compositional_loss"):
        assert np.mean(losses[key]) == pytest.approx(expected[key], rel=0.03)


@pytest.mark.parametrize("variant", ["full", "object_only", "no_mask"])
def test_masks_never_reach_the_unmasked_pass(variant):
    base = network()
    taught = teach(base, variant=variant, gamma=0, compositional_weight=0)
    twin = keras.models.clone_model(base)
    twin.set_weights(base.get_weights())
    twin.compile("sgd", taught.loss)
    taught.compile("sgd")
    logs = taught.train_on_batch(X, Y, return_dict=True)
    assert logs["unmasked_loss"] == pytest.approx(twin.train_on_batch(X["images"] / 127.5 - 1, Y))
    for ours, plain in zip(base.get_weights(), twin.get_weights(), strict=True):
        assert_allclose(ours, plain, atol=1e-6)


def test_the_default_lambda_ignores_the_scale_of_large_activations():
    def compositional_loss(scale, multi_label=False):
        start = keras.initializers.Constant(scale / 3)
        base = keras.Sequential(
            [
                keras.Input((8, 8, 3)),
                layers.Conv2D(3, 1, kernel_initializer=start, name="a"),
                layers.MaxPool2D(name="b"),
            ]
        )
        taught = ck.teach_compositionality(
            base, layers=["a", "b"], num_classes=3, multi_label=multi_label, mask_shrink="area"
        )
        return taught.evaluate(X, Y, return_dict=True, verbose=0)["compositional_loss"]

    assert compositional_loss(1.0) == pytest.approx(compositional_loss(50.0), rel=1e-4)
    assert compositional_loss(1e-3) == pytest.approx(100 * compositional_loss(1e-4), rel=1e-4)
    assert compositional_loss(1.0, multi_label=True) == pytest.approx(compositional_loss(1.0) / 3)


@pytest.mark.parametrize("scale", [0.05, 1])
def test_the_default_lambda_is_ten_but_keeps_lc_under_half_of_ld(scale):
    base = network()
    base.set_weights([scale * weight for weight in base.get_weights()])
    auto, ten = (
        teach(base, compositional_weight=weight).evaluate(X, Y, return_dict=True, verbose=0)
        for weight in ("auto", 10)
    )
    limits = [ten["compositional_loss"], ten["discriminative_loss"] / 2]
    assert auto["compositional_loss"] == pytest.approx(min(limits), rel=1e-4)
    assert np.argmin(limits) == (scale == 1)


@pytest.mark.parametrize(
    ("rows", "classes", "expected"),
    [
        ([[0, 1, 0], [0, 0, 0], [1, 0, 1], [0.1, 0.1, 0.8]], 3, [1, -1, -1, 2]),
        ([[1], [0]], 1, [0, -1]),  # One class of a multi-label model: present, and absent.
        ([[1], [0]], 2, [1, 0]),  # One output that tells two classes apart.
    ],
)
def test_an_object_without_its_own_label_gets_a_class_only_if_its_image_names_one(
    rows, classes, expected
):
    x = {"images": np.zeros((len(rows), 4, 4, 3)), "masks": np.ones((len(rows), 4, 4), "int32")}
    objects = choose_objects(x, np.float32(rows), classes, "all", None)
    assert np.where(objects.weights, objects.labels, -1).ravel().tolist() == expected
