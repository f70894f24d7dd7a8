import pytest
from matplotlib.figure import Figure
from PIL import Image

from comp_keras.cli.outputs import Inputs, Pictures
from comp_keras.cli.train import claimed_cache
from comp_keras.cli.workspace import Workspace
from comp_keras_main import main
from tests.helpers import small_cnn, write_folder


def test_progress_is_kept_only_for_the_same_arguments_and_files(tmp_path):
    photo, kept = tmp_path / "photo.png", []
    photo.write_text("a")
    for seed, change in ((0, False), (0, False), (1, False), (1, True), (1, False)):
        if change:
            photo.write_text("ab")
        with Workspace(tmp_path / "m.keras", {"seed": seed}, [photo], print) as workspace:
            mark = workspace.folder / "mark"
        kept.append(mark.exists())
        mark.touch()
    assert kept == [False, True, False, False, True]


def test_a_second_run_and_an_output_that_is_an_input_are_refused(tmp_path):
    out = tmp_path / "m.keras"
    with Workspace(out, {"seed": 0}, [], print) as first:
        with pytest.raises(FileExistsError, match="Another run"):
            Workspace(out, {"seed": 1}, [], print)
        assert (first.folder / "fingerprint").is_file()
    out.touch()
    (tmp_path / "link.keras").symlink_to(out)
    with pytest.raises(ValueError, match="is an input"):
        Workspace(out, {}, [tmp_path / "link.keras"], print)


def test_pictures_get_legal_names_of_their_own_and_spare_the_inputs(tmp_path):
    (tmp_path / "b_map.png").write_text("input")
    pictures, figure = Pictures(tmp_path, Inputs([tmp_path / "b_map.png"])), Figure((0.1, 0.1))
    stems = ("a", "A", "a_2", "b", "ü" * 120, "ü" * 121)
    names = [pictures.save(figure, stem, "map").name for stem in stems]
    assert names[:4] == ["a_map.png", "A_2_map.png", "a_2_2_map.png", "b_2_map.png"]
    assert sorted(names) == sorted({path.name for path in tmp_path.iterdir()} - {"b_map.png"})
    assert (tmp_path / "b_map.png").read_text() == "input"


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
    with claimed_cache(cache):
        assert main(list(map(str, command))) == 1
    assert "Another run uses" in capsys.readouterr().err
