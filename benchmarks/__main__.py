"""Measure speed and memory against their targets. Every ratio comes from this one run."""

import argparse
import functools
import os
import platform
from pathlib import Path

from benchmarks import command_speed, export_speed, head_speed, many_classes, scaling, teaching_step
from comp_keras.backbones.dinov2 import DINOV2_SMALL
from comp_keras.backbones.resnet import RESNET18

PARTS = {
    "head": head_speed.report,
    "export": export_speed.report,
    "commands": functools.partial(command_speed.report, backbone=RESNET18),
    "commands-dinov2": functools.partial(command_speed.report, backbone=DINOV2_SMALL),
    "classes": many_classes.report,
    "clustering": scaling.report_clustering,
    "adapt": scaling.report_adapt,
    "photos": scaling.report_photos,
    "coco": scaling.report_coco,
    "teaching": teaching_step.report,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "data",
        type=Path,
        nargs="?",
        help="folder with vehicles/train and voc_instances; default: drawn pictures",
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    print(f"{platform.machine()}, {os.cpu_count()} cores, {args.data or 'drawn pictures'}\n")
    for name in args.only:
        print(f"## {name}\n\n{PARTS[name](args.data)}", flush=True)
