"""`comp-keras predict`"""

import argparse

from comp_keras.cli.console import note, print_json
from comp_keras.cli.loading import load_classifier
from comp_keras.cli.table import CsvPrinter
from comp_keras.compnet.model import CompositionalNet
from comp_keras.workflows.outputs import require_writable
from comp_keras.workflows.prediction import Record, predict_files, verdict


def run(args: argparse.Namespace) -> int:
    classifier = load_classifier(args)
    if args.maps:
        if not isinstance(classifier.model, CompositionalNet):
            raise ValueError(
                f"--maps needs a model from `comp-keras train`; {args.model} has no maps."
            )
        require_writable(args.maps)
    if isinstance(classifier.model, CompositionalNet) and not classifier.model.calibrated:
        note(
            f"{args.model} is not calibrated, so it gives no hidden share and no familiarity. To "
            "get them, train it again with the default recipe."
        )
    show = CsvPrinter() if args.csv else print_json if args.json else _print_line
    status = 0
    for record in predict_files(classifier, args.inputs, args.maps, args.top):
        if isinstance(record, Exception):
            note(f"comp-keras: {record}")
            status = 1
        else:
            show(record)
    return status


def _print_line(record: Record) -> None:
    print(f"{record['file']}: {'; '.join(verdict(record))}", flush=True)
