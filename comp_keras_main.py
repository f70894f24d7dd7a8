"""The `comp-keras` command: its arguments, and the call of a module in `comp_keras/cli/`.

This file lies outside the package, because importing `comp_keras` has to load TensorFlow in order
to register its Keras classes. That takes seconds, and `--help` should not wait for it. So defaults
that the library has too are repeated here, and a test checks that both agree.
"""

import argparse
import contextlib
import gc
import importlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

DEFAULT_BACKBONE = "timm/resnet18.a1_in1k"
LABEL_FORMATS = ("coco", "voc", "yolo", "kitti", "csv", "labelme", "cvat", "mot")
_DATA_HELP = (
    "photos with boxes (a label file or a folder, in any format that --format lists), or a folder "
    "with one subfolder per class"
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    parser = build_parser()
    args = parser.parse_args(argv)
    if getattr(args, "coco_sub", False) and args.min_area:
        parser.error("--coco-sub has its own least area. Leave --min-area out.")
    try:
        return _import_command(args.command).run(args) or 0
    except BrokenPipeError:  # The reader has gone, as in `comp-keras predict ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError) as error:
        if os.environ.get("COMP_KERAS_DEBUG"):
            raise
        message, status = str(error), 1
    except KeyboardInterrupt:
        message, status = "interrupted.", 130
    gc.collect()  # This closes open progress bars, so that the message gets a line of its own.
    print(f"comp-keras: {message}", file=sys.stderr)
    return status


def _import_command(name: str) -> ModuleType:
    """Start TensorFlow without its start-up messages, and return the module of a command."""
    if os.environ.setdefault("KERAS_BACKEND", "tensorflow") != "tensorflow":
        raise ValueError("Only Keras's TensorFlow backend works. Set KERAS_BACKEND=tensorflow.")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with _held_back_stderr():
        command = importlib.import_module(f"comp_keras.cli.{name}")
        importlib.import_module("comp_keras.cli.outputs").start_quietly()
    # Importing the package gives this warning too, but that one was hidden with the rest.
    importlib.import_module("comp_keras.models.runtimes").warn_of_two_tensorflows()
    return command


@contextlib.contextmanager
def _held_back_stderr() -> Iterator[None]:
    """Hide all that a block writes to standard error, even from C++, unless an import fails."""
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except ImportError:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="comp-keras",
        description="Image classifiers that keep working when objects are partly hidden or out of "
        "their usual surroundings.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_demo(commands)
    _add_train(commands)
    _add_teach(commands)
    _add_predict(commands)
    _add_evaluate(commands)
    _add_explain(commands)
    _add_export(commands)
    return parser


def _add_demo(commands: Any) -> None:
    demo = _add_command(
        commands, "demo", "try both methods on generated pictures, with no download"
    )
    demo.add_argument("--out", type=Path, default=Path("demo"), metavar="DIR", help="default: demo")


def _add_train(commands: Any) -> None:
    train = _add_command(commands, "train", "train a classifier that copes with occlusion")
    train.add_argument(
        "data",
        type=Path,
        nargs="+",
        metavar="DATA",
        help=f"{_DATA_HELP}; several are joined by class name",
    )
    _add_training_options(train)
    train.add_argument(
        "--backgrounds",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="images without your classes; RGBA cut-outs serve as occluders; may be repeated",
    )
    train.add_argument(
        "--recipe",
        choices=("auto", "quick", "paper", "reference"),
        default="auto",
        help="quick takes less time than auto, the default, and is less accurate",
    )
    train.add_argument(
        "--no-thin-filter",
        action="store_true",
        help="never inpaint what looks like a fence, for classes that are told by thin lines",
    )
    train.add_argument(
        "--epochs",
        type=_at_least(0),
        help="epochs of training after adapting; default: the recipe's",
    )
    train.add_argument(
        "--cache", type=Path, metavar="DIR", help="keep the images' features there for the next run"
    )
    train.add_argument(
        "--show-settings", action="store_true", help="print the settings that were chosen"
    )
    _add_data_options(train, "train")


def _add_teach(commands: Any) -> None:
    teach = _add_command(commands, "teach", "train a classifier that leans less on backgrounds")
    teach.add_argument("data", type=Path, metavar="DATA", help=_DATA_HELP)
    _add_training_options(teach)
    teach.add_argument(
        "--single-label",
        action="store_true",
        help="one class per photo with boxes, as class folders always have; default: multi-label",
    )
    teach.add_argument(
        "--keep-head",
        action="store_true",
        help="teach the .keras classifier of --backbone as it is",
    )
    teach.add_argument(
        "--class-names",
        nargs="+",
        metavar="NAME",
        help="for --keep-head, in the outputs' order; default: the data's",
    )
    teach.add_argument(
        "--no-discount",
        dest="discount_background",
        action="store_false",
        help="leave out the discount and the evidence term, as the paper does",
    )
    teach.add_argument("--variant", choices=("full", "object_only", "no_mask"), default="full")
    teach.add_argument("--epochs", type=_at_least(1), default=6, help="default: 6")
    teach.add_argument("--batch-size", type=_at_least(1), default=16, help="default: 16")
    teach.add_argument(
        "--learning-rate",
        type=float,
        help="default: 0.0001, or for --keep-head the classifier's own",
    )
    teach.add_argument("--mask-shrink", choices=("any", "area"), default="any", help="default: any")
    teach.add_argument(
        "--swap-share",
        type=_fraction_up_to(1),
        default=0.25,
        metavar="SHARE",
        help="the fraction of photos that get another one's background; default: 0.25; "
        "the paper has 0",
    )
    teach.add_argument(
        "--masks-from",
        type=Path,
        metavar="MODEL.keras",
        help="a model from `train` that finds the masks of boxes; default: a small one is "
        "adapted on the backbone",
    )
    teach.add_argument(
        "--hold-out",
        type=_fraction_up_to(0.5),
        metavar="SHARE",
        help="the fraction of images to measure on and not train on, up to 300; default: 0.2, or "
        "0.1 for multi-label",
    )
    teach.add_argument(
        "--plain", action="store_true", help="write a plain Keras classifier, without the optimizer"
    )
    _add_data_options(teach, "train")


def _add_predict(commands: Any) -> None:
    predict = _add_command(commands, "predict", "classify images, or the boxes in photos")
    predict.add_argument("model", type=Path, metavar="MODEL.keras")
    predict.add_argument("inputs", type=Path, nargs="+", metavar="IMAGE_OR_DIR")
    boxes = predict.add_argument_group("for photos with boxes")
    boxes.add_argument(
        "--boxes", type=Path, metavar="LABELS", help="their labels, or a detector's results"
    )
    boxes.add_argument("--coco", type=Path, metavar="FILE", help="write the boxes' masks as COCO")
    boxes.add_argument(
        "--min-score",
        type=_fraction_up_to(1),
        default=0.25,
        metavar="SCORE",
        help="a detection that scores less says nothing about its neighbours; default: 0.25",
    )
    _add_format_option(boxes)
    _add_split_option(boxes, "those that the images are in")
    predict.add_argument(
        "--unknown-below",
        type=_fraction_up_to(1),
        metavar="F",
        help="print unknown as the class of what is less familiar than F, such as 0.05",
    )
    predict.add_argument(
        "--maps", type=Path, metavar="DIR", help="draw what is hidden in each image there"
    )
    predict.add_argument(
        "--top", type=_at_least(1), metavar="K", help="list the K likeliest classes"
    )
    form = predict.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON object per line")
    form.add_argument("--csv", action="store_true", help="print a table for a spreadsheet")
    _add_plain_classifier_options(predict)


def _add_evaluate(commands: Any) -> None:
    evaluate = _add_command(commands, "evaluate", "measure a model on labelled images")
    evaluate.add_argument("model", type=Path, metavar="MODEL.keras")
    evaluate.add_argument("data", type=Path, metavar="DATA", help=_DATA_HELP)
    evaluate.add_argument(
        "--report",
        type=Path,
        metavar="DIR",
        help="write index.html and audit.csv there, with mistakes and doubtful labels",
    )
    evaluate.add_argument(
        "--with-training-images",
        action="store_true",
        help="count the images that the model was trained on too, which flatters it",
    )
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    evaluate.add_argument(
        "--backgrounds", action="store_true", help="also measure how far it leans on backgrounds"
    )
    evaluate.add_argument(
        "--occlusion", action="store_true", help="also measure under synthetic occluders"
    )
    for flag, content in (("--occluders", "RGBA cut-outs"), ("--textures", "textures")):
        evaluate.add_argument(
            flag,
            type=Path,
            action="append",
            default=[],
            metavar="DIR",
            help=f"{content} for --occlusion, instead of generated ones; may be repeated",
        )
    evaluate.add_argument(
        "--plots", type=Path, metavar="DIR", help="write --occlusion's plots there"
    )
    evaluate.add_argument("--seed", type=_at_least(0), default=0, help="seeds the occluders")
    _add_data_options(evaluate, "val, or else test")
    _add_plain_classifier_options(evaluate)


def _add_explain(commands: Any) -> None:
    explain = _add_command(
        commands, "explain", "draw a model's parts, its viewpoints, and why it predicts"
    )
    explain.add_argument("model", type=Path, metavar="MODEL.keras")
    explain.add_argument("data", type=Path, metavar="DATA", help="its training images")
    explain.add_argument("--out", type=Path, required=True, metavar="DIR")
    explain.add_argument(
        "--predict", type=Path, nargs="+", default=[], metavar="IMAGE", help="explain these too"
    )
    explain.add_argument("--layer", metavar="NAME", help="default: the one with the finest grid")
    explain.add_argument(
        "--preprocess", metavar="NAME", help="needed if the model was wrapped without it"
    )
    _add_data_options(explain, "train")


def _add_export(commands: Any) -> None:
    export = _add_command(commands, "export", "write a model for another runtime")
    export.add_argument("model", type=Path, metavar="MODEL.keras")
    export.add_argument(
        "folder",
        type=Path,
        metavar="DIR",
        help="a folder that gets the next version, or a .tflite or .onnx file",
    )
    export.add_argument(
        "--format",
        choices=("tf_saved_model", "litert", "onnx"),
        help="default: what the file's suffix names, or else tf_saved_model, for TF Serving",
    )
    export.add_argument("--quantize", action="store_true", help="8-bit weights, for litert")
    export.add_argument("--version", type=_at_least(0), help="default: one more than the highest")
    _add_plain_classifier_options(export)


def _add_command(commands: Any, name: str, purpose: str) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=purpose, description=purpose.capitalize() + ".")
    if name != "demo":  # Every other command reads images, or writes a model that does.
        command.add_argument(
            "--resizing",
            choices=("antialiased", "bilinear", "nearest"),
            help="default: antialiased for a new model, as in training for a trained one, and "
            "bilinear for a plain Keras classifier",
        )
    return command


