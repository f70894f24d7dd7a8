"""`comp-keras predict`: classify image files, or the boxes in photos.

`predict_files` and `predict_photos` run the model, and yield one `ImageResult` per image. One loop
turns those into a record per object, which is printed as text, JSON or CSV.
"""

import argparse
import csv
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from comp_keras.cli.coco_output import CocoOutput
from comp_keras.cli.decoding import ImageDecoder
from comp_keras.cli.loading import (
    announce_boxes,
    files_of,
    load_runner,
    read_boxes_quietly,
)
from comp_keras.cli.outputs import (
    InputFiles,
    PictureFolder,
    csv_cell,
    note,
    print_json,
    require_writable_file,
)
from comp_keras.compnet.amodal.detections import Detections
from comp_keras.compnet.amodal.explain import PhotoRunner
from comp_keras.compnet.amodal.overlaps import hidden_by
from comp_keras.compnet.inference import CALIBRATED_OUTPUTS
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Array
from comp_keras.core.sequences import batched, read_ahead
from comp_keras.core.tensors import BATCH_SIZE
from comp_keras.data.formats.finding import MISSING, ImageFinder
from comp_keras.data.images import check_one_white, list_files, read_header
from comp_keras.data.photos import Photo, Photos, describe_split
from comp_keras.evaluation.outcomes import PRESENT
from comp_keras.evaluation.photo_plot import plot_photo
from comp_keras.evaluation.plots import plot_hidden
from comp_keras.models.image_runner import ImageRunner

UNKNOWN = "unknown"  # The class of an object that is less familiar than --unknown-below.

Record = dict[str, Any]  # One object, as `--json` prints it.
Listing = Sequence[tuple[Path, list[Path]]]  # Each file or folder of the user's, with its images.


class ImageResult(NamedTuple):
    """The model's outputs for one image. An image without boxes counts as one object."""

    path: Path
    image: Any  # At its full size. It may be None if no map is to be drawn.
    outputs: Mapping[str, Array]  # Each has one row per object.
    photo: Photo | None = None  # These two are set for a photo with boxes.
    label_names: Sequence[str] = ()  # The class that the label file gives each box.


def run(args: argparse.Namespace) -> int:
    """Return the exit status, which is 1 if any file could not be read."""
    if not args.boxes and (args.coco or args.format or args.split):
        raise ValueError("--coco, --format and --split belong to --boxes. Add it.")
    runner, decoder = load_runner(args), ImageDecoder()
    _check_model(args, runner)

    # All inputs are listed first, because the maps may be written into one of their folders.
    coco, has_scores = None, False
    if args.boxes:
        photos, inputs = _load_photos(args, decoder)
        results = predict_photos(runner, photos, decoder, args.min_score)
        has_scores = any(photo.scores is not None for photo in photos)
        if args.coco:
            inputs.refuse_as_output(args.coco, "--coco")
            require_writable_file(args.coco, "--coco")
            coco = CocoOutput(photos, runner.class_names)
    else:
        listing = _list_images(args.inputs, decoder)
        inputs = InputFiles([args.model, *(file for _, files in listing for file in files)])
        results = predict_files(runner, listing, decoder, keep_images=bool(args.maps))
    maps = PictureFolder(args.maps, inputs) if args.maps else None

    print_record = CsvPrinter() if args.csv else print_json if args.json else _print_line
    for result in results:
        records = list(_records(result, runner, args.top, args.unknown_below))
        map_field = {"map": str(_save_map(maps, result, records[0]))} if maps else {}
        for row, record in enumerate(records):
            # This comes last, so that the other columns of a CSV have the same places without it.
            scored = {"ignored": bool(result.outputs["ignored"][row])} if has_scores else {}
            print_record(record | map_field | scored)
        if coco and result.photo:
            coco.add(result.photo, result.outputs)
    if coco:
        coco.write(args.coco)
        note(f"Saved {args.coco}.")
    return int(bool(decoder.damaged))


