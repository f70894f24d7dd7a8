"""The linear term, and how it is blended with the heads and the votes."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from comp_keras.backbones.view import WHOLE
from comp_keras.compnet.auto.calibration import OCCLUDED_STEPS, HeadOutputs
from comp_keras.compnet.auto.linear_models import discriminant_analysis
from comp_keras.compnet.auto.linear_term import LinearTerm, fit_linear_term
from comp_keras.compnet.auto.pooling import Pooling
from comp_keras.compnet.auto.refine import PRIOR_MARGIN
from comp_keras.compnet.auto.validation import tuned_probe
from comp_keras.compnet.auto.votes import Votes
from comp_keras.compnet.examples import Example
from tests.helpers import stripes


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def test_the_probabilities_follow_the_plain_blend(adapted):
    images = stripes(6, seed=1)[0].astype("float32")
    for row, image in enumerate(images):
        image[:row] = 255
    *features, early = adapted.backbone(images)
    pairs = list(zip(adapted.heads, features, strict=True))
    logits = sum(float(head.temperature) * np.asarray(head(x)["scores"]) for head, x in pairs)
    maps = [np.asarray(head(x, class_id=logits.argmax(1))["occlusion"]) for head, x in pairs]
    maps = [occlusion - PRIOR_MARGIN for occlusion in maps]
    curve = OCCLUDED_STEPS, adapted.sublayers.calibrator.hidden_shares.numpy()
    hidden = np.interp(scipy.special.expit(maps[0]).mean(axis=(1, 2)), *curve)[:, None]
    means, deviations = [], []
    for x, occlusion in zip(map(unit, features), maps, strict=True):
        weights = np.broadcast_to(scipy.special.expit(-occlusion)[..., None] + 0.05, x.shape)
        mean = np.average(x, (1, 2), weights)
        variance = np.average((x - mean[:, None, None]) ** 2, (1, 2), weights)
        means, deviations = [*means, mean], [*deviations, np.sqrt(variance + 1e-8)]
    pooled = means + deviations
    kernel, bias, (cut, other_cut, _), _ = adapted.linear_term.get_weights()
    votes = np.asarray(adapted.votes(early, scipy.special.expit(-maps[0]) + 0.05))
    if_clear, if_occluded = adapted.votes.blend_weights.numpy()
    weight = np.interp(hidden, [0, 0.4], [1, 0])
    clear, occluded = np.hsplit(np.hstack(pooled) @ kernel + bias, 2)
    blend = weight * (clear + (1 - cut) * logits + if_clear * votes)
    blend += (1 - weight) * (occluded + (1 - other_cut) * logits + if_occluded * votes)
    assert kernel.any() and if_occluded > 0.1 and weight.max() > 0.9 and weight.min() == 0
    assert_allclose(np.log(adapted(images)), scipy.special.log_softmax(blend, axis=1), atol=0.02)


def test_one_classifier_serves_clear_and_occluded_images(adapted):
    halves = np.hsplit(adapted.linear_term.kernel.numpy(), 2)
    assert np.linalg.matrix_rank(np.stack([half.ravel() for half in halves])) == 1


def test_the_margin_and_a_neighbour_count_for_little():
    pooling, occlusion, lost = Pooling(), np.zeros((1, 8, 8), "float32"), np.zeros((1, 16, 16))
    lost[:, :, 8:] = 1
    assert_allclose(pooling.weights_of(occlusion, WHOLE, lost), 0.55, rtol=1e-5)
    pooling.set_weights([np.array(0.9), np.array(0.8)])
    expected = 0.55 * np.pad(np.ones((6, 6)), 1, constant_values=0.1) * np.repeat([1, 0.2], 4)
    assert_allclose(pooling.weights_of(occlusion, WHOLE, lost)[0], expected, rtol=1e-5)


def test_the_discriminant_matches_scikit_learn():
    rng, labels = np.random.default_rng(0), np.arange(90) % 3
    features = 7 + rng.normal(size=(90, 6)) @ rng.normal(size=(6, 6)) + labels[:, None]
    kernel, bias = discriminant_analysis([features], labels, np.ones(90))
    oracle = LinearDiscriminantAnalysis("lsqr", shrinkage=0.1).fit(features, labels)
    found = scipy.special.softmax(features @ kernel + bias, axis=1)
    assert_allclose(found, oracle.predict_proba(features), atol=1e-5)


def test_an_example_of_twice_the_weight_counts_as_two():
    rng, labels = np.random.default_rng(0), np.arange(60) % 3
    features, weights = rng.normal(size=(60, 5)) + labels[:, None], rng.integers(1, 3, 60)
    rows = np.repeat(np.arange(60), weights)
    models = [
        discriminant_analysis([features], labels, weights),
        discriminant_analysis([features[rows]], labels[rows], np.ones(len(rows))),
    ]
    assert_allclose(*(scipy.special.softmax(m.logits(features), axis=1) for m in models), atol=1e-6)


def fitted(classes, heads_know, features_tell, shared_noise=0, hidden=0, votes_know=0, seed=0):
    """Fit on 400 images, and return the accuracies on 2,000 others: ours, and the probe's."""
    rng, labels = np.random.default_rng(seed), np.arange(2400) % classes
    signal = np.eye(40)[labels]
    noise = rng.normal(size=(2400, 40)) + shared_noise * rng.normal(size=(2400, 4)).repeat(10, 1)
    logits = 2 * (rng.normal(size=(2400, classes)) + heads_know * signal[:, :classes])
    shares = rng.normal(size=(2400, classes)) + votes_know * signal[:, :classes]
    means = 5 + noise + features_tell * signal
    moments, hidden = np.hstack([means, 0 * means]), np.full(2400, hidden, "float32")
    examples = [Example(row, labels[row], row >= 300) for row in range(400)]
    outputs = HeadOutputs(examples, logits[:400], None, moments[:400], shares[:400])
    term, votes = LinearTerm(classes, 40), Votes(classes, (1, 1), 1)
    fit_linear_term(term, votes, [40], outputs, outputs.where(np.arange(400) >= 300), hidden[:100])
    ours = term(logits, moments, hidden) + votes.logits(shares, term.clear_share(hidden))
    probe = tuned_probe([means[:400]], examples).logits([means])
    return [np.mean((np.argmax(x, axis=1) == labels)[400:]) for x in (ours, probe)]


