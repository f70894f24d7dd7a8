"""`comp-keras evaluate`: measure a model on labelled images, and print the result.

A single-label model gets its accuracy per object, and a multi-label one its mAP on whole photos.
`--report` adds an HTML page and an audit, `--occlusion` the benchmark with synthetic occluders, and
`--backgrounds` the measure of backgrounds. None of them changes those figures.
"""

import argparse
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from comp_keras.cli.decoding import ImageDecoder
from comp_keras.cli.loading import (
    announce_boxes,
    files_of,
    image_paths,
    load_data,
    load_runner,
)
from comp_keras.cli.outputs import (
    InputFiles,
    PictureFolder,
    note,
    print_json,
    require_own_file,
    require_writable_file,
    save_page,
    save_table,
)
from comp_keras.cli.verdict import not_measured
from comp_keras.compnet.amodal.explain import PhotoRunner
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Array
from comp_keras.data.folders import ImageFolder, PhotoCrops, take_rows
from comp_keras.data.formats.splits import HELD_OUT
from comp_keras.data.images import image_files
from comp_keras.data.photos import Photos
from comp_keras.evaluation import audit
from comp_keras.evaluation.inputs import as_object_images
from comp_keras.evaluation.occlusion import check_single_label, run_benchmark
from comp_keras.evaluation.outcomes import (
    MultiLabelOutcomes,
    Outcomes,
    evaluate_boxes,
    evaluate_files,
    evaluate_photos,
    share_text,
)
from comp_keras.evaluation.reliance import NOT_MULTI_LABEL, RelianceReport, runner_reliance
from comp_keras.evaluation.report import (
    GROUP_HEADINGS,
    NO_ACCURACY,
    PRECISION_HEADINGS,
    SIGNATURE,
    backgrounds_section,
    report_page,
)
from comp_keras.models.base import Wrapper
from comp_keras.models.fingerprint import TrainingImages
from comp_keras.models.fit_data import check_known_classes
from comp_keras.models.image_runner import ImageRunner


def run(args: argparse.Namespace) -> None:
    if not args.occlusion and (args.plots or args.occluders or args.textures):
        raise ValueError("--plots, --occluders and --textures belong to --occlusion. Add it.")
    runner, decoder = load_runner(args), ImageDecoder()
    if args.occlusion:
        check_single_label(runner)
    if args.backgrounds and runner.multi_label:
        raise ValueError(f"{NOT_MULTI_LABEL} Leave --backgrounds out.")
    occluders, occluder_files = _read_occluders(args, decoder)
    data = _load_test_data(args, runner)
    inputs = InputFiles([args.model, *files_of(data), *occluder_files])
    plots = PictureFolder(args.plots, inputs) if args.plots else None
    report_files = [args.report / name for name in ("index.html", "audit.csv") if args.report]
    signatures = SIGNATURE, ",".join(audit.COLUMNS) + "\n"
    for path, signature in zip(report_files, signatures, strict=False):
        inputs.refuse_as_output(path, "--report")
        require_writable_file(path, "--report")
        require_own_file(path, signature, "--report")

    outcomes, trained = _evaluate(args, runner, data, decoder)
    readable, warning = decoder.without_damaged(data), ""
    rows = [row for row, path in enumerate(image_paths(readable)) if path not in trained]
    if trained:
        warning = f"{args.model} was trained on {len(trained):,} of these {len(readable):,} images"
        if not rows and (args.occlusion or args.backgrounds or not args.report):
            raise ValueError(
                f"{warning}, so they cannot measure it. Give it new ones, or audit these with "
                "--report alone. --with-training-images counts them anyway."
            )
        warning += ", which are left out of the figures."
        note(f"comp-keras: {warning}")
    readable = take_rows(readable, rows)
    reliance, section = _backgrounds(args, runner, readable) if args.backgrounds else (None, "")
    if report_files:
        page, table = report_files
        notes = [data.summary(), *_damaged_lines(decoder)]
        title = f"{args.model.name} on {args.data}"
        save_page(report_page(outcomes, title, "\n".join(notes), warning, section), page)
        save_table(audit.COLUMNS, outcomes.audit.rows(), table)
        note(f"Saved {page} and {table}.")

    summary = outcomes.summary() | {"training_images": len(trained)}
    if isinstance(outcomes, Outcomes):
        text = _accuracy_text(summary, "objects" if isinstance(data, Photos) else "images")
    else:
        text = _multi_label_text(summary)
    if reliance is not None:
        summary["backgrounds"] = reliance.to_dict()
        text += f"\n\n{reliance}"
    if args.occlusion:
        benchmark = run_benchmark(runner, readable, occluders, seed=args.seed)
        summary["occlusion"] = benchmark.to_dict()
        text += f"\n\n{benchmark}"
        if plots:
            for name, figure in benchmark.plots().items():
                plots.save(figure, name)

    if args.json:
        print_json(summary)
    else:
        print(text)


