"""What the commands print, and where they write.

Results go to standard output and everything else to standard error, so that results can be piped.
A command checks its output paths before any long work, and never writes over one of its inputs.
"""

import contextlib
import csv
import io
import itertools
import json
import logging
import math
import os
import sys
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from matplotlib.figure import Figure
from PIL import Image
from tqdm import tqdm

from comp_keras.core.class_names import folded_name
from comp_keras.core.files import atomic_write, named_write_errors

# Most file systems allow names of 255 bytes. This limit leaves room for a number and an ending.
_MAX_STEM_BYTES = 200
_SIGNED_CHARACTERS = 100_000  # A report's title comes before its signature, and holds two paths.
_FORMULA_STARTS = ("=", "+", "-", "@")  # A spreadsheet runs a cell that starts with one of these.


def start_quietly() -> None:
    """Start TensorFlow's runtime now, and keep the libraries' log messages out of the output."""
    for name in ("tensorflow", "absl", "huggingface_hub", "tf2onnx"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.formatwarning = lambda message, *_, **__: f"comp-keras: warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file name may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    tf.zeros(1)


def note(text: str) -> None:
    """Print a remark or a report of progress on standard error, above any progress bar."""
    tqdm.write(text, file=sys.stderr)
    sys.stderr.flush()


def print_json(content: Any) -> None:
    """Print one line of strict JSON. NaN and infinity, which JSON lacks, become null."""
    finite = keras.tree.map_structure(
        lambda value: None if isinstance(value, float) and not math.isfinite(value) else value,
        content,
    )
    print(json.dumps(finite), flush=True)


def progress_to_stderr() -> contextlib.AbstractContextManager[Any]:
    """Send what Keras prints during a block, such as its progress bars, to standard error."""
    return contextlib.redirect_stdout(sys.stderr)


def require_writable(folder: Path) -> None:
    """Make a folder if it is missing, and raise an error if no file can be written in it."""
    with named_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def require_writable_file(path: Path, flag: str) -> None:
    """Raise an error if no file could be written at `path`, which the user chose with `flag`."""
    require_writable(path.parent)
    with named_write_errors(path):
        if path.is_dir():
            raise ValueError(f"{flag} must give a file, but {path} is a folder. Choose another.")
        if path.is_symlink():  # The file is written where the link points.
            tempfile.TemporaryFile(dir=path.resolve().parent).close()


def check_model_path(out: Path) -> None:
    """Raise an error if no model could be saved at this path."""
    if out.suffix != ".keras":
        raise ValueError(f"--out must be a file that ends in .keras, but is {out}.")
    require_writable_file(out, "--out")


def require_own_file(path: Path, signature: str, flag: str) -> None:
    """Raise an error if a file exists whose start lacks the text that ours of that kind have."""
    if path.is_file():
        with path.open(encoding="utf-8", errors="replace") as file:
            if signature not in file.read(_SIGNED_CHARACTERS):
                raise FileExistsError(
                    f"{flag} would write over {path}, which comp_keras did not write. Move it, or "
                    "choose another folder."
                )


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_write(path) as draft:
        figure.savefig(draft)


def save_page(page: str, path: Path) -> None:
    """Write an HTML page. Bytes of file names that are not UTF-8 become question marks."""
    with atomic_write(path) as draft:
        draft.write_text(page, "utf-8", "replace")


def save_table(columns: Sequence[str], rows: Iterable[Iterable[str | float]], path: Path) -> None:
    """Write a CSV file with text in quotes. File names are treated as in `save_page`."""
    with (
        atomic_write(path) as draft,
        draft.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        print(",".join(columns), file=file)
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows(map(csv_cell, row) for row in rows)


def csv_cell(value: str | float) -> str | float:
    """Leave NaN blank, and put an apostrophe before text that a spreadsheet would run."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) else value
    return "" if math.isnan(value) else round(value, 6)


class InputFiles:
    """The files that a command reads. `in` recognises them under any other path or link too."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._identities = set(map(_file_identity, paths)) - {None}

    def __contains__(self, path: Path) -> bool:
        return _file_identity(path) in self._identities

    def refuse_as_output(self, path: Path, flag: str) -> None:
        """Raise an error if `path`, which the user chose with `flag`, is one of these files."""
        if path in self:
            raise ValueError(f"{flag} would write over {path}, which is an input. Choose another.")


class PictureFolder:
    """Saves figures in a folder. One may replace an earlier run's figure, but no other file."""

    def __init__(self, folder: Path, inputs: InputFiles) -> None:
        require_writable(folder)
        self.folder, self._inputs = folder, inputs
        # For each file name that is taken, the number to try next. Names are compared without
        # letter case, as the file systems of macOS and Windows compare them.
        self._next_number: dict[str, int] = {}

    def save(self, figure: Figure, stem: str, kind: str = "") -> Path:
        """Write `stem_kind.png`, or `stem_2_kind.png` and so on if that name is taken."""
        while len(os.fsencode(stem)) > _MAX_STEM_BYTES:
            stem = stem[:-1]
        ending = f"_{kind}.png" if kind else ".png"
        unnumbered = folded_name(stem + ending)
        for number in itertools.count(self._next_number.get(unnumbered, 1)):
            path = self.folder / ((f"{stem}_{number}" if number > 1 else stem) + ending)
            if folded_name(path.name) not in self._next_number and self._may_write(path):
                break
        self._next_number |= {folded_name(path.name): 2, unnumbered: number + 1}
        save_figure(figure, path)
        return path

    def _may_write(self, path: Path) -> bool:
        return _file_identity(path) is None or (path not in self._inputs and _is_figure(path))


def _is_figure(path: Path) -> bool:
    """Tell whether Matplotlib wrote a file. It names itself in the metadata of each PNG."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return str(image.info.get("Software")).startswith("Matplotlib")
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def _file_identity(path: Path) -> tuple[int, int] | None:
    """Return a file's device and inode, or None if it does not exist."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
