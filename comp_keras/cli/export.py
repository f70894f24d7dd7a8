"""`comp-keras export`: write a model for TF Serving, LiteRT or ONNX Runtime."""

import argparse

from comp_keras.cli.outputs import InputFiles, note
from comp_keras.models.base import load_model
from comp_keras.serving.export import export


def run(args: argparse.Namespace) -> None:
    InputFiles([args.model]).refuse_as_output(args.folder, "DIR")
    model = load_model(args.model)
    note(f"Exporting {args.model} and checking the result. This can take some minutes.")
    written = export(
        model,
        args.folder,
        format=args.format,
        quantize=args.quantize,
        version=args.version,
        preprocess=args.preprocess,
        class_names=args.class_names,
        image_size=args.image_size,
        resizing=args.resizing,
    )
    print(written)
