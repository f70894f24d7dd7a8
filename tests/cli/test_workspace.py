"""Resuming, locks, the feature cache, and the names of written files."""

import argparse
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from PIL import Image

from comp_keras.cli.outputs import InputFiles, PictureFolder
from comp_keras.cli.train import locked_cache
from comp_keras.cli.workspace import open_workspace
from comp_keras_main import main
from tests.helpers import small_cnn, write_folder


def arguments(out, **changes):
    usual = {"out": out, "data": out.parent, "backbone": "VGG16", "seed": 0, "restart": False}
    return argparse.Namespace(**usual | changes)


def test_progress_is_resumed_or_kept_until_the_user_discards_it(tmp_path, monkeypatch):
    def resumes(photo, **changes):
        with open_workspace(arguments(tmp_path / "m.keras", **changes), [photo]) as workspace:
            had_progress = workspace.has_progress
            (workspace.folder / "epoch-1.keras").touch()
        return had_progress

    monkeypatch.chdir(tmp_path)
    (photo := tmp_path / "photo.png").write_text("a")
    with open_workspace(arguments(tmp_path / "m.keras", seed=5), [photo]):
        pass  # A run that got nowhere is in no other's way.
    assert not resumes(photo)
    assert resumes(Path("photo.png"), data=Path(), show_settings=True)
    with pytest.raises(FileExistsError, match="--restart"):
        resumes(photo, seed=1)
    assert resumes(photo)
    photo.write_text("ab")
    with pytest.raises(FileExistsError, match="--restart"):
        resumes(photo)
    assert not resumes(photo, restart=True)


def test_a_second_run_and_an_output_that_is_an_input_are_refused(tmp_path):
    out = tmp_path / "m.keras"
    with open_workspace(arguments(out), []) as first:
        with (
            pytest.raises(FileExistsError, match="Another run"),
            open_workspace(arguments(out, seed=1), []),
        ):
            pass
        assert (first.folder / "fingerprint").is_file()
    out.touch()
    (tmp_path / "link.keras").symlink_to(out)
    with (
        pytest.raises(ValueError, match="is an input"),
        open_workspace(arguments(out), [tmp_path / "link.keras"]),
    ):
        pass


def test_pictures_get_legal_names_of_their_own_and_spare_the_inputs(tmp_path):
    (tmp_path / "b_map.png").write_text("input")
    pictures, figure = (
        PictureFolder(tmp_path, InputFiles([tmp_path / "b_map.png"])),
        Figure((0.1, 0.1)),
    )
    stems = ("a", "A", "a_2", "b", "ü" * 120, "ü" * 121)
    names = [pictures.save(figure, stem, "map").name for stem in stems]
    assert names[:4] == ["a_map.png", "A_2_map.png", "a_2_2_map.png", "b_2_map.png"]
    assert sorted(names) == sorted({path.name for path in tmp_path.iterdir()} - {"b_map.png"})
    assert (tmp_path / "b_map.png").read_text() == "input"


def test_a_picture_replaces_one_of_an_earlier_run_but_no_other_file(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "b.png")
    for _ in range(2):
        pictures = PictureFolder(tmp_path, InputFiles([]))
        names = [pictures.save(Figure((0.1, 0.1)), stem).name for stem in "ab"]
        assert names == ["a.png", "b_2.png"]
    assert Image.open(tmp_path / "b.png").size == (4, 4)


def test_a_second_run_with_more_images_reuses_the_features_of_the_others(tmp_path, capsys):
    folder, cache = write_folder(tmp_path / "data", 3), tmp_path / "data" / "blue"
    small_cnn().save(tmp_path / "base.keras")
    command = ["train", folder, "--backbone", tmp_path / "base.keras", "--recipe", "paper"]
    command += ["--epochs", 0, "--layers", "pool2", "--cache", cache, "--out", tmp_path / "m.keras"]
    assert main(list(map(str, command))) == 0
    first = capsys.readouterr().err
    assert "Adapting took" in first and "from the cache" not in first
    Image.new("RGB", (40, 40), "blue").save(folder / "blue" / "00.png")
    assert main(list(map(str, command))) == 0
    second = capsys.readouterr().err
    assert "10 images in 3 classes\n" in second
    assert int(second.split("Took the features of ")[1].split()[0]) >= 9
    with locked_cache(cache):
        assert main(list(map(str, command))) == 1
    assert "Another run uses" in capsys.readouterr().err
