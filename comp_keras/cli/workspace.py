"""Where a training command keeps its progress, so that it can resume."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import filelock
import keras

from comp_keras.cli.outputs import Inputs
from comp_keras.core.aliases import Note
from comp_keras.core.files import atomic_write, named_write_errors
from comp_keras.data.images import PROGRESS_SUFFIX
from comp_keras.models.base import FORMAT_VERSION

_STAMP, _LOCK = "fingerprint", "lock"


class Workspace:
    """A folder beside the output. It is kept only for the same arguments and input files.

    One run at a time holds it, until that leaves its `with` block or ends.

    Args:
        out: Where the finished model goes.
        arguments: The command's, by name.
        inputs: The files that it reads, which are told apart by size and time.
        note: Says whether the run resumes.
    """

    def __init__(
        self, out: Path, arguments: dict[str, Any], inputs: Iterable[Path], note: Note
    ) -> None:
        self.out, self.note = out, note
        self.folder = self.out.with_name(self.out.stem + PROGRESS_SUFFIX)
        inputs = [path for path in inputs if path.is_file()]
        Inputs(inputs).refuse(out, "--out")
        stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in inputs]
        run = (FORMAT_VERSION, sorted(arguments.items()), stamps)
        with named_write_errors(self.folder):
            self._claim()
            self._keep_or_clear(hashlib.sha256(ascii(run).encode()).hexdigest())

    def __enter__(self) -> "Workspace":
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def resume(self) -> tuple[keras.Model | None, int]:
        """Return the last checkpoint, if any, and the number of epochs that it has seen."""
        saved = {int(path.stem.removeprefix("epoch-")): path for path in self._checkpoints()}
        return (keras.saving.load_model(saved[max(saved)]), max(saved)) if saved else (None, 0)

    def checkpoint(self, model: keras.Model, epochs_done: int) -> None:
        older = self._checkpoints()
        model.save(self.folder / f"epoch-{epochs_done}.keras")
        for path in older:
            path.unlink()

    def cached(self, name: str, work: Callable[[], Any]) -> Any:
        """Return what some work gives as JSON data. A run that resumes does not do it again."""
        path = self.folder / f"{name}.json"
        if not path.is_file():
            text = json.dumps(work())
            with atomic_write(path) as draft:
                draft.write_text(text, "ascii")
        return json.loads(path.read_bytes())

    def callback(self, model: keras.Model) -> keras.callbacks.Callback:
        return keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: self.checkpoint(model, epoch + 1)
        )

    def finish(self, model: keras.Model) -> None:
        with atomic_write(self.out) as draft:  # A plain Keras model would write in place.
            model.save(draft)
        self._clear()
        self._lock.release()
        shutil.rmtree(self.folder, ignore_errors=True)
        self.note(f"Saved {self.out}.")

    def _checkpoints(self) -> list[Path]:
        return list(self.folder.glob("epoch-*.keras"))

    def _claim(self) -> None:
        names = {path.name for path in self.folder.glob("*")}
        if self.folder.is_file() or (names and not names & {_STAMP, _LOCK}):
            raise FileExistsError(f"{self.folder} is in the way. Move it, or choose another --out.")
        self.folder.mkdir(exist_ok=True)
        self._lock = filelock.FileLock(self.folder / _LOCK, timeout=0)
        try:
            self._lock.acquire()
        except filelock.Timeout as error:
            raise FileExistsError(
                f"Another run is training {self.out}. Wait for it, or choose another --out."
            ) from error

    def _keep_or_clear(self, fingerprint: str) -> None:
        stamp = self.folder / _STAMP
        if stamp.is_file() and stamp.read_text() == fingerprint:
            self.note(f"Resuming from {self.folder}.")
            return
        if stamp.is_file():
            self.note(f"Starting anew: the arguments or files differ from those of {self.folder}.")
        self._clear()
        stamp.write_text(fingerprint)

    def _clear(self) -> None:
        for path in self.folder.iterdir():
            if path.name != _LOCK:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
