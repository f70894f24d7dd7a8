import contextlib
import functools
import os
from pathlib import Path

import filelock
import keras
import numpy as np
import pytest

import comp_keras as ck
from comp_keras.serving import signatures
from tests import helpers
from tests.quick_tracing import trace_quickly

# These files take longest, and start in this order.
LONGEST_FILES = [
    "test_strategies",
    "test_notebooks",
    "test_thin_filter",
    "test_signatures",
    "test_runtimes",
    "test_model",
    "test_real_models",
    "test_package",
    "test_commands",
    "test_docs",
    "test_wrapping",
    "test_single_files",
]


def pytest_configure():
    trace_quickly()
    # On busy cores, closing a dataset stalls for seconds unless woken threads wait their turn.
    with contextlib.suppress(AttributeError, OSError):  # Not every system offers this.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_modifyitems(items):
    """Start with the longest files, so that no worker is left alone with one at the end."""
    rank = {stem: number for number, stem in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Returns `made_once(name, write)`: a folder that `write` fills once for all workers.

    `.ci/run` sets `SHARED_TEST_FILES` to a new folder, so that its two runs share these too.
    """
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    root = Path(os.environ.get("SHARED_TEST_FILES", root))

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
def adapted_once(made_once):
    """Returns a function that adapts a new model in one worker, and loads it in all of them."""

    def load(name, make, *data):
        def write(folder):
            model = make()
            model.adapt(*data, verbose=0)
            model.save(folder / "model.keras")

        return keras.saving.load_model(made_once(name, write) / "model.keras")

    return load


@pytest.fixture(scope="session")
def adapted(adapted_once):
    """A model under the default recipe. Tests must leave it as it is."""
    make = functools.partial(helpers.small_net, "auto", class_names=helpers.NAMES)
    return adapted_once("adapted", make, *helpers.stripes(20))


@pytest.fixture(scope="session")
def disc_photos(tmp_path_factory):
    return ck.data.read_boxes(helpers.write_disc_photos(tmp_path_factory.mktemp("discs"), 40))


@pytest.fixture(scope="session")
def box_model(adapted_once, disc_photos):
    """A model that was adapted on boxes alone. Tests must leave it as it is."""
    make = functools.partial(helpers.small_net, "auto", helpers.small_cnn((64, 64)), layers="conv2")
    return adapted_once("box_model", make, disc_photos)


@pytest.fixture
def without_serve_boxes(monkeypatch):
    """Leaves out of a SavedModel the signature that takes two thirds of an export's time."""
    monkeypatch.setattr(signatures, "CompositionalNet", ())


@pytest.fixture
def mixed_float16():
    keras.config.set_dtype_policy("mixed_float16")
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)
