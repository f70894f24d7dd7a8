"""`comp-keras predict`"""

import argparse

from comp_keras.cli.console import note, print_json
from comp_keras.cli.loading import load_classifier
from comp_keras.compnet.model import CompositionalNet
from comp_keras.workflows.outputs import require_writable
from comp_keras.workflows.prediction import predict_files, verdict


def run(args: argparse.Namespace) -> int:
    classifier = load_classifier(args)
    if args.maps:
        if not isinstance(classifier.model, CompositionalNet):
            raise ValueError(
                f"--maps needs a model from `comp-keras train`; {args.model} has no maps."
            )
        require_writable(args.maps)
    status = 0
    for record in predict_files(classifier, args.inputs, args.maps):
        if isinstance(record, Exception):
            note(f"comp-keras: {record}")
            status = 1
        elif args.json:
            print_json(record)
        else:
            print(f"{record['file']}: {verdict(record)}", flush=True)
    return status
