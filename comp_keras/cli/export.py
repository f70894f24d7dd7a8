"""`comp-keras export`"""

import argparse

from comp_keras.core.model_files import load_model
from comp_keras.serving.export import export


def run(args: argparse.Namespace) -> None:
    folder = export(
        load_model(args.model),
        args.folder,
        version=args.version,
        preprocess=args.preprocess,
        class_names=args.class_names,
        image_size=args.image_size,
    )
    print(folder)
