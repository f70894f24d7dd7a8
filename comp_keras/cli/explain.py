"""`comp-keras explain`"""

import argparse

from comp_keras.cli.loading import load_labelled_images
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.model_files import load_model
from comp_keras.explaining.explainer import Explainer
from comp_keras.pixels.files import read_image
from comp_keras.workflows.outputs import require_writable
from comp_keras.workflows.pictures import write_pictures


def run(args: argparse.Namespace) -> None:
    model = load_model(args.model)
    if not isinstance(model, CompositionalNet):
        raise ValueError(
            f"{args.model} has no parts to draw. Give a model from `comp-keras train`."
        )
    require_writable(args.out)
    images = [(path, read_image(path)) for path in args.predict]
    data = load_labelled_images(args, model.class_names)
    data.check_images()
    explainer = Explainer(model, data, layer=args.layer, preprocess=args.preprocess)
    for path in write_pictures(explainer, sorted(set(data.labels)), images, args.out):
        print(path, flush=True)
