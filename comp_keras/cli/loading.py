"""Opening the models and the data that a command's arguments name."""

import argparse
import errno
import functools
import inspect
import operator
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras

from comp_keras.backbones.graph import image_shape
from comp_keras.backbones.preprocessing import RAW
from comp_keras.backbones.pretrained import LOADABLE, pretrained
from comp_keras.backbones.vgg import VGG16
from comp_keras.cli.outputs import note, progress_to_stderr
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Size
from comp_keras.core.checks import checked_size
from comp_keras.core.files import named_write_errors
from comp_keras.data.coco import COCO_SUB_CLASSES, COCO_SUB_MIN_AREA
from comp_keras.data.folders import (
    ImageFolder,
    join_folders,
    read_class_folders,
)
from comp_keras.data.formats.read import LabelWarning, holds_boxes, read_boxes
from comp_keras.data.formats.splits import TRAINING
from comp_keras.data.images import check_one_white
from comp_keras.data.photos import Photos, keep_objects
from comp_keras.models.base import Wrapper, load_model
from comp_keras.models.image_runner import ImageRunner

DEFAULT_SIZE = (224, 224)  # For a backbone that takes any size. It is ImageNet's usual one.
_LABEL_SUFFIXES = (".xml", ".txt", ".json", ".csv")
# These errors of a download come from where it is stored, and not from the connection.
_DISK_ERRORS = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Backbone(NamedTuple):
    model: keras.Model
    preprocess: str
    image_size: Size


def load_runner(args: argparse.Namespace) -> ImageRunner:
    """Load the trained model `args.model`, which may be one of ours or a plain Keras classifier."""
    return ImageRunner(
        load_model(args.model),
        preprocess=args.preprocess,
        class_names=args.class_names,
        image_size=args.image_size,
        resizing=args.resizing,
    )


def announce_boxes(args: argparse.Namespace, runner: ImageRunner) -> None:
    """Say that the first photo is slow, and warn if the model was not trained on boxes."""
    if isinstance(runner.model, CompositionalNet) and not runner.model.knows_boxes:
        note(
            f"{args.model} was trained on crops, so its masks and hidden shares are rough. Train "
            "one on photos with boxes."
        )
    note("Preparing the model for boxes. The first photo takes some seconds.")


def load_backbone(args: argparse.Namespace) -> Backbone:
    """Load the network that `--backbone` names, and choose its preprocessing and image size."""
    name = args.backbone
    with progress_to_stderr():
        network, own_preprocess = _load_network(name, args.image_size)
    shape = image_shape(network)
    if shape[2] != 3:
        raise ValueError(f"--backbone {name} takes {shape[2]} channels. Use one that takes RGB.")
    size = checked_size(args.image_size, shape) or DEFAULT_SIZE
    if name.endswith(".keras") and args.preprocess is None:
        note(f"{name} gets RGB pixels from 0 to 255. If it needs others, pass --preprocess.")
    return Backbone(network, args.preprocess or own_preprocess, size)


def _load_network(name: str, image_size: int | None) -> tuple[keras.Model, str]:
    """Return a saved, pretrained or `keras.applications` network, and its usual preprocessing."""
    if name.endswith(".keras"):
        network = load_model(Path(name))
        if isinstance(network, Wrapper):
            raise ValueError(
                f"--backbone {name} is a trained comp_keras model. Pass the network that it was "
                "made from, or a taught model's `base_model`, saved by itself."
            )
        return network, RAW
    if "/" in name or Path(name).is_dir():
        network = pretrained(name)
        # Only a network of a fixed size is built anew. A CNN goes on taking any size, which
        # recipes that keep the aspect ratio need.
        if image_size and None not in image_shape(network):
            network = pretrained(name, image_size=image_size)
        return network, RAW
    for key, application in vars(keras.applications).items():
        if key.lower() == name.lower() and inspect.isfunction(application):
            return _download_application(name, application), _family_of(application)
    raise ValueError(
        f"--backbone {name} is unknown. {LOADABLE} So can a keras.applications name such as "
        "VGG16, and a .keras file."
    )


def _download_application(name: str, application: Any) -> keras.Model:
    try:
        return application(include_top=False, weights="imagenet")
    except Exception as error:  # Keras raises a bare Exception for a failed download.
        if getattr(error, "errno", None) in _DISK_ERRORS:
            with named_write_errors("Keras's folder for downloads, which KERAS_HOME sets"):
                raise
        other = f"{VGG16}, which is at Hugging Face, or " if name.lower() == "vgg16" else ""
        raise OSError(
            f"Could not get the ImageNet weights of {name} ({str(error).splitlines()[0]}). "
            f"Check the connection, or pass {other}a saved .keras file as --backbone."
        ) from error


