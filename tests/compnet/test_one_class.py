"""A model of one class: it has nothing to classify, but all else works."""

import json

import keras
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import comp_keras as ck
from comp_keras_main import main
from tests.helpers import NAMES, SMALL, disc_photo, small_cnn, stripes

BOXES = np.float32([[10, 10, 50, 50], [32, 14, 72, 54], [90, 30, 126, 66]])


def one_class_net(recipe, **settings):
    options = {"preprocess": "raw", "seed": 0, "layers": "conv2", **SMALL[recipe], **settings}
    return ck.compositional_net(small_cnn((64, 64)), 1, recipe=recipe, **options)


@pytest.fixture(scope="module")
def model(adapted_once, disc_photos):
    return adapted_once(
        "one_class", lambda: one_class_net("auto"), disc_photos.with_classes(NAMES[:1])
    )


def test_it_gives_masks_and_hidden_shares(model):
    image, masks = disc_photo(BOXES, [0, 1, 0], np.random.default_rng(5))
    scene = ck.explain_photo(model, image, BOXES)
    assert_array_equal(scene["probabilities"], np.ones((3, 1)))
    found = ck.paste_masks(scene["visible"], BOXES, image.shape[:2])
    assert all(np.sum(found[i] & masks[i]) > 0.7 * np.sum(found[i] | masks[i]) for i in (0, 2))
    assert scene["hidden_share"][0] > 0.15 > scene["hidden_share"][2]
    assert scene["familiarity"][1] < scene["familiarity"][2]
    with pytest.raises(ValueError, match="from 0 to 0"):
        ck.explain_photo(model, image, BOXES, class_id=1)


def test_its_only_label_is_zero():
    images, model = stripes(2, (64, 64))[0], one_class_net("paper")
    with pytest.raises(ValueError, match="Label 1 is out of range"):
        model.adapt(images, [0, 1] * 3, verbose=0)
    logs = model.fit(images, np.zeros(6, int), verbose=0).history
    assert logs["accuracy"] == [1] and logs["mixture_loss"][0] < 0
    assert logs["classification_loss"][0] == pytest.approx(0, abs=1e-5)


@pytest.mark.slow
def test_the_commands_take_it(disc_photos, tmp_path, capsys):
    small_cnn((64, 64)).save(tmp_path / "cnn.keras")
    labels, saved = disc_photos.label_files[0], tmp_path / "m.keras"

    def run(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    options = ["--classes", NAMES[0], "--recipe", "paper", "--epochs", 0]
    run("train", labels, "--backbone", tmp_path / "cnn.keras", "--out", saved, *options)
    assert keras.saving.load_model(saved).class_names == NAMES[:1]
    figures = json.loads(
        run(
            "evaluate",
            saved,
            labels,
            "--json",
            "--with-training-images",
            "--report",
            tmp_path / "report",
        )
    )
    assert figures["accuracy"] is None and (tmp_path / "report" / "index.html").exists()
    run("export", saved, tmp_path / "m.onnx", "--format", "onnx")  # It checks its own outputs.
