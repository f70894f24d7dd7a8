"""`comp-keras teach`: train a classifier that leans less on backgrounds.

The command finds masks for boxes that have none, puts a head on the backbone unless it is to keep
its own, and teaches it. It measures on held-out images before and after. A killed run resumes from
its workspace.
"""

import argparse
import contextlib
import dataclasses
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np

from comp_keras.backbones.graph import Graph, refreeze
from comp_keras.backbones.outputs import head_width, output_activation
from comp_keras.backbones.preprocessing import scales_its_input
from comp_keras.backbones.tokens import is_transformer
from comp_keras.cli import before_after
from comp_keras.cli.decoding import ImageDecoder
from comp_keras.cli.loading import Backbone, files_of, load_backbone, load_data
from comp_keras.cli.outputs import check_model_path, note, progress_to_stderr
from comp_keras.cli.workspace import Workspace, open_workspace
from comp_keras.compnet.amodal.explain import add_masks
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Size
from comp_keras.core.progress import loop_bar
from comp_keras.data.folders import ImageFolder
from comp_keras.data.photos import Photo, Photos, count_without_mask
from comp_keras.data.resizing import ANTIALIASED, BILINEAR
from comp_keras.data.scenes import photo_batches
from comp_keras.models.base import load_model
from comp_keras.models.fit_data import class_names_for, read_labelled
from comp_keras.teaching.classifier import fitted_classifier
from comp_keras.teaching.compiling import SAFE_LEARNING_RATE
from comp_keras.teaching.model import TaughtModel, teach_compositionality

Data = ImageFolder | Photos


def run(args: argparse.Namespace) -> None:
    check_model_path(args.out)
    _check_flags(args)
    data = load_data(args, args.class_names)
    if not (args.discount_background or isinstance(data, Photos)):
        raise ValueError(
            "Class folders have no masks, so they need the discount. Drop --no-discount."
        )
    mask_model = _load_mask_model(args, data)
    backbone = _load_classifier(args) if args.keep_head else load_backbone(args)
    graph = Graph(backbone.model)
    multi_label = _is_multi_label(args, graph, data)
    data = ImageDecoder().check(data)
    # The workspace keeps masks by the photos' order, so it must know just which ones are used.
    input_files = [args.data, *files_of(data), *filter(None, [args.masks_from])]

    with open_workspace(args, input_files) as workspace, progress_to_stderr():
        if isinstance(data, Photos) and (mask_model or multi_label or not is_transformer(graph)):
            data = _with_masks(data, backbone, mask_model, workspace)
        training, held_out = before_after.hold_out(data, args.hold_out, multi_label, args.seed)

        checkpoint, epochs_done = workspace.load_checkpoint()
        # The seed moves on with the epochs, or a resumed run would repeat its first batches.
        keras.utils.set_random_seed(seed := args.seed + epochs_done)
        model = checkpoint or _new_model(args, backbone, training, multi_label)
        if held_out is not None:
            held_out = read_labelled(model, model.class_names, held_out).x
        before = workspace.cached("before", lambda: before_after.measure(model, held_out))
        _fit(args, model, training, seed, epochs_done, workspace)
        after = before_after.measure(model, held_out)
        workspace.finish(_plain_classifier(model, args.keep_head) if args.plain else model)

    if args.plain:
        family = getattr(model.preprocess, "family", "raw")
        note(f"It takes the preprocessing {family!r}, and its outputs are {model.class_names}.")
        note(f"Export it with --preprocess {family} --resizing {model.resizing}.")
    before_after.print_comparison(before, after)


def _check_flags(args: argparse.Namespace) -> None:
    if args.learning_rate is not None and not args.learning_rate > 0:
        raise ValueError(f"--learning-rate must be positive, but is {args.learning_rate}.")
    if args.class_names and not args.keep_head:
        raise ValueError("--class-names belongs to --keep-head. A new head has the data's classes.")
    if args.keep_head and not args.backbone.endswith(".keras"):
        raise ValueError("--keep-head needs your own classifier: pass --backbone MODEL.keras.")


def _load_classifier(args: argparse.Namespace) -> Backbone:
    """Load the user's classifier, with its optimizer and loss unless those need their own code."""
    backbone = load_backbone(args)
    if not head_width(graph := Graph(backbone.model)):
        raise ValueError(
            f"{args.backbone} ends in features, not in classes. Leave --keep-head out."
        )
    if args.preprocess is None and not scales_its_input(graph):
        raise ValueError(
            f"{args.backbone} does not scale its pixels itself. Pass --preprocess: its "
            "keras.applications family, or raw if it was trained on pixels from 0 to 255."
        )
    with contextlib.suppress(ValueError):
        backbone = backbone._replace(model=load_model(Path(args.backbone), compile=True))
    refreeze(backbone.model)
    return backbone


