"""Training on two devices or two workers gives the same model as training on one device."""

import json
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.distribution import program
from tests.helpers import ROOT, stripes

pytestmark = pytest.mark.slow

# TensorFlow's workers listen on every interface, so they get a network that has only loopback.
ISOLATED = ["unshare", "--net", "--map-root-user"]


def launch(*command):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-6000:]


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    folder = tmp_path_factory.mktemp("single")
    program.run(tf.distribute.get_strategy(), folder, "single")
    return folder / "single"


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    """The files of one run on two logical devices, which only a new process can set up."""
    folder = tmp_path_factory.mktemp("mirrored")
    launch(sys.executable, "-m", "tests.distribution.program", folder, "mirrored")
    return folder


def assert_trained_alike(folder, single):
    for name in ("train_net.npz", "train_taught.npz", "train_with_backup.npz"):
        found, expected = np.load(folder / name), np.load(single / name)
        assert set(found) == set(expected)
        for key in set(expected) - {"epochs"}:
            assert_allclose(found[key], expected[key], 1e-3, 2e-5, False, f"{name} {key}")


def assert_reloads(path, single):
    expected = np.load(single / "train_with_backup.npz")["predictions"]
    assert_allclose(keras.saving.load_model(path)(stripes(4)[0]), expected, atol=1e-4)


def test_two_devices_match_one(single, mirrored):
    assert_trained_alike(mirrored / "mirrored", single)
    assert_reloads(mirrored / "mirrored" / "final.keras", single)
    scores = np.load(mirrored / "mirrored" / "adapted.npz")["scores"]
    assert_array_equal(scores.argmax(axis=1), stripes(2)[1])


def test_a_model_on_two_devices_is_exported(mirrored):
    assert (mirrored / "exported" / "1" / "saved_model.pb").is_file()


def test_a_network_from_outside_the_scope_is_refused(mirrored):
    assert "same `with strategy.scope():`" in (mirrored / "refusal.txt").read_text()


def test_boolean_masks_train_on_two_devices(mirrored):
    assert json.loads((mirrored / "boolean.json").read_text())["compositional_loss"][0] > 0


def test_keras_still_needs_the_patched_strategy(mirrored):
    trains = json.loads((mirrored / "plain_keras.json").read_text())
    assert trains["even"]
    if trains["uneven"]:
        pytest.skip(
            "Keras now trains on an uneven batch. If it also trains on several workers, delete "
            "`PatchedStrategy` and `patched_strategy` in comp_keras/core/distribution.py, the "
            "models' `distribute_strategy` property, and this test."
        )


def test_two_workers_match_one_device_and_resume_after_one_is_killed(single, tmp_path):
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.call([*ISOLATED, "true"]):
        pytest.skip("needs `ip`, and `unshare` with the right to make a network namespace")
    launch(*ISOLATED, sys.executable, "-m", "tests.distribution.cluster", tmp_path)
    chief, other = tmp_path / "worker0", tmp_path / "worker1"
    for worker in (chief, other):
        assert_trained_alike(worker, single)
        assert list(np.load(worker / "train_with_backup.npz")["epochs"]) == [2, 3]
    first, second = (np.load(worker / "adapted.npz") for worker in (chief, other))
    for key in first:
        assert_array_equal(first[key], second[key])
    assert {path.suffix for path in other.iterdir()} == {".npz"}
    assert_reloads(chief / "checkpoint.keras", single)
    assert_reloads(chief / "final.keras", single)
    assert len((chief / "log.csv").read_text().splitlines()) == 5
    assert not (tmp_path / "backup").exists()
