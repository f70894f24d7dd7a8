"""`comp-keras train`: adapt a CompositionalNet to labelled images, and train it if asked to.

The backbone's features and the checkpoints are kept in a workspace, so a killed run resumes.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from comp_keras.cli.decoding import ImageDecoder
from comp_keras.cli.loading import Backbone, files_of, load_backbone, load_joined_data
from comp_keras.cli.outputs import check_model_path, note, progress_to_stderr
from comp_keras.cli.verdict import verdict
from comp_keras.cli.workspace import Workspace, open_workspace
from comp_keras.compnet.batches import MAX_BACKGROUNDS
from comp_keras.compnet.model import CompositionalNet, compositional_net
from comp_keras.core.aliases import Array
from comp_keras.core.files import exclusive_lock, named_write_errors
from comp_keras.core.sequences import at_most
from comp_keras.data.folders import ImageFolder
from comp_keras.data.images import image_files
from comp_keras.data.photos import Photos
from comp_keras.data.resizing import ANTIALIASED
from comp_keras.models.fit_data import LabelledData

# The files in a --cache folder. That folder may lie among the user's images, so the names are
# hidden ones, which the readers of data pass over.
_CACHE_FEATURES, _CACHE_LOCK = ".comp_keras-features", ".comp_keras-lock"


def run(args: argparse.Namespace) -> None:
    check_model_path(args.out)
    with locked_cache(args.cache):
        data, decoder = _with_usable_classes(load_joined_data(args)), ImageDecoder()
        background_files = image_files(args.backgrounds)
        backgrounds = _read_backgrounds(background_files, decoder)
        # The model is made first, so that a mistake in its flags need not wait for the check.
        backbone = load_backbone(args)
        model = _new_model(args, backbone, data.class_names)
        checked = _with_usable_classes(decoder.check(data))
        if checked.class_names != data.class_names:  # A class had only damaged photos.
            model = _new_model(args, backbone, checked.class_names)
        input_files = [*args.data, *files_of(checked), *background_files]
        with open_workspace(args, input_files) as workspace, progress_to_stderr():
            model = _train(args, model, checked, backgrounds, workspace)
            workspace.finish(model)
    if args.show_settings:
        _note_fitted_settings(model)
    note(verdict(model))


@contextlib.contextmanager
def locked_cache(folder: Path | None) -> Iterator[None]:
    """Keep other runs out of the --cache folder during a block, if there is such a folder."""
    if folder is None:
        yield
        return
    if folder.is_file():
        raise ValueError(f"--cache must name a folder, but {folder} is a file.")
    with named_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
    busy = f"Another run uses {folder}. Wait, or choose another --cache."
    with exclusive_lock(folder / _CACHE_LOCK, busy):
        yield


def _with_usable_classes(data: ImageFolder | Photos) -> ImageFolder | Photos:
    """Leave out the classes of photos that have no box. Every class folder needs an image."""
    if isinstance(data, Photos):
        data = _without_empty_classes(data)
    elif empty := set(range(len(data.class_names))) - set(data.labels.tolist()):
        raise ValueError(
            f"No image of the class {data.class_names[min(empty)]!r} can be read. Check the files "
            "named above, or remove its folder."
        )
    return data


def _without_empty_classes(photos: Photos) -> Photos:
    counts = photos.counts()
    if empty := [name for name, count in counts.items() if not count]:
        note(f"  left out {len(empty)} classes without a box, such as {empty[0]!r}")
    return photos.with_classes([name for name, count in counts.items() if count])


def _read_backgrounds(files: list[Path], decoder: ImageDecoder) -> list[Array]:
    backgrounds = decoder.read_shrunk(at_most(MAX_BACKGROUNDS, files), "--backgrounds")
    if len(backgrounds) < len(files):
        note(f"Using {len(backgrounds):,} of the {len(files):,} backgrounds.")
    return backgrounds


def _new_model(
    args: argparse.Namespace, backbone: Backbone, class_names: list[str]
) -> CompositionalNet:
    settings: dict[str, Any] = {"thin_occluder_steps": 0} if args.no_thin_filter else {}
    model = compositional_net(
        backbone.model,
        len(class_names),
        layers=args.layers,
        recipe=args.recipe,
        preprocess=backbone.preprocess,
        image_size=backbone.image_size,
        class_names=class_names,
        seed=args.seed,
        **settings,
    )
    model.resizing = args.resizing or ANTIALIASED
    return model


def _train(
    args: argparse.Namespace,
    new_model: CompositionalNet,
    data: ImageFolder | Photos,
    backgrounds: list[Array],
    workspace: Workspace,
) -> CompositionalNet:
    """Adapt and train the new model, or go on from the workspace's checkpoint if it has one."""
    checkpoint, epochs_done = workspace.load_checkpoint()
    model = checkpoint or new_model
    x = data if isinstance(data, Photos) else model.folder_batches(LabelledData(data))
    features = args.cache / _CACHE_FEATURES if args.cache else workspace.folder / "features"
    verbose = 1 if sys.stderr.isatty() else 2  # A bar on a terminal, or a line per epoch in a log.
    epochs = model.recipe.epochs if args.epochs is None else args.epochs
    if not epochs:
        model.adapt(x, backgrounds=backgrounds, cache_features=features, verbose=verbose)
        return model

    callbacks = [workspace.checkpoint_callback(model)]
    if not checkpoint:
        # `fit` adapts before its first epoch. A checkpoint there keeps that work from being lost.
        callbacks.append(
            keras.callbacks.LambdaCallback(
                on_train_begin=lambda logs: workspace.save_checkpoint(model, 0)
            )
        )
    model.fit(
        x,
        backgrounds=None if checkpoint else backgrounds,
        batch_size=model.recipe.batch_size,
        cache_features=features,
        epochs=epochs,
        initial_epoch=epochs_done,
        callbacks=callbacks,
        verbose=verbose,
    )
    return model


def _note_fitted_settings(model: CompositionalNet) -> None:
    """Print the settings that adapting chose, one line per feature layer."""
    for layer, settings in model.fitted_settings.items():
        values = (
            f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}"
            for name, value in settings.items()
        )
        note(f"{layer}: {', '.join(values)}")
