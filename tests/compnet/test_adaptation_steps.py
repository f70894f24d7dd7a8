"""Each step of `adapt` alone. A whole run on easy data would forgive most slips in them."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

from comp_keras.compnet.adaptation import paint, refine
from comp_keras.compnet.adaptation.corpus import Example, example_batches
from comp_keras.compnet.adaptation.extract import extract_corpus
from comp_keras.compnet.adaptation.hold_out import Split, hold_out
from comp_keras.compnet.adaptation.sample import sample_images
from comp_keras.compnet.adaptation.score import Scored
from comp_keras.compnet.adaptation.temperatures import set_temperatures
from comp_keras.compnet.batches import read_batches
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.recipe import make_recipe
from comp_keras.core.progress import Progress
from comp_keras.layers import CompositionalHead

LABELS = np.arange(20) % 2
IMAGES = np.ones((20, 16, 16, 3), "float32") * np.arange(1, 21)[:, None, None, None]
CANVAS = paint.Canvas((16, 16, 3), (0, 255))


def sampled(images=IMAGES, weights=None, copies=100):
    store = FeatureStore(lambda x: [x[:, ::4, ::4]], 1)
    return sample_images(read_batches(images, LABELS, weights, batch_size=7), store, 2, copies)


def copies_of(sample, backgrounds=(), **settings):
    recipe, rng = make_recipe("auto", **settings), np.random.default_rng(0)
    return list(paint.paint_copies(sample, backgrounds, CANVAS, recipe, rng, Progress()))


def test_sampling_skips_weightless_images_and_holds_out_each_fifth_of_a_class():
    sample = sampled(weights=np.arange(20) != 0, copies=6)
    number_of = {e: int(sample.store.read(e.row, 0).max()) for e in sample.examples}
    assert list(number_of.values()) == list(range(2, 21))
    assert [number for e, number in number_of.items() if e.held_out] == [6, 7, 16, 17]
    assert [number_of[example] for example in sample.paintable] == [2, 3, 4, 5, 6, 7]
    assert sample.pixels.stack(range(6), 0).max(axis=(1, 2, 3)).tolist() == [2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("images", "expected"), [(IMAGES, (0, 255)), (IMAGES / 40, (0, 1)), (IMAGES - 3, (-2, 17))]
)
def test_black_and_white_are_told_from_the_images(images, expected):
    assert sampled(images).black_and_white == expected


def test_held_out_images_get_occluders_and_rivals_that_training_never_sees():
    textures = [np.full((4, 4, 3), 100 + number, "uint8") for number in range(5)]
    copies = copies_of(sampled(), textures, occluded_copies=600)
    assert {copy.kind for copy in copies} == set(paint.VARIED_KINDS)
    for copy in copies:
        values = set(np.round(copy.image[copy.mask == 1]).ravel().tolist())
        if copy.kind == paint.INTRUDER:
            assert values <= ({104} if copy.source.held_out else {100, 101, 102, 103})
        elif copy.kind == paint.RIVAL:
            (number,) = values
            assert LABELS[int(number) - 1] != copy.source.label
            assert (number in (5, 6, 15, 16)) == copy.source.held_out


@pytest.mark.parametrize(("varied", "per_image"), [(False, 16), (True, 32)])
def test_few_images_get_a_limited_number_of_copies_each(varied, per_image):
    copies = copies_of(sampled(), varied_copies=varied)
    assert np.bincount([copy.source.row for copy in copies]).tolist() == [per_image] * 20
    assert varied or {copy.kind for copy in copies} == {paint.PASTED}


def test_copies_keep_their_masks_and_their_side_of_the_split():
    sample, mask = sampled(), np.zeros((16, 16), bool)
    mask[:6] = True
    copies = [paint.AugmentedImage(e, paint.PASTED, -IMAGES[e.row], mask) for e in sample.examples]
    corpus = extract_corpus(sample, [], [], copies, None)
    (batch,) = example_batches(corpus.store, [corpus.clean[3], corpus.copies[4]], 0)
    assert batch.features[:, 0, 0, 0].tolist() == [4, -5]
    assert batch.labels.tolist() == [1, 0]
    assert_array_equal(batch.hidden[:, :, 0], [[0, 0, 0, 0], [1, 0.5, 0, 0]])
    assert corpus.copies[4].hidden_share == 6 / 16
    split = hold_out(corpus, make_recipe("auto"), np.random.default_rng(0))
    training, clean, validation = (
        sorted(int(corpus.store.read(e.row, 0).max()) for e in part) for part in split[:3]
    )
    assert validation == [-16, -15, -6, -5, 5, 6, 15, 16]
    assert len(training) == 32 and not set(training) & set(validation)
    assert clean == training[16:]
    assert split.held_out_images == 4


def test_the_refining_loss_follows_its_equations():
    rng = np.random.default_rng(0)
    margins, hidden = rng.normal(0, 2, (2, 3, 3, 4, 2)), rng.random((2, 3, 3))
    expected = []
    for image, shares, label in zip(margins, hidden, (3, 1), strict=True):
        scores = np.maximum(image, 0).mean(axis=(0, 1))
        logits = np.dstack([np.zeros((3, 3)), image[:, :, range(4), scores.argmax(axis=1)]])
        logs = scipy.special.log_softmax(logits, axis=-1)
        per_position = -shares * logs[..., 0] - (1 - shares) * logs[..., 1 + label]
        per_image = -scipy.special.log_softmax(5 * scores.max(axis=1))[label]
        expected.append(per_image + 6 * per_position.mean())
    loss = refine._loss(np.float32(margins), np.array([3, 1]), np.float32(hidden), 5.0)
    assert_allclose(loss, np.mean(expected), rtol=1e-5)


def test_refining_moves_alpha_and_the_prior_toward_the_masks():
    store, kernels = FeatureStore(lambda x: [x], 1), np.eye(2, dtype="float32")
    rows = store.extend(np.tile(kernels[:, None, None], (1, 2, 2, 1)))
    examples = [Example(row, row, False, masks=[np.full((2, 2), 0.9, "float32")]) for row in rows]
    head = CompositionalHead.from_arrays(kernels, np.ones((2, 1, 2, 2, 2)), np.ones((1, 2)))
    refine.refine(head, store, 0, examples, 20, True, np.random.default_rng(0), Progress())
    alpha = head.mixture.mixtures.numpy()[0, 0, :, 0]
    assert alpha[0, 1] < 0.45 and alpha[1, 0] < 0.45
    assert float(head.competition.occlusion_prior) > 0.62


def test_heads_get_the_temperatures_of_their_trials_unless_one_is_given():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(3000, 3))
    trial = Scored(scores, np.argmax(3 * scores + rng.gumbel(size=scores.shape), axis=1))
    head = CompositionalHead.from_arrays(np.ones((2, 2)), np.ones((3, 1, 1, 1, 2)), np.ones((1, 2)))
    for given, expected in ((None, 3), (7, 7)):
        recipe, split = make_recipe("auto", temperature=given), Split([], [], [], 3000)
        set_temperatures([head], [{"temperature": 7}], [trial], split, recipe)
        assert float(head.temperature) == pytest.approx(expected, rel=0.1)
