"""`comp-keras train`

Training a CompositionalNet so that a killed run goes on where it was.
"""

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import keras

from comp_keras.cli.console import note, progress_mode, progress_to_stderr
from comp_keras.cli.loading import files_of, load_backbone, load_data, open_workspace, readable
from comp_keras.cli.outputs import check_model_path
from comp_keras.cli.workspace import Workspace
from comp_keras.compnet.batches import MAX_BACKGROUNDS
from comp_keras.compnet.model import CompositionalNet, compositional_net
from comp_keras.core.aliases import Array
from comp_keras.core.files import named_write_errors
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import at_most
from comp_keras.data.folders import ImageFolder, LabelledImages
from comp_keras.data.images import image_files, read_small
from comp_keras.data.photos import Photos


def run(args: argparse.Namespace) -> None:
    check_model_path(args.out)
    progress = Progress(verbose=True)
    with claimed_cache(args.cache) as cache:
        with progress.timed("reading"):
            model, data, backgrounds, files = _read(args)
        with open_workspace(args, files) as workspace, progress_to_stderr():
            with progress.timed("training"):
                options = {"epochs": args.epochs, "verbose": progress_mode(), "cache": cache}
                model = train(model, data, backgrounds, workspace, **options)
            with progress.timed("saving"):
                workspace.finish(model)
    for layer, settings in model.fitted_settings.items():
        values = (
            f"{k} {v:.3g}" if isinstance(v, float) else f"{k} {v}" for k, v in settings.items()
        )
        note(f"{layer}: {', '.join(values)}")
    progress.show_seconds("The run")


def _read(
    args: argparse.Namespace,
) -> tuple[CompositionalNet, ImageFolder | Photos, list[Array], list[Path]]:
    """Return a new model, its data and backgrounds, and the files that those are in."""
    data = load_data(args, None)
    if isinstance(data, Photos):
        data = _with_used_classes(readable(data))
    if len(data.class_names) < 2:
        raise ValueError(f"{args.data} has only the class {data.class_names[0]!r}. Add another.")
    all_backgrounds = image_files(args.backgrounds)
    backgrounds = [read_small(path) for path in at_most(MAX_BACKGROUNDS, all_backgrounds)]
    if len(backgrounds) < len(all_backgrounds):
        note(f"Using {len(backgrounds):,} of the {len(all_backgrounds):,} backgrounds.")
    base, preprocess, size = load_backbone(args)
    model = compositional_net(
        base,
        len(data.class_names),
        layers=args.layers,
        recipe=args.recipe,
        preprocess=preprocess,
        image_size=size,
        class_names=data.class_names,
        seed=args.seed,
    )
    if not isinstance(data, Photos):
        data.check_images()
    return model, data, backgrounds, [*files_of(data), *all_backgrounds]


def _with_used_classes(photos: Photos) -> Photos:
    """Leave out the classes without a box."""
    counts = photos.counts()
    if empty := [name for name, count in counts.items() if not count]:
        note(f"  left out {len(empty)} classes without a box, such as {empty[0]!r}")
    return photos.with_classes([name for name in counts if counts[name]])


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
