import contextlib
import os

import filelock
import keras
import numpy as np
import pytest

import comp_keras as ck
from tests import helpers

SLOW_FILES = [
    "test_strategies",
    "test_notebooks",
    "test_thin_occluders",
    "test_docs",
    "test_package",
    "test_runtimes",
    "test_single_files",
]


def pytest_configure():
    """Keep woken threads from cutting in: on busy cores, closing a dataset stalls for seconds."""
    with contextlib.suppress(AttributeError, OSError):  # Not every system offers it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_modifyitems(items):
    """Start with the slow files, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.stem not in SLOW_FILES)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Returns `made_once(name, write)`: a folder that `write` fills once for all workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def folder_of(name, write):
        folder, done = root / name, root / f"{name}.done"
        with filelock.FileLock(root / f"{name}.lock"):
            if not done.exists():
                folder.mkdir(exist_ok=True)
                write(folder)
                done.touch()
        return folder

    return folder_of


@pytest.fixture(scope="session")
def shared_export(made_once):
    """Returns a function that gives the export of a saved fixture, such as "format_3/boxes".

    An export takes many seconds, so tests share these. They must leave them as they are.
    """

    def path_of(fixture, format="tf_saved_model"):
        def write(folder):
            model = keras.saving.load_model(helpers.FIXTURES / f"{fixture}.keras")
            ck.export(model, folder, format=format)

        version = made_once(f"{fixture.replace('/', '-')}-{format}", write) / "1"
        return version if format == "tf_saved_model" else next(version.iterdir())

    return path_of


@pytest.fixture(scope="session")
def reference():
    return dict(np.load(helpers.FIXTURES / "compnet_head.npz"))


@pytest.fixture(scope="session")
def shared_data():
    folder = helpers.ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real data sets in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def adapted():
    """A model under the default recipe. Tests must leave it as it is."""
    model = helpers.small_net("auto", class_names=helpers.NAMES)
    model.adapt(*helpers.stripes(20), verbose=0)
    return model


@pytest.fixture(scope="session")
def disc_photos(tmp_path_factory):
    return ck.data.read_boxes(helpers.write_disc_photos(tmp_path_factory.mktemp("discs"), 40))


@pytest.fixture(scope="session")
def box_model(disc_photos):
    """A model that was adapted on boxes alone. Tests must leave it as it is."""
    model = helpers.small_net("auto", helpers.small_cnn((64, 64)), layers="conv2")
    model.adapt(disc_photos, verbose=0)
    return model


@pytest.fixture
def mixed_float16():
    keras.config.set_dtype_policy("mixed_float16")
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)
