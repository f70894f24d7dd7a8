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
    try:
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=target.parent) as folder:
            draft = Path(folder, Path(path).name)
            yield draft
            if target.is_file():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        if isinstance(error, BrokenPipeError) or error.errno is None:
            raise
        raise type(error)(
            f"Cannot write {path} ({error.strerror}). Free some space, or choose another place."
        ) from error
