"""Writing all of an `Explainer`'s pictures into a folder."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from comp_keras.core.aliases import Array
from comp_keras.explaining.explainer import CLASSES_PER_PICTURE, KERNELS_PER_PICTURE, Explainer
from comp_keras.workflows.outputs import Pictures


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
