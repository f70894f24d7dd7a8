"""Writing a file so that it appears whole or not at all."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from comp_keras.core.aliases import PathLike


@contextlib.contextmanager
def written_aside(path: PathLike) -> Iterator[Path]:
    """Yield a draft's path, and move what was written there into place. Else the old file stays."""
    target = Path(path).resolve()  # A link keeps pointing to the file.
    with (
        named_write_errors(path),
        tempfile.TemporaryDirectory(prefix=".writing-", dir=target.parent) as folder,
    ):
        draft = Path(folder, Path(path).name)
        yield draft
        if target.is_file():
            shutil.copymode(target, draft)
        draft.replace(target)


@contextlib.contextmanager
def named_write_errors(path: PathLike) -> Iterator[None]:
    """Make the system's errors, such as that of a full disk, say what could not be written."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise type(error)(
            f"Cannot write to {path} ({error.strerror}). Free some space, or choose another place."
        ) from error
