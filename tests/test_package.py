"""The package's structure, and how it behaves once it is installed."""

import ast
import graphlib
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.helpers import ROOT

# From the bottom up. A module may import from its own subpackage and from lower levels.
LEVELS = [
    {"core"},
    {"backbones", "data"},
    {"migrations"},
    {"models"},
    {"compnet"},
    {"teaching", "serving"},
    {"evaluation"},
    {"cli", "layers", "__init__"},
]


@pytest.fixture(scope="module")
def modules():
    """The syntax tree of each module of the package, by its dotted name."""
    trees = {}
    for path in (ROOT / "comp_keras").rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        trees[name] = ast.parse(path.read_text(encoding="utf-8"))
    return trees


def imported_names(tree):
    """Yields `a.b` for each `import a.b` and each `from a import b`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "These checks cannot follow a relative import."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(tree, modules):
    """Returns the modules of the package that some code imports, or imports a name from."""
    names = (name for name in imported_names(tree) if name.split(".")[0] == "comp_keras")
    return {name if name in modules else name.rpartition(".")[0] for name in names}


def subpackage(module):
    return module.split(".")[1] if "." in module else "__init__"


def test_imports_run_one_way(modules):
    level_of = {name: level for level, names in enumerate(LEVELS) for name in names}
    upward = []
    for module, tree in modules.items():
        for imported in own_imports(tree, modules):
            own, other = subpackage(module), subpackage(imported)
            is_public_module = (own, other) == ("__init__", "layers")
            if other != own and level_of[other] >= level_of[own] and not is_public_module:
                upward.append(f"{module} imports {imported}")
    assert not upward


def test_our_additions_do_not_import_the_box_method_which_builds_on_them(modules):
    for module, tree in modules.items():
        if module.startswith("comp_keras.compnet.auto"):
            assert not any(".amodal" in name for name in own_imports(tree, modules)), module


def test_no_modules_import_each_other_in_a_circle(modules):
    graph = {module: own_imports(tree, modules) for module, tree in modules.items()}
    graphlib.TopologicalSorter(graph).prepare()  # Raises an error that lists the circle.


def test_no_import_of_our_own_modules_is_deferred(modules):
    """An import inside a function or behind `TYPE_CHECKING` usually hides a circle."""
    deferring = {module for module, tree in modules.items() if "TYPE_CHECKING" in ast.dump(tree)}
    for module, tree in modules.items():
        functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        if any(own_imports(function, modules) for function in functions):
            deferring.add(module)
    assert not deferring


def test_no_private_module_of_keras_is_imported(modules):
    for module, tree in modules.items():
        assert not any(f"{name}.".startswith("keras.src.") for name in imported_names(tree)), module


@pytest.mark.slow
def test_a_second_tensorflow_is_reported_by_import_and_command(tmp_path):
    (tmp_path / "tensorflow_cpu-2.18.1.dist-info").mkdir()
    metadata = "Name: tensorflow-cpu\nVersion: 2.18.1\n"
    (tmp_path / "tensorflow_cpu-2.18.1.dist-info" / "METADATA").write_text(metadata)
    command = [ROOT / "comp_keras_main.py", "predict", "none.keras", "none.jpg"]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    for arguments in (["-c", "import comp_keras"], command):
        result = subprocess.run(
            [sys.executable, *arguments],
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.stderr.count("pip install tensorflow-cpu==2.18.1") == 1


# Runs the installed command with less data and less training. `make installs` runs it at full size.
SMALL_DEMO = """
import functools, runpy, sys, keras
from comp_keras.cli import demo

runpy.run_path(sys.argv.pop(1))["trace_quickly"]()
fit, net, photos, scenes = keras.Model.fit, demo.compositional_net, demo.toy_photos, demo.toy_scenes
small = {"recipe": "quick", "num_kernels": 12, "background_kernels": 8, "occluded_copies": 24}
keras.Model.fit = functools.wraps(fit)(lambda *args, **kwargs: fit(*args, **kwargs | {"epochs": 1}))
demo.compositional_net = lambda *args, **kwargs: net(*args, **kwargs | small)
demo.toy_photos = lambda folder, count, **kwargs: photos(folder, count // 10, **kwargs)
demo.toy_scenes = lambda count, **kwargs: scenes(count // 10, **kwargs)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "comp_keras", source / "comp_keras")
    for name in ("comp_keras_main.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*pip, "--target", target, source], check=True)  # Builds the wheel first.
    shutil.rmtree(source)
    # Without `site`, the editable install of the checkout cannot fill in for a missing file.
    paths = os.pathsep.join(
        [str(target), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    )
    command = [target / "bin" / "comp-keras", "demo", "--out", "here"]
    result = subprocess.run(
        [sys.executable, "-S", "-c", SMALL_DEMO, ROOT / "tests" / "quick_tracing.py", *command],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": paths},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert "Mean of 13 cells" in result.stdout
    assert len(list((tmp_path / "here").glob("*.png"))) == 7
    assert (tmp_path / "here" / "report.html").is_file()
    assert len(list((tmp_path / "here").glob("saved_models/*/1/saved_model.pb"))) == 2
