import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

from comp_keras.compnet.auto.refine import PRIOR_MARGIN, refine, refinement_loss
from comp_keras.compnet.examples import Example
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.core.progress import Progress
from comp_keras.layers import CompositionalHead


def test_the_refining_loss_follows_its_equations():
    rng = np.random.default_rng(0)
    margins, hidden = rng.normal(0, 2, (2, 3, 3, 4, 2)), rng.random((2, 3, 3))
    expected = []
    for image, shares, label, known in zip(margins, hidden, (3, 1), (1, 0), strict=True):
        scores = np.maximum(image, 0).mean(axis=(0, 1))
        logits = np.dstack([np.zeros((3, 3)), image[:, :, range(4), scores.argmax(axis=1)]])
        logs = scipy.special.log_softmax(logits, axis=-1)
        per_position = -shares * logs[..., 0] - (1 - shares) * logs[..., 1 + label]
        per_image = -scipy.special.log_softmax(5 * scores.max(axis=1))[label]
        expected.append(per_image + 6 * known * per_position.mean())
    loss = refinement_loss(
        np.float32(margins), np.array([3, 1]), np.float32(hidden), np.float32([1, 0]), 5.0
    )
    assert_allclose(loss, np.mean(expected), rtol=1e-5)


def test_refining_moves_alpha_and_the_prior_toward_the_masks():
    store, kernels = FeatureStore(lambda x: [x], 1), np.eye(2, dtype="float32")
    rows = store.extend(np.tile(kernels[:, None, None], (1, 2, 2, 1)))
    examples = [Example(row, row, False, masks=[np.full((2, 2), 0.9, "float32")]) for row in rows]
    head = CompositionalHead.from_arrays(kernels, np.ones((2, 1, 2, 2, 2)), np.ones((1, 2)))
    refine(head, store, 0, examples, 20, True, np.random.default_rng(0), Progress())
    alpha = head.mixture.mixtures.numpy()[0, 0, :, 0]
    assert alpha[0, 1] < 0.45 and alpha[1, 0] < 0.45
    assert float(head.competition.occlusion_prior) > 0.62


def test_a_marked_object_does_not_teach_that_its_occluder_is_part_of_the_class():
    def weight_of_the_occluders_kernel(marked):
        store, kernels = (
            FeatureStore(lambda x: [x], 1),
            np.eye(12, dtype="float32").reshape(3, 4, 12),
        )
        kernels = kernels.mean(axis=1)  # One for each class, and one for the occluder.
        maps = np.tile(kernels[[0, 1, 0], None, None], (1, 2, 2, 1))
        maps[2, 0] = kernels[2]  # The third image is of class 0, and half hidden.
        rows = store.extend(maps)
        examples = [Example(row, row % 2, False, marked=marked and row == 2) for row in rows]
        alpha = np.tile(
            np.float32([[1, 0, 0.01], [0, 1, 0.01]])[:, None, None, None], (1, 1, 2, 2, 1)
        )
        head = CompositionalHead.from_arrays(kernels, alpha, np.float32([[0.01, 0.01, 1]]))
        refine(head, store, 0, examples, 20, False, np.random.default_rng(0), Progress())
        return head.mixture.mixtures.numpy()[0, 0, 0, 0, 2]

    assert (
        weight_of_the_occluders_kernel(marked=False)
        > 0.02
        > 0.011
        > weight_of_the_occluders_kernel(marked=True)
    )


@pytest.mark.parametrize("size", [(10, 10), (6, 8)])
def test_a_sample_of_the_positions_meets_its_own_alpha_and_mask(size):
    """Kernel 1 belongs to the left half, kernel 0 to the right, and kernel 2 to the occluder."""
    store, kernels = FeatureStore(lambda x: [x], 1), np.eye(3, dtype="float32")
    alpha = np.zeros((1, 1, 10, 10, 3), "float32")
    alpha[..., :5, 1] = alpha[..., 5:, 0] = 1
    left = np.broadcast_to(np.arange(size[1]) < size[1] // 2, size)
    top = np.broadcast_to(np.arange(size[0])[:, None] < 2, size)
    (row,) = store.extend(kernels[np.where(top, 2, left)][None])
    example = Example(row, 0, False, masks=[np.float32(top)])
    head = CompositionalHead.from_arrays(kernels, alpha, np.float32([[0, 0, 1]]))
    refine(head, store, 0, [example], 5, True, np.random.default_rng(0), Progress())
    # Every position is explained perfectly already, so a wrong pairing alone would move the prior.
    log_odds = scipy.special.logit(float(head.mixture.occlusion_prior)) - PRIOR_MARGIN
    assert scipy.special.expit(log_odds) == pytest.approx(0.6, abs=0.01)
