"""`comp-keras evaluate`"""

import argparse
import math
from typing import Any

from comp_keras.cli.console import note, print_json
from comp_keras.cli.loading import (
    as_images,
    check_known,
    files_of,
    load_classifier,
    load_data,
    note_if_rough,
    readable,
)
from comp_keras.cli.outputs import Inputs, Pictures, require_writable
from comp_keras.core.files import atomic_write
from comp_keras.data.folders import ImageFolder
from comp_keras.data.formats.splits import HELD_OUT
from comp_keras.data.images import image_files, read_images
from comp_keras.data.photos import Photos
from comp_keras.evaluation.occlusion import evaluate_occlusion
from comp_keras.evaluation.outcomes import evaluate_images, evaluate_photos, multi_label_summary
from comp_keras.evaluation.report import GROUP_HEADINGS, report_page
from comp_keras.models.base import Wrapper
from comp_keras.models.image_runner import ImageRunner


def run(args: argparse.Namespace) -> None:
    if not args.occlusion and (args.plots or args.occluders or args.textures):
        raise ValueError("--plots, --occluders and --textures belong to --occlusion. Add it.")
    for folder in filter(None, (args.plots, args.report)):
        require_writable(folder)
    classifier = load_classifier(args)
    occluders = read_images(*args.textures, *args.occluders)
    if args.occluders and not any(image.shape[-1] == 4 for image in occluders):
        raise ValueError("--occluders holds no RGBA cut-out. Pass opaque images as --textures.")
    data = _labelled_data(args, classifier)
    if classifier.multi_label and isinstance(data, Photos) and not (args.occlusion or args.report):
        summary = multi_label_summary(classifier, readable(data))
        print_json(summary) if args.json else print(_multi_label_text(summary))
        return
    inputs = Inputs([args.model, *files_of(data), *image_files(args.textures + args.occluders)])
    if isinstance(data, Photos):
        note_if_rough(args, classifier)
        outcomes = evaluate_photos(classifier, data)
    else:
        data.check_images()
        outcomes = evaluate_images(classifier, data)
    summary = outcomes.summary()
    text = _single_label_text(summary, "objects" if isinstance(data, Photos) else "images")
    if args.report:
        page = report_page(outcomes, f"{args.model.name} on {args.data}", data.summary())
        inputs.refuse(args.report / "index.html", "--report")
        with atomic_write(args.report / "index.html") as draft:
            draft.write_text(page, "utf-8", "replace")
        note(f"Saved {args.report / 'index.html'}.")
    if args.occlusion:
        report = evaluate_occlusion(
            classifier.model,
            as_images(data, classifier.model, classifier.class_names),
            occluders=occluders,
            seed=args.seed,
            preprocess=args.preprocess,
            image_size=args.image_size,
        )
        summary["occlusion"], text = report.to_dict(), f"{text}\n\n{report}"
        for name, figure in report.plots().items() if args.plots else ():
            Pictures(args.plots, inputs).save(figure, name)
    print_json(summary) if args.json else print(text)


def _labelled_data(args: argparse.Namespace, classifier: ImageRunner) -> ImageFolder | Photos:
    named = args.class_names or isinstance(classifier.model, Wrapper)
    data = load_data(args, classifier.class_names if named else None, HELD_OUT)
    if not named:
        if len(data.class_names) != len(classifier.class_names):
            raise ValueError(
                f"{args.data} has {len(data.class_names)} classes, but the model has "
                f"{len(classifier.class_names)}. Name the model's with --class-names."
            )
        note(f"The model's outputs are taken to be {data.class_names}; else pass --class-names.")
        classifier.class_names = data.class_names
    if isinstance(data, Photos):
        check_known(data, classifier.class_names)
    return data


def _single_label_text(summary: dict[str, Any], unit: str) -> str:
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
