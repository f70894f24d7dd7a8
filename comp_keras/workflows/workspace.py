"""Where a training command keeps its progress, so that it can resume."""

import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras

from comp_keras.core.aliases import Note


class Workspace:
    """A folder beside the output. It is kept only for the same arguments and input files.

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
        self.folder = self.out.with_name(f"{self.out.name}.progress")
        stamps = [(str(p), p.stat().st_size, p.stat().st_mtime_ns) for p in inputs if p.is_file()]
        fingerprint = hashlib.sha256(
            ascii((sorted(arguments.items()), stamps)).encode()
        ).hexdigest()
        stamp = self.folder / "fingerprint"
        if stamp.is_file() and stamp.read_text() == fingerprint:
            note(f"Resuming from {self.folder}.")
            return
        if stamp.is_file():
            note(f"Starting anew, since the arguments or files differ from those of {self.folder}.")
            shutil.rmtree(self.folder)
        elif self.folder.exists() and any(self.folder.iterdir()):
            raise FileExistsError(f"{self.folder} is in the way. Move it, or choose another --out.")
        self.folder.mkdir(exist_ok=True)
        stamp.write_text(fingerprint)

    def resume(self) -> tuple[keras.Model | None, int]:
        """Return the last checkpoint, if any, and the number of epochs that it has seen."""
        saved = {int(path.stem.removeprefix("epoch-")): path for path in self._checkpoints()}
        return (keras.saving.load_model(saved[max(saved)]), max(saved)) if saved else (None, 0)

    def checkpoint(self, model: keras.Model, epochs_done: int) -> None:
        older = self._checkpoints()
        self._save(model, self.folder / f"epoch-{epochs_done}.keras")
        for path in older:
            path.unlink()

    def callback(self, model: keras.Model) -> keras.callbacks.Callback:
        return keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: self.checkpoint(model, epoch + 1)
        )

    def finish(self, model: keras.Model) -> None:
        self._save(model, self.out)
        shutil.rmtree(self.folder)
        self.note(f"Saved {self.out}.")

    def _checkpoints(self) -> list[Path]:
        return list(self.folder.glob("epoch-*.keras"))

    def _save(self, model: keras.Model, path: Path) -> None:
        """Put a file in place whole, so that an older one survives a failure."""
        draft = self.folder / "draft.keras"
        model.save(draft)
        draft.replace(path)
