"""`comp-keras explain`: draw a CompositionalNet's parts and viewpoints, and why it predicts."""

import argparse

from comp_keras.cli.loading import files_of, load_data, object_images
from comp_keras.cli.outputs import InputFiles, PictureFolder, require_writable
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.sequences import batched
from comp_keras.data.images import read_image
from comp_keras.evaluation.explainer import CLASSES_PER_PICTURE, KERNELS_PER_PICTURE, Explainer
from comp_keras.models.base import load_model


def run(args: argparse.Namespace) -> None:
    model = load_model(args.model)
    if not isinstance(model, CompositionalNet):
        raise ValueError(
            f"{args.model} has no parts to draw. Give a model from `comp-keras train`."
        )
    require_writable(args.out)
    images_to_explain = [(path, read_image(path)) for path in args.predict]
    data = load_data(args, model.class_names)
    training_images = object_images(data, model, model.class_names)
    training_images.check_images()
    pictures = PictureFolder(args.out, InputFiles([args.model, *args.predict, *files_of(data)]))

    explainer = Explainer(model, training_images, layer=args.layer, preprocess=args.preprocess)
    for page, kernels in enumerate(batched(explainer.kernels, KERNELS_PER_PICTURE), start=1):
        print(pictures.save(explainer.plot_kernels(kernels), f"kernels_{page:02}"), flush=True)
    class_ids = sorted(set(training_images.labels))
    for page, some in enumerate(batched(class_ids, CLASSES_PER_PICTURE), start=1):
        print(pictures.save(explainer.plot_viewpoints(some), f"viewpoints_{page:02}"), flush=True)
    for path, image in images_to_explain:
        print(pictures.save(explainer.plot_prediction(image), path.stem, "parts"), flush=True)
