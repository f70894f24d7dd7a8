"""`comp-keras export`"""

import argparse

from comp_keras.core.model_files import load_model
from comp_keras.serving.export import export
from comp_keras.workflows.outputs import Inputs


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
