"""From the name of a backbone to the model, its preprocessing and its image size.

Turning arguments into models and data.
"""

import argparse
import inspect
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras

from comp_keras.backbones.graph import image_shape
from comp_keras.backbones.preprocessing import RAW
from comp_keras.backbones.pretrained import LOADABLE, pretrained
from comp_keras.cli.console import note, progress_to_stderr
from comp_keras.cli.workspace import Workspace
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Size
from comp_keras.core.checks import checked_size
from comp_keras.core.class_names import match_classes
from comp_keras.core.progress import Progress
from comp_keras.data.coco import COCO_SUB_CLASSES, COCO_SUB_MIN_AREA
from comp_keras.data.folders import ImageFolder, LabelledImages, PhotoCrops
from comp_keras.data.formats.read import LabelWarning, holds_boxes, read_boxes
from comp_keras.data.images import walk_files
from comp_keras.data.photos import Photos, keep_objects
from comp_keras.data.resizing import MARGIN
from comp_keras.models.base import Wrapper, load_model
from comp_keras.models.image_runner import ImageRunner

DEFAULT_SIZE = (224, 224)


class Backbone(NamedTuple):
    model: keras.Model
    preprocess: str
    image_size: Size


def choose_backbone(name: str, preprocess: str | None, image_size: int | None) -> Backbone:
    """Open a `.keras` file, a pretrained network or a `keras.applications` one."""
    applications = {
        key.lower(): value
        for key, value in vars(keras.applications).items()
        if inspect.isfunction(value)
    }
    if name.endswith(".keras"):
        base = load_model(Path(name))
        if isinstance(base, Wrapper):
            raise ValueError(
                f"--backbone {name} is a trained comp_keras model. Pass the network that it was "
                "made from, or a taught model's `base_model`, saved by itself."
            )
    elif "/" in name or Path(name).is_dir():
        base = pretrained(name)  # A ResNet's size stays free, so that aspect ratios can be kept.
        if image_size and None not in image_shape(base):
            base = pretrained(name, image_size=image_size)
    elif name.lower() in applications:
        base = _download(name, applications[name.lower()])
        preprocess = preprocess or _family(applications[name.lower()])
    else:
        raise ValueError(
            f"--backbone {name} is unknown. {LOADABLE} So can a keras.applications name such as "
            "VGG16, and a .keras file."
        )
    shape = image_shape(base)
    if shape[2] != 3:
        raise ValueError(f"--backbone {name} takes {shape[2]} channels. Use one that takes RGB.")
    return Backbone(base, preprocess or RAW, checked_size(image_size, shape) or DEFAULT_SIZE)


def _download(name: str, application: Any) -> keras.Model:
    try:
        return application(include_top=False, weights="imagenet")
    except Exception as error:  # Keras raises a bare Exception for a failed download.
        raise OSError(
            f"Could not get the ImageNet weights of {name} ({str(error).splitlines()[0]}). "
            "Check the connection, or pass a saved .keras file as --backbone."
        ) from error


def _family(application: Any) -> str:
    """Name the module of `keras.applications` that holds a network, and so its preprocessing."""
    return next(
        name
        for name, module in vars(keras.applications).items()
        if inspect.ismodule(module) and application in vars(module).values()
    )