def _check_model(args: argparse.Namespace, runner: ImageRunner) -> None:
    """Refuse flags that the model cannot serve, and tell the user which outputs it lacks."""
    if args.unknown_below is not None and not getattr(runner.model, "calibrated", False):
        raise ValueError(
            f"--unknown-below needs a familiarity, which {args.model} does not give. Make a model "
            "with `comp-keras train` and the default recipe."
        )
    if not isinstance(runner.model, CompositionalNet):
        if flag := (args.maps and "--maps") or (args.coco and "--coco"):
            raise ValueError(
                f"{flag} needs a model from `comp-keras train`; {args.model} has no maps."
            )
    elif not runner.model.calibrated:
        lacking = "no familiarity" if args.boxes else "no hidden share and no familiarity"
        note(
            f"{args.model} is not calibrated, so it gives {lacking}. To get them, train it again "
            "with the default recipe."
        )
    if args.boxes:
        announce_boxes(args, runner)
    elif getattr(runner.model, "knows_boxes", False):
        note(
            f"Warning: {args.model} was trained on boxes, but gets none, so it takes each whole "
            "image for one object with a margin. For photos, pass their boxes as --boxes."
        )


def _list_images(given: Sequence[Path], decoder: ImageDecoder) -> Listing:
    """List the images of the given files and folders, and print how many there are."""
    listing, others = [], []
    for path in given:
        images, skipped = list_files(path) if path.is_dir() else ([path], [])
        if not images:
            decoder.skip(path, ValueError(f"{path} holds no images. Check the path."))
        check_one_white(images)
        listing.append((path, images))
        others += skipped
    source = given[0] if len(given) == 1 else f"{given[0]} and {len(given) - 1} more"
    count = sum(len(images) for _, images in listing)
    summary = f"{source}: {count} image files without labels {describe_split(None)}"
    note(summary + (f"; skipped {len(others)} other files, such as {others[0]}" if others else ""))
    return listing


def _load_photos(args: argparse.Namespace, decoder: ImageDecoder) -> tuple[Photos, InputFiles]:
    """Return the given images with their boxes from --boxes, and all files that this run reads."""
    photos = read_boxes_quietly(
        args.boxes, images=args.inputs, format=args.format, split=args.split
    )
    if not any(path.is_dir() for path in args.inputs):
        # The user picked single files, so the label file's other photos are not missed.
        photos.skipped.pop(MISSING, None)
    note(photos.summary())
    images = ImageFinder([path for path in args.inputs if path.suffix.lower() != ".json"]).files
    with_boxes = InputFiles(photo.path for photo in photos if len(photo.boxes))
    # An image whose header is damaged has lost its boxes already, and is found among these.
    unanswered = [path for path in images if path not in with_boxes]
    if without_boxes := [path for path, _ in decoder.decode(unanswered, read_header)]:
        note(f"  {len(without_boxes)} images have no box, such as {without_boxes[0]}")
    return photos, InputFiles([args.model, args.boxes, *args.inputs, *images, *files_of(photos)])


def predict_files(
    runner: ImageRunner,
    listing: Listing,
    decoder: ImageDecoder | None = None,
    keep_images: bool = False,
) -> Iterator[ImageResult]:
    """Classify image files in batches, while another thread decodes the next batch.

    With `keep_images`, each result holds its image at full size. Those take much memory, so a
    batch then has only one.
    """
    decoded = (decoder or ImageDecoder()).decode(path for _, paths in listing for path in paths)
    files = (
        (path, image if keep_images else None, runner.resize(image)) for path, image in decoded
    )
    for batch in read_ahead(batched(files, 1 if keep_images else BATCH_SIZE)):
        outputs = runner.classify_resized(resized for *_, resized in batch)
        for row, (path, image, _) in enumerate(batch):
            own_outputs = {key: values[row : row + 1] for key, values in outputs.items()}
            yield ImageResult(path, image, own_outputs)


def predict_photos(
    runner: ImageRunner, photos: Photos, decoder: ImageDecoder, min_score: float
) -> Iterator[ImageResult]:
    """Run the model on the boxes of each photo that has any."""
    photo_runner = PhotoRunner(runner)
    for photo, image in decoder.decode(photo for photo in photos if len(photo.boxes)):
        label_names = [photos.class_names[label] for label in photo.labels]
        scores = np.full(len(photo.boxes), np.nan) if photo.scores is None else photo.scores
        outputs = photo_runner(
            image, photo.boxes, ignored=Detections(photo.boxes, scores).ignored(min_score)
        )
        yield ImageResult(photo.path, image, outputs, photo, label_names)


