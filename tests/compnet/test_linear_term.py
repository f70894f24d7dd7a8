"""The linear term, and the two classifiers that it is made of."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from comp_keras.compnet.auto.calibration import OCCLUDED_STEPS, HeadOutputs, OcclusionStats
from comp_keras.compnet.auto.linear_models import discriminant_analysis
from comp_keras.compnet.auto.linear_term import (
    LinearTerm,
    Pooled,
    fit_linear_term,
    pool_examples,
    tuned_probe,
)
from comp_keras.compnet.examples import Example
from comp_keras.compnet.feature_store import FeatureStore
from tests.helpers import stripes


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def test_the_probabilities_follow_the_plain_blend(adapted):
    images = stripes(6, seed=1)[0].astype("float32")
    for row, image in enumerate(images):
        image[:row] = 255
    features = adapted.backbone(images)
    pairs = list(zip(adapted.heads, features, strict=True))
    logits = sum(float(head.temperature) * np.asarray(head(x)["scores"]) for head, x in pairs)
    maps = [np.asarray(head(x, class_id=logits.argmax(1))["occlusion"]) for head, x in pairs]
    curve = OCCLUDED_STEPS, adapted.sublayers.calibrator.hidden_shares.numpy()
    hidden = np.interp(scipy.special.expit(maps[0]).mean(axis=(1, 2)), *curve)[:, None]
    means, deviations = [], []
    for x, occlusion in zip(map(unit, features), maps, strict=True):
        weights = np.broadcast_to(scipy.special.expit(-occlusion)[..., None] + 0.05, x.shape)
        mean = np.average(x, (1, 2), weights)
        variance = np.average((x - mean[:, None, None]) ** 2, (1, 2), weights)
        means, deviations = [*means, mean], [*deviations, np.sqrt(variance + 1e-8)]
    pooled = means + deviations
    kernel, bias, (cut, other_cut, boost), (end, *_) = adapted.linear_term.get_weights()
    weight = np.interp(hidden, [end - 0.2, end], [1, 0])
    clear, occluded = np.hsplit(np.hstack(pooled) @ kernel + bias, 2)
    blend = weight * (clear + (1 - cut) * logits) + boost * hidden**2 * logits
    blend += (1 - weight) * (occluded + (1 - other_cut) * logits)
    assert kernel.any() and weight.max() == 1 and weight.min() == 0
    assert_allclose(np.log(adapted(images)), scipy.special.log_softmax(blend, axis=1), atol=0.02)


def test_stored_features_are_pooled_as_means_and_then_deviations():
    maps = unit(np.random.default_rng(0).normal(size=(5, 4, 6, 8))).astype("float32")
    store = FeatureStore(lambda x: [x, x[:, ::2, ::3]], 2)
    pooled = pool_examples(store, [Example(row, 0, False) for row in store.extend(maps)])
    expected = [f(x, axis=(1, 2)) for f in (np.mean, np.std) for x in (maps, maps[:, ::2, ::3])]
    assert_allclose(pooled.blocks, expected, atol=1e-3)


def test_the_discriminant_matches_scikit_learn():
    rng, labels = np.random.default_rng(0), np.arange(90) % 3
    features = 7 + rng.normal(size=(90, 6)) @ rng.normal(size=(6, 6)) + labels[:, None]
    kernel, bias = discriminant_analysis([features], labels)
    oracle = LinearDiscriminantAnalysis("lsqr", shrinkage=0.2).fit(features, labels)
    found = scipy.special.softmax(features @ kernel + bias, axis=1)
    assert_allclose(found, oracle.predict_proba(features), atol=1e-5)


def fitted(classes, heads_know, features_tell, shared_noise=0, hidden=0):
    """Fit on 400 images, and return the accuracies on 2,000 others: ours, and the probe's."""
    rng, labels = np.random.default_rng(0), np.arange(2400) % classes
    signal = np.eye(40)[labels]
    noise = rng.normal(size=(2400, 40)) + shared_noise * rng.normal(size=(2400, 4)).repeat(10, 1)
    logits = 2 * (rng.normal(size=(2400, classes)) + heads_know * signal[:, :classes])
    store = FeatureStore(lambda x: [x[:, None, None]], 1)
    rows = store.extend(5 + noise + features_tell * signal)
    examples = [Example(row, labels[row], row >= 300) for row in rows]
    images, new = pool_examples(store, examples[:400]), pool_examples(store, examples[400:])
    term, probe = LinearTerm(classes, 40), tuned_probe(images)
    stats = OcclusionStats(*[np.zeros(400)] * 4, np.hstack(images.blocks))
    outputs, shares = HeadOutputs(examples[:400], logits[:400], stats), np.full(2000, hidden, "f")
    fit_linear_term(term, probe, images, outputs, outputs.where(images.held_out), shares[:100])
    ours = np.asarray(term(logits[400:], np.hstack(new.blocks), shares))
    return [np.mean(x.argmax(axis=1) == new.labels) for x in (ours, new.logits(probe.model))]


@pytest.mark.parametrize("classes", [2, 5])
def test_useless_heads_cost_under_a_point_against_a_probe(classes):
    ours, probe = fitted(classes, heads_know=0, features_tell=2)
    assert ours > probe - 0.01 and probe > 0.7


@pytest.mark.parametrize("classes", [2, 5])
def test_the_heads_decide_where_pooled_features_tell_nothing(classes):
    ours, probe = fitted(classes, heads_know=3, features_tell=0)
    assert ours > 0.9 and probe < 0.6


def test_many_like_classes_do_better_than_with_a_probe():
    ours, probe = fitted(40, heads_know=0, features_tell=4, shared_noise=3)
    assert ours > probe + 0.05


def test_under_occlusion_the_classifier_counts_only_if_it_helps():
    assert fitted(5, heads_know=0, features_tell=4, hidden=0.5)[0] > 0.9
    assert fitted(5, heads_know=3, features_tell=0, hidden=0.5)[0] > 0.9


@pytest.mark.parametrize(
    ("telling", "expected"), [((1, 0), (0,)), ((0, 1), (1,)), ((1, 1), (0, 1))]
)
def test_the_probe_leaves_out_a_layer_that_only_adds_noise(telling, expected):
    rng, labels = np.random.default_rng(0), np.arange(400) % 20
    centers = rng.normal(size=(2, 20, 30))
    means = [
        0.6 * s * c[labels] + rng.normal(size=(400, 30))
        for s, c in zip(telling, centers, strict=True)
    ]
    probe = tuned_probe(
        Pooled([*means, *rng.normal(size=(2, 400, 30))], labels, np.arange(400) >= 100)
    )
    assert probe.layers == expected
    assert [block.any() for block in np.vsplit(probe.model.kernel, 4)] == [*telling, 0, 0]
