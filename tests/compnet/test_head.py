import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import comp_keras as ck
from comp_keras.compnet import losses
from comp_keras.layers import (
    CompositionalHead,
    MixtureLikelihood,
    OcclusionCompetition,
    VMFActivation,
)
from tests.helpers import small_cnn

CASES = ["same", "smaller", "larger", "mixed"]
MODES = ["per_position", "per_image"]


def reference_head(reference, **settings):
    arrays = (reference[key] for key in ("kernels", "mixtures", "occluders"))
    return CompositionalHead.from_arrays(*arrays, **settings)


def plain_scores(features, kernels, mixtures, occluders, kappa, prior):
    """The equations in float64, with nothing factored out."""
    unit = lambda v: v / np.maximum(np.linalg.norm(v, axis=-1, keepdims=True), 1e-300)  # noqa: E731
    cosines = unit(features) @ unit(kernels).T
    likelihood = np.exp(kappa * cosines) * (cosines > 0)
    alpha, beta = (
        w / w.sum(-1, keepdims=True) for w in (mixtures.clip(0, 1), occluders.clip(0, 1))
    )
    objects = np.log((1 - prior) * (alpha * likelihood[:, None, None]).sum(-1) + 1e-10)
    occluder = np.log(prior * likelihood @ beta.T + 1e-10).max(-1)
    return np.maximum(objects, occluder[:, None, None]).mean((3, 4)).max(2)


@pytest.mark.parametrize("case", CASES)
def test_vmf_activations_and_map_match_the_authors_code(reference, case):
    head = reference_head(reference, occluder_choice="per_position")
    features, labels = reference[f"{case}/features"], reference[f"{case}/labels"]
    assert_allclose(np.exp(head.vmf(features)), reference[f"{case}/vmf"], rtol=1e-4)
    occlusion = head(features, class_id=labels)["occlusion"]
    assert_allclose(occlusion, reference[f"{case}/per_position/occlusion"], atol=1e-4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CASES)
def test_scores_losses_and_gradients_match_the_authors_code(reference, case, mode):
    head = reference_head(reference, occluder_choice=mode)
    features, labels = reference[f"{case}/features"], reference[f"{case}/labels"]
    with tf.GradientTape() as tape:
        head_scores = head.score(features)
        vmf = tf.reduce_mean(losses.vmf_loss(head_scores))
        mixture = tf.reduce_mean(losses.mixture_loss(head, head_scores, labels, "score"))
        total = 3 * vmf + 3 * mixture
    gradients = tape.gradient(total, [head.vmf.kernels, head.mixture.mixtures])
    gradients[1] = np.transpose(gradients[1], (2, 3, 0, 1, 4))
    found = {**head(features), "mixture_loss": mixture}
    found |= dict(zip(("grad_kernels", "grad_mixtures"), gradients, strict=True))
    assert_allclose(vmf, reference[f"{case}/vmf_loss"], atol=1e-4)
    for key in ("scores", "probabilities", "mixture_loss", "grad_kernels", "grad_mixtures"):
        assert_allclose(found[key], reference[f"{case}/{mode}/{key}"], atol=1e-4, err_msg=key)


