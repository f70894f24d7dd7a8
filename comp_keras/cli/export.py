"""`comp-keras export`"""

import argparse

from comp_keras.cli.outputs import Inputs
from comp_keras.models.base import load_model
from comp_keras.serving.export import export


def run(args: argparse.Namespace) -> None:
    Inputs([args.model]).refuse(args.folder, "DIR")
    written = export(
        load_model(args.model),
        args.folder,
        format=args.format,
        quantize=args.quantize,
        version=args.version,
        preprocess=args.preprocess,
        class_names=args.class_names,
        image_size=args.image_size,
    )
    print(written)
