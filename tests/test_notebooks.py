"""Runs the notebooks in a Jupyter kernel, with some parameters replaced."""

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.util import run_sync

from tests.helpers import (
    ROOT,
    save_coco,
    write_coco,
    write_dinov2,
    write_disc_photos,
    write_folder,
    write_vgg16,
)

pytestmark = pytest.mark.slow

# Runs before each notebook, to undo what the last one left behind and to shrink the default recipe.
PREPARE = """
import os, sys
sys.path.append({root!r})
from comp_keras.compnet.recipe import RECIPES
if "tests.quick_tracing" not in sys.modules:
    from tests.quick_tracing import trace_quickly
    trace_quickly(optimize=True)
small = dict(num_kernels=32, background_kernels=16, thin_occluder_steps=0)
RECIPES["auto"] = RECIPES["quick"] | small
from comp_keras.serving import signatures
signatures.CompositionalNet = ()  # As the fixture `without_serve_boxes`.
os.chdir({folder!r})
%reset -f
"""


@pytest.fixture(scope="module")
def kernel():
    """All notebooks share one kernel, so that TensorFlow starts only once."""
    manager = AsyncKernelManager()
    run_sync(manager.start_kernel)()
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.fixture
def run(kernel, tmp_path):
    def run(name, parameters, checks=""):
        """Returns the printed text and the number of pictures."""
        notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
        (cell,) = (c for c in notebook.cells if "parameters" in c.metadata.get("tags", ()))
        cell.source += f"\n{parameters}"
        (tmp_path / "notebooks").mkdir()
        prepare = PREPARE.format(root=str(ROOT), folder=str(tmp_path / "notebooks"))
        notebook.cells.insert(0, nbformat.v4.new_code_cell(prepare))
        notebook.cells.append(nbformat.v4.new_code_cell(checks))
        client = NotebookClient(notebook, kernel, startup_timeout=300)
        try:
            client.execute()
        finally:
            client.kc.stop_channels()
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        text = "".join(output.get("text", "") for output in outputs)
        return text, sum("image/png" in output.get("data", ()) for output in outputs)

    return run


def test_boxes_on_drawings(run):
    text, pictures = run("0_boxes", "BACKBONE, PHOTOS, COPIES = None, 10, 16")
    assert "10 photos, 30 boxes, 4 classes" in text
    assert pictures == 3


def test_boxes_on_a_users_labels(run, tmp_path):
    labels = str(write_disc_photos(tmp_path / "photos", 10))
    write_dinov2(tmp_path)
    text, pictures = run(
        "0_boxes", f"LABELS, BACKBONE, SIZE, COPIES = {labels!r}, {str(tmp_path)!r}, 56, 16"
    )
    assert "10 photos, 30 boxes, 3 classes" in text
    assert pictures == 3


def test_occlusion_on_drawings(run):
    _, pictures = run("1_occlusion", "SIZE, COPIES = 32, 16")
    assert pictures == 6


def test_occlusion_wraps_vgg16_on_a_users_folder(run, tmp_path):
    folder = write_folder(tmp_path / "photos", 2)
    write_vgg16(tmp_path)
    text, pictures = run(
        "1_occlusion",
        f"FOLDER, BACKBONE, SIZE, COPIES = {str(folder)!r}, {str(tmp_path)!r}, 32, 16",
        "print(model.layer_names)",
    )
    assert "6 images in 3 classes" in text
    assert "['block4_pool', 'block5_pool']" in text
    assert pictures == 6


def test_teaching_cures_a_model_that_its_backgrounds_fool(run):
    text, pictures = run("2_teaching", "EPOCHS = 5", "print(*unusual_accuracy.values())")
    plain, taught = map(float, text.splitlines()[-1].split())
    assert plain < 0.6 and taught > plain + 0.25
    assert text.count("Backgrounds alone give the class") == 2
    assert pictures == 3


def test_teaching_on_a_users_photos(run, tmp_path):
    coco = str(save_coco(tmp_path, write_coco(tmp_path))), str(tmp_path)
    text, pictures = run("2_teaching", f"COCO, SIZE, EPOCHS = {coco}, 16, 1")
    assert text.count("top-k accuracy") == 2
    assert "nan" not in text
    assert pictures == 3


def test_serving(run, tmp_path):
    text, pictures = run(
        "3_serving", "", "print(verdict, scenes.class_names[scenes.object_labels[0, 0]])"
    )
    predicted, _, truth = text.splitlines()[-1].split()
    assert predicted == truth
    assert "serve_pixels" in text
    assert pictures == 1
    assert (tmp_path / "saved_models" / "notebook" / "1").is_dir()


def test_serving_a_users_model(run, tmp_path):
    model = ROOT / "tests" / "fixtures" / "format_1" / "taught.keras"
    photo = write_folder(tmp_path / "photos", 1) / "blue" / "0.png"
    text, _ = run("3_serving", f"MODEL, PHOTO = {str(model)!r}, {str(photo)!r}")
    assert "class_name" in text
    assert "occlusion" not in text
