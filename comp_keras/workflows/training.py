"""Training either method so that a killed run goes on where it was."""

from collections.abc import Sequence
from typing import Any

import keras

from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Array
from comp_keras.core.photos import Photos
from comp_keras.data.coco import CocoInstances
from comp_keras.data.folders import LabelledImages
from comp_keras.teaching.fine_tuning import multi_label_classifier
from comp_keras.teaching.model import TaughtModel, teach_compositionality
from comp_keras.workflows.backbone_choice import Backbone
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


def teach(
    backbone: Backbone,
    coco: CocoInstances,
    workspace: Workspace,
    *,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
    verbose: int,
    **teaching: Any,
) -> TaughtModel:
    """Fine-tune a backbone with a file's masks. `teaching` goes to `teach_compositionality`."""
    base, preprocess, size = backbone
    model, epochs_done = workspace.resume()
    keras.utils.set_random_seed(seed + epochs_done)  # A resumed run must not repeat its batches.
    batches = coco.dataset(size, batch_size, shuffle=True, flip=True, seed=seed + epochs_done)
    if model is None:
        workspace.note("Fitting the head to the frozen backbone.")
        model = teach_compositionality(
            multi_label_classifier(base, len(coco.class_names), size, batches, preprocess),
            multi_label=True,
            preprocess=preprocess,
            class_names=coco.class_names,
            seed=seed,
            **teaching,
        )
        rate = keras.optimizers.schedules.CosineDecay(learning_rate, epochs * len(batches))
        model.compile(keras.optimizers.Adam(rate))
    model.fit(
        batches,
        epochs=epochs,
        initial_epoch=epochs_done,
        callbacks=[workspace.callback(model)],
        shuffle=False,
        verbose=verbose,
    )
    return model