def load_classifier(args: argparse.Namespace) -> ImageRunner:
    return ImageRunner(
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
    backbone = Path(args.backbone)
    weights = walk_files(backbone) if backbone.is_dir() else [backbone]
    return Workspace(args.out, vars(args), [*images, args.data, *weights], note)


def load_data(
    args: argparse.Namespace, folder_classes: Sequence[str] | None, split: str | None = None
) -> ImageFolder | Photos:
    """Open photos with boxes, or else class folders, under a model's classes if those are given."""
    if args.format or holds_boxes(args.data):
        return _load_photos(args, args.split or split)
    if args.classes or args.coco_sub or args.images or args.min_area or args.split:
        raise ValueError(
            "--classes, --coco-sub, --images, --min-area and --split are for a COCO file or other "
            f"labels with boxes, but {args.data} holds class folders."
        )
    folder = ImageFolder(args.data, folder_classes)
    note(folder.summary())
    if any(path.suffix.lower() in (".xml", ".txt", ".json", ".csv") for path in folder.skipped):
        note("  If those are labels with boxes, pass --format to use them.")
    return folder


def read_photos(path: Path, **options: Any) -> Photos:
    """As `read_boxes`, for a command that prints the summary itself."""
    with warnings.catch_warnings(action="ignore", category=LabelWarning):
        return read_boxes(path, **options)


def readable(photos: Photos) -> Photos:
    """Leave out the photos that cannot be decoded, so that none stops a long run."""
    kept = []
    for photo in Progress(True)(photos, "Checking the photos", unit="photo", delay=2):
        try:
            photo.read()
            kept.append(photo)
        except (ValueError, OSError) as error:
            note(f"  skipped a photo: {error}")
    if not any(len(photo.boxes) for photo in kept):
        raise ValueError(f"No photo of {photos.source} with a box can be read. Check the images.")
    return photos.replace(kept)


def check_known(photos: Photos, class_names: Sequence[str]) -> None:
    """Say which of the photos' classes a model lacks, and refuse photos without any of its own."""
    counts = zip(
        photos.counts().items(), match_classes(photos.class_names, class_names), strict=True
    )
    unknown = {name: count for (name, count), number in counts if count and number < 0}
    if sum(unknown.values()) == sum(photos.counts().values()):
        raise ValueError(
            f"{photos.source} has none of the model's classes {list(class_names)}, but "
            f"{list(unknown)}. Classes are matched by name: rename them, or name numbered ones "
            "with --classes."
        )
    if unknown:
        note(f"Left out the boxes of classes that the model lacks: {unknown}.")


def as_images(data: ImageFolder | Photos, model: Any, class_names: Sequence[str]) -> LabelledImages:
    """Return one image per object, framed as the model is used to."""
    if isinstance(data, ImageFolder):
        return data
    margin = MARGIN if isinstance(model, CompositionalNet) and model.knows_boxes else 0
    return PhotoCrops(data.with_classes(class_names), margin)


def files_of(data: ImageFolder | Photos) -> list[Path]:
    if isinstance(data, ImageFolder):
        return data.paths
    return [*data.label_files, *(photo.path for photo in data)]


def note_if_rough(args: argparse.Namespace, classifier: ImageRunner) -> None:
    if isinstance(classifier.model, CompositionalNet) and not classifier.model.knows_boxes:
        note(
            f"{args.model} was trained on crops, so its masks and hidden shares are rough. Train "
            "one on photos with boxes."
        )


def _load_photos(args: argparse.Namespace, split: str | None) -> Photos:
    classes, min_area = args.classes, args.min_area
    if args.coco_sub:
        if classes not in (None, list(COCO_SUB_CLASSES)):
            raise ValueError("--coco-sub has its own 20 classes, which differ. Leave it out.")
        classes, min_area = COCO_SUB_CLASSES, COCO_SUB_MIN_AREA
    photos = read_photos(
        args.data, images=args.images, format=args.format, classes=classes, split=split
    )
    if args.classes and (missing := [name for name, n in photos.counts().items() if not n]):
        raise ValueError(f"{args.data} has no class {missing[0]!r}, or no box of it.")
    if min_area:
        photos = photos.replace(keep_objects(photo, photo.areas >= min_area) for photo in photos)
        if not any(photos.counts().values()):
            raise ValueError(f"No object in {args.data} has {min_area} pixels. Lower --min-area.")
    if args.coco_sub:
        photos = photos.replace(photo for photo in photos if len(photo.boxes))
    note(photos.summary())
    return photos
