"""`comp-keras explain`

Writing all of an `Explainer`'s pictures into a folder.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

from comp_keras.cli.loading import as_images, files_of, load_data
from comp_keras.cli.outputs import Inputs, Pictures, require_writable
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Array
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
    images = [(path, read_image(path)) for path in args.predict]
    source = load_data(args, model.class_names)
    data = as_images(source, model, model.class_names)
    pictures = Pictures(args.out, Inputs([args.model, *args.predict, *files_of(source)]))
    data.check_images()
    explainer = Explainer(model, data, layer=args.layer, preprocess=args.preprocess)
    for path in write_pictures(explainer, sorted(set(data.labels)), images, pictures):
        print(path, flush=True)


def write_pictures(
    explainer: Explainer,
    class_ids: Sequence[int],
    images: Sequence[tuple[Path, Array]],
    pictures: Pictures,
) -> Iterator[Path]:
    """Draw every kernel, the classes' viewpoints and each image's parts. Yields each new file."""
    for name, plot, numbers, per_page in (
        ("kernels", explainer.plot_kernels, explainer.kernels, KERNELS_PER_PICTURE),
        ("viewpoints", explainer.plot_viewpoints, class_ids, CLASSES_PER_PICTURE),
    ):
        for page, start in enumerate(range(0, len(numbers), per_page), start=1):
            yield pictures.save(plot(numbers[start : start + per_page]), f"{name}_{page:02}")
    for source, image in images:
        yield pictures.save(explainer.plot_prediction(image), source.stem, "parts")