def _is_multi_label(args: argparse.Namespace, graph: Graph, data: Data) -> bool:
    """A kept head decides by its activation. One that ends in logits goes by the photos' labels."""
    has_boxes = isinstance(data, Photos) and not args.single_label
    if not args.keep_head:
        return has_boxes
    activation, outputs = output_activation(graph), graph.outputs[0].shape[-1]
    if activation == "sigmoid" and outputs > 1:
        if not has_boxes:
            raise ValueError(
                f"{args.backbone} ends in several sigmoids, so it is multi-label. Give it photos "
                "with boxes and no --single-label, or leave --keep-head out."
            )
        return True
    return has_boxes and activation is None and any(len(set(p.labels)) > 1 for p in data)  # type: ignore[union-attr]


def _load_mask_model(args: argparse.Namespace, data: Data) -> CompositionalNet | None:
    if not args.masks_from:
        return None
    if not isinstance(data, Photos):
        raise ValueError(f"{args.data} holds class folders, and no boxes. Leave --masks-from out.")
    if not count_without_mask(data):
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


def _resizing(args: argparse.Namespace) -> str:
    return args.resizing or (BILINEAR if args.keep_head else ANTIALIASED)


def _batches(args: argparse.Namespace, data: Data, size: Size, seed: int) -> Any:
    options: dict[str, Any] = {"shuffle": True, "seed": seed, "resizing": _resizing(args)}
    if isinstance(data, Photos):
        return photo_batches(data, size, args.batch_size, flip=True, **options)
    return data.dataset(size, args.batch_size, **options)


def _new_model(
    args: argparse.Namespace, backbone: Backbone, data: Data, multi_label: bool
) -> TaughtModel:
    """Fit a head to the backbone if it needs one, wrap both for teaching, and compile them."""
    network, preprocess, size = backbone
    if not args.keep_head:
        batches, count = _batches(args, data, size, args.seed), len(data.class_names)
        network = fitted_classifier(network, count, size, batches, preprocess, multi_label, True)
        if not multi_label or is_transformer(Graph(network)):  # The head alone trains.
            for layer in network.layers[:-1]:
                layer.trainable = False
    model = teach_compositionality(
        network,
        layers=args.layers,
        variant=args.variant,
        multi_label=multi_label,
        preprocess=preprocess,
        class_names=args.class_names if args.keep_head else data.class_names,
        seed=args.seed,
        mask_shrink=args.mask_shrink,
        swap_share=args.swap_share,
        discount_background=args.discount_background,
    )
    model.resizing, model.image_size = _resizing(args), size
    if args.keep_head and not args.class_names:
        if len(data.class_names) != model.num_classes:
            raise ValueError(
                f"{args.data} has {len(data.class_names)} classes, but the model has "
                f"{model.num_classes}. Name the model's with --class-names."
            )
        model.class_names = class_names_for(model, data)
        note(f"The model's outputs are taken to be {model.class_names}; else pass --class-names.")
    if args.learning_rate or not network.compiled:
        steps = args.epochs * math.ceil(len(data) / args.batch_size)
        rate = keras.optimizers.schedules.CosineDecay(
            args.learning_rate or SAFE_LEARNING_RATE, steps
        )
        model.compile(keras.optimizers.Adam(rate))
    return model


def _fit(
    args: argparse.Namespace,
    model: TaughtModel,
    data: Data,
    seed: int,
    epochs_done: int,
    workspace: Workspace,
) -> None:
    """Train the remaining epochs under one progress bar, with a checkpoint after each.

    With one class per image, all classes count the same.
    """
    note("Teaching. The images are read once first, and the first step takes far longer.")
    epochs, steps = args.epochs, math.ceil(len(data) / args.batch_size)
    x: Any = read_labelled(model, model.class_names, data).x
    options: dict[str, Any] = {"batch_size": args.batch_size}
    if not model.multi_label:
        counts = np.bincount(before_after.first_labels(x), minlength=model.num_classes).clip(1)
        options["class_weight"] = dict(enumerate(counts.mean() / counts))
    elif model.layer_names and not args.keep_head:  # A CNN that trains also gets flipped photos.
        x, options = _batches(args, x, model.file_size, seed), {}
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
        model.fit(
            x, epochs=epochs, initial_epoch=epochs_done, callbacks=callbacks, verbose=0, **options
        )


def _plain_classifier(model: TaughtModel, keeps_head: bool) -> keras.Model:
    """Return the taught network, which loads without this package. A new head is activated."""
    network = model.base_model
    if keeps_head:
        return network
    activation = "sigmoid" if model.multi_label or model.num_outputs == 1 else "softmax"
    probabilities = keras.layers.Activation(activation, name="probabilities")(network.outputs[0])
    return keras.Model(network.inputs[0], probabilities, name=network.name)
