"""Heaps, and the probes for order and hidden share that learn from them."""

import json

import keras
import numpy as np
import pytest
import scipy.ndimage
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.special import expit

import comp_keras as ck
from comp_keras.compnet.amodal import heaps, overlaps, probes
from comp_keras.compnet.amodal.probe_training import ground_weight, log_odds_scales
from tests.helpers import FIXTURES, disc_photo

SQUARES = [heaps.Cutout(Image.new("RGBA", (40, 40), (80 * n, 255, 0, 255)), n) for n in range(3)]


@pytest.mark.parametrize("seed", range(8))
def test_a_heaps_truth_is_what_its_picture_shows(seed, monkeypatch):
    for name in ("_UNBOXED", "_WHOLE_BOXES", "_SAME_CLASS"):
        monkeypatch.setattr(heaps, name, 0)
    monkeypatch.setattr(heaps, "_SIZE_RATIOS", (1, 1))
    heap = heaps.compose_heap(
        SQUARES,
        heaps.as_ground(np.zeros((99, 99, 3), "uint8"), np.zeros((0, 4))),
        np.random.default_rng(seed),
    )
    assert heap.hidden_share[-1] == 0 and heap.hidden_share.max() <= 0.88
    assert heap.hides.any() and not np.triu(heap.hides).any()
    assert (heap.hidden_share[heap.hides.any(axis=0)] >= 0.02).all()
    for label in np.unique(heap.labels):
        shown = (heap.image[..., 1] > 127) & (abs(heap.image[..., 0] - 80.0 * label) < 40)
        own = heap.labels == label
        assert shown.sum() == pytest.approx(1600 * np.sum(1 - heap.hidden_share[own]), abs=60)
    top = heap.boxes[-1]
    assert_array_equal(top[2:] - top[:2], [40, 40])


def test_a_cutout_is_the_largest_piece_of_its_mask_without_holes():
    photo, mask = np.zeros((60, 60, 3), "uint8"), np.zeros((48, 48), bool)
    mask[4:30, 4:30], mask[10:14, 10:14], mask[40:, 40:] = True, False, True
    cutout = heaps.cut_out(photo, np.float32([2, 2, 50, 50]), mask, 1)
    assert cutout.pixels.getchannel("A").getbbox() == (5, 5, 29, 29)
    assert np.count_nonzero(cutout.pixels.getchannel("A")) == 24 * 24
    assert heaps.cut_out(photo, np.float32([2, 2, 50, 50]), mask & False, 1) is None
    assert heaps.cut_out(photo, np.float32([2, 2, 12, 50]), mask, 1) is None


def test_the_order_probe_sums_its_scores_where_two_objects_touch():
    boxes = tf.constant([[0.0, 0, 12, 12], [12, 0, 24, 12], [80, 0, 92, 12]])
    scores = np.random.default_rng(0).normal(size=(3, 16, 16, 2)).astype("float32")
    own = np.pad(np.ones((12, 12)), 2)

    def closeness(mask):
        steps = scipy.ndimage.distance_transform_cdt(mask == 0)
        return np.where(steps <= 4, 0.5**steps, 0)

    def vote(scores, other):
        weights = own * closeness(other), other * closeness(own)
        return sum((w * scores[..., k]).sum() / (w.sum() + 1) for k, w in enumerate(weights))

    right = np.pad(np.ones((12, 2)), [(2, 2), (14, 0)])
    expected = vote(scores[0], right) - vote(scores[1], right[:, ::-1])
    found, touch = probes.order_evidence(
        tf.ones((3, 48, 48)), tf.constant(scores.reshape(3, 256, 2)), boxes
    )
    assert_allclose(found, [[0, expected, 0], [-expected, 0, 0], [0, 0, 0]], atol=1e-5)
    assert_allclose(touch, [[0, 1, 0], [1, 0, 0], [0, 0, 0]], atol=1e-5)


@pytest.mark.parametrize("planted", [0, 1, 2.5])
def test_the_ground_weight_is_found_through_a_probe_that_errs(planted):
    rng = np.random.default_rng(0)
    lowness = np.tanh(rng.normal(0, 2, 5000))
    truth = np.where(rng.random(5000) < expit(planted * lowness), 1, -1)
    votes = truth * np.where(rng.random(5000) < 0.8, 1, -1)
    assert ground_weight(votes * lowness, 0.8) == pytest.approx(planted, abs=0.25)
    assert ground_weight(np.zeros(0), 0.8) == pytest.approx(0, abs=1e-3)


