"""`comp-keras explain`: draw a CompositionalNet's parts and viewpoints, and why it predicts."""

import argparse

from comp_keras.cli.decoding import ImageDecoder
from comp_keras.cli.loading import files_of, load_data
from comp_keras.cli.outputs import InputFiles, PictureFolder
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.sequences import batched
from comp_keras.data.photos import Photos
from comp_keras.evaluation.explainer import CLASSES_PER_PICTURE, KERNELS_PER_PICTURE, Explainer
from comp_keras.models.base import load_model
from comp_keras.models.fit_data import check_known_classes


def run(args: argparse.Namespace) -> int:
    """Return the exit status, which is 1 if an image of --predict could not be read."""
    model = load_model(args.model)
    if not isinstance(model, CompositionalNet):
        raise ValueError(
            f"{args.model} has no parts to draw. Give a model from `comp-keras train`."
        )
    data, decoder = load_data(args, model.class_names), ImageDecoder()
    pictures = PictureFolder(args.out, InputFiles([args.model, *args.predict, *files_of(data)]))
    if isinstance(data, Photos):  # Only photos with an object of the model's are decoded.
        check_known_classes(data, model.class_names)
        data = data.with_classes(model.class_names)
        data = data.replace(photo for photo in data if len(photo.boxes))
    images_to_explain = list(decoder.decode(args.predict))
    training_images = decoder.check(data)

    explainer = Explainer(
        model, training_images, layer=args.layer, preprocess=args.preprocess, resizing=args.resizing
    )
    for page, kernels in enumerate(batched(explainer.kernels, KERNELS_PER_PICTURE), start=1):
        print(pictures.save(explainer.plot_kernels(kernels), f"kernels_{page:02}"), flush=True)
    class_ids = explainer.class_ids
    for page, some in enumerate(batched(class_ids, CLASSES_PER_PICTURE), start=1):
        print(pictures.save(explainer.plot_viewpoints(some), f"viewpoints_{page:02}"), flush=True)
    for path, image in images_to_explain:
        print(pictures.save(explainer.plot_prediction(image), path.stem, "parts"), flush=True)
    return int(len(images_to_explain) < len(args.predict))
