"""`comp-keras teach`

What `comp-keras teach` does: find masks, fit a head, teach, and measure before and after.
"""

import argparse
import dataclasses
import functools
from typing import Any, NamedTuple

import keras
import numpy as np

from comp_keras.backbones.graph import Graph
from comp_keras.backbones.tokens import refuse_transformer
from comp_keras.cli.console import note, progress_to_stderr
from comp_keras.cli.loading import (
    Backbone,
    files_of,
    load_backbone,
    load_data,
    open_workspace,
    readable,
)
from comp_keras.cli.outputs import check_model_path
from comp_keras.cli.workspace import Workspace
from comp_keras.compnet.amodal.explain import add_masks
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Note, Size
from comp_keras.core.progress import Progress
from comp_keras.data.photos import Photo, Photos, count_without_mask
from comp_keras.data.scenes import Scenes, photo_batches, read_scene, stacked_scenes
from comp_keras.evaluation.context import context_precision
from comp_keras.models.base import load_model
from comp_keras.teaching.classifier import multi_label_classifier
from comp_keras.teaching.model import TaughtModel, teach_compositionality


def run(args: argparse.Namespace) -> None:
    check_model_path(args.out)
    if not args.learning_rate > 0:
        raise ValueError(f"--learning-rate must be positive, but is {args.learning_rate}.")
    data = load_data(args, None)
    if not isinstance(data, Photos):
        raise ValueError(
            f"{args.data} holds class folders, but teaching needs boxes or masks. Use "
            "`comp-keras train`."
        )
    mask_model, backbone = _mask_model(args, data), load_backbone(args)
    refuse_transformer(Graph(backbone.model))
    photos = readable(data)
    files = [*files_of(data), *filter(None, [args.masks_from])]
    with open_workspace(args, files) as workspace, progress_to_stderr():
        photos = with_masks(photos, backbone, mask_model, workspace)
        training, held_out = hold_out(photos, args.hold_out, args.seed)
        measured = held_out or photos[:: 1 + len(photos) // (MOST_MEASURED + 1)]
        model, figures = teach(
            backbone,
            training,
            measured,
            workspace,
            Schedule(args.epochs, args.batch_size, args.learning_rate, args.seed),
            layers=args.layers,
            variant=args.variant,
            mask_shrink=args.mask_shrink,
            swap_share=args.swap_share,
        )
        workspace.finish(plain_classifier(model) if args.plain else model)
    if args.plain:
        family = getattr(model.preprocess, "family", "raw")
        note(f"It takes the preprocessing {family!r}, and its outputs are {model.class_names}.")
    if figures["after"]:
        which = "held-out photos" if held_out else "training photos, as none were held out"
        print(f"mAP on {len(measured)} {which}\n{'':<18}{'before':>8}{'after':>8}")
        for key, after in figures["after"].items():
            print(f"  {key.replace('_', ' '):<16}{figures['before'][key]:>8.1%}{after:>8.1%}")
    else:
        note("Nothing was measured, since all photos show the same classes.")


def _mask_model(args: argparse.Namespace, photos: Photos) -> keras.Model | None:
    if not args.masks_from:
        return None
    if not count_without_mask(photos):
        raise ValueError(f"Every object in {args.data} has a mask. Leave --masks-from out.")
    if not isinstance(model := load_model(args.masks_from), CompositionalNet):
        raise ValueError(f"--masks-from needs a model from `comp-keras train`: {args.masks_from}.")
    return model


FEWEST_HELD_OUT, MOST_MEASURED = 20, 300  # Photos.


class Schedule(NamedTuple):
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int


def with_masks(
    photos: Photos, backbone: Backbone, mask_model: keras.Model | None, workspace: Workspace
) -> Photos:
    """Give every box a mask. They are found once, and kept for a run that resumes."""
    if not (missing := count_without_mask(photos)):
        return photos

    def find() -> list[list[str]]:
        workspace.note(f"Finding masks for {missing:,} boxes.")
        model, preprocess = backbone[:2] if mask_model is None else (mask_model, None)
        found = add_masks(photos, model, preprocess=preprocess)
        masks = (() if photo.run_lengths is None else photo.run_lengths for photo in found)
        return [[mask["counts"].decode() for mask in own] for own in masks]

    def restored(photo: Photo, counts: list[str]) -> Photo:
        masks = [{"size": list(photo.size), "counts": text.encode()} for text in counts]
        return dataclasses.replace(photo, run_lengths=np.array(masks, object))

    return photos.replace(map(restored, photos, workspace.cached("masks", find)))


def hold_out(photos: Photos, share: float, seed: int) -> tuple[Photos, Photos | None]:
    """Split off photos to measure on, unless those would be too few to tell anything."""
    count = min(round(share * len(photos)), MOST_MEASURED)
    if count < FEWEST_HELD_OUT:
        return photos, None
    order = np.random.default_rng(seed).permutation(len(photos))
    rest, held_out = (
        photos.replace(photos[row] for row in rows) for rows in (order[count:], order[:count])
    )
    return rest, held_out


def teach(
    backbone: Backbone,
    training: Photos,
    measured: Photos,
    workspace: Workspace,
    schedule: Schedule,
    **teaching: Any,
) -> tuple[TaughtModel, dict[str, dict[str, float]]]:
    """Fine-tune a backbone on photos with masks. `teaching` goes to `teach_compositionality`.

    Also returns the mAP on the `measured` photos, in and out of context, before and after.
    """
    base, preprocess, size = backbone
    model, epochs_done = workspace.resume()
    seed = schedule.seed + epochs_done  # A resumed run must not repeat its batches.
    keras.utils.set_random_seed(seed)
    batches = photo_batches(training, size, schedule.batch_size, shuffle=True, flip=True, seed=seed)
    steps, names = len(batches), training.class_names
    if model is None:
        model = teach_compositionality(
            multi_label_classifier(base, len(names), size, batches, preprocess, Progress(True)),
            multi_label=True,
            preprocess=preprocess,
            class_names=names,
            seed=seed,
            **teaching,
        )
        total = schedule.epochs * steps
        rate = keras.optimizers.schedules.CosineDecay(schedule.learning_rate, total)
        model.compile(keras.optimizers.Adam(rate))
    measure = functools.partial(_measure, model, measured, size, workspace.note)
    before = workspace.cached("before", measure)
    workspace.note("Teaching. The first step also builds the graph, and takes far longer.")
    counts = {"total": schedule.epochs * steps, "initial": epochs_done * steps}
    with Progress(True)(None, "Teaching", unit="step", **counts) as bar:

        def advance(_: int, logs: dict[str, float]) -> None:
            bar.set_postfix(epoch=bar.n // steps + 1, loss=f"{logs['loss']:.3f}", refresh=False)
            if bar.n == counts["initial"]:
                bar.unpause()  # Keeps the first step out of the estimate.
            bar.update()

        model.fit(
            batches,
            epochs=schedule.epochs,
            initial_epoch=epochs_done,
            callbacks=[
                workspace.callback(model),
                keras.callbacks.LambdaCallback(on_train_batch_end=advance),
            ],
            verbose=0,
        )
    return model, {"before": before, "after": measure()}


def plain_classifier(model: TaughtModel) -> keras.Model:
    """Return the taught network with its sigmoid, uncompiled, and without any of our layers."""
    network = model.base_model
    probabilities = keras.layers.Activation("sigmoid", name="probabilities")(network.outputs[0])
    return keras.Model(network.inputs[0], probabilities, name=network.name)


def _measure(model: TaughtModel, photos: Photos, size: Size, note: Note) -> dict[str, float]:
    read = functools.partial(read_scene, photos, size)
    scenes = Scenes(*stacked_scenes(read, len(photos)), photos.class_names)
    if not np.ptp(scenes.labels, axis=0).any():
        return {}
    note(f"Measuring on {len(photos)} photos, in and out of context.")
    return context_precision(model, scenes)
