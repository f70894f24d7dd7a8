"""Saved files hold everything, and those of every released format keep opening."""

import io
import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import comp_keras as ck
from comp_keras.core.saved_files import FORMAT_VERSION
from tests.fixtures.make_format import WEIGHTS, scene_of
from tests.helpers import (
    FIXTURES,
    NAMES,
    run_python,
    small_classifier,
    small_net,
    stripes,
    two_object_scenes,
)

# The weight groups of format 3.
GROUPS = ["gauges", "layers/linear_term", "layers/outliner", "layers/thin_filter"]
WITH_ALL_GROUPS = FIXTURES / "format_3" / "thin_filter.keras"
RESUME = """
import sys, comp_keras, keras, numpy as np
for folder in sys.argv[1:]:
    model, data = keras.saving.load_model(f"{folder}/m.keras"), dict(np.load(f"{folder}/data.npz"))
    before, y = model(data["images"]), data.pop("y")
    model.fit(data if "masks" in data else data["images"], y, shuffle=False, verbose=0)
    after = model(data["images"])
    np.savez(f"{folder}/out.npz", before=before, after=after, names=model.class_names)
"""


@pytest.mark.slow
def test_a_fresh_process_predicts_the_same_and_resumes_training(tmp_path):
    images, labels = stripes(4)
    fixed = {"objects": "all", "swap_share": 0}  # A file does not hold the state of random draws.
    taught = ck.teach_compositionality(
        small_classifier(scales=False), preprocess="xception", class_names=NAMES, **fixed
    )
    taught.compile("adam")
    net = small_net("reference", class_names=NAMES, temperature=0.1, backbone_learning_rate=1e-4)
    runs = {"taught": (taught, *two_object_scenes()), "net": (net, {"images": images}, labels)}
    expected = {}
    for name, (model, x, y) in runs.items():
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "data.npz", **x, y=y)
        for moment in ("before", "after"):
            model.fit(x if "masks" in x else x["images"], y, shuffle=False, verbose=0)
            expected[name, moment] = model(x["images"])
            if moment == "before":
                model.save(tmp_path / name / "m.keras")
    run_python(RESUME, *(tmp_path / name for name in runs))
    for (name, moment), outputs in expected.items():
        found = np.load(tmp_path / name / "out.npz")
        assert list(found["names"]) == NAMES
        assert not np.allclose(found["before"], found["after"], atol=1e-4)
        assert_allclose(found[moment], outputs, atol=1e-5, err_msg=f"{name} {moment}")


def released(pattern):
    return [as_parameter(path) for path in sorted(FIXTURES.glob(f"format_*/{pattern}"))]


def as_parameter(path, marks=()):
    return pytest.param(path, id=f"{path.parent.name}-{path.name}", marks=marks)


def assert_answers_as_recorded(model, path):
    expected = dict(np.load(path.with_name(f"{path.name.split('.')[0]}.npz")))
    outputs = model.serve(expected.pop("images"))
    assert set(outputs) == set(expected)
    for key, values in expected.items():
        assert_allclose(
            outputs[key], values, atol=1e-4 if key == "probabilities" else 1e-3, err_msg=key
        )


def test_every_format_has_fixtures():
    assert {path.name for path in FIXTURES.glob("format_*")} == {
        f"format_{version}" for version in range(1, FORMAT_VERSION + 1)
    }


@pytest.mark.parametrize("path", released("*.keras"))
def test_released_formats_open_whole(path):
    model = keras.saving.load_model(path, safe_mode=True)
    assert model.class_names == NAMES
    if path.stem == "not_adapted":
        assert not model.adapted
    else:
        assert_answers_as_recorded(model, path)


@pytest.mark.parametrize(
    "path",
    [
        as_parameter(path, () if path.stem == "compositional_net" else pytest.mark.slow)
        for path in sorted(FIXTURES.glob("format_*/*.keras"))
        if path.stem in ("compositional_net", "boxes", "thin_filter", "wide_filter", "taught")
        or (path.parent.name == "format_3" and path.stem != "not_adapted")
    ],
)
def test_released_formats_can_be_saved_again(path, tmp_path):
    keras.saving.load_model(path).save(tmp_path / "again.keras")
    model = keras.saving.load_model(tmp_path / "again.keras")
    assert_answers_as_recorded(model, path)
    assert int(model.optimizer.iterations) == 1


@pytest.mark.slow
@pytest.mark.parametrize("path", released("not_adapted.keras"))
def test_a_model_that_was_saved_before_adapting_can_be_adapted(path):
    model = keras.saving.load_model(path)
    model.adapt(*stripes(8), verbose=0)
    images, labels = stripes(2, seed=1)
    assert model.explain(images)["class_id"].tolist() == labels.tolist()


