"""The manual's samples run as written, and what it points to exists."""

import importlib
import re
import shlex
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image

import comp_keras as ck
from comp_keras.cli import loading
from comp_keras.compnet.recipe import RECIPES
from comp_keras_main import main
from tests.helpers import ROOT, save_coco, stripes, write_coco, write_disc_photos, write_folder

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", page.read_text(encoding="utf-8"))


def coarse_cnn(*_, top=(), **__):
    """Stands in for the pretrained networks, with their strides and far fewer weights."""
    stack = [layers.Rescaling(1 / 128), layers.Conv2D(8, 16, 16), layers.MaxPooling2D()]
    return keras.Sequential([keras.Input((224, 224, 3)), *stack, *top])


@pytest.fixture
def readers_files(tmp_path, monkeypatch, adapted):
    """Makes the files that samples name, and returns the variables that they assume."""
    monkeypatch.chdir(tmp_path)
    for setting, value in {
        "occluded_copies": 24,
        "num_kernels": 16,
        "background_kernels": 8,
        "thin_occluder_steps": 0,
    }.items():
        monkeypatch.setitem(RECIPES["auto"], setting, value)
    for module, name in (
        (ck, "pretrained_resnet"),
        (ck, "pretrained"),
        (loading, "pretrained"),
    ):
        monkeypatch.setattr(module, name, coarse_cnn)
    monkeypatch.setattr(keras.applications, "VGG16", coarse_cnn)
    for folder in ("photos/train", "photos/test", "photos/other_things", "textures"):
        write_folder(tmp_path / folder, 1)
    shutil.copy("textures/blue/0.png", "photo.jpg")
    (tmp_path / "cutouts").mkdir()
    Image.radial_gradient("L").convert("LA").resize((20, 20)).rotate(30).save("cutouts/a.png")
    coco = save_coco(tmp_path / "coco", write_coco(tmp_path / "coco" / "images"))
    coco.rename("coco/annotations.json")
    for folder in ("street/train", "street/test"):
        write_disc_photos(tmp_path / folder, 2)
    adapted.save("model.keras")
    classifiers = [
        coarse_cnn(top=[layers.GlobalAveragePooling2D(), layers.Dense(count)]) for count in (3, 6)
    ]
    classifiers[0].save("my_own_classifier.keras")
    images, labels = stripes(2, (224, 224))[0], np.arange(6)
    return {
        "classifier": classifiers[1],
        "images": images,
        "labels": labels,
        "masks": (images[..., 0] > 25).astype(int),
        "object_labels": labels[:, None],
    }


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search(r"(?m)^(```python|comp-keras )", page.read_text("utf-8"))],
    ids=lambda page: page.stem,
)
def test_samples_run(page, readers_files):
    for language, code in samples(page):
        if language == "python":
            exec(code, readers_files)
        for command in re.findall(r"(?m)^comp-keras (.*)", code):
            tf.random.set_seed(None)  # As in a fresh process.
            assert main(shlex.split(command)) == 0, command


@pytest.mark.parametrize("module", ["", ".layers", ".data", ".evaluation"])
def test_the_reference_lists_exactly_the_public_names(module):
    package = importlib.import_module(f"comp_keras{module}")
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    section = reference.split(f"## `comp_keras{module}`\n")[1].split("\n## ")[0]
    listed = re.findall(r"(?m)^\| `(\w+)", section)
    assert set(listed) == set(package.__all__) - {"data", "evaluation", "layers"}


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), f"{page} links to {target}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8").lower())
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_fidelity_page_names_real_code_and_tests():
    found = re.findall(
        r"`([\w/]+\.py)(?:::(\w+))?`", (ROOT / "docs/fidelity.md").read_text("utf-8")
    )
    assert found
    for path, test in found:
        source = (ROOT / ("tests" if test else "comp_keras") / path).read_text("utf-8")
        assert not test or f"def {test}(" in source
