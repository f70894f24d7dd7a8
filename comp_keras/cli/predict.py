"""`comp-keras predict`"""

import argparse
from collections.abc import Iterable

from comp_keras.cli.console import note, print_json
from comp_keras.cli.loading import files_of, load_classifier, note_if_rough, read_photos
from comp_keras.cli.table import CsvPrinter
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.classifier import PixelClassifier
from comp_keras.data.finding import MISSING, ImageFinder
from comp_keras.workflows.coco_output import CocoOutput
from comp_keras.workflows.outputs import Inputs, Pictures, require_writable
from comp_keras.workflows.photo_prediction import predict_photos
from comp_keras.workflows.prediction import Record, list_inputs, predict_files, verdict


def run(args: argparse.Namespace) -> int:
    if not args.boxes and (args.coco or args.format or args.split):
        raise ValueError("--coco, --format and --split belong to --boxes. Add it.")
    classifier = load_classifier(args)
    if not isinstance(classifier.model, CompositionalNet):
        if flag := (args.maps and "--maps") or (args.coco and "--coco"):
            raise ValueError(
                f"{flag} needs a model from `comp-keras train`; {args.model} has no maps."
            )
    elif not classifier.model.calibrated:
        lacking = "no familiarity" if args.boxes else "no hidden share and no familiarity"
        note(
            f"{args.model} is not calibrated, so it gives {lacking}. To get them, train it again "
            "with the default recipe."
        )
    if args.boxes:
        return _predict_boxes(args, classifier)
    listed = list_inputs(args.inputs)
    inputs = Inputs([args.model, *(path for _, paths in listed for path in paths)])
    maps = args.maps and Pictures(args.maps, inputs)
    return _show(args, predict_files(classifier, listed, maps, args.top))


def _predict_boxes(args: argparse.Namespace, classifier: PixelClassifier) -> int:
    note_if_rough(args, classifier)
    photos = read_photos(args.boxes, images=args.inputs, format=args.format, split=args.split)
    if not any(path.is_dir() for path in args.inputs):  # The other photos were not asked for.
        photos.skipped.pop(MISSING, None)
    note(photos.summary())
    images = ImageFinder([path for path in args.inputs if path.suffix.lower() != ".json"]).files
    boxed = Inputs(photo.path for photo in photos if len(photo.boxes))
    if bare := [path for path in images if path not in boxed]:
        note(f"  {len(bare)} images have no box, such as {bare[0]}")
    inputs = Inputs([args.model, *images, *files_of(photos)])
    if args.coco:
        inputs.refuse(args.coco, "--coco")
        if args.coco.is_dir():
            raise ValueError(f"--coco must name a file, but {args.coco} is a folder.")
        require_writable(args.coco.parent)
    maps = args.maps and Pictures(args.maps, inputs)
    coco = args.coco and CocoOutput(photos, classifier.class_names)
    status = _show(args, predict_photos(classifier, photos, maps, args.top, coco))
    if coco:
        coco.write(args.coco)
        note(f"Saved {args.coco}.")
    return status


def _show(args: argparse.Namespace, records: Iterable[Record | Exception]) -> int:
    show = CsvPrinter() if args.csv else print_json if args.json else _print_line
    status = 0
    for record in records:
        if isinstance(record, Exception):
            note(f"comp-keras: {record}")
            status = 1
        else:
            show(record)
    return status


def _print_line(record: Record) -> None:
    place = record["file"]
    if "box" in record:
        place += f" #{record['object']} ({', '.join(f'{edge:.0f}' for edge in record['box'])})"
    print(f"{place}: {'; '.join(verdict(record))}", flush=True)
