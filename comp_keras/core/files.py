"""Writing files safely: whole or not at all, by one process at a time, and with clear errors."""

import contextlib
import errno
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from comp_keras.core.aliases import PathLike

_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space, or choose another place."),
    **dict.fromkeys((errno.EACCES, errno.EPERM), "Get the permission, or choose another place."),
    errno.ENOENT: "Make its folder first, or choose another place.",
    errno.EISDIR: "Name a file, not a folder.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
}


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
    """Make an error of the operating system, such as a full disk, name the file and a remedy."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        remedy = _REMEDIES.get(error.errno, "Choose another place.")
        raise type(error)(f"Cannot write to {path} ({error.strerror}). {remedy}") from error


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
