"""The manual's samples run as written, and what it points to exists."""

import doctest
import functools
import importlib
import inspect
import json
import pkgutil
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
from benchmarks import tables
from comp_keras.cli import loading
from comp_keras.compnet.recipe import RECIPES
from comp_keras_main import main
from tests.helpers import (
    FIXTURES,
    NAMES,
    ROOT,
    save_coco,
    small_classifier,
    stripes,
    two_object_scenes,
    write_coco,
    write_disc_photos,
    write_folder,
)

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = ROOT / "docs" / "api.md"
# Each entry of the reference, and the members that it shows.
ENTRIES = re.findall(r"::: (\S+)\n(?:.*members: \[(.*?)\])?", REFERENCE.read_text("utf-8"))


def samples(page):
    return re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", page.read_text(encoding="utf-8"))


def commands(text):
    return re.findall(r"(?m)^comp-keras (.*)", text)


def coarse_cnn(side, *_, top=(), **__):
    """Stands in for the pretrained networks. It has a single feature map, at stride 16."""
    stack = [layers.Conv2D(8, 16, 16), layers.Rescaling(1 / 128)]
    return keras.Sequential([keras.Input((side, side, 3)), *stack, *top])


@pytest.fixture
def readers_files(tmp_path, monkeypatch, page, without_serve_boxes):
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
        write_folder(
            tmp_path / folder, 4 if folder == "photos/test" and page.stem == "teaching" else 1
        )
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
    listed = [
        name.rpartition(".")[2]
        for name, _ in ENTRIES
        if name.rpartition(".")[0] == package.__name__
    ]
    assert set(listed) == set(package.__all__) - {"data", "evaluation", "layers"}


@pytest.mark.parametrize(("name", "members"), ENTRIES, ids=[name for name, _ in ENTRIES])
def test_a_public_docstring_has_the_arguments_the_result_and_an_example(name, members):
    public = pkgutil.resolve_name(name)
    assert "Examples:" in public.__doc__
    made_by_a_function = (ck.CompositionalNet, ck.TaughtModel)
    shown = [getattr(public, member) for member in filter(None, members.split(","))]
    for value in filter(callable, [*shown, *[public] * (public not in made_by_a_function)]):
        signature = inspect.signature(value)
        arguments = {name for name in signature.parameters if name != "self" and name[0] != "_"}
        assert arguments <= set(re.findall(r"(?m)^ +\**(\w+): ", value.__doc__)), value
        if arguments and not inspect.isclass(value) and signature.return_annotation is not None:
            assert "Returns:" in value.__doc__, value


@pytest.mark.slow
@pytest.mark.parametrize("page", [REFERENCE], ids=["api"])
def test_the_docstrings_examples_run(page, readers_files):
    photos, (images, labels) = ck.data.read_boxes("street/train"), stripes(2)
    assumed = {
        **{"ck": ck, "np": np, "keras": keras, "images": images, "labels": labels},
        **{"photos": photos, "photo": photos[0], "classifier": small_classifier()},
        "model": keras.saving.load_model(FIXTURES / "format_5" / "boxes.keras"),
        "scenes": ck.data.Scenes(*two_object_scenes()[0].values(), NAMES),
    }
    modules = (
        importlib.import_module(x.name) for x in pkgutil.walk_packages(ck.__path__, "comp_keras.")
    )
    results = [doctest.testmod(module, extraglobs=assumed) for module in modules]
    assert sum(result.attempted for result in results) > len(ENTRIES)
    assert not any(result.failed for result in results)


def test_links_lead_to_files_and_headings():
    for page in [*PAGES, *ROOT.glob("notebooks/*.ipynb")]:
        links = re.findall(r'(?<!")\]\(([^)#:]*)#?([^):]*)\)', page.read_text("utf-8"))
        for target, anchor in links:
            path = page.parent / target if target else page
            assert path.exists(), f"{page} links to {target}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8").lower())
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.stem)
def test_the_tables_are_those_of_the_benchmarks_results(page):
    text, results = page.read_text("utf-8"), json.loads(tables.RESULTS.read_text("utf-8"))
    assert "<!-- table: " in text
    assert text == tables.filled(text, results), "Run `python -m benchmarks`."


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
