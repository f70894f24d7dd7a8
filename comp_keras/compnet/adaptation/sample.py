"""Choosing, in one pass over the training data, the images that adapting learns from."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from comp_keras.compnet.adaptation.corpus import DIFFICULT, Example
from comp_keras.compnet.batches import Batch, Framing
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.core.labels import class_numbers, has_one_class

MAX_IMAGES_PER_CLASS = 1000
HELD_OUT_EVERY = 5
FEWEST_OUTLINED = 100  # Per class. Crops of boxes keep their pixels also for finding outlines.
_FIRST_HELD_OUT = 2  # The third image of a class, so that a class of two keeps both.
_TOO_MANY = (
    f"images past the first {MAX_IMAGES_PER_CLASS:,} of their class (shuffle sorted data; `fit` "
    "trains on all)"
)


@dataclasses.dataclass(frozen=True)
class TrainingSubset:
    """The first images of each class."""

    store: FeatureStore  # Their features.
    examples: list[Example]
    paintable: list[Example]  # Those that kept their pixels; the n-th is row n of `pixels`.
    pixels: FeatureStore
    channels: int
    black_and_white: tuple[float, float]  # Their values, as far as the images show them.
    difficult: Sequence[Example] = ()  # Objects in photos, apart from the `examples`.
    left_out: Mapping[str, int] = dataclasses.field(default_factory=dict)  # Counted by cause.

    @property
    def has_boxes(self) -> bool:
        return self.examples[0].framing is not None


def sample_images(
    batches: Iterable[Batch],
    store: FeatureStore,
    num_classes: int,
    copies: int,
    *,
    store_all: bool = False,
) -> TrainingSubset:
    """Take the first 1,000 images of each class that have any weight, and hold out every fifth.

    Args:
        batches: The labelled training data.
        store: Gets the features of the images taken.
        num_classes: Tells one-hot labels from numbers.
        copies: How many copies will be painted. At most about as many images keep their pixels,
            the same number of each class.
        store_all: Whether the other images go into the store too, for training on them later.
    """
    examples, paintable, difficult = [], [], []
    pixels = FeatureStore(lambda images: [images], 1)
    seen: Counter[tuple[int, bool]] = Counter()
    left_out: Counter[str] = Counter()
    channels, darkest, brightest = 0, math.inf, -math.inf
    for batch in batches:
        labels = class_numbers(batch.labels, num_classes).tolist()
        usable = has_one_class(batch.labels, num_classes)
        framings: Sequence[Framing | None] = batch.framings or [None] * len(labels)
        rank_in_class = {}  # For each image that is taken, by its index in the batch.
        for index, (weight, framing) in enumerate(zip(batch.row_weights(), framings, strict=True)):
            group = (labels[index], bool(framing and framing.difficult))
            if not usable[index]:
                left_out["images whose label row names no class, or several"] += 1
            elif weight and seen[group] >= MAX_IMAGES_PER_CLASS:
                left_out[_TOO_MANY] += 1
            elif weight:
                rank_in_class[index] = seen[group]
                seen[group] += 1
        stored = list(range(len(labels)) if store_all else rank_in_class)
        row_of = dict(zip(stored, store.extend(batch.images[stored]), strict=True))
        for index, rank in rank_in_class.items():
            held_out, framing = rank % HELD_OUT_EVERY == _FIRST_HELD_OUT, framings[index]
            example = Example(row_of[index], labels[index], held_out, framing=framing)
            if framing and framing.difficult:
                difficult.append(dataclasses.replace(example, kind=DIFFICULT))
                continue
            examples.append(example)
            if rank < max(copies / num_classes, FEWEST_OUTLINED if framing else 0):
                paintable.append(example)
                pixels.extend(batch.images[index][None])
        channels = batch.images.shape[-1]
        darkest = min(darkest, float(batch.images.min()))
        brightest = max(brightest, float(batch.images.max()))
    value_range = _usual_range(darkest, brightest)
    return TrainingSubset(
        store, examples, paintable, pixels, channels, value_range, difficult, left_out
    )


def _usual_range(darkest: float, brightest: float) -> tuple[float, float]:
    """Widen the pixels' range to 0-1 or 0-255, unless it leaves those, as standardised ones do."""
    if darkest < 0 or brightest > 255:
        return darkest, brightest
    return 0, 1 if brightest <= 1 else 255
