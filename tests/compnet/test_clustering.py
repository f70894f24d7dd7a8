import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import normalize

from comp_keras.compnet.clustering import (
    code_distances,
    fit_mixtures,
    fit_vmf_mixture,
    normalized,
    part_threshold,
    seed_centers,
    smooth_mixtures,
    split_viewpoints,
)
from comp_keras.compnet.initialize import Vocabulary, fit_occluders


def test_em_matches_the_authors_code(reference):
    features = reference["em/features"]
    mixture = fit_vmf_mixture(features, features[:6], 30, max_steps=10, tolerance=-np.inf)
    assert_allclose(mixture.centers, reference["em/centers"], atol=1e-6)
    assert_allclose(mixture.weights, reference["em/weights"], atol=1e-6)
    assert_allclose(mixture.log_likelihood, reference["em/log_likelihood"], atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_em_finds_planted_centres(seed):
    rng = np.random.default_rng(seed)
    planted = normalize(rng.normal(size=(4, 24)))
    features = normalize(planted.repeat(800, axis=0) + rng.normal(0, 0.01, (3200, 24)))
    mixture = fit_vmf_mixture(features, seed_centers(features, 4, rng), 100)
    assert mixture.converged
    assert (planted @ mixture.centers.T).max(axis=1).min() > 0.999
    assert_allclose(mixture.weights, 0.25, atol=1e-3)


def test_distances_match_the_authors_code(reference):
    distances = code_distances(reference["distance/codes"] > 0, (5, 5))
    assert_allclose(distances, reference["distance/matrix"], atol=1e-6)


def test_the_threshold_is_the_tightest_with_two_active_kernels():
    cosines = np.tile([0.93, 0.72, 0.71, 0.2], (3, 3, 1))
    assert part_threshold([cosines]) == pytest.approx(0.7)


def test_planted_viewpoints_are_found():
    truth = np.arange(40) % 4
    distances = 0.4 * (truth[:, None] != truth) + 0.4 * (truth[:, None] // 2 != truth // 2)
    groups = split_viewpoints(distances, 4, np.random.default_rng(0))
    assert adjusted_rand_score(truth, groups) == 1


@pytest.mark.parametrize("count", [1, 2, 3])
def test_few_identical_images_give_numbered_groups(count):
    groups = split_viewpoints(np.zeros((count, count)), 4, np.random.default_rng(0))
    assert set(groups) == set(range(groups.max() + 1))


def test_mixture_em_moves_misplaced_images():
    rng = np.random.default_rng(0)
    templates, truth = rng.dirichlet(np.full(8, 0.2), (2, 3, 3)), np.arange(30) % 2
    images = normalized(templates[truth] + rng.uniform(0, 0.02, (30, 3, 3, 8)))
    alpha, groups = fit_mixtures(images, truth ^ (np.arange(30) < 6), (3, 3), 10)
    assert_array_equal(groups, truth)
    assert_array_equal(alpha.argmax(-1), templates.argmax(-1))
    assert_allclose(alpha.sum(-1), 1, atol=1e-5)


def test_images_beyond_the_sample_join_their_viewpoint_and_count_in_it():
    rng = np.random.default_rng(0)
    templates, truth = rng.dirichlet(np.full(8, 0.2), (2, 3, 3)), np.arange(30) % 2
    images = normalized(templates[truth] + rng.uniform(0, 0.05, (30, 3, 3, 8)))
    alpha, groups = fit_mixtures(images[:6], truth[:6], (3, 3), 0, iter(images[6:]))
    assert_array_equal(groups, truth)
    assert_allclose(alpha, [images[0::2].mean(axis=0), images[1::2].mean(axis=0)], atol=1e-6)


def test_smaller_maps_are_centred_and_averaged_where_they_reach():
    wide, narrow = np.tile([1.0, 0], (1, 4, 1)), np.tile([0, 1.0], (1, 1, 1))
    alpha, _ = fit_mixtures([wide, narrow], np.zeros(2, int), (1, 4), 0)
    assert_allclose(alpha[0, 0, :, 1], [0, 0.5, 0, 0])


def test_smoothing_follows_its_definition():
    alpha = np.random.default_rng(0).dirichlet(np.ones(5), (2, 4, 4))
    mean = np.average(alpha.mean(axis=(1, 2)), axis=0, weights=[3, 1])
    expected = 0.7 * (0.4 * alpha[1, 0, 1] + 0.6 * alpha[1, :2, :3].mean(axis=(0, 1))) + 0.3 * mean
    assert_allclose(smooth_mixtures(alpha, [3, 1], 0.6, 0.3)[1, 0, 1], expected, atol=1e-6)


def test_beta_is_the_mean_kernel_posterior_of_each_group_of_backgrounds():
    rng = np.random.default_rng(0)
    kernels, groups = (
        normalize(rng.normal(size=(6, 4))),
        [normalize(rng.normal(size=(n, 4))) for n in (5, 9)],
    )
    expected = []
    for cosines in (group @ kernels.T for group in groups):
        likelihoods = np.exp(7 * cosines) * (cosines > 0)
        expected.append(np.mean(likelihoods / likelihoods.sum(axis=1, keepdims=True), axis=0))
    found = fit_occluders(groups, Vocabulary(np.zeros(4, "float32"), kernels), 7)
    assert_allclose(found, expected, atol=1e-5)
