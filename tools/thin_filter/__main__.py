"""Train the thin filter that the package ships, and write its weights into the package.

It learns to find painted fences on photos from the data that docs/results.md describes. It sees no
test photo, and none of `fences`. The run takes about 25 minutes on one core.
"""

import argparse
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image, ImageFilter

import comp_keras as ck
from comp_keras.compnet.auto.thin_filter import ThinFilter
from comp_keras.compnet.auto.thin_fitting import SHIPPED_WEIGHTS
from comp_keras.core.aliases import Array
from comp_keras.core.progress import Progress, Step
from comp_keras.data.images import image_files
from tools.thin_filter import training

SIZE = (224, 224)
# Each folder, and how many views are taken of each of its photos.
FOLDERS = {
    "voc_instances/train": 5,
    "voc_photos/train": 5,
    "grocery/train": 1,
    "backgrounds/train": 1,
}
SHEETS, SHEET_SIDE = 6000, 160


def views(data: Path, rng: np.random.Generator) -> Iterator[Array]:
    """Yield each photo whole, and any further views as random squares of it."""
    tested = {path.stem.split("_")[0] for path in image_files([data / "vehicles/test"])}
    for folder, count in FOLDERS.items():
        for path in image_files([data / folder]):
            if folder.startswith("voc") and path.stem in tested:
                continue
            yield (photo := ck.data.read_image(path))
            for _ in range(count - 1):
                side = int(rng.uniform(0.15, 0.9) * min(photo.shape[:2]))
                top, left = rng.integers(np.subtract(photo.shape[:2], side))
                yield photo[top : top + side, left : left + side]


def as_photographed(crop: Array, rng: np.random.Generator) -> Array:
    """Blur and compress some crops, so that a sharp, clean edge does not give the wire away."""
    image = Image.fromarray(crop)
    if rng.random() < 0.25:
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1)))
    if rng.random() < 0.5:
        image.save(file := io.BytesIO(), "JPEG", quality=int(rng.integers(45, 96)))
        image = Image.open(file)
    return np.asarray(image)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/results.md describes")
    parser.add_argument("--steps", type=int, default=14_000)
    parser.add_argument("--out", type=Path, default=SHIPPED_WEIGHTS)
    args = parser.parse_args()
    rng, thin_filter = np.random.default_rng(0), ThinFilter(3, SIZE[0])
    things = ck.data.read_images(args.data / "textures/train", args.data / "occluders/train")
    painter = ck.data.Occluders(things)
    images = training.plain_images(views(args.data, rng), painter, SIZE, rng)
    sheets = training.occluder_sheets(SHEETS, (SHEET_SIDE, SHEET_SIDE, 3), painter, rng)
    batches = (
        (np.stack([as_photographed(crop, rng) for crop in crops]), opacity)
        for crops, opacity in training.painted_batches(images, sheets, args.steps, rng)
    )
    with Progress(verbose=True) as progress, progress.step("Training"):
        progress.plan([Step("Training", args.steps, "filter")])
        training.train(thin_filter, batches, args.steps, rng, progress)
    weights = {weight.name: weight.numpy().astype("float16") for weight in thin_filter.convolutions}
    safetensors.numpy.save_file(weights, args.out)


if __name__ == "__main__":
    main()
