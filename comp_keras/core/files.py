"""Writing files safely: whole or not at all, by one process at a time, and with clear errors."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from comp_keras.core.aliases import PathLike


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write to, and then move that file to `path`.

    If the block fails, an existing file at `path` stays as it was.
    """
    target = Path(path).resolve()  # If `path` is a link, it goes on pointing to the new file.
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
    """Make an error of the operating system, such as a full disk, name what was being written."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise type(error)(
            f"Cannot write to {path} ({error.strerror}). Free some space, or choose another place."
        ) from error


@contextlib.contextmanager
def exclusive_lock(path: Path, busy_message: str) -> Iterator[None]:
    """Hold a lock file during a block. If it is held already, raise `FileExistsError` at once.

    The operating system releases the lock when its process dies, so a killed run blocks no other.
    """
    lock = filelock.FileLock(path, timeout=0)
    with named_write_errors(path.parent):
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise FileExistsError(busy_message) from error
    try:
        yield
    finally:
        lock.release()