@pytest.mark.parametrize("classes", [2, 5])
def test_useless_heads_cost_under_a_point_against_a_probe(classes):
    runs = [fitted(classes, heads_know=0, features_tell=2, seed=seed) for seed in range(6)]
    ours, probe = np.mean(runs, axis=0)
    assert ours > probe - 0.01 and probe > 0.7


@pytest.mark.parametrize("classes", [2, 5])
def test_the_heads_decide_where_pooled_features_tell_nothing(classes):
    ours, probe = fitted(classes, heads_know=3, features_tell=0)
    assert ours > 0.9 and probe < 0.6


def test_many_like_classes_do_better_than_with_a_probe():
    ours, probe = fitted(40, heads_know=0, features_tell=4, shared_noise=3)
    assert ours > probe + 0.05


def test_under_occlusion_each_member_counts_only_if_it_helps():
    assert fitted(5, heads_know=0, features_tell=4, hidden=0.5)[0] > 0.9
    assert fitted(5, heads_know=3, features_tell=0, hidden=0.5)[0] > 0.9
    assert fitted(5, heads_know=0, features_tell=0, hidden=0.5, votes_know=3)[0] > 0.9


@pytest.mark.parametrize(("hidden", "have_a_say"), [(0, False), (0.5, True)])
def test_heads_that_add_little_have_a_say_only_on_occluded_images(hidden, have_a_say):
    rng, labels = np.random.default_rng(0), np.arange(2000) % 5
    logits, means = (rng.normal(size=(2000, 5)) + lead * np.eye(5)[labels] for lead in (0.5, 3))
    examples = [Example(row, labels[row], row >= 1000) for row in range(2000)]
    outputs, term = HeadOutputs(examples, logits, None, np.tile(means, 2)), LinearTerm(5, 5)
    shares = np.full(1000, hidden, "float32")
    fit_linear_term(term, None, [5], outputs, outputs.where(np.arange(2000) >= 1000), shares)
    with_heads, without = (
        term(x[:1000], outputs.moments[:1000], shares) for x in (logits, 0 * logits)
    )
    assert np.allclose(with_heads, without, atol=1e-4) != have_a_say


@pytest.mark.parametrize("telling", [(1, 0), (0, 1), (1, 1)])
def test_the_classifier_leaves_out_a_layer_that_only_adds_noise(telling):
    rng, labels = np.random.default_rng(0), np.arange(400) % 20
    signals = np.repeat([*telling, *telling], 30) * rng.normal(size=(20, 120))
    moments = 0.5 * signals[labels] + rng.normal(size=(400, 120))
    examples = [Example(row, labels[row], row >= 100) for row in range(400)]
    outputs, term = HeadOutputs(examples, np.zeros((400, 20)), None, moments), LinearTerm(20, 60)
    fit_linear_term(
        term, None, [30, 30], outputs, outputs.where(np.arange(400) >= 100), np.zeros(300)
    )
    assert [block.any() for block in np.vsplit(term.kernel.numpy(), 4)] == [*telling, *telling]
