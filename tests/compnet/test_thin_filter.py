"""The thin filter: its arithmetic, what it learns, and that it goes wherever its model goes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

import comp_keras as ck
from comp_keras.compnet.auto import thin_fitting
from comp_keras.compnet.auto.thin_filter import ThinFilter, colour_spread, edge_strength, fill
from comp_keras.compnet.batches import read_batches
from comp_keras.compnet.examples import select_training_subset
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.core.progress import Progress
from comp_keras.core.tensors import traced
from comp_keras.serving.saved_model import save_signatures
from tests.helpers import blobs, small_net
from tools.thin_filter import training
from tools.thin_filter.wire import wire_sheet

IMAGES, LABELS = blobs(4, seed=1)
SLATS = np.add(*np.mgrid[:96, :96]) % 16 < 5
FENCED = np.where(SLATS[..., None], np.uint8([250, 240, 30]), IMAGES)
MIXED = np.concatenate([FENCED[:3], IMAGES[:3]])


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_the_input_features_match_loops_over_pixels(channels):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2, 64, 96, channels)).astype("float32")
    x[0, ::4] = 0.3
    spread, edges = np.asarray(colour_spread(x)), np.asarray(edge_strength(x))
    steps = np.floor(4 * (x[..., :3] + 1))
    for image, row, column in rng.integers((0, 1, 1), (2, 63, 95), (30, 3)):
        alike = (steps[image] == steps[image, row, column]).all(axis=-1)
        shares = alike.reshape(2, 32, 3, 32).mean(axis=(1, 3)) + 0.003
        expected = np.add([np.log(shares).mean(), np.log(shares.mean())], 3.6)
        assert_allclose(spread[image, row, column], expected, atol=1e-4)
        near = x[image, row - 1 : row + 2, column - 1 : column + 2]
        change = np.mean(abs(near[1, 2] - near[1, 0]) + abs(near[2, 1] - near[0, 1]))
        assert_allclose(edges[image, row, column], np.log(change + 1 / 64) + 2, atol=1e-4)


def test_holes_take_the_colours_around_them_and_the_rest_stays():
    ramp = np.tile(np.linspace(0, 100, 75, dtype="float32")[:, None], (1, 50, 1, 3))
    holes = np.zeros((1, 50, 75, 1), "float32")
    holes[:, 10:16], holes[:, :, 30:34] = 1, 1
    filled = np.asarray(fill(np.where(holes, 255, ramp), holes))
    assert_array_equal(filled * (1 - holes), ramp * (1 - holes))
    assert np.abs(filled - ramp).max() < 5
    assert np.isfinite(fill(ramp, np.ones_like(holes))).all()


def test_an_untrained_filter_changes_nothing():
    images = np.random.default_rng(0).uniform(0, 255, (2, 100, 130, 3)).astype("float32")
    inpainted, found = ThinFilter(3, 128)(images)
    assert_array_equal(inpainted, images)
    assert_array_equal(found, np.zeros((2, 100, 130)))


def fitted_filter(images, labels):
    store, thin_filter = FeatureStore(lambda x: [x[:, :1, :1]], 1), ThinFilter(images.shape[-1], 96)
    subset = select_training_subset(read_batches(images, labels), store, "abc", 1000)
    thin_fitting.fit_thin_filter(thin_filter, subset, (0, 255), Progress())
    return thin_filter


def test_the_shipped_filter_is_small_and_takes_wire_out():
    assert thin_fitting.SHIPPED_WEIGHTS.stat().st_size < 500_000
    rng = np.random.default_rng(0)
    sheets = np.stack([wire_sheet((96, 96), 3, rng) for _ in IMAGES])
    fenced = np.float32(IMAGES + sheets[..., 3:] * (255 * sheets[..., :3] - IMAGES))
    inpainted = fitted_filter(*blobs(14))(fenced)[0]
    assert np.mean(np.square(inpainted - IMAGES)) < 0.4 * np.mean(np.square(fenced - IMAGES))


def test_a_rare_class_of_bar_codes_switches_the_filter_off():
    images, _ = blobs(24)
    labels = np.append(np.arange(70) % 2, [2, 2])
    images[70:] = 255 * np.random.default_rng(0).integers(2, size=(2, 1, 32, 1)).repeat(3, axis=2)
    assert_array_equal(fitted_filter(images, labels)(FENCED.astype("float32"))[0], FENCED)


@pytest.mark.parametrize("seed", range(3))
def test_the_threshold_leaves_97_percent_alone(seed):
    rng = np.random.default_rng(seed)
    alarms, labels = rng.normal(0, 2, 200), rng.integers(4, size=200)
    assert 0.02 <= np.mean(alarms > thin_fitting.alarm_threshold(alarms, labels)) <= 0.03


def test_a_grey_image_is_convolved_as_rgb_with_equal_channels():
    images, labels = blobs(14)
    grey, colour = fitted_filter(images[..., :1], labels), fitted_filter(images, labels)
    x = np.random.default_rng(0).normal(size=(1, 8, 8, 4)).astype("float32")
    expected = colour.convolve("down2", x[..., [0, 0, 0, 1, 2, 3]], 2)
    assert_allclose(grey.convolve("down2", x, 2), expected, atol=1e-4)
    found = np.asarray(grey(np.float32(np.where(SLATS, 250, IMAGES[..., 0])[..., None]))[1])
    assert found[:, SLATS].mean() > 0.6 and found[:, ~SLATS].mean() < 0.2


def test_other_channel_counts_are_left_alone():
    images, labels = blobs(14)
    assert not any(map(np.any, fitted_filter(images[..., :2], labels).get_weights()))


@pytest.mark.slow
def test_the_trainer_teaches_a_new_filter_to_find_slats():
    rng, painter, thin_filter = np.random.default_rng(0), ck.data.Occluders(), ThinFilter(3, 96)
    images = training.plain_images(blobs(5)[0], painter, (96, 96), rng)
    sheets = training.occluder_sheets(30, (96, 96, 3), painter, rng)
    batches = training.painted_batches(images, sheets, 60, rng)
    training.train(thin_filter, batches, 60, rng, Progress())
    thin_filter.scale.assign(2 / 255), thin_filter.offset.assign(-1)
    thin_filter.biases["alarm"].assign([100])
    found = np.asarray(thin_filter(np.float32(FENCED))[1])
    assert found[:, SLATS].mean() > 1.5 * found[:, ~SLATS].mean()


def coarse_net(**settings):
    stack = [keras.Input((96, 96, 3)), layers.Rescaling(1 / 128, -1), layers.Conv2D(12, 16, 16)]
    return small_net("quick", keras.Sequential(stack), **settings)


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    model = coarse_net()
    model.adapt(*blobs(15), verbose=0)
    return model


def test_slats_are_found_and_painted_out(model):
    inpainted, found = map(np.asarray, model.inpaint(FENCED))
    assert np.mean((found > 0.5) == SLATS) > 0.85
    assert np.abs(inpainted - IMAGES).mean() < 0.25 * np.abs(FENCED - IMAGES.astype(float)).mean()
    result, clean = model.explain(FENCED), model.explain(IMAGES)
    assert_array_equal(result["class_id"], LABELS)
    assert np.abs(result["hidden_share"] - SLATS.mean()).mean() < 0.2
    assert np.median(clean["hidden_share"]) < 0.1
    # Nearly every cell is hidden in part.
    assert np.quantile(result["occlusion"], 0.05) > np.log(0.03)


@pytest.mark.slow
def test_other_images_pass_unchanged_whatever_is_in_their_batch(model):
    inpainted, _ = model.inpaint(np.concatenate([FENCED[:1], IMAGES]))
    assert np.all(inpainted[1:] == IMAGES, axis=(1, 2, 3)).mean() > 0.8
    together, alone = model.explain(MIXED), model.explain(MIXED, batch_size=1)
    for key in together:
        assert_allclose(together[key], alone[key], atol=1e-3, err_msg=key)


@pytest.mark.slow
def test_the_filter_is_saved_exported_and_compiled(model, tmp_path):
    expected = model.explain(MIXED)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    # Only the signature for pixels is traced. tests/serving has a whole export with a filter.
    serve = traced(loaded.serve).get_concrete_function(tf.TensorSpec((None, 96, 96, 3)))
    save_signatures({"serve": serve}, tmp_path / "served")
    served = tf.saved_model.load(tmp_path / "served")
    outputs = served.signatures["serve"](images=tf.constant(MIXED, "float32"))
    for key in ("probabilities", "occlusion", "hidden_share", "familiarity"):
        assert_allclose(outputs[key], expected[key], atol=1e-3, err_msg=key)
    loaded.compile(jit_compile=True)
    assert_allclose(loaded.predict(MIXED, verbose=0), expected["probabilities"], atol=1e-3)
    assert np.isfinite(loaded.train_on_batch(MIXED, np.tile(LABELS[:3], 2))).all()
    for before, after in zip(model.thin_filter.weights, loaded.thin_filter.weights, strict=True):
        assert_array_equal(before, after)


@pytest.mark.slow
def test_weights_from_a_model_without_our_additions_switch_them_off(model, tmp_path):
    plain = coarse_net(thin_occluder_steps=0, calibrated=False, occluded_copies=0)
    plain.adapt(*blobs(3), verbose=0)
    plain.save_weights(tmp_path / "plain.weights.h5")
    model.save_weights(tmp_path / "whole.weights.h5")
    other = coarse_net()
    for source, name in ((model, "whole"), (plain, "plain")):
        other.load_weights(tmp_path / f"{name}.weights.h5")
        found = other.explain(MIXED)
        for key, values in source.explain(MIXED).items():
            assert_allclose(found[key], values, atol=1e-5, err_msg=f"{name} {key}")
    with pytest.raises(ValueError, match="has a thin_filter, and this one has none"):
        plain.load_weights(tmp_path / "whole.weights.h5")


@pytest.mark.slow
@pytest.mark.usefixtures("without_serve_boxes")
def test_grey_images_of_any_shape_under_mixed_precision(mixed_float16, tmp_path):
    stack = [keras.Input((None, None, 1)), layers.Rescaling(1 / 128, -1), layers.Conv2D(6, 16, 16)]
    settings = {"keep_aspect_ratio": True, "thin_occluder_steps": 2, "occluded_copies": 48}
    model = small_net("quick", keras.Sequential(stack), refinement_epochs=0, **settings)
    images, labels = blobs(7, side=130)
    batches = [(images[:, :96, :, :1], labels), (images[:, :, :96, :1], labels)]
    model.adapt(iter(batches), verbose=0)
    model.thin_filter.biases["alarm"].assign([100])
    served = tf.saved_model.load(str(ck.export(model, tmp_path)))
    files = [tf.io.encode_png(image) for image in (images[0, :100], images[1, :, :70])]
    outputs = served.signatures["serving_default"](image_bytes=tf.stack(files))
    for key in ("hidden_share", "familiarity"):
        assert outputs[key].dtype == "float32"
        assert np.all((outputs[key] > 0) & (outputs[key] <= 1))
