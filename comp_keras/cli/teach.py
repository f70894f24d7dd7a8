"""`comp-keras teach`: fine-tune a backbone as a multi-label classifier, with object masks.

The command finds masks for boxes that have none, puts a head on the backbone, and teaches it. It
measures the mAP in and out of context before and after. A killed run resumes from its workspace.
"""

import argparse
import dataclasses

import keras
import numpy as np
import tensorflow as tf

from comp_keras.backbones.graph import Graph
from comp_keras.backbones.tokens import refuse_transformer
from comp_keras.cli.decoding import ImageDecoder
from comp_keras.cli.loading import Backbone, files_of, load_backbone, load_data
from comp_keras.cli.outputs import check_model_path, note, progress_to_stderr
from comp_keras.cli.workspace import Workspace, open_workspace
from comp_keras.compnet.amodal.explain import add_masks
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Size
from comp_keras.core.progress import loop_bar
from comp_keras.data.photos import Photo, Photos, count_without_mask, largest_areas
from comp_keras.data.resizing import ANTIALIASED
from comp_keras.data.scenes import photo_batches
from comp_keras.evaluation.context import context_precision
from comp_keras.models.base import load_model
from comp_keras.teaching.classifier import multi_label_classifier
from comp_keras.teaching.model import TaughtModel, teach_compositionality

# Limits on the number of photos that are measured on. Both were set by hand.
MIN_HELD_OUT = 20  # The mAP of fewer says too little to be worth taking them out of training.
MAX_MEASURED = 300  # Measuring holds them all in memory, and classifies them many times.


