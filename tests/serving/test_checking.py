"""The check before an export is written refuses each wrong output, and no right one."""

import keras
import numpy as np
import pytest
from keras import layers

from comp_keras.models.image_runner import ImageRunner
from comp_keras.serving import checking
from tests.helpers import small_cnn, small_net, stripes

IMAGES = checking.sample_images((32, 32))


def check(served, model):
    checking.check_images(served, ImageRunner(model, preprocess="raw"), IMAGES, "the export")


def explained(model, class_id=None):
    outputs = model.explain(IMAGES, class_id)
    return {key: x for key, x in outputs.items() if key != "mixture" and not np.isnan(x).any()}


@pytest.mark.slow
def test_each_wrong_output_is_named(model):
    right = explained(model)
    check(right, model)
    for key, wrong in (
        ("occlusion", right["occlusion"] + 0.5),
        ("occlusion", right["occlusion"][:, ::-1]),
        ("occlusion", right["occlusion"][:, 1:]),
        ("hidden_share", right["hidden_share"] - 0.05),
        ("familiarity", right["familiarity"] * [1, 1, 1, np.nan]),
        ("probabilities", right["probabilities"] + [[0], [0.1], [0], [0.1]]),
        ("class_name", np.array([b"other"] * 4)),
    ):
        with pytest.raises(ValueError, match=f"Nothing was exported.*`{key}`.*another format"):
            check(right | {key: wrong}, model)
    with pytest.raises(ValueError, match="`class_id`"):
        check(explained(model, (right["class_id"] + 1) % 3), model)


@pytest.mark.slow
def test_a_tie_may_go_to_another_class_and_mixture():
    model = small_net(num_mixtures=2, layers="pool2")
    model.adapt(*stripes(6), verbose=0)
    # The occluder then wins everywhere, so that all classes and mixtures have the same score.
    model.heads[0].set_occlusion_prior(1 - 1e-7)
    occluders = model.heads[0].competition.weights[0]
    occluders.assign(np.ones(occluders.shape) / occluders.shape[-1])
    own, mixtures = explained(model), model.heads[0].mixture.mixtures
    alpha = mixtures.numpy()
    mixtures.assign(alpha[..., ::-1, :])
    served = explained(model, 2)
    mixtures.assign(alpha)
    assert (own["class_id"] != 2).all()
    assert np.abs(served["occlusion"] - explained(model, 2)["occlusion"]).mean() > 0.2
    check(served, model)


def test_a_model_that_is_random_is_named_as_the_cause():
    # Keras 3.15 overrides a `training=True` in the graph, so the layer itself must pass it.
    class AlwaysNoisy(layers.GaussianNoise):
        def call(self, inputs):
            return super().call(inputs, training=True)

    x = (base := small_cnn(top=[layers.Flatten(), layers.Dense(3)])).outputs[0]
    model = keras.Model(base.inputs[0], layers.Softmax()(AlwaysNoisy(1)(x)))
    served = {"probabilities": np.asarray(model(IMAGES)), "class_id": np.zeros(4, int)}
    with pytest.raises(ValueError, match=r"itself is random.*`training=True`"):
        check(served, model)
