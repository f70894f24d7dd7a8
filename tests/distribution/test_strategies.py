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
from tests.helpers import ROOT, run_python, stripes

# TensorFlow's workers listen on every interface, so they get a network without any but loopback.
ISOLATED = ["unshare", "--net", "--map-root-user"]


def launch(*command):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-6000:]


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    folder = tmp_path_factory.mktemp("single")
    program.run(tf.distribute.get_strategy(), folder, "single")
    return folder / "single"


def assert_trained_alike(folder, single):
    for name in ("train_net.npz", "train_taught.npz", "train_with_backup.npz"):
        found, expected = np.load(folder / name), np.load(single / name)
        assert set(found) == set(expected)
        for key in set(expected) - {"epochs"}:
            assert_allclose(found[key], expected[key], 1e-3, 2e-5, False, f"{name} {key}")


def assert_reloads(path, single):
    expected = np.load(single / "train_with_backup.npz")["predictions"]
    assert_allclose(keras.saving.load_model(path)(stripes(4)[0]), expected, atol=1e-4)


def test_two_devices_match_one(single, tmp_path):
    launch(sys.executable, "-m", "tests.distribution.program", tmp_path, "mirrored")
    assert_trained_alike(tmp_path / "mirrored", single)
    assert_reloads(tmp_path / "mirrored" / "final.keras", single)
    scores = np.load(tmp_path / "mirrored" / "auto.npz")["scores"]
    assert_array_equal(scores.argmax(axis=1), stripes(2)[1])
    assert (tmp_path / "exported" / "1" / "saved_model.pb").is_file()
    assert "same `with strategy.scope():`" in (tmp_path / "refusal.txt").read_text()
    assert json.loads((tmp_path / "boolean.json").read_text())["compositional_loss"][0] > 0


STOCK_FIT = """
import keras, numpy as np, tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
for rows in (4, 5):
    with strategy.scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    try:
        model.fit(np.ones((rows, 3)), np.ones(rows), verbose=0)
        print("trains")
    except (ValueError, tf.errors.OpError):
        print("fails")
"""


def test_keras_still_needs_the_mended_strategy():
    even, uneven = run_python(STOCK_FIT).split()
    assert even == "trains"
    assert uneven == "fails", "If stock workers train too, delete core/mended_strategy.py."


def test_two_workers_match_one_device_and_resume_after_one_is_killed(single, tmp_path):
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.call([*ISOLATED, "true"]):
        pytest.skip("needs `ip`, and `unshare` with the right to make a network namespace")
    launch(*ISOLATED, sys.executable, "-m", "tests.distribution.cluster", tmp_path)
    chief, other = tmp_path / "worker0", tmp_path / "worker1"
    for worker in (chief, other):
        assert_trained_alike(worker, single)
        assert list(np.load(worker / "train_with_backup.npz")["epochs"]) == [2, 3]
    first, second = (np.load(worker / "auto.npz") for worker in (chief, other))
    for key in first:
        assert_array_equal(first[key], second[key])
    assert {path.suffix for path in other.iterdir()} == {".npz"}
    assert_reloads(chief / "checkpoint.keras", single)
    assert_reloads(chief / "final.keras", single)
    assert len((chief / "log.csv").read_text().splitlines()) == 5
    assert not (tmp_path / "backup").exists()
