"""Turning arguments into models and data."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

from comp_keras.cli.console import note, progress_to_stderr
from comp_keras.core.classifier import PixelClassifier
from comp_keras.core.model_files import load_model
from comp_keras.data.coco import CocoInstances
from comp_keras.data.crops import CocoCrops
from comp_keras.data.folders import ImageFolder, LabelledImages
from comp_keras.workflows.backbone_choice import Backbone, choose_backbone
from comp_keras.workflows.workspace import Workspace


def load_classifier(args: argparse.Namespace) -> PixelClassifier:
    return PixelClassifier(
        load_model(args.model),
        preprocess=args.preprocess,
        class_names=args.class_names,
        image_size=args.image_size,
    )


def load_backbone(args: argparse.Namespace) -> Backbone:
    with progress_to_stderr():
        backbone = choose_backbone(args.backbone, args.preprocess, args.image_size)
    if args.backbone.endswith(".keras") and args.preprocess is None:
        note(
            f"{args.backbone} gets RGB pixels from 0 to 255. If it needs others, pass --preprocess."
        )
    return backbone


def open_workspace(args: argparse.Namespace, images: Iterable[Path]) -> Workspace:
    return Workspace(args.out, vars(args), [*images, args.data, Path(args.backbone)], note)


def load_coco(args: argparse.Namespace, classes: Sequence[str] | None) -> CocoInstances:
    if args.coco_sub:
        coco = CocoInstances.coco_sub(args.data, args.images)
        if classes is not None and list(classes) != coco.class_names:
            raise ValueError("--coco-sub has its own 20 classes, which differ. Leave it out.")
    else:
        coco = CocoInstances(args.data, args.images, classes=classes, min_area=args.min_area)
    note(coco.summary())
    if missing := [name for name in coco.class_names if name not in coco.category_names]:
        if getattr(args, "classes", None):
            raise ValueError(
                f"{args.data} has no class {missing[0]!r}. It has {coco.category_names}."
            )
        note(f"{args.data} lacks the classes {missing}.")
    return coco


def load_labelled_images(args: argparse.Namespace, classes: Sequence[str] | None) -> LabelledImages:
    """Open a folder, or a COCO file's objects, under a model's classes if those are given."""
    if is_coco(args.data):
        return CocoCrops(load_coco(args, classes))
    folder = ImageFolder(args.data, classes)
    note(folder.summary())
    return folder


def is_coco(path: Path) -> bool:
    return path.is_file() or (path.suffix.lower() == ".json" and not path.is_dir())
