"""Training a CompositionalNet so that a killed run goes on where it was."""

from collections.abc import Sequence

import keras

from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Array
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
) -> CompositionalNet:
    """Adapt and train a model of a known image size, or go on with the workspace's checkpoint."""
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
        cache_features=workspace.folder / "features",
        epochs=epochs,
        initial_epoch=epochs_done,
        callbacks=callbacks,
        verbose=verbose,
    )
    return model
