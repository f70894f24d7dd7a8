"""Where commands write: checked before long work, never over an input, and under legal names."""

import itertools
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

from comp_keras.core.class_names import folded_name
from comp_keras.core.files import atomic_write

_LONGEST_STEM = 200  # Bytes. Most file systems take names of 255.


class Inputs:
    """The files that a command reads, known again under any other path or link."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._identities = set(map(_identity, paths)) - {None}

    def __contains__(self, path: Path) -> bool:
        return _identity(path) in self._identities

    def refuse(self, path: Path, flag: str) -> None:
        if path in self:
            raise ValueError(f"{flag} would write over {path}, which is an input. Choose another.")


class Pictures:
    """A folder in which each picture gets a name of its own, which no input has."""

    def __init__(self, folder: Path, inputs: Inputs) -> None:
        require_writable(folder)
        self.folder, self._inputs = folder, inputs
        self._numbers: dict[str, int] = {}  # The next to try, for each name that is taken.

    def save(self, figure: Figure, stem: str, kind: str = "") -> Path:
        """Write `stem_kind.png`, with a number after the stem if that name is taken."""
        while len(os.fsencode(stem)) > _LONGEST_STEM:
            stem = stem[:-1]
        ending = f"_{kind}.png" if kind else ".png"
        plain = folded_name(stem + ending)
        for number in itertools.count(self._numbers.get(plain, 1)):
            path = self.folder / ((f"{stem}_{number}" if number > 1 else stem) + ending)
            if folded_name(path.name) not in self._numbers and path not in self._inputs:
                break
        self._numbers |= {folded_name(path.name): 2, plain: number + 1}
        with atomic_write(path) as draft:
            figure.savefig(draft)
        return path


def check_model_path(out: Path) -> None:
    """Refuse a path at which no model could be saved."""
    if out.suffix != ".keras" or out.is_dir():
        raise ValueError(f"--out must be a file that ends in .keras, but is {out}.")
    require_writable(out.parent)


def require_writable(folder: Path) -> None:
    """Make a folder, and refuse it before any long work if it cannot be written to."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(
            f"Cannot write to {folder} ({error.strerror}). Choose another folder."
        ) from error


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
