import ast
import os
import shutil
import subprocess
import sys
import sysconfig

from tests.helpers import ROOT

# A module may import from its own part, from lower levels, and the type aliases.
LEVELS = [
    {"layers"},
    {"backbones", "pixels"},
    {"core"},
    {"compnet", "teaching"},
    {"data", "scenes"},
    {"explaining", "serving"},
    {"evaluation"},
    {"workflows"},
    {"cli", "__init__"},
]


def test_imports_run_one_way():
    level_of = {part: level for level, parts in enumerate(LEVELS) for part in parts}
    for path in (ROOT / "comp_keras").rglob("*.py"):
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            module = getattr(node, "module", None) or ""
            assert not module.startswith("keras.src"), path
            if module.split(".")[0] == "comp_keras" and module != "comp_keras.core.aliases":
                part = module.split(".")[1] if "." in module else node.names[0].name
                assert part == own or level_of[part] < level_of[own], f"{path} imports {module}"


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


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "comp_keras", source / "comp_keras")
    for name in ("comp_keras_main.py", "setup.cfg", "pyproject.toml", "README.md"):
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
    result = subprocess.run(
        [sys.executable, "-S", target / "bin" / "comp-keras", "demo", "--out", "here"],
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
