"""`model.validation`, and its words at the end of `train`."""

import re

import keras
import numpy as np
import pytest

import comp_keras as ck
from comp_keras.cli.before_after import hold_out
from comp_keras.cli.verdict import comparison, verdict
from comp_keras.compnet.auto.augment import PASTED, THIN
from comp_keras.compnet.auto.calibration import HeadOutputs
from comp_keras.compnet.auto.validation import compare, tuned_probe, validate
from comp_keras.compnet.examples import Example, mean_features, with_held_out_marks
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.data.repeats import thumbnails
from tests.helpers import NAMES, small_net, stripes, write_images


def planted(repeats):
    """Two classes that a probe tells apart. The first held-out images repeat training images."""
    rng, labels = np.random.default_rng(0), np.tile([0, 1], 40)
    features = rng.normal(size=(80, 1, 1, 64)) + 3 * labels[:, None, None, None]
    store = FeatureStore(lambda maps: [maps], 1)
    store.extend(np.concatenate([features, -features[60:] + 3, features[60:]]))
    clean = [
        Example(row, labels[row], row >= 60, repeats=60 <= row < 60 + repeats, scene=row)
        for row in range(80)
    ]
    # The painted copies look like the other class.
    copies = [
        Example(
            e.row + shift, e.label, True, kind, original=e.row, repeats=e.repeats, scene=e.scene
        )
        for kind, shift in ((PASTED, 20), (THIN, 40))
        for e in clean[60:]
    ]
    examples = clean[60:] + copies
    logits = np.eye(2)[[e.label for e in examples]]
    logits[[0, 19]] = logits[[0, 19], ::-1]  # The model is wrong on two clean images.
    probe = tuned_probe([mean_features(store, clean, 0)], clean)
    answers = probe.logits([mean_features(store, examples, 0)])
    return validate(HeadOutputs(examples, logits, None), answers)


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
    examples = [Example(row, labels[row], row >= 100) for row in range(400)]
    assert tuned_probe(means, examples).layers == expected


def test_each_side_gets_its_own_accuracy():
    found = planted(repeats=0)
    assert [found["clean"][key] for key in ("model", "linear_probe", "images")] == [0.9, 1, 20]
    assert [found["occluded"][key] for key in ("model", "linear_probe", "images")] == [1, 0, 20]
    assert [(own["model"], own["images"]) for own in found["classes"]] == [(0.9, 10)] * 2


def test_repeats_and_their_copies_are_left_out():
    found = planted(4)
    assert found["repeats"] == {"found": 4, "left_out": 4}
    assert (found["clean"]["model"], found["occluded"]["images"]) == (15 / 16, 16)
    assert planted(20)["clean"] is None


def frames(scenes, count):
    """Returns `count` noisy frames of each scene, and the scene's number for each."""
    rng, numbers = np.random.default_rng(0), np.repeat(np.arange(scenes), count)
    pictures = np.kron(rng.uniform(20, 230, (scenes, 4, 4, 3)), np.ones((1, 8, 8, 1)))
    return pictures[numbers] + rng.normal(0, 2, (len(numbers), 32, 32, 3)), numbers


@pytest.mark.parametrize("blind_to", ["pixels", "features"])
def test_the_frames_of_a_scene_stay_on_one_side(blind_to):
    images, scenes = frames(30, 4)
    noise = np.random.default_rng(1).normal(size=(120, 1, 1, 48))
    features = images[:, ::8, ::8].reshape(noise.shape) if blind_to == "pixels" else noise
    store = FeatureStore(lambda maps: [maps], 1)
    examples = [Example(row, scenes[row] % 2, False, key=row) for row in store.extend(features)]
    small = noise[:, 0, 0] if blind_to == "pixels" else thumbnails(images)
    marked = with_held_out_marks(examples, small, store)
    held_out = np.bincount(scenes, [example.held_out for example in marked])
    assert sorted(held_out) == [0] * 24 + [4] * 6 and not any(e.repeats for e in marked)


def test_teach_holds_out_whole_scenes_or_nothing(tmp_path):
    for scenes, count, expected in ((30, 4, {0, 4}), (2, 60, None)):
        images, numbers = frames(scenes, count)
        folder = write_images(tmp_path / str(scenes), images.astype("uint8"), numbers % 2)
        held_out = hold_out(ck.data.ImageFolder(folder), None, False, 0)[1]
        rows = held_out and [int(path.stem) for path in held_out.paths]
        assert (rows and set(np.bincount(numbers[rows], minlength=scenes))) == expected


def test_a_class_of_one_scene_is_calibrated_but_not_measured():
    (images, labels), model = stripes(10), small_net("quick", class_names=NAMES, layers="pool2")
    images[labels == 2] = frames(1, 10)[0]
    model.adapt(images, labels, verbose=0)
    assert model.calibrated and model.validation["classes"][NAMES[2]] is None
    assert f"too few or too alike: {NAMES[2]}." in verdict(model)


def test_copies_of_one_image_do_not_narrow_the_margin():
    right = np.random.default_rng(0).random((50, 2)) < 0.7
    once = compare(right, np.arange(50))
    assert compare(np.tile(right, (8, 1)), np.tile(np.arange(50), 8)) == once
    assert once["margin"] == pytest.approx(1.96 * np.std(np.diff(right * 1)) / 50**0.5)


@pytest.mark.parametrize(
    ("model", "margin", "images", "words"),
    [
        (0.9, 0.04, 200, "this model is 10.0 points better"),
        (0.7, 0.04, 200, "a linear probe is 10.0 points better"),
        (0.82, 0.04, 200, "a linear probe is as good"),
        (0.85, 0.10, 40, "too few images"),
        (1.0, 0.0, 12, "too few images"),
    ],
)
def test_a_winner_is_named_only_beyond_chance(model, margin, images, words):
    test = {"model": model, "linear_probe": 0.8, "margin": margin, "images": images}
    assert words in comparison(test)


def test_adapt_ends_with_a_verdict_that_is_saved(tmp_path, capsys):
    model = small_net("quick", class_names=NAMES, layers="pool2")
    assert model.validation is None
    model.adapt(*stripes(10))
    shown = capsys.readouterr().err
    assert len([line for line in shown.split("\n") if "%|" in line]) <= 2  # A note splits the bar.
    assert re.search(r"Reading the images.*Painting occluders.* left.*Learning the classes", shown)
    found = model.validation
    assert found["clean"]["model"] == found["clean"]["linear_probe"] == 1
    assert 3 <= found["clean"]["images"] <= 6
    assert list(found["classes"]) == list(NAMES)
    assert found["occluded"]["images"] == found["clean"]["images"]
    assert found["occluded"]["model"] > 0.8
    assert "too few images" in verdict(model) and "100.0%" in verdict(model)
    assert "painted occluders" not in verdict(model).lower()
    model.save(tmp_path / "m.keras")
    assert keras.saving.load_model(tmp_path / "m.keras").validation == found
    model.load_weights(tmp_path / "m.keras")
    assert model.validation is None


def test_a_published_recipe_holds_nothing_out():
    model = small_net("paper", layers="pool2")
    model.adapt(*stripes(5), verbose=0)
    assert model.validation is None and "No images were held out" in verdict(model)
