"""`comp-keras evaluate`: measure a model on labelled images, and print the result.

A single-label model gets its accuracy per object, and a multi-label one its mAP on whole photos.
`--report` adds an HTML page, and `--occlusion` the benchmark with synthetic occluders.
"""

import argparse
import math
from typing import Any

from comp_keras.cli.loading import (
    files_of,
    load_data,
    load_runner,
    note_if_trained_on_crops,
    object_images,
    readable_photos,
)
from comp_keras.cli.outputs import (
    InputFiles,
    PictureFolder,
    note,
    print_json,
    require_writable,
    save_page,
)
from comp_keras.compnet.amodal.explain import PhotoRunner
from comp_keras.core.aliases import Array
from comp_keras.data.folders import ImageFolder
from comp_keras.data.formats.splits import HELD_OUT
from comp_keras.data.images import image_files, read_images
from comp_keras.data.photos import Photos
from comp_keras.evaluation.occlusion import OcclusionReport, evaluate_occlusion
from comp_keras.evaluation.outcomes import evaluate_boxes, evaluate_files, multi_label_summary
from comp_keras.evaluation.report import GROUP_HEADINGS, report_page
from comp_keras.models.base import Wrapper
from comp_keras.models.fit_data import check_known_classes
from comp_keras.models.image_runner import ImageRunner


def run(args: argparse.Namespace) -> None:
    if not args.occlusion and (args.plots or args.occluders or args.textures):
        raise ValueError("--plots, --occluders and --textures belong to --occlusion. Add it.")
    for folder in filter(None, (args.plots, args.report)):
        require_writable(folder)
    runner = load_runner(args)
    occluders = _read_occluders(args)
    data = _load_test_data(args, runner)

    if runner.multi_label and isinstance(data, Photos) and not (args.occlusion or args.report):
        summary = multi_label_summary(runner, readable_photos(data))
        text = _multi_label_text(summary)
    else:
        occluder_files = image_files(args.textures + args.occluders)
        inputs = InputFiles([args.model, *files_of(data), *occluder_files])
        summary = _evaluate_objects(args, runner, data, inputs)
        text = _accuracy_text(summary, "objects" if isinstance(data, Photos) else "images")
        if args.occlusion:
            benchmark = _evaluate_occlusion(args, runner, data, occluders, inputs)
            summary["occlusion"] = benchmark.to_dict()
            text += f"\n\n{benchmark}"

    if args.json:
        print_json(summary)
    else:
        print(text)


def _read_occluders(args: argparse.Namespace) -> list[Array]:
    occluders = read_images(*args.textures, *args.occluders)
    if args.occluders and not any(image.shape[-1] == 4 for image in occluders):
        raise ValueError("--occluders holds no RGBA cut-out. Pass opaque images as --textures.")
    return occluders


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


def _evaluate_objects(
    args: argparse.Namespace, runner: ImageRunner, data: ImageFolder | Photos, inputs: InputFiles
) -> dict[str, Any]:
    """Classify each object, write the page of --report if asked to, and return the accuracies."""
    if isinstance(data, Photos):
        note_if_trained_on_crops(args, runner)
        outcomes = evaluate_boxes(PhotoRunner(runner), data)
    else:
        data.check_images()
        outcomes = evaluate_files(runner, data)
    if args.report:
        path = args.report / "index.html"
        inputs.refuse_as_output(path, "--report")
        save_page(report_page(outcomes, f"{args.model.name} on {args.data}", data.summary()), path)
        note(f"Saved {path}.")
    return outcomes.summary()


def _evaluate_occlusion(
    args: argparse.Namespace,
    runner: ImageRunner,
    data: ImageFolder | Photos,
    occluders: list[Array],
    inputs: InputFiles,
) -> OcclusionReport:
    """Run the occlusion benchmark, and write its --plots if asked to."""
    benchmark = evaluate_occlusion(
        runner.model,
        object_images(data, runner.model, runner.class_names),
        occluders=occluders,
        seed=args.seed,
        preprocess=args.preprocess,
        image_size=args.image_size,
    )
    if args.plots:
        pictures = PictureFolder(args.plots, inputs)
        for name, figure in benchmark.plots().items():
            pictures.save(figure, name)
    return benchmark


def _accuracy_text(summary: dict[str, Any], unit: str) -> str:
    lines = [f"Accuracy: {summary['accuracy']:.1%} of {summary['images']} {unit}"]
    if "difficult" in summary.get("marks", ()) and len(summary["marks"]) > 1:
        lines[0] += ", without those marked difficult"
    for key, heading in GROUP_HEADINGS.items():
        if key in summary:
            lines.append(f"{heading}:")
            lines += [
                f"  {name:<20}{group['accuracy']:>7.1%} of {group['images']}"
                for name, group in summary[key].items()
            ]
    return "\n".join(lines)


def _multi_label_text(summary: dict[str, Any]) -> str:
    lines = [
        f"mAP: {summary['mean_average_precision']:.1%} on {summary['images']} images",
        f"Top-k accuracy: {summary['top_k_accuracy']:.1%}",
    ]
    for key, heading in (("average_precision", "AP by class"), ("by_size", "mAP by object size")):
        lines.append(f"{heading}:")
        lines += [f"  {n:<20}{ap:>7.1%}" for n, ap in summary[key].items() if not math.isnan(ap)]
    return "\n".join(lines)
