import errno

import keras
import pytest


def test_a_save_that_fails_leaves_the_earlier_file(adapted, tmp_path, monkeypatch):
    def fill_the_disk(_, path):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "m.keras").write_text("earlier")
    monkeypatch.setattr(keras.Model, "save", fill_the_disk)
    with pytest.raises(OSError, match=r"m\.keras \(No space"):
        adapted.save(tmp_path / "m.keras")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