@pytest.mark.parametrize("path", released("taught.keras"))
def test_a_taught_model_goes_on_as_it_was_taught(path):
    config = keras.saving.load_model(path).get_config()
    expected = ("area", 0) if path.parent.name in ("format_1", "format_2") else ("any", 0.25)
    assert (config["mask_shrink"], config["swap_share"]) == expected


@pytest.mark.parametrize("path", released("boxes.keras"))
def test_what_boxes_taught_is_kept(path):
    explanation = scene_of(keras.saving.load_model(path))
    for key, values in np.load(path.with_name("boxes_scene.npz")).items():
        assert_allclose(explanation[key], values, atol=0.01, err_msg=key)


@pytest.mark.parametrize("path", released("weights_*.weights.h5"))
def test_released_weights_load_into_a_new_model(path):
    model = WEIGHTS[path.name.removesuffix(".weights.h5")]()
    model.load_weights(path)
    assert model.adapted
    assert_answers_as_recorded(model, path)


def test_a_newer_format_is_refused(tmp_path):
    with (
        zipfile.ZipFile(FIXTURES / "format_1" / "taught.keras") as old,
        zipfile.ZipFile(tmp_path / "new.keras", "w") as new,
    ):
        config = json.loads(old.read("config.json"))
        config["config"]["format_version"] = FORMAT_VERSION + 1
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    with pytest.raises(ValueError, match="Upgrade comp_keras"):
        keras.saving.load_model(tmp_path / "new.keras")


def without_group(source, group, target):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        weights = io.BytesIO(old.read("model.weights.h5"))
        with h5py.File(weights, "r+") as file:
            del file[group]
        for name in old.namelist():
            new.writestr(name, weights.getvalue() if name.endswith(".h5") else old.read(name))
    return target


def test_a_damaged_file_of_todays_format_is_refused(tmp_path):
    source = FIXTURES / f"format_{FORMAT_VERSION}" / "cropping.keras"
    damaged = without_group(source, "vars/probes.fitted", tmp_path / "m.keras")
    with pytest.raises(ValueError, match=r"lacks the weights of `probes\.fitted`"):
        keras.saving.load_model(damaged)


def many_classes(count=70, **settings):
    base = keras.Sequential([keras.Input((4, 4, 3)), keras.layers.Conv2D(6, (4, 2), (4, 2))])
    return ck.compositional_net(base, count, **settings)


@pytest.mark.parametrize("recipe", ["auto", "quick"])
def test_weights_from_before_the_kernels_followed_the_classes(recipe, tmp_path):
    path = FIXTURES / "format_4" / f"many_classes_{recipe}.weights.h5"
    recorded, model = (
        np.load(path.with_name(f"many_classes_{recipe}.npz")),
        many_classes(recipe=recipe),
    )
    images, labels = recorded["images"], np.arange(5)
    if recipe == "auto":  # The model has traced graphs and an optimizer's state for its own sizes.
        model._adapted.assign(1)
        model.fit(images, labels, verbose=0)
        model.predict(images, verbose=0)
    model.load_weights(path)
    assert_allclose(model.predict(images, verbose=0), recorded["probabilities"], atol=1e-6)
    model.fit(images, labels, verbose=0)
    assert not np.array_equal(model(images), recorded["probabilities"])
    model.save(tmp_path / "m.keras")
    assert_allclose(keras.saving.load_model(tmp_path / "m.keras")(images), model(images), atol=1e-6)


def test_earlier_weights_of_any_other_size_are_refused():
    model = many_classes(num_kernels=100)
    with pytest.raises(ValueError, match="could not be loaded"):
        model.load_weights(FIXTURES / "format_4" / "many_classes_auto.weights.h5")
    assert model.recipe.num_kernels == 100


@pytest.mark.parametrize("group", GROUPS)
def test_a_model_file_that_lacks_a_group_of_its_format_is_refused(group, tmp_path):
    damaged = without_group(WITH_ALL_GROUPS, group, tmp_path / "m.keras")
    with pytest.raises(ValueError, match=f"lacks the weights of `{group.split('/')[-1]}`"):
        keras.saving.load_model(damaged)


def test_older_weights_load_into_a_model_that_was_loaded_or_made_from_a_config():
    loaded = keras.saving.load_model(FIXTURES / "format_3" / "boxes.keras")
    path = FIXTURES / "format_1" / "weights_auto.weights.h5"
    for model in (ck.CompositionalNet.from_config(loaded.get_config()), loaded):
        model.load_weights(path)
        assert not model.calibrated and not model.knows_boxes
        assert_answers_as_recorded(model, path)


def test_the_record_of_training_files_is_kept():
    old, new = (keras.saving.load_model(FIXTURES / f"format_{n}" / "taught.keras") for n in (3, 4))
    files = [FIXTURES / "compnet_head.npz", FIXTURES / "README.md"]
    assert (old.count_training_files(files), new.count_training_files(files)) == (0, 1)