def _family_of(application: Any) -> str:
    """Return the `keras.applications` module that holds a network. It names the preprocessing."""
    return next(
        name
        for name, module in vars(keras.applications).items()
        if inspect.ismodule(module) and application in vars(module).values()
    )


def load_data(
    args: argparse.Namespace,
    folder_classes: Sequence[str] | None = None,
    default_split: str = TRAINING,
) -> ImageFolder | Photos:
    """Open `args.data` as photos with boxes, or else as class folders, and print its summary.

    Args:
        args: The command's arguments.
        folder_classes: A model's class names, by which class folders are then numbered.
        default_split: The split to read if the user gave no `--split`.
    """
    data = _load_source(args, args.data, folder_classes, args.split or default_split)
    _check_classes_have_boxes(args, data)
    return data


def load_joined_data(args: argparse.Namespace) -> ImageFolder | Photos:
    """As `load_data`, where `args.data` lists several sources. Their classes are joined by name."""
    paths = list({path.resolve(): path for path in args.data}.values())
    sources: list[Any] = [_load_source(args, path, None, args.split or TRAINING) for path in paths]
    by_kind = {type(source): path for source, path in zip(sources, paths, strict=True)}
    if len(by_kind) > 1:
        raise ValueError(
            f"{by_kind[Photos]} holds photos with boxes, but {by_kind[ImageFolder]} holds class "
            "folders. Give sources of one kind."
        )
    data = functools.reduce(operator.add if Photos in by_kind else join_folders, sources)
    _check_classes_have_boxes(args, data)
    if len(sources) > 1:
        check_one_white(image_paths(data))
        note(f"In all: {len(data):,} images of {len(data.class_names):,} classes")
    return data


def _load_source(
    args: argparse.Namespace, path: Path, folder_classes: Sequence[str] | None, split: str
) -> ImageFolder | Photos:
    if args.format or holds_boxes(path):
        return _load_photos(args, path, split)
    if args.classes or args.coco_sub or args.images or args.min_area:
        raise ValueError(
            "--classes, --coco-sub, --images and --min-area are for a COCO file or other labels "
            f"with boxes, but {path} holds class folders."
        )
    folder = read_class_folders(path, folder_classes, split=split)
    note(folder.summary())
    if any(file.suffix.lower() in _LABEL_SUFFIXES for file in folder.skipped):
        note("  If those are labels with boxes, pass --format to use them.")
    return folder


def _check_classes_have_boxes(args: argparse.Namespace, data: ImageFolder | Photos) -> None:
    counts = data.counts() if args.classes and isinstance(data, Photos) else {}
    if isinstance(data, Photos) and (missing := [name for name, n in counts.items() if not n]):
        large = " that is large enough" if args.min_area or args.coco_sub else ""
        raise ValueError(f"{data.source} has no class {missing[0]!r}, or no box of it{large}.")


def _load_photos(args: argparse.Namespace, path: Path, split: str) -> Photos:
    """Read the photos, and keep the objects that --classes, --min-area or --coco-sub ask for."""
    classes, min_area = args.classes, args.min_area
    if args.coco_sub:
        if classes not in (None, list(COCO_SUB_CLASSES)):
            raise ValueError("--coco-sub has its own 20 classes, which differ. Leave it out.")
        classes, min_area = COCO_SUB_CLASSES, COCO_SUB_MIN_AREA
    photos = read_boxes_quietly(
        path, images=args.images, format=args.format, classes=classes, split=split
    )
    if min_area:
        small = sum(int((photo.areas < min_area).sum()) for photo in photos)
        photos = photos.replace(keep_objects(photo, photo.areas >= min_area) for photo in photos)
        if small:
            photos.skipped.add(f"objects of under {min_area:,} pixels", "", small)
        if not any(photos.counts().values()):
            raise ValueError(f"No object in {path} has {min_area} pixels. Lower --min-area.")
    if args.coco_sub:
        photos = photos.replace(photo for photo in photos if len(photo.boxes))
    note(photos.summary())
    return photos


def read_boxes_quietly(path: Path, **options: Any) -> Photos:
    """Call `read_boxes` without its warning. The command prints the same facts as a summary."""
    with warnings.catch_warnings(action="ignore", category=LabelWarning):
        return read_boxes(path, **options)


def image_paths(data: ImageFolder | Photos) -> list[Path]:
    return data.paths if isinstance(data, ImageFolder) else [photo.path for photo in data]


def files_of(data: ImageFolder | Photos) -> list[Path]:
    """List the images and the label files that the data is read from."""
    return [*getattr(data, "label_files", ()), *image_paths(data)]
