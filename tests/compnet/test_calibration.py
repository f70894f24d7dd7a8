"""`hidden_share` and `familiarity`."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import comp_keras as ck
from comp_keras.compnet.auto.calibration import (
    interpolate,
)
from tests.helpers import FIXTURES, small_cnn, small_net, stripes

UNSEEN, LABELS = stripes(40, seed=1)


def painted(seed=0):
    painter, rng = ck.data.Occluders(clutter_set=2), np.random.default_rng(seed)
    pairs = [painter.cut_paste(image, rng, (0.2, 0.6)) for image in UNSEEN]
    return np.stack([pair[0] for pair in pairs]), np.array([pair[1].mean() for pair in pairs])


def test_the_hidden_share_follows_the_occluders(adapted):
    images, shares = painted()
    assert np.abs(adapted.explain(images)["hidden_share"] - shares).mean() < 0.1
    assert np.median(adapted.explain(UNSEEN)["hidden_share"]) < 0.05


def test_familiarity_is_a_quantile_of_known_images_and_low_for_others(adapted):
    known = adapted.explain(np.concatenate([UNSEEN[:40], painted()[0]]))["familiarity"]
    assert known.min() >= 0 and known.max() <= 1
    assert np.mean(known < 0.05) < 0.15
    assert 0.25 < np.median(known) < 0.75  # Twelve held-out images place it within about 0.14.
    yellow = np.maximum(UNSEEN[LABELS == 1], UNSEEN[LABELS == 2])  # No class has that colour.
    assert np.median(adapted.explain(yellow)["familiarity"]) < 0.05


def test_the_hidden_shares_are_those_of_the_explained_class(adapted):
    own, wrong = adapted.explain(UNSEEN), adapted.explain(UNSEEN, (LABELS + 1) % 3)
    assert (wrong["hidden_share"] > own["hidden_share"] + 0.3).all()
    assert_array_equal(wrong["probabilities"], own["probabilities"])


def test_a_model_without_calibration_says_so():
    no_copies = small_net("auto", layers="pool2", occluded_copies=0)
    no_copies.adapt(*stripes(3), verbose=0)
    old = keras.saving.load_model(FIXTURES / "format_1" / "compositional_net.keras")
    for model in (no_copies, old):
        result = model.explain(UNSEEN[:2])
        assert not model.calibrated
        assert np.isnan([result["hidden_share"], result["familiarity"]]).all()
        assert set(model.serve(UNSEEN[:2])) == {"probabilities", "occlusion"}


@pytest.mark.parametrize("per_class", [1, 4])
def test_few_images_give_a_rough_calibration_and_a_warning(per_class):
    model = ck.compositional_net(small_cnn(), 2, layers="pool2", num_kernels=8, seed=0)
    images, labels = stripes(per_class)
    with pytest.warns(UserWarning, match=f"only {per_class} image.* are rough"):
        model.adapt(images[labels < 2], labels[labels < 2], verbose=0)
    result = model.explain(UNSEEN[LABELS < 2])
    assert_array_equal(result["class_id"], LABELS[LABELS < 2])
    for key in ("hidden_share", "familiarity"):
        assert ((result[key] >= 0) & (result[key] <= 1)).all()


def test_interpolation_matches_numpy():
    rng = np.random.default_rng(0)
    xs, ys = np.sort(rng.random((2, 9), "float32"))
    x = rng.uniform(-1, 2, 200).astype("float32")
    assert_allclose(interpolate(x, xs, ys), np.interp(x, xs, ys), atol=1e-5)
