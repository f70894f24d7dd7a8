from pathlib import Path

from comp_keras.workflows.outputs import picture_path
from comp_keras.workflows.workspace import Workspace


def test_progress_is_kept_only_for_the_same_arguments_and_files(tmp_path):
    photo, kept = tmp_path / "photo.png", []
    photo.write_text("a")
    for seed, change in ((0, False), (0, False), (1, False), (1, True), (1, False)):
        if change:
            photo.write_text("ab")
        mark = Workspace(tmp_path / "m.keras", {"seed": seed}, [photo], print).folder / "mark"
        kept.append(mark.exists())
        mark.touch()
    assert kept == [False, True, False, False, True]


def test_pictures_differ_in_more_than_letter_case():
    taken = set()
    paths = [picture_path(Path(), Path(name), "map", taken) for name in ("a.jpg", "A.png")]
    assert [path.name for path in paths] == ["a_map.png", "A_2_map.png"]
