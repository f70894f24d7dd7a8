"""Classifying image files, one record for each.

Explaining photos with boxes, one record for each object.

Printing prediction records as CSV.

`comp-keras predict`
"""

import argparse
import csv
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from comp_keras.cli.coco_output import CocoOutput
from comp_keras.cli.console import note, print_json
from comp_keras.cli.loading import files_of, load_classifier, note_if_rough, read_photos
from comp_keras.cli.outputs import Inputs, Pictures, require_writable
from comp_keras.compnet.amodal.explain import PhotoRunner
from comp_keras.compnet.amodal.overlaps import hidden_by
from comp_keras.compnet.inference import CALIBRATED_OUTPUTS
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.sequences import read_ahead
from comp_keras.core.tensors import BATCH_SIZE
from comp_keras.data.formats.finding import MISSING, ImageFinder
from comp_keras.data.images import list_files, read_image
from comp_keras.data.photos import Photos
from comp_keras.evaluation.photo_plot import plot_photo
from comp_keras.evaluation.plots import plot_hidden
from comp_keras.models.image_runner import ImageRunner

PRESENT = 0.5  # A multi-label model's classes are listed from this probability up.

Record = dict[str, Any]  # As `predict --json` prints it.


class _Loaded(NamedTuple):
    path: Path
    resized: Tensor
    image: Any  # The whole one, if a map is to be drawn on it.


def list_inputs(inputs: Sequence[Path]) -> list[tuple[Path, list[Path]]]:
    """Return each file or folder with its images, before any map is written among them."""
    return [(given, list_files(given)[0] if given.is_dir() else [given]) for given in inputs]


def predict_files(
    classifier: ImageRunner,
    listed: Sequence[tuple[Path, list[Path]]],
    maps: Pictures | None = None,
    top: int | None = None,
) -> Iterator[Record | Exception]:
    """Yield a record for each image from `list_inputs`, or the error that it gave.

    With `maps`, each image's occlusion map is drawn into that folder. With `top`, a record
    lists that many of the likeliest classes.
    """
    batches = read_ahead(_batches(classifier, listed, keep_images=bool(maps)))
    for batch in batches:
        resized = [entry.resized for entry in batch if isinstance(entry, _Loaded)]
        outputs = classifier.classify_resized(resized) if resized else {}
        rows = (dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True))
        for entry in batch:
            if isinstance(entry, Exception):
                yield entry
                continue
            row = next(rows)
            record = describe(entry.path, row, classifier, top)
            if maps:
                title = "\n".join(verdict({**record, "top": None}))
                picture = plot_hidden(entry.image, row["occlusion"], title)
                record["map"] = str(maps.save(picture, entry.path.stem, "occlusion"))
            yield record


def _batches(
    classifier: ImageRunner, listed: Sequence[tuple[Path, list[Path]]], keep_images: bool
) -> Iterator[list[_Loaded | Exception]]:
    """Read and resize the files. Whole images are large, so those that are kept come singly."""

    def entries() -> Iterator[_Loaded | Exception]:
        for given, paths in listed:
            if not paths:
                yield ValueError(f"{given} holds no images. Check the path.")
            for path in paths:
                try:
                    image = read_image(path)
                except (ValueError, OSError) as error:
                    yield error
                    continue
                yield _Loaded(path, classifier.resize(image), image if keep_images else None)

    remaining = entries()
    while batch := list(itertools.islice(remaining, 1 if keep_images else BATCH_SIZE)):
        yield batch


def verdict(record: Record) -> list[str]:
    """Say in a few words what a record holds: its classes, and then its gauges if it has any."""
    shown = [(entry["class_name"], entry["probability"]) for entry in record.get("top") or [record]]
    if record.get("classes") and not record.get("top"):
        shown = list(record["classes"].items())
    phrases = [", ".join(f"{name} {share:.1%}" for name, share in shown)]
    if not math.isnan(record.get("hidden_share", math.nan)):
        phrases.append(f"{record['hidden_share']:.0%} hidden")
        if not math.isnan(record["familiarity"]):
            phrases[-1] += f", familiarity {record['familiarity']:.2f}"
    if record.get("behind"):
        phrases.append(f"behind {', '.join(f'#{other}' for other in record['behind'])}")
    return phrases


def describe(
    path: Path, outputs: dict[str, Array], classifier: ImageRunner, top: int | None
) -> Record:
    """Return the record of one image's or one object's outputs."""
    probabilities = outputs["probabilities"]
    order = (-probabilities).argsort(kind="stable")
    ranked = [(classifier.class_names[number], float(probabilities[number])) for number in order]
    record: Record = {"file": str(path), "class_name": ranked[0][0], "probability": ranked[0][1]}
    if classifier.multi_label:
        record["classes"] = {name: share for name, share in ranked if share >= PRESENT}
    if top:
        record["top"] = [{"class_name": name, "probability": p} for name, p in ranked[:top]]
    if "occlusion" in outputs:  # Every CompositionalNet's records have the same keys.
        record |= dict.fromkeys(CALIBRATED_OUTPUTS, math.nan)
    return record | {key: float(value) for key, value in outputs.items() if value.ndim == 0}


def predict_photos(
    classifier: ImageRunner,
    photos: Photos,
    maps: Pictures | None = None,
    top: int | None = None,
    coco: CocoOutput | None = None,
) -> Iterator[Record | Exception]:
    """Yield a record for each object, or the error that its photo gave.

    `maps` gets a picture of each photo that has boxes, and `coco` all masks.
    """
    run = PhotoRunner(classifier)
    for number, photo in enumerate(photos):
        if not len(photo.boxes):
            continue
        try:
            image = photo.read()
        except (ValueError, OSError) as error:
            yield error
            continue
        scene, shared = run(image, photo.boxes), {}
        if maps:
            picture = plot_photo(image, photo.boxes, scene)
            shared["map"] = str(maps.save(picture, photo.path.stem, "boxes"))
        if coco:
            coco.add(number, scene)
        for row, box in enumerate(photo.boxes.tolist()):
            outputs = {key: values[row] for key, values in scene.items() if key != "class_id"}
            yield {
                "file": str(photo.path),
                "object": row,
                "box": [round(edge, 2) for edge in box],
                "label": photos.class_names[photo.labels[row]],
                **describe(photo.path, outputs, classifier, top),
                **({"behind": hidden_by(scene, row)} if "in_front" in scene else {}),
                **shared,
            }


_FORMULA_STARTS = ("=", "+", "-", "@")


class CsvPrinter:
    """Prints one row per record, under a header from the first. Text is always quoted."""

    def __init__(self) -> None:
        self._writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        self._has_header = False

    def __call__(self, record: Record) -> None:
        row = _flattened(record)
        if not self._has_header:
            print(",".join(row))
            self._has_header = True
        self._writer.writerow(map(_cell, row.values()))
        sys.stdout.flush()


def _flattened(record: Record) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in record.items():
        if key == "box":
            row |= zip(("xmin", "ymin", "xmax", "ymax"), value, strict=True)
        elif key != "top":
            row[key] = " ".join(map(str, value)) if key == "behind" else value
    if "classes" in row:
        row["classes"] = "; ".join(row["classes"])
    for rank, entry in enumerate(record.get("top", [])[1:], start=2):
        row |= {f"{key}_{rank}": value for key, value in entry.items()}
    return row


def _cell(value: str | float) -> str | float:
    """Leave a missing figure blank, and keep a spreadsheet from taking text for a formula."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) else value
    return "" if math.isnan(value) else round(value, 6)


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


def _predict_boxes(args: argparse.Namespace, classifier: ImageRunner) -> int:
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