def test_votes_are_scaled_to_their_true_log_odds():
    # A vote that is normal with the mean m and the deviation s has the log odds 2 m / s^2 times it.
    votes = np.random.default_rng(0).normal([1, 0], [2, 5], (20_000, 2))
    assert_allclose(log_odds_scales(votes), [0.5, 0], atol=0.03)
    assert np.isfinite(log_odds_scales(np.ones((9, 2)))).all()


def test_the_amodal_mask_hides_no_more_than_the_share():
    visible = tf.constant(np.tile(np.float32([[[1, 1], [0, 0]]]), (3, 1, 1)))
    limited = overlaps.limited(visible, tf.ones((3, 2, 2)), tf.constant([0, 0.2, 0.9]))
    assert_allclose(overlaps.hidden_share(visible, limited), [0, 0.2, 0.5], atol=1e-5)


def test_features_that_see_only_colour_leave_the_order_to_the_shapes(box_model):
    assert not box_model.sublayers.probes.fitted


@pytest.mark.slow
def test_adapt_fits_probes_that_tell_order_and_share_on_real_photos(shared_data):
    """Random features cannot tell whose outline an edge is, so this needs pretrained ones."""
    try:
        base = ck.pretrained_resnet(image_size=160)
    except OSError as error:
        pytest.skip(str(error))
    photos, labels = ck.data.read_boxes(shared_data / "desk/train")[::2], shared_data / "desk/test"
    small = {"thin_occluder_steps": 0, "refinement_epochs": 0, "occluded_copies": 300}
    small |= {"num_kernels": 16, "background_kernels": 8, "layers": "layer3_1_out", "seed": 0}
    model = ck.compositional_net(base, 8, recipe="quick", preprocess="raw", **small)
    model.adapt(photos, verbose=0)
    assert model.sublayers.probes.fitted
    truths, in_front, shares = (
        json.loads((labels / "boxes.json").read_text())["annotations"],
        [],
        [],
    )
    for photo in ck.data.read_boxes(labels)[::2]:
        own = [entry for entry in truths if entry["image_id"] == photo.image_id]
        scene = ck.explain_photo(model, photo.read(), photo.boxes)
        hides = np.array([[b["id"] in a["in_front_of"] for b in own] for a in own])
        in_front += [*scene["in_front"][hides]]
        pairs = zip(scene["hidden_share"], own, strict=True)
        shares += [(share, entry["hidden_share"]) for share, entry in pairs if entry["in_frame"]]
    found, true = np.transpose(shares)
    assert len(in_front) > 90 and np.mean(np.greater(in_front, 0.5)) > 0.6
    assert np.abs(found - true).mean() < 0.85 * np.abs(np.median(true) - true).mean()


@pytest.mark.slow
def test_a_models_probes_count_hidden_ends_and_put_the_lower_object_in_front():
    model = keras.saving.load_model(FIXTURES / "format_4" / "boxes.keras")
    model.sublayers.probes.ground_weight.assign(6)
    image, masks = disc_photo(
        [[10, 4, 50, 44], [18, 14, 70, 66], [88, 9, 126, 47]], [0, 1, 2], np.random.default_rng(1)
    )
    boxes = np.array([Image.fromarray(mask).getbbox() for mask in masks])
    scene = ck.explain_photo(model, image, boxes)
    assert scene["in_front"][1, 0] > 0.9
    assert_array_equal(scene["in_front"][2], 0.5)
    assert (scene["shape"] - scene["visible"])[2].max() < 0.5
    assert_allclose(scene["hidden_share"][:2], [1 - masks[0].sum() / (np.pi * 400), 0], atol=0.15)
    boxes[:, [1, 3]] = len(image) - boxes[:, [3, 1]]
    assert ck.explain_photo(model, image[::-1], boxes)["in_front"][1, 0] < 0.1


def test_the_anchor_lowers_only_small_shares_of_uncovered_objects():
    layer = probes.SceneProbes(1, 1)
    layer.share_kernel.assign(np.eye(10)[0])
    probed = np.float32([0, 0.1, 0.2, 0.35, 0.5, 0.8])
    inputs, none = probed[:, None] * np.eye(10, dtype="float32")[0], np.zeros(6, "float32")
    assert np.allclose(layer.hidden_share(inputs, none + 0.5, none), probed)  # As in earlier files.
    layer.anchor.assign(0.2), layer.shape_weight.assign(1)
    assert np.allclose(layer.hidden_share(inputs, none, none), [0, 0.015, 0.03, 0.265, 0.5, 0.8])
    assert np.allclose(layer.hidden_share(inputs, none + 0.5, none + 0.1), (1 + probed) / 2)
