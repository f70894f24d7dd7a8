"""The data of the VGG16 benchmark: vehicles under the paper's protocol, and the real desk."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import comp_keras as ck
from benchmarks.papers.vehicle_masks import with_masks
from benchmarks.scenarios import Scenario
from comp_keras.compnet.auto.painting import split_occluders
from comp_keras.compnet.examples import HELD_OUT_EVERY, ImageFormat
from comp_keras.core.aliases import Array
from comp_keras.data.folders import LabelledImages
from comp_keras.data.occluders import KINDS, LEVELS
from comp_keras.data.resizing import resize
from comp_keras.evaluation.occlusion import CLEAN, occluded_batches

SIZE = (224, 224)
OF_OBJECT, OF_CROP = "object", "crop"  # What a protocol's levels are shares of.


class Picture(NamedTuple):
    row: int  # Its test image.
    cell: str  # Such as "L0" or "L2/noise". On the desk it is only the level.
    image: Array
    mask: Array | None  # The painted occluder's.
    label: int


def sized(image: Array, keep_aspect_ratio: bool) -> Array:
    """Resize an image as a model does that was made for 224 px."""
    return resize(image, SIZE, keep_aspect_ratio=keep_aspect_ratio).numpy()


def vehicles(data: Path, out: Path, part: str) -> Scenario:
    """Return the `"test"` part, or the `"validation"` part, which is made of training data alone.

    That one holds out a fifth of the training crops, textures and cut-outs.
    """
    train: LabelledImages = ck.data.ImageFolder(data / "vehicles/train")
    landscapes = ck.data.read_images(data / "backgrounds/train")
    things = ck.data.read_images(data / "textures/train", data / "occluders/train")
    if part == "test":
        test: LabelledImages = ck.data.ImageFolder(data / "vehicles/test")
        occluders = ck.data.read_images(data / "textures/test", data / "occluders/test")
    else:
        # Crops of one photo follow each other, so runs of ten mostly keep them together.
        held_out = np.arange(len(train)) // 10 % HELD_OUT_EVERY == 0
        train, test = _rows(train, ~held_out), _rows(train, held_out)
        painters = split_occluders(things, ImageFormat((*SIZE, 3), (0, 255)))
        things, occluders = (painter.textures + painter.cutouts for painter in painters)
    return Scenario(train, landscapes + things, with_masks(test, part, data, out), (), occluders)


def painted_pictures(
    scenario: Scenario, protocol: str, keep_aspect_ratio: bool
) -> Iterator[Picture]:
    """Yield each test image clean and at three levels. The kinds of occluder take turns.

    Under `OF_OBJECT`, every system gets the same picture, which has the crop's aspect ratio, and
    then resizes it. `OF_CROP` paints after resizing, as `evaluate_occlusion` does.
    """
    test = scenario.test
    if protocol == OF_CROP:
        test = ck.data.ImageArrays(test.images, test.labels, test.class_names)
    before = functools.partial(sized, keep_aspect_ratio=keep_aspect_ratio or protocol == OF_OBJECT)
    for turn, kind in enumerate(KINDS):
        rows = np.arange(turn, len(test), len(KINDS))
        cells, seen = [CLEAN, *(f"{level}/{kind}" for level in LEVELS)], defaultdict(rows.__iter__)
        batches = occluded_batches(_rows(test, rows), before, scenario.occluders, cells, turn)
        for cell, images, masks, labels in batches:
            for image, mask, label in zip(
                images, masks or [None] * len(images), labels, strict=True
            ):
                yield Picture(next(seen[cell]), cell, sized(image, keep_aspect_ratio), mask, label)


def desk_pictures(scenario: Scenario, keep_aspect_ratio: bool) -> Iterator[Picture]:
    for level, crops in {CLEAN: scenario.test, **scenario.unpainted}.items():
        for row, label in enumerate(crops.labels):
            yield Picture(row, level, sized(crops.read(row), keep_aspect_ratio), None, label)


def _rows(data: LabelledImages, rows: Array) -> LabelledImages:
    rows = np.arange(len(data))[rows]
    masks = [data.read_mask(row) for row in rows]
    images = [data.read(row) for row in rows]
    known = None if masks[0] is None else masks
    return ck.data.ImageArrays(images, data.labels[rows], data.class_names, known)