def run(args: argparse.Namespace) -> None:
    check_model_path(args.out)
    if not args.learning_rate > 0:
        raise ValueError(f"--learning-rate must be positive, but is {args.learning_rate}.")
    photos = _load_photos(args)
    mask_model = _load_mask_model(args, photos)
    backbone = load_backbone(args)
    refuse_transformer(Graph(backbone.model))
    photos = ImageDecoder().check(photos)
    # The workspace keeps masks by the photos' order, so it must know just which ones are used.
    input_files = [args.data, *files_of(photos), *filter(None, [args.masks_from])]

    with open_workspace(args, input_files) as workspace, progress_to_stderr():
        photos = _with_masks(photos, backbone, mask_model, workspace)
        training, held_out = _hold_out(photos, args.hold_out, args.seed)
        measured = held_out or photos[:: 1 + len(photos) // (MAX_MEASURED + 1)]

        checkpoint, epochs_done = workspace.load_checkpoint()
        # The seed moves on with the epochs, or a resumed run would repeat its first batches.
        batches = _training_batches(args, training, backbone.image_size, args.seed + epochs_done)
        model = checkpoint or _new_model(args, backbone, batches, training.class_names)
        model.record_training_files(photo.path for photo in training)

        before = workspace.cached("before", lambda: _measure(model, measured))
        _fit(model, batches, args.epochs, epochs_done, workspace)
        after = _measure(model, measured)
        workspace.finish(_plain_classifier(model) if args.plain else model)

    if args.plain:
        family = getattr(model.preprocess, "family", "raw")
        note(f"It takes the preprocessing {family!r}, and its outputs are {model.class_names}.")
        note(f"Export it with --preprocess {family} --resizing {model.resizing}.")
    which = "held-out photos" if held_out else "training photos, as none were held out"
    _print_comparison(f"mAP on {len(measured)} {which}", before, after)


def _load_photos(args: argparse.Namespace) -> Photos:
    data = load_data(args)
    if not isinstance(data, Photos):
        raise ValueError(
            f"{args.data} holds class folders, but teaching needs boxes or masks. Use "
            "`comp-keras train`."
        )
    return data


def _load_mask_model(args: argparse.Namespace, photos: Photos) -> CompositionalNet | None:
    if not args.masks_from:
        return None
    if not count_without_mask(photos):
        raise ValueError(f"Every object in {args.data} has a mask. Leave --masks-from out.")
    if not isinstance(model := load_model(args.masks_from), CompositionalNet):
        raise ValueError(f"--masks-from needs a model from `comp-keras train`: {args.masks_from}.")
    return model


def _with_masks(
    photos: Photos, backbone: Backbone, mask_model: CompositionalNet | None, workspace: Workspace
) -> Photos:
    """Give every box a mask. The workspace keeps the masks, as COCO's run-length strings."""
    if not (missing := count_without_mask(photos)):
        return photos

    def find_masks() -> list[list[str]]:
        note(f"Finding masks for {missing:,} boxes.")
        if mask_model is None:
            masked = add_masks(photos, backbone.model, preprocess=backbone.preprocess)
        else:
            masked = add_masks(photos, mask_model)
        per_photo = (() if photo.run_lengths is None else photo.run_lengths for photo in masked)
        return [[mask["counts"].decode() for mask in masks] for masks in per_photo]

    def attach(photo: Photo, counts: list[str]) -> Photo:
        masks = [{"size": list(photo.size), "counts": text.encode()} for text in counts]
        return dataclasses.replace(photo, run_lengths=np.array(masks, object))

    return photos.replace(map(attach, photos, workspace.cached("masks", find_masks)))


def _hold_out(photos: Photos, fraction: float, seed: int) -> tuple[Photos, Photos | None]:
    """Return the photos to train on, and those to measure on, or None if they would be too few."""
    count = min(round(fraction * len(photos)), MAX_MEASURED)
    if count < MIN_HELD_OUT:
        return photos, None
    order = np.random.default_rng(seed).permutation(len(photos))
    training = photos.replace(photos[row] for row in order[count:])
    return training, photos.replace(photos[row] for row in order[:count])


def _training_batches(
    args: argparse.Namespace, photos: Photos, size: Size, seed: int
) -> tf.data.Dataset:
    keras.utils.set_random_seed(seed)
    resizing = args.resizing or ANTIALIASED
    return photo_batches(
        photos, size, args.batch_size, shuffle=True, flip=True, seed=seed, resizing=resizing
    )


def _new_model(
    args: argparse.Namespace, backbone: Backbone, batches: tf.data.Dataset, class_names: list[str]
) -> TaughtModel:
    """Fit a multi-label head to the backbone, wrap both for teaching, and compile them."""
    network, preprocess, size = backbone
    model = teach_compositionality(
        multi_label_classifier(network, len(class_names), size, batches, preprocess, verbose=True),
        layers=args.layers,
        variant=args.variant,
        multi_label=True,
        preprocess=preprocess,
        class_names=class_names,
        seed=args.seed,
        mask_shrink=args.mask_shrink,
        swap_share=args.swap_share,
    )
    model.resizing = args.resizing or ANTIALIASED
    rate = keras.optimizers.schedules.CosineDecay(args.learning_rate, args.epochs * len(batches))
    model.compile(keras.optimizers.Adam(rate))
    return model


def _fit(
    model: TaughtModel,
    batches: tf.data.Dataset,
    epochs: int,
    epochs_done: int,
    workspace: Workspace,
) -> None:
    """Train the remaining epochs under one progress bar, with a checkpoint after each."""
    note("Teaching. The first step also builds the graph, and takes far longer.")
    steps = len(batches)
    steps_done = epochs_done * steps
    bar = loop_bar(None, "Teaching", unit="step", total=epochs * steps, initial=steps_done)

    def advance(batch: int, logs: dict[str, float]) -> None:
        bar.set_postfix(epoch=bar.n // steps + 1, loss=f"{logs['loss']:.3f}", refresh=False)
        if bar.n == steps_done:
            bar.unpause()  # This keeps the slow first step out of the estimate of the time left.
        bar.update()

    callbacks = [
        workspace.checkpoint_callback(model),
        keras.callbacks.LambdaCallback(on_train_batch_end=advance),
    ]
    with bar:
        model.fit(batches, epochs=epochs, initial_epoch=epochs_done, callbacks=callbacks, verbose=0)


def _measure(model: TaughtModel, photos: Photos) -> dict[str, float]:
    """Return the mAP in and out of context, or nothing if all photos show the same classes."""
    if not np.ptp(np.sign(largest_areas(photos)), axis=0).any():
        return {}
    note(f"Measuring on {len(photos)} photos, in and out of context.")
    return context_precision(model, photos)


def _plain_classifier(model: TaughtModel) -> keras.Model:
    """Return the taught network with a sigmoid on top. It loads without this package."""
    network = model.base_model
    probabilities = keras.layers.Activation("sigmoid", name="probabilities")(network.outputs[0])
    return keras.Model(network.inputs[0], probabilities, name=network.name)


def _print_comparison(title: str, before: dict[str, float], after: dict[str, float]) -> None:
    if not after:
        note("Nothing was measured, since all photos show the same classes.")
        return
    print(f"{title}\n{'':<18}{'before':>8}{'after':>8}")
    for key in after:
        print(f"  {key.replace('_', ' '):<16}{before[key]:>8.1%}{after[key]:>8.1%}")