def _records(
    result: ImageResult, runner: ImageRunner, top: int | None, unknown_below: float | None
) -> Iterator[Record]:
    """Yield one record per object. The order of its keys is the order of the CSV's columns."""
    outputs = result.outputs
    for row, probabilities in enumerate(outputs["probabilities"]):
        record: Record = {"file": str(result.path)}
        if result.photo:
            box = [round(edge, 2) for edge in result.photo.boxes[row].tolist()]
            record |= {"object": row, "box": box, "label": result.label_names[row]}
        record |= _class_fields(probabilities, runner, top)
        if "occlusion" in outputs:  # A model that is not calibrated has these keys too, as NaN.
            record |= dict.fromkeys(CALIBRATED_OUTPUTS, math.nan)
        for key, values in outputs.items():
            if values[row].ndim == 0 and key not in ("class_id", "ignored"):
                record[key] = float(values[row])
        if "in_front" in outputs:
            record["behind"] = hidden_by(outputs, row)
        if unknown_below is not None:
            record["unknown"] = record["familiarity"] < unknown_below
            record["class_name"] = UNKNOWN if record["unknown"] else record["class_name"]
        yield record


def _class_fields(probabilities: Array, runner: ImageRunner, top: int | None) -> Record:
    """Return the likeliest class, a multi-label model's `classes`, and the `top` ones if asked."""
    order = (-probabilities).argsort(kind="stable")
    ranked = [(runner.class_names[number], float(probabilities[number])) for number in order]
    fields: Record = {"class_name": ranked[0][0], "probability": ranked[0][1]}
    if runner.multi_label:
        fields["classes"] = {name: p for name, p in ranked if p >= PRESENT}
    if top:
        fields["top"] = [{"class_name": name, "probability": p} for name, p in ranked[:top]]
    return fields


def _save_map(maps: PictureFolder, result: ImageResult, first_record: Record) -> Path:
    """Draw what is hidden in an image, and return the picture's path."""
    if result.photo:
        figure = plot_photo(result.image, result.photo.boxes, result.outputs)
        return maps.save(figure, result.path.stem, "boxes")
    title = "\n".join(_phrases({**first_record, "top": None}))
    figure = plot_hidden(result.image, result.outputs["occlusion"][0], title)
    return maps.save(figure, result.path.stem, "occlusion")


def _print_line(record: Record) -> None:
    where = record["file"]
    if "box" in record:
        where += f" #{record['object']} ({', '.join(f'{edge:.0f}' for edge in record['box'])})"
    print(f"{where}: {'; '.join(_phrases(record))}", flush=True)


def _phrases(record: Record) -> list[str]:
    """Put a record into words, such as ["bus 97.0%", "40% hidden", "behind #2"]."""
    if record.get("top"):
        classes = [(entry["class_name"], entry["probability"]) for entry in record["top"]]
    elif record.get("classes"):
        classes = list(record["classes"].items())
    else:
        classes = [(record["class_name"], record["probability"])]
    phrases = [", ".join(f"{name} {probability:.1%}" for name, probability in classes)]
    if record.get("unknown"):  # The probability is that of the likeliest known class.
        phrases = [f"{UNKNOWN}, nearest: {phrases[0]}" if record.get("top") else UNKNOWN]
    if not math.isnan(record.get("hidden_share", math.nan)):
        phrases.append(f"{record['hidden_share']:.0%} hidden")
        if not math.isnan(record["familiarity"]):
            phrases[-1] += f", familiarity {record['familiarity']:.2f}"
    if record.get("behind"):
        phrases.append(f"behind {', '.join(f'#{other}' for other in record['behind'])}")
    return [*phrases, "ignored"] if record.get("ignored") else phrases


class CsvPrinter:
    """Prints one row per record, with text in quotes. The first record's keys give the header."""

    def __init__(self) -> None:
        self._writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        self._has_header = False

    def __call__(self, record: Record) -> None:
        row = _csv_columns(record)
        if not self._has_header:
            print(",".join(row))
            self._has_header = True
        self._writer.writerow(map(csv_cell, row.values()))
        sys.stdout.flush()


def _csv_columns(record: Record) -> dict[str, Any]:
    """Turn a record's lists and dicts into text or into columns of their own."""
    row: dict[str, Any] = {}
    for key, value in record.items():
        if key == "box":
            row |= zip(("xmin", "ymin", "xmax", "ymax"), value, strict=True)
        elif key == "behind":
            row[key] = " ".join(map(str, value))
        elif key == "classes":
            row[key] = "; ".join(value)
        elif key != "top":
            row[key] = value
    for rank, entry in enumerate(record.get("top", [])[1:], start=2):
        row |= {f"{key}_{rank}": value for key, value in entry.items()}
    return row
