"""The folder in which `train` and `teach` keep their progress, so that a killed run can resume.

For `--out m.keras` the folder is `m.keras.progress`. It holds a lock file, a fingerprint of the
run, the latest checkpoint, and whatever the command caches. It is deleted once the model is saved.
"""

import argparse
import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import keras

from comp_keras.cli.outputs import InputFiles, note
from comp_keras.core.files import atomic_write, exclusive_lock, named_write_errors
from comp_keras.core.saved_files import FORMAT_VERSION
from comp_keras.data.images import PROGRESS_SUFFIX, walk_files
from comp_keras.models.base import Wrapper

_FINGERPRINT_FILE, _LOCK_FILE = "fingerprint", "lock"
# These arguments do not change what is trained.
_WITHOUT_EFFECT = ("out", "restart", "show_settings", "plain", "cache")


class Workspace:
    """The progress folder of one run. Get it from `open_workspace`."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.folder = out.with_name(out.stem + PROGRESS_SUFFIX)
        self.finished = False

    def load_checkpoint(self) -> tuple[keras.Model | None, int]:
        """Return the latest checkpoint and the epochs that it has trained, or else None and 0."""
        saved = {int(path.stem.removeprefix("epoch-")): path for path in self._checkpoints()}
        return (keras.saving.load_model(saved[max(saved)]), max(saved)) if saved else (None, 0)

    def save_checkpoint(self, model: Wrapper, epochs_done: int) -> None:
        """Save the model, and only then delete the earlier checkpoint."""
        earlier = self._checkpoints()
        model.save(self.folder / f"epoch-{epochs_done}.keras")
        for path in earlier:
            path.unlink()

    def checkpoint_callback(self, model: Wrapper) -> keras.callbacks.Callback:
        """Return a callback for `fit` that saves a checkpoint after each epoch."""
        return keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: self.save_checkpoint(model, epoch + 1)
        )

    def cached(self, name: str, compute: Callable[[], Any]) -> Any:
        """Return the result of `compute`, which must be JSON data. A resumed run reads it back."""
        path = self.folder / f"{name}.json"
        if not path.is_file():
            text = json.dumps(compute())
            with atomic_write(path) as draft:
                draft.write_text(text, "ascii")
        return json.loads(path.read_bytes())

    def finish(self, model: keras.Model) -> None:
        """Save the trained model as the command's output, and discard the progress."""
        if isinstance(model, Wrapper):  # Its `save` is atomic already, and Keras's own is not.
            model.save(self.out)
        else:
            with atomic_write(self.out) as draft:
                model.save(draft)
        self.clear()
        self.finished = True
        note(f"Saved {self.out}.")

    @property
    def has_progress(self) -> bool:
        """Whether the folder holds a checkpoint, features or masks."""
        others = (self.folder / name for name in ("features", "masks.json"))
        return bool(self._checkpoints()) or any(path.exists() for path in others)

    def clear(self) -> None:
        """Delete everything in the folder except the lock file."""
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != _LOCK_FILE:
                path.unlink()

    def _checkpoints(self) -> list[Path]:
        return list(self.folder.glob("epoch-*.keras"))


@contextlib.contextmanager
def open_workspace(args: argparse.Namespace, input_files: Iterable[Path]) -> Iterator[Workspace]:
    """Lock the workspace of `args.out` during a block, so that no second run can use it.

    An earlier run resumes if it had the same arguments and the same files, which are `input_files`
    and those of `args.backbone`. Any other's progress stays until the user passes `--restart`.
    """
    backbone = Path(args.backbone)
    weights = walk_files(backbone) if backbone.is_dir() else [backbone]
    files = [path for path in (*input_files, *weights) if path.is_file()]
    InputFiles(files).refuse_as_output(args.out, "--out")
    fingerprint = _fingerprint(args, files)

    workspace = Workspace(args.out)
    _make_folder(workspace.folder)
    busy = f"Another run is training {args.out}. Wait for it, or choose another --out."
    with exclusive_lock(workspace.folder / _LOCK_FILE, busy):
        _resume_or_clear(workspace, fingerprint, args.restart)
        yield workspace
    if workspace.finished:  # Windows cannot delete the lock file while it is held.
        shutil.rmtree(workspace.folder, ignore_errors=True)


def _fingerprint(args: argparse.Namespace, files: Iterable[Path]) -> str:
    """Hash the arguments, and each file's place, size and time of its last change."""

    def resolved(value: Any) -> Any:
        return str(value.resolve()) if isinstance(value, Path) else value

    options = {name: value for name, value in vars(args).items() if name not in _WITHOUT_EFFECT}
    if Path(args.backbone).exists():
        options["backbone"] = Path(args.backbone)
    stats = [(resolved(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    run = (FORMAT_VERSION, sorted(keras.tree.map_structure(resolved, options).items()), stats)
    return hashlib.sha256(ascii(run).encode()).hexdigest()


def _make_folder(folder: Path) -> None:
    """Make the progress folder. Refuse one that holds the user's files, since it gets cleared."""
    with named_write_errors(folder):
        names = {path.name for path in folder.glob("*")}
        if folder.is_file() or (names and not names & {_FINGERPRINT_FILE, _LOCK_FILE}):
            raise FileExistsError(f"{folder} is in the way. Move it, or choose another --out.")
        folder.mkdir(exist_ok=True)


def _resume_or_clear(workspace: Workspace, fingerprint: str, restart: bool) -> None:
    folder, stored = workspace.folder, workspace.folder / _FINGERPRINT_FILE
    with named_write_errors(folder):
        if stored.is_file() and not restart:
            if stored.read_text() == fingerprint:
                note(f"Resuming from {folder}.")
                return
            if workspace.has_progress:
                raise FileExistsError(
                    f"{folder} holds the progress of a run with other arguments or files. Repeat "
                    "that command to resume, pass --restart to discard it, or choose another --out."
                )
        workspace.clear()
        stored.write_text(fingerprint)