def _add_training_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--out", type=Path, required=True, metavar="MODEL.keras")
    command.add_argument(
        "--backbone",
        default=DEFAULT_BACKBONE,
        metavar="NAME",
        help=f"{DEFAULT_BACKBONE} (default), facebook/dinov2-small (more accurate, and "
        "slower), facebook/dinov2-base, timm/resnet50.a1_in1k, timm/vgg16.tv_in1k, a folder with "
        "the files of one of them, a keras.applications name such as MobileNet, or a .keras file",
    )
    command.add_argument(
        "--preprocess",
        metavar="NAME",
        help="for a .keras backbone: a keras.applications family, or raw (default: pixels 0-255)",
    )
    command.add_argument("--layers", nargs="+", metavar="NAME", help="the feature layers to use")
    command.add_argument(
        "--image-size", type=_at_least(1), metavar="SIDE", help="default: the backbone's, else 224"
    )
    command.add_argument("--seed", type=_at_least(0), default=0)
    command.add_argument(
        "--restart", action="store_true", help="discard the progress of an unfinished run"
    )


def _add_data_options(command: argparse.ArgumentParser, default_split: str) -> None:
    _add_split_option(command, default_split)
    labels = command.add_argument_group("for photos with boxes or masks")
    labels.add_argument(
        "--images", type=Path, metavar="DIR", help="default: where the format keeps them"
    )
    labels.add_argument(
        "--min-area", type=_at_least(0), default=0, metavar="PIXELS", help="ignore smaller objects"
    )
    labels.add_argument(
        "--coco-sub", action="store_true", help="the 20 classes and least area of Stone et al."
    )
    labels.add_argument(
        "--classes", nargs="+", metavar="NAME", help="keep only these, or name numbered ones"
    )
    _add_format_option(labels)


def _add_format_option(group: Any) -> None:
    group.add_argument(
        "--format", choices=LABEL_FORMATS, help="needed if it cannot be told from the files"
    )


def _add_split_option(group: Any, default: str) -> None:
    group.add_argument(
        "--split",
        metavar="NAME",
        help=f"train, val or test, if there are several; default: {default}",
    )


def _add_plain_classifier_options(command: argparse.ArgumentParser) -> None:
    plain = command.add_argument_group("for a plain Keras classifier")
    plain.add_argument("--preprocess", metavar="NAME", help="a keras.applications family, or raw")
    plain.add_argument("--class-names", nargs="+", metavar="NAME", help="in the outputs' order")
    plain.add_argument(
        "--image-size", type=_at_least(1), metavar="SIDE", help="needed if it takes any size"
    )


def _at_least(least: int) -> Callable[[str], int]:
    """Return an argument type for whole numbers from `least` up."""

    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, but is {text}")
        return int(text)

    return whole_number


def _fraction_up_to(most: float) -> Callable[[str], float]:
    """Return an argument type for fractions from 0 to `most`."""

    def share(text: str) -> float:
        if not 0 <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from 0 to {most}, but is {text}")
        return float(text)

    return share


if __name__ == "__main__":
    sys.exit(main())