def _read_occluders(
    args: argparse.Namespace, decoder: ImageDecoder
) -> tuple[list[Array], list[Path]]:
    """Return the images of --textures and --occluders, and their files."""
    texture_files, cut_out_files = image_files(args.textures), image_files(args.occluders)
    textures = decoder.read_shrunk(texture_files, "--textures")
    cut_outs = decoder.read_shrunk(cut_out_files, "--occluders")
    if cut_outs and not any(image.shape[-1] == 4 for image in cut_outs):
        raise ValueError("--occluders holds no RGBA cut-out. Pass opaque images as --textures.")
    return textures + cut_outs, texture_files + cut_out_files


def _load_test_data(args: argparse.Namespace, runner: ImageRunner) -> ImageFolder | Photos:
    """Open the data. A plain classifier without --class-names takes over the data's names."""
    has_names = args.class_names or isinstance(runner.model, Wrapper)
    data = load_data(args, runner.class_names if has_names else None, HELD_OUT)
    if not has_names:
        if len(data.class_names) != len(runner.class_names):
            raise ValueError(
                f"{args.data} has {len(data.class_names)} classes, but the model has "
                f"{len(runner.class_names)}. Name the model's with --class-names."
            )
        note(f"The model's outputs are taken to be {data.class_names}; else pass --class-names.")
        runner.class_names = data.class_names
    if isinstance(data, Photos):
        check_known_classes(data, runner.class_names)
    return data


def _evaluate(
    args: argparse.Namespace, runner: ImageRunner, data: ImageFolder | Photos, decoder: ImageDecoder
) -> tuple[Outcomes | MultiLabelOutcomes, set[Path]]:
    """Run the model on the data, and return the outcomes and the training images among it.

    Only the kinds of model and data decide what is measured.
    """
    record = "" if args.with_training_images else getattr(runner.model, "training_files", "")
    known, trained = TrainingImages(record), set()

    def decode(sources: Sequence[Any]) -> Iterator[tuple[Any, Array]]:
        for source, pixels in decoder.decode_with_bar(sources, "Evaluating"):
            if known.knows(path := getattr(source, "path", source), pixels):
                trained.add(path)
            yield source, pixels

    if isinstance(data, ImageFolder):
        return evaluate_files(runner, data, decode, trained), trained
    if runner.multi_label:
        return evaluate_photos(runner, data, decode, trained), trained
    announce_boxes(args, runner)
    return evaluate_boxes(PhotoRunner(runner), data, decode, trained), trained


def _backgrounds(
    args: argparse.Namespace, runner: ImageRunner, data: ImageFolder | Photos
) -> tuple[RelianceReport, str]:
    """Measure the reliance on backgrounds, and make its part of the report if there is one.

    A CompositionalNet sees the crop of each box. Any other model sees whole photos.
    """
    note("Measuring the reliance on backgrounds.")
    images: Any = data
    if isinstance(data, Photos) and isinstance(runner.model, CompositionalNet):
        images = as_object_images(runner, data)
    elif isinstance(data, Photos):
        images = data.replace(p for p in data.with_classes(runner.class_names) if len(p.boxes))

    def read(row: int) -> tuple[Path, Array]:
        if isinstance(images, Photos):
            return images[row].path, images[row].read()
        is_crops = isinstance(images, PhotoCrops)
        return images.objects[row][0].path if is_crops else images.paths[row], images.read(row)

    report = runner_reliance(runner, images)
    return report, backgrounds_section(report, runner.class_names, read) if args.report else ""


def _damaged_lines(decoder: ImageDecoder) -> list[str]:
    return [f"  skipped {path}, which cannot be read" for path in sorted(decoder.damaged)]


def _accuracy_text(summary: dict[str, Any], unit: str) -> str:
    lines = [f"Accuracy: {summary['accuracy']:.1%} of {summary['images']} {unit}"]
    if math.isnan(summary["accuracy"]):
        lines = [NO_ACCURACY]
    if "difficult" in summary.get("marks", ()) and len(summary["marks"]) > 1:
        lines[0] += ", without those marked difficult"
    for key, heading in GROUP_HEADINGS.items():
        if key in summary:
            lines.append(f"{heading}:")
            lines += [
                f"  {name:<20}{group['accuracy']:>7.1%} of {group['images']}"
                for name, group in summary[key].items()
            ]
    if "not_measured" in summary:
        lines.append(not_measured(summary["not_measured"], "missing"))
    if "hidden_share" in summary:
        lines.append(share_text(summary["hidden_share"]))
    return "\n".join(lines)


def _multi_label_text(summary: dict[str, Any]) -> str:
    if not summary["images"]:
        return NO_ACCURACY
    lines = [
        f"mAP: {summary['mean_average_precision']:.1%} on {summary['images']} images",
        f"Top-k accuracy: {summary['top_k_accuracy']:.1%}",
    ]
    for key, heading in PRECISION_HEADINGS.items():
        lines.append(f"{heading}:")
        lines += [f"  {n:<20}{ap:>7.1%}" for n, ap in summary[key].items() if not math.isnan(ap)]
    return "\n".join(lines)
