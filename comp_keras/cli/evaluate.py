"""`comp-keras evaluate`"""

import argparse
import math
from typing import Any

from comp_keras.cli.console import note, print_json
from comp_keras.cli.loading import is_coco, load_classifier, load_coco, load_labelled_images
from comp_keras.core.classifier import PixelClassifier
from comp_keras.core.wrapper import Wrapper
from comp_keras.data.folders import LabelledImages
from comp_keras.evaluation.occlusion import evaluate_occlusion
from comp_keras.evaluation.summaries import multi_label_summary, single_label_summary
from comp_keras.pixels.files import read_images
from comp_keras.workflows.outputs import require_writable


def run(args: argparse.Namespace) -> None:
    if not args.occlusion and (args.plots or args.occluders or args.textures):
        raise ValueError("--plots, --occluders and --textures belong to --occlusion. Add it.")
    if args.plots:
        require_writable(args.plots)
    classifier = load_classifier(args)
    if classifier.multi_label and is_coco(args.data) and not args.occlusion:
        summary = multi_label_summary(classifier, load_coco(args, classifier.class_names))
        print_json(summary) if args.json else print(_multi_label_text(summary))
        return

    occluders = read_images(*args.textures, *args.occluders)
    if args.occluders and not any(image.shape[-1] == 4 for image in occluders):
        raise ValueError("--occluders holds no RGBA cut-out. Pass opaque images as --textures.")
    data = _labelled_images(args, classifier)
    data.check_images()
    summary = single_label_summary(classifier, data)
    text = _single_label_text(summary)
    if args.occlusion:
        report = evaluate_occlusion(
            classifier.model,
            data,
            occluders=occluders,
            seed=args.seed,
            preprocess=args.preprocess,
            image_size=args.image_size,
        )
        summary["occlusion"], text = report.to_dict(), f"{text}\n\n{report}"
        for name, figure in report.plots().items() if args.plots else ():
            figure.savefig(args.plots / f"{name}.png")
    print_json(summary) if args.json else print(text)


def _labelled_images(args: argparse.Namespace, classifier: PixelClassifier) -> LabelledImages:
    named = args.class_names or isinstance(classifier.model, Wrapper)
    data = load_labelled_images(args, classifier.class_names if named else None)
    if not named:
        if len(data.class_names) != len(classifier.class_names):
            raise ValueError(
                f"{args.data} has {len(data.class_names)} classes, but the model has "
                f"{len(classifier.class_names)}. Name the model's with --class-names."
            )
        note(f"The model's outputs are taken to be {data.class_names}; else pass --class-names.")
        classifier.class_names = data.class_names
    return data


def _single_label_text(summary: dict[str, Any]) -> str:
    lines = [f"Accuracy: {summary['accuracy']:.1%} of {summary['images']} images"]
    for key, heading in (("classes", "By class"), ("levels", "By estimated occlusion level")):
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
