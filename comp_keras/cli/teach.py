"""`comp-keras teach`"""

import argparse

import keras

from comp_keras.backbones.graph import Graph
from comp_keras.backbones.tokens import refuse_transformer
from comp_keras.cli.console import note, progress_to_stderr
from comp_keras.cli.loading import files_of, load_backbone, load_data, open_workspace, readable
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.model_files import load_model
from comp_keras.core.photos import Photos
from comp_keras.workflows.outputs import check_model_path
from comp_keras.workflows.teaching import (
    MOST_MEASURED,
    Schedule,
    hold_out,
    plain_classifier,
    teach,
    with_masks,
)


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
    if not photos.count_without_mask():
        raise ValueError(f"Every object in {args.data} has a mask. Leave --masks-from out.")
    if not isinstance(model := load_model(args.masks_from), CompositionalNet):
        raise ValueError(f"--masks-from needs a model from `comp-keras train`: {args.masks_from}.")
    return model
