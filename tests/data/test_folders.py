import os
import unicodedata

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from comp_keras.data import ImageFolder, read_boxes, read_image, read_images
from tests.helpers import NAMES, small_net, write_disc_photos, write_folder


def test_clutter_is_ignored_and_other_files_are_reported(tmp_path):
    write_folder(tmp_path, 2)
    junk = [".DS_Store", "blue/._0.png", "blue/Thumbs.db", "blue/.ipynb_checkpoints/0.png"]
    for name in (*junk, ".ipynb_checkpoints/a.png", "__MACOSX/a.png", "blue/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("junk")
    folder = ImageFolder(tmp_path)
    assert (folder.class_names, len(folder)) == (NAMES, 6)
    assert "skipped 1 other files" in folder.summary()
    pixels, labels = next(iter(folder.dataset((8, 10))))
    assert pixels.shape == (6, 8, 10, 3)
    assert_array_equal(2 - np.mean(pixels, axis=(1, 2)).argmax(axis=1), labels)


def test_classes_are_matched_by_name(tmp_path):
    write_folder(tmp_path, 1)
    (tmp_path / "grün").rename(tmp_path / unicodedata.normalize("NFD", "grün"))
    assert_array_equal(ImageFolder(tmp_path, ["other", *NAMES[::-1]]).labels, [3, 2, 1])
    with pytest.raises(ValueError, match="blue is not one of the model's classes"):
        ImageFolder(tmp_path, NAMES[1:])


def test_broken_folders_are_named(tmp_path):
    write_folder(tmp_path, 1)
    whole = (tmp_path / "blue" / "0.png").read_bytes()
    (tmp_path / "blue" / "cut.png").write_bytes(whole[:200])
    (tmp_path / "blue" / "empty.jpg").touch()
    for row, name in ((1, "cut"), (2, "empty")):
        with pytest.raises(ValueError, match=rf"{name}\.\w+ is not a readable"):
            ImageFolder(tmp_path).read(row)
    with pytest.raises(ValueError, match="no class folders"):
        ImageFolder(tmp_path / "blue")
    (tmp_path / "nothing").mkdir()
    with pytest.raises(ValueError, match="nothing is empty"):
        ImageFolder(tmp_path)


def test_links_stray_files_and_splits_make_no_class(tmp_path):
    folder = write_folder(tmp_path / "train", 2)
    (folder / "blue" / "up").symlink_to("../..")
    (folder / "blue" / "other").symlink_to(f"../{NAMES[1]}")
    (folder / "blue" / "notes.txt").write_text("P1 left cheek\n")
    (folder / "m.keras.progress").mkdir()
    assert np.bincount(ImageFolder(folder).labels).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="splits"):
        ImageFolder(tmp_path)


def test_a_name_that_is_not_utf8_is_spelled_out(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    (write_folder(tmp_path, 1) / "blue").rename(tmp_path / name)
    assert ImageFolder(tmp_path).class_names[0] == r"caf\xe9"
    assert small_net(class_names=[name, "b", "c"]).class_names[0] == r"caf\xe9"


def test_letter_case_matters_only_between_classes_that_differ_in_nothing_else(tmp_path):
    write_folder(tmp_path, 1)
    upper = [name.upper() for name in NAMES[::-1]]
    assert_array_equal(ImageFolder(tmp_path, upper).labels, [2, 1, 0])
    assert_array_equal(ImageFolder(tmp_path, ["BLUE", *NAMES]).labels, [1, 2, 3])


def test_a_refused_permission_is_named_for_a_folder_and_for_an_image(tmp_path, monkeypatch):
    def refuse(path, *_, **__):
        raise PermissionError(13, "Permission denied", str(path))

    folder, scan = write_folder(tmp_path, 1), os.scandir
    monkeypatch.setattr(os, "scandir", lambda p: (refuse if str(p).endswith("blue") else scan)(p))
    with pytest.warns(UserWarning, match=r"Skipped the folder .*blue \(Permission denied\)"):
        assert len(read_images(folder)) == 2
    monkeypatch.setattr(Image, "open", refuse)
    with pytest.raises(PermissionError, match=r"0\.png \(Permission denied\)\. Get the"):
        read_image(folder / "blue" / "0.png")


def test_every_photo_with_a_damaged_header_is_named(tmp_path):
    labels = write_disc_photos(tmp_path, 3)
    for name in ("0.png", "2.png"):
        (tmp_path / name).write_bytes(b"damaged")
    with pytest.warns(UserWarning, match=r"(?s)2 unreadable images.*0\.png.*2\.png"):
        assert len(read_boxes(labels)) == 1
