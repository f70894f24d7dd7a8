"""Training a CompositionalNet so that a killed run goes on where it was."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import keras

from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Array
from comp_keras.core.atomic import named_write_errors
from comp_keras.core.photos import Photos
from comp_keras.data.folders import LabelledImages
from comp_keras.workflows.workspace import Workspace

_BATCH_SIZE = 16


def train(
    new_model: CompositionalNet,
    data: LabelledImages | Photos,
    backgrounds: Sequence[Array],
    workspace: Workspace,
    *,
    epochs: int | None,
    verbose: int,
    cache: Path | None = None,
) -> CompositionalNet:
    """Adapt and train a model of a known image size, or go on with the workspace's checkpoint.

    The features are kept in the file `cache`, or else in the workspace.
    """
    resumed, epochs_done = workspace.resume()
    model = resumed or new_model
    assert model.image_size is not None
    epochs = model.recipe.epochs if epochs is None else epochs
    callbacks = [workspace.callback(model)]
    if epochs and not resumed:  # Adapting is worth a checkpoint of its own.
        callbacks.append(
            keras.callbacks.LambdaCallback(on_train_begin=lambda _: workspace.checkpoint(model, 0))
        )
    batches = data
    if isinstance(data, LabelledImages):
        batches = data.dataset(
            model.image_size,
            _BATCH_SIZE,
            shuffle=True,
            keep_aspect_ratio=model.keep_aspect_ratio,
            seed=model.seed,
        )
    model.fit(
        batches,
        backgrounds=None if resumed else backgrounds,
        batch_size=model.recipe.batch_size,
        cache_features=cache or workspace.folder / "features",
        epochs=epochs,
        initial_epoch=epochs_done,
        callbacks=callbacks,
        verbose=verbose,
    )
    return model


@contextlib.contextmanager
def claimed_cache(folder: Path | None) -> Iterator[Path | None]:
    """Yield the file for the features in a folder, which no other run uses meanwhile."""
    if folder is None:
        yield None
        return
    # The names are hidden, so that they count as neither images nor strays among the data.
    lock = filelock.FileLock(folder / ".comp_keras-lock", timeout=0)
    if folder.is_file():
        raise ValueError(f"--cache must name a folder, but {folder} is a file.")
    with named_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise ValueError(
                f"Another run uses {folder}. Wait, or choose another --cache."
            ) from error
    try:
        yield folder / ".comp_keras-features"
    finally:
        lock.release()