def test_free_sizes_in_a_graph_match_too(reference):
    head = reference_head(reference)
    traced = tf.function(head, input_signature=[tf.TensorSpec((None, None, None, 16))])
    for case in CASES:
        scores = traced(reference[f"{case}/features"].astype("float32"))["scores"]
        assert_allclose(scores, reference[f"{case}/per_image/scores"], atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_random_heads_match_the_plain_equations(seed):
    rng = np.random.default_rng(seed)
    kappa, prior = rng.choice([5, 30, 100]), rng.uniform(0.1, 0.9)
    shape = (40 if seed % 2 else 3, 2, 3, 4, 9)  # Many classes take another path.
    arrays = rng.normal(size=(9, 4)), rng.uniform(0.01, 1.2, shape), rng.random((2, 9))
    features = rng.normal(size=(2, 3, 4, 4))
    features[0, 1, 1] = 0
    head = CompositionalHead.from_arrays(
        *arrays, recipe="paper", concentration=kappa, occlusion_prior=prior
    )
    expected = plain_scores(features, *arrays, kappa, prior)
    assert_allclose(head(features)["scores"], expected, atol=1e-4)
    assert_allclose(head(1000 * features)["scores"], expected, atol=1e-4)


def test_per_image_map_uses_the_winning_occluder_model(reference):
    features = reference["same/features"]
    outputs = reference_head(reference)(features)
    kernels, mixtures = reference["kernels"], reference["mixtures"]
    alone = [
        CompositionalHead.from_arrays(kernels, mixtures, row[None])(features)
        for row in reference["occluders"]
    ]
    winners = np.argmax([np.max(other["scores"], axis=1) for other in alone], axis=0)
    for image, winner in enumerate(winners):
        assert_allclose(outputs["occlusion"][image], alone[winner]["occlusion"][image], atol=1e-4)


def test_the_three_layers_alone_equal_the_head_and_survive_saving(reference, tmp_path):
    head, features = reference_head(reference), keras.Input((5, 5, 16))
    parts = (
        VMFActivation(12),
        MixtureLikelihood(3, 2),
        OcclusionCompetition(4, occluder_choice="per_image"),
    )
    log_l = parts[0](features)
    model = keras.Model(features, [parts[2](log_l, parts[1](log_l)), head(features)])
    for part, source in zip(parts, (head.vmf, head.mixture, head.competition), strict=True):
        part.set_weights(source.get_weights())
    model.save(tmp_path / "m.keras")
    alone, joined = keras.saving.load_model(tmp_path / "m.keras")(reference["same/features"])
    assert_allclose(joined["scores"], reference["same/per_image/scores"], atol=1e-4)
    for key in alone:
        assert_allclose(alone[key], joined[key], atol=1e-5)
    log_l = parts[0](reference["same/features"])
    assert_array_equal(parts[2]([log_l, parts[1](log_l)])["scores"], alone["scores"])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_finite_under_float16_high_kappa_and_zero_features(mixed_float16, jit_compile):
    head = CompositionalHead(3, num_kernels=8, concentration=100)
    head.build((None, 4, 4, 6))
    head.mixture.mixtures.assign(head.mixture.mixtures * (np.arange(8) > 3))
    on_kernels = 1e4 * np.tile(head.vmf.kernels.numpy(), (2, 1)).reshape(4, 4, 6)
    features = tf.constant(np.stack([on_kernels, np.zeros_like(on_kernels)]), "float16")

    @tf.function(jit_compile=jit_compile)
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = head(x)
            loss = tf.reduce_sum(outputs["scores"])
        return outputs, tape.gradient(loss, [x, *head.trainable_weights])

    outputs, gradients = run(features)
    assert outputs["probabilities"].dtype == "float32"
    assert all(np.isfinite(tensor).all() for tensor in (*outputs.values(), *gradients))
    assert_allclose(outputs["probabilities"][1], 1 / 3, atol=1e-6)


def test_no_tensor_spans_batch_mixtures_kernels_and_positions():
    batch, classes, mixtures, kernels, side = 16, 5, 4, 64, 6
    head = CompositionalHead(classes, num_kernels=kernels, num_mixtures=mixtures)
    head.build((None, side, side, 8))

    @tf.function
    def step(x):
        return tf.gradients(head(x)["scores"], [w.value for w in head.trainable_weights])

    graph = step.get_concrete_function(tf.TensorSpec((batch, side, side, 8))).graph
    sizes = [t.shape.num_elements() or 0 for op in graph.get_operations() for t in op.outputs]
    assert max(sizes) <= max(batch + 1, classes * mixtures) * kernels * side * side


def test_training_equals_clipping_raw_coefficients_in_each_call(reference):
    features, head = reference["same/features"].astype("float32"), reference_head(reference)
    raw = keras.Variable(head.mixture.mixtures.numpy())
    for weight, alpha in (
        (raw, lambda: tf.clip_by_value(raw, 0, 1)),
        (head.mixture.mixtures, None),
    ):
        optimizer, head.mixture.stand_in = keras.optimizers.Adam(0.02), alpha
        for step in range(5):
            with tf.GradientTape() as tape:
                loss = head.score(features).scores * (-1) ** step
            optimizer.apply(tape.gradient(loss, [weight]), [weight])
    assert np.mean(raw < -1e-3) > 0.01
    assert_allclose(head.mixture.mixtures, np.clip(raw, 0, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: VMFActivation(0), "num_kernels"),
        (lambda: VMFActivation(4)(np.ones((2, 5))), "height, width"),
        (lambda: MixtureLikelihood(3, occlusion_prior=1), "occlusion_prior"),
        (lambda: MixtureLikelihood(3)(keras.Input((None, None, 4))), "grid_size"),
        (lambda: MixtureLikelihood(5000)(keras.Input((28, 28, 512))), "Lower `num_mixtures`"),
        (lambda: OcclusionCompetition(occluder_choice="best"), "occluder_choice"),
        (
            lambda: CompositionalHead.from_arrays(
                np.ones((3, 2)), np.ones((1,) * 5), np.ones((1, 3))
            ),
            "Expected kernels",
        ),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_model_runs_through_the_calls_of_the_three_layers(adapted, monkeypatch):
    ran = []
    for kind in (VMFActivation, MixtureLikelihood, OcclusionCompetition):

        def noted(self, *args, call=kind.call, **kwargs):
            ran.append(type(self))
            return call(self, *args, **kwargs)

        monkeypatch.setattr(kind, "call", noted)
    adapted.explain(np.full((1, 32, 32, 3), 100))
    assert ran == [VMFActivation, MixtureLikelihood, OcclusionCompetition] * 2


def test_a_head_past_the_size_limit_is_refused():
    with pytest.raises(ValueError, match="over the limit"):
        ck.compositional_net(small_cnn(), 10_000, recipe="paper", num_kernels=4096)
