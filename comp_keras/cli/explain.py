"""`comp-keras explain`"""

import argparse

from comp_keras.cli.loading import as_images, files_of, load_data
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.model_files import load_model
from comp_keras.explaining.explainer import Explainer
from comp_keras.pixels.files import read_image
from comp_keras.workflows.outputs import Inputs, Pictures, require_writable
from comp_keras.workflows.pictures import write_pictures


def run(args: argparse.Namespace) -> None:
    model = load_model(args.model)
    if not isinstance(model, CompositionalNet):
        raise ValueError(
            f"{args.model} has no parts to draw. Give a model from `comp-keras train`."
        )
    require_writable(args.out)
    images = [(path, read_image(path)) for path in args.predict]
    source = load_data(args, model.class_names)
    data = as_images(source, model, model.class_names)
    pictures = Pictures(args.out, Inputs([args.model, *args.predict, *files_of(source)]))
    data.check_images()
    explainer = Explainer(model, data, layer=args.layer, preprocess=args.preprocess)
    for path in write_pictures(explainer, sorted(set(data.labels)), images, pictures):
        print(path, flush=True)
