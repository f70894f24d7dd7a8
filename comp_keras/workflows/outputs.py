"""Where commands write: folders that are checked before long work, and names for pictures."""

import itertools
import tempfile
from pathlib import Path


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


def picture_path(folder: Path, image: Path, kind: str, taken: set[str]) -> Path:
    """Name a picture after its image, with a number if another image of this run has that name."""
    numbered = (f"{image.stem}_{number}" for number in itertools.count(2))
    stem = next(s for s in itertools.chain([image.stem], numbered) if s.casefold() not in taken)
    taken.add(stem.casefold())
    return folder / f"{stem}_{kind}.png"
