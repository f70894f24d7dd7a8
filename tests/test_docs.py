"""The manual's samples run as written, and what it points to exists."""

import functools
import importlib
import re
import shlex
import shutil
from pathlib import Path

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
from tests.helpers import (
    FIXTURES,
    ROOT,
    save_coco,
    stripes,
    write_coco,
    write_disc_photos,
    write_folder,
)

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", page.read_text(encoding="utf-8"))


def commands(text):
    return re.findall(r"(?m)^comp-keras (.*)", text)


def coarse_cnn(side, *_, top=(), **__):
    """Stands in for the pretrained networks. It has a single feature map, at stride 16."""
    stack = [layers.Conv2D(8, 16, 16), layers.Rescaling(1 / 128)]
    return keras.Sequential([keras.Input((side, side, 3)), *stack, *top])


@pytest.fixture
def readers_files(tmp_path, monkeypatch, page):
    """Makes the files that samples name, and returns the variables that they assume."""
    monkeypatch.chdir(tmp_path)
    side = 224 if "dataset(224" in page.read_text("utf-8") else 64
    backbone = functools.partial(coarse_cnn, side)
    small = {"num_kernels": 6, "background_kernels": 2, "occluded_copies": 12}
    monkeypatch.setitem(RECIPES, "auto", {**RECIPES["quick"], **small, "thin_occluder_steps": 0})
    monkeypatch.setitem(RECIPES, "paper", {"num_kernels": 6})
    for module, name in (
        (ck, "pretrained_resnet"),
        (ck, "pretrained"),
        (loading, "pretrained"),
    ):
        monkeypatch.setattr(module, name, backbone)
    for folder in ("photos/train", "photos/test", "photos/other_things", "textures"):
        write_folder(tmp_path / folder, 1)
    for path in Path("photos/train").rglob("*.png"):
        Path("photos/masks").mkdir(exist_ok=True)
        Image.fromarray(np.tri(40, 48, dtype=bool)).save(Path("photos/masks", path.name))
    shutil.copy("textures/blue/0.png", "photo.jpg")
    (tmp_path / "cutouts").mkdir()
    Image.radial_gradient("L").convert("LA").resize((20, 20)).rotate(30).save("cutouts/a.png")
    coco = save_coco(tmp_path / "coco", write_coco(tmp_path / "coco" / "images"))
    coco.rename("coco/annotations.json")
    for folder in ("street/train", "street/test"):
        write_disc_photos(tmp_path / folder, 2)
    # A taught model is much quicker to export. tests/serving covers exports of CompositionalNets.
    model = "taught" if page.stem == "serving" else "compositional_net"
    shutil.copy(FIXTURES / "format_3" / f"{model}.keras", "model.keras")
    backbone(top=[layers.GlobalAveragePooling2D(), layers.Dense(3)]).save("my_own_classifier.keras")
    return {"images": stripes(2, (side, side))[0], "labels": np.arange(6)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search(r"(?m)^(```python|comp-keras )", page.read_text("utf-8"))],
    ids=lambda page: page.stem,
)
def test_samples_run(page, readers_files):
    # A command is skipped if a later page runs it too, with the same options or with more.
    later = [c for p in PAGES[PAGES.index(page) + 1 :] for c in commands(p.read_text("utf-8"))]
    for language, code in samples(page):
        if language == "python":
            exec(code, readers_files)
        for command in commands(code):
            if any(f"{other} ".startswith(f"{command} ") for other in later):
                continue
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


def table_rows(page):
    """Returns the figures of each table row: the number that each cell starts with."""
    rows = re.findall(r"(?m)^\|.*", page.read_text("utf-8"))
    return [figures for row in rows if (figures := re.findall(r"\| (\d[\d.]*)(?= [|(])", row))]


def test_each_row_of_the_readmes_table_stands_in_the_results():
    headline, results = table_rows(ROOT / "README.md"), table_rows(ROOT / "docs" / "results.md")
    assert headline
    for figures in headline:
        assert figures in [row[: len(figures)] for row in results]


@pytest.mark.parametrize("name", ["fidelity.md", "architecture.md"])
def test_the_developers_pages_name_real_files_and_tests(name):
    """A path in backticks may start at the repository's root, or at any of its source folders."""
    paths = list(ROOT.iterdir())
    for folder in ("comp_keras", "tests", "benchmarks", "docs", "examples", "notebooks", ".ci"):
        paths += (ROOT / folder).rglob("*")
    text = (ROOT / "docs" / name).read_text("utf-8")
    mentions = re.findall(r"`(\w[\w/]*(?:\.py|/))(?:::([\w.]+))?`", text)
    assert mentions
    missing = []
    for mention, member in mentions:
        found = [path for path in paths if path.match(mention)]
        for word in member.split(".") if member else ():
            found = [path for path in found if defines(path, word)]
        if not found:
            missing.append(f"{mention}::{member}" if member else mention)
    test_files = list((ROOT / "tests").rglob("test_*.py"))
    for test in re.findall(r"`(test_\w+)`", text):
        if not any(defines(path, test) for path in test_files):
            missing.append(test)
    assert not missing


def defines(path, name):
    return re.search(rf"(?m)^\s*(def |class )?{name}\b", path.read_text("utf-8"))
