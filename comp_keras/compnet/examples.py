"""The data that `adapt` learns from: a subset of the training images, and some backgrounds.

The backbone runs once per image. Everything after that reads the features from a `FeatureStore`.
"""

import bisect
import dataclasses
import heapq
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from comp_keras.compnet.batches import Batch, BoxInfo
from comp_keras.compnet.feature_store import FeatureStore, image_hash
from comp_keras.compnet.holding_out import HELD_OUT_EVERY, a_fifth, with_repeats_together
from comp_keras.compnet.recipe import Recipe
from comp_keras.core.aliases import Array, Shape
from comp_keras.core.labels import class_numbers, has_one_class
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import at_most, batched, read_ahead, stable_key, stable_order
from comp_keras.core.tensors import BATCH_SIZE
from comp_keras.data.occluders import Occluders
from comp_keras.data.repeats import thumbnails

MAX_IMAGES_PER_CLASS = 1000  # This limit bounds the time and the disk space that `adapt` takes.
_FEWEST_BOXES_WITH_PIXELS = 100  # Per class. The box method needs pixels to find their masks.
MOST_BACKGROUNDS, _FEWEST_GENERATED_BACKGROUNDS = 200, 16  # Set by hand, to bound the time.
_MOST_GIVEN, _FEWEST_GIVEN_PER_CLASS = 8000, 20  # For `with_augmented_share`. Set by hand.
_MOST_REPEATS = 3  # For `with_augmented_share` too. Chosen on 30,000 pairs of digits.
_MOST_POOLED, _FEWEST_POOLED_PER_CLASS = 20_000, 50  # For `enough_to_pool`. Set by hand.
_NOISE_IMAGES = 4  # For the occluder model of noise. Set by hand.
# The authors' code learns white and noise from this many photos, with a box of about this side.
_BOXED_IMAGES, _BOX_SIDE = 5, 2 / 3
HEAD_BATCH_SIZE = 32  # Examples that go through a head at once. It is also refinement's batch size.

CLEAN = "clean"  # The kind of an example that is a training image as it was given.
DIFFICULT = "difficult"  # The kind of an object that its label file marks difficult or occluded.

Item = TypeVar("Item")


@dataclasses.dataclass(frozen=True)
class Example:
    """A training image, or an augmented version of one."""

    row: int  # Where its features are in the feature store.
    label: int
    held_out: bool  # An augmented image is held out if its original is.
    kind: str = CLEAN  # `CLEAN`, `DIFFICULT`, or one of the kinds in `auto/augment.py`.
    occluded_fraction: float = 0.0  # The fraction of the image that a painted occluder covers.
    inpainted_fraction: float = 0.0  # The fraction that the thin filter inpainted.
    masks: Sequence[Array] = ()  # If augmented, per layer (h, w): how much of a cell is covered.
    box: BoxInfo | None = None  # If the image is the crop of a box in a photo.
    original: int | None = None  # If augmented, the row of the image that it was made from.
    marked: bool = False  # Its label says that it may be hidden in part, but not where or how much.
    key: int = 0  # A `stable_key` of its pixels, which seeds all that is drawn for this image.
    repeats: bool = False  # It is held out, but nearly repeats an image that is not.
    scene: int = -1  # A number that a clean image shares with its near-duplicates and its copies.


@dataclasses.dataclass(frozen=True)
class TrainingSubset:
    """The training images that `adapt` uses."""

    store: FeatureStore  # Holds their features.
    clean: list[Example]
    difficult: list[Example]
    with_pixels: list[Example]  # The clean ones whose pixels were kept, to be augmented.
    pixels: FeatureStore  # Its n-th entry is the image of the n-th of `with_pixels`.
    channels: int
    value_range: tuple[float, float]  # The values of black and white, as the images suggest them.

    @property
    def has_boxes(self) -> bool:
        return self.clean[0].box is not None


@dataclasses.dataclass(frozen=True)
class FeatureDataset:
    """All examples and backgrounds, once the backbone has run on them."""

    store: FeatureStore  # Holds the features, scaled to length 1, with one column per layer.
    clean: list[Example]  # Clustering uses only these.
    backgrounds: list[int]  # The rows of the background images.
    white_and_noise: list[list[int]]  # The rows of those two kinds, if the recipe has them.
    augmented: Sequence[Example] = ()  # The difficult objects, and then the augmented images.

    @property
    def examples(self) -> list[Example]:
        return [*self.clean, *self.augmented]


class ImageFormat(NamedTuple):
    """What the model's images are like. Generated images are made to match."""

    shape: tuple[int, int, int]  # Height, width and channels.
    value_range: tuple[float, float]  # The values of black and white.


def select_training_subset(
    batches: Iterable[Batch],
    store: FeatureStore,
    class_names: Sequence[str],
    num_augmented: int,
    seed: int = 0,
) -> TrainingSubset:
    """Draw up to 1,000 images from the whole of each class, in one pass, and hold a fifth out.

    Images with a sample weight of 0 are skipped. The images' keys decide which are drawn, which are
    held out and which keep their pixels. So the choice hardly changes when images are added or
    shuffled, and a cache goes on serving.

    Args:
        batches: The labelled training data.
        store: Receives the features of the images that are taken.
        class_names: The model's classes. Each of them must have an image.
        num_augmented: How many augmented images will be made. At most about that many images keep
            their pixels, the same number of each class.
        seed: Goes into the keys.
    """
    num_classes, without_class = len(class_names), 0
    pixels = _PixelSample(math.ceil(num_augmented / num_classes))
    # For each class and difficulty, a heap of the lowest keys so far, negated, with their numbers.
    lowest: dict[tuple[int, bool], list[tuple[int, int]]] = defaultdict(list)
    drawn: dict[int, tuple[Example, Array]] = {}  # With their thumbnails, by number.
    channels, darkest, brightest, first = 0, math.inf, -math.inf, 0
    for batch in batches:
        labels = class_numbers(batch.labels, num_classes).tolist()
        usable = has_one_class(batch.labels, num_classes)
        without_class += int(np.count_nonzero(~usable))
        boxes: Sequence[BoxInfo | None] = batch.boxes or [None] * len(labels)
        keys = {}
        for index in np.flatnonzero(usable * batch.row_weights()).tolist():
            keys[index], box = stable_key(seed, image_hash(batch.images[index])), boxes[index]
            heap = lowest[labels[index], bool(box and box.difficult)]
            heapq.heappush(heap, (-keys[index], -first - index))
            if len(heap) > MAX_IMAGES_PER_CLASS:
                dropped = -heapq.heappop(heap)[1]
                drawn.pop(dropped, None)
                keys.pop(dropped - first, None)
        if batch.rows is None:
            rows = store.extend(batch.images[list(keys)])
        else:
            rows = [batch.rows[index] for index in keys]
        small = thumbnails(batch.images)
        for row, (index, key) in zip(rows, keys.items(), strict=True):
            box = boxes[index]
            held_out, marked = (box.held_out, box.marked) if box else (False, False)
            kind = DIFFICULT if box and box.difficult else CLEAN
            example = Example(row, labels[index], held_out, kind, box=box, marked=marked, key=key)
            drawn[first + index] = example, small[index].copy()
            if kind == CLEAN:
                pixels.offer(example, batch.images[index])
        channels, first = batch.images.shape[-1], first + len(labels)
        darkest = min(darkest, float(batch.images.min()))
        brightest = max(brightest, float(batch.images.max()))
    clean = [example for example, _ in drawn.values() if example.kind == CLEAN]
    _report_gaps(without_class, clean, class_names)
    small = np.stack([thumbnail for example, thumbnail in drawn.values() if example.kind == CLEAN])
    clean = with_held_out_marks(clean, small, store)
    sides = {example.box.photo.path: example.held_out for example in clean if example.box}
    difficult = [
        dataclasses.replace(example, held_out=sides.get(example.box.photo.path, example.held_out))
        for example, _ in drawn.values()
        if example.box and example.kind == DIFFICULT
    ]
    value_range = _usual_range(darkest, brightest)
    return TrainingSubset(store, clean, difficult, *pixels.finish(clean), channels, value_range)


class _PixelSample:
    """Keeps the pixels of the `count` images of each class that have the lowest keys."""

    def __init__(self, count: int) -> None:
        self._count, self._store = count, FeatureStore(lambda images: [images], 1)
        # By class, in rising order: an example's key, its row, and the row of its pixels.
        self._kept: dict[int, list[tuple[int, int, int]]] = defaultdict(list)

    def offer(self, example: Example, image: Array) -> None:
        kept = self._kept[example.label]
        room = max(self._count, _FEWEST_BOXES_WITH_PIXELS if example.box else 0)
        if (place := bisect.bisect(kept, (example.key, example.row, 0))) < room:
            kept.insert(place, (example.key, example.row, self._store.extend(image[None])[0]))
            del kept[room:]

    def finish(self, examples: Sequence[Example]) -> tuple[list[Example], FeatureStore]:
        """Return the examples that were kept, and a store of their pixels in that order."""
        pixel_rows = {row: own for kept in self._kept.values() for _, row, own in kept}
        chosen = [example for example in examples if example.row in pixel_rows]
        self._store.renumber([pixel_rows[example.row] for example in chosen])
        return chosen, self._store


def with_held_out_marks(
    examples: Sequence[Example], small: Array, store: FeatureStore
) -> list[Example]:
    """Hold out about a fifth of each class. Crops start from their photo's mark."""
    labels = np.array([example.label for example in examples])
    order = stable_order([example.key for example in examples], np.random.default_rng(0))
    first = np.array([e.held_out for e in examples]) if examples[0].box else a_fifth(labels, order)
    last_of = {e.box.photo.path: index for index, e in enumerate(examples) if e.box}
    photos = np.array([last_of[e.box.photo.path] if e.box else n for n, e in enumerate(examples)])
    layer = min(range(store.columns), key=lambda n: math.prod(store.shape(examples[0].row, n)[:2]))
    means = mean_features(store, examples, layer)
    marks = with_repeats_together(first, labels, photos, order, small, means)
    return [
        dataclasses.replace(example, held_out=bool(held), repeats=bool(repeats), scene=int(scene))
        for example, held, repeats, scene in zip(examples, *marks, strict=True)
    ]


def mean_features(store: FeatureStore, examples: Sequence[Example], layer: int) -> Array:
    """Return the examples' (N, D) means over all positions."""
    return np.stack([store.read(e.row, layer).mean((0, 1), dtype="float32") for e in examples])


def add_backgrounds(
    subset: TrainingSubset,
    backgrounds: Sequence[Array],
    image_format: ImageFormat,
    recipe: Recipe,
    rng: np.random.Generator,
    progress: Progress,
) -> FeatureDataset:
    """Run the backbone on images without the classes, from which occluder models are learned."""

    def rows_of(images: Iterable[Array]) -> list[int]:
        batches = batches_of_one_shape(images, lambda image: image.shape)
        return [row for batch in batches for row in subset.store.extend(np.stack(batch))]

    images = _background_images(backgrounds, image_format, len(subset.clean), recipe, rng, progress)
    background_rows = rows_of(images)
    groups = _white_and_noise(backgrounds, image_format, recipe, rng)
    return FeatureDataset(subset.store, subset.clean, background_rows, list(map(rows_of, groups)))


def occluders_from(backgrounds: Sequence[Array], image_format: ImageFormat) -> Occluders:
    """Return a painter that takes its textures and cut-outs from the user's backgrounds."""
    if image_format.shape[2] == 4:  # The fourth channel is then data, and marks no cut-out.
        backgrounds = [image[..., :3] for image in backgrounds]
    return Occluders(backgrounds, image_format.value_range)


def batches_of_one_shape(
    items: Iterable[Item], shape_of: Callable[[Item], Shape]
) -> Iterator[list[Item]]:
    """Batch generated images in their order. The next batch is made while the backbone runs."""
    runs = itertools.groupby(items, shape_of)
    return read_ahead(batch for _, run in runs for batch in batched(run, BATCH_SIZE))


def by_class(examples: Iterable[Example]) -> dict[int, list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example.label].append(example)
    return groups


def some_of_each_class(examples: Iterable[Example], count: int) -> list[Example]:
    """Keep at most `count` of each class, evenly spread and in their order."""
    examples = list(examples)
    kept = {e.row for own in by_class(examples).values() for e in at_most(count, own)}
    return [example for example in examples if example.row in kept]


def enough_to_pool(examples: Sequence[Example], num_classes: int) -> list[Example]:
    """Keep as many examples of each sort as a linear classifier needs, and all augmented ones."""
    count = max(_FEWEST_POOLED_PER_CLASS, _MOST_POOLED // num_classes)
    kept = [example for example in examples if example.original is not None]
    for kind, held_out in itertools.product((CLEAN, DIFFICULT), (False, True)):
        own = (e for e in examples if e.kind == kind and e.held_out == held_out)
        kept += some_of_each_class(own, count // HELD_OUT_EVERY if held_out else count)
    return kept


def with_augmented_share(examples: Sequence[Example], rng: np.random.Generator) -> list[Example]:
    """Draw the examples so that the images as given do not drown the augmented ones.

    Those are listed once for every 8,000 given images. Past three times, given ones are dropped.
    """
    given = [example for example in examples if example.original is None]
    augmented = [example for example in examples if example.original is not None]
    if not augmented or len(given) <= (room := max(len(augmented), _MOST_GIVEN)):
        return list(examples)
    repeats = min(math.ceil(len(given) / room), _MOST_REPEATS)
    if len(given) > repeats * room:
        count = max(repeats * room // len({e.label for e in given}), _FEWEST_GIVEN_PER_CLASS)
        given = some_of_each_class((given[index] for index in rng.permutation(len(given))), count)
    return given + repeats * augmented


def class_balanced(examples: Sequence[Example], rng: np.random.Generator) -> list[Example]:
    """Draw about as many examples, the same number of each class. A small class's are repeated."""
    groups = by_class(examples).values()
    count = math.ceil(len(examples) / len(groups))
    return [own[n] for own in groups for n in np.resize(rng.permutation(len(own)), count)]


class ExampleBatch(NamedTuple):
    """Examples of one shape, as one layer sees them."""

    features: Array  # (B, h, w, D) float16
    labels: Array  # (B,) int32
    covered: Array  # (B, h, w) float32: the fraction of each cell that an occluder covers.
    is_known: Array  # (B,) float32: 0 for a marked object, whose occluder has no mask.


def example_batches(
    store: FeatureStore, examples: Sequence[Example], layer: int
) -> Iterator[ExampleBatch]:
    """Read examples from the store. Those of one shape stay in their order."""
    by_row = {example.row: example for example in examples}
    for rows in store.batches([example.row for example in examples], HEAD_BATCH_SIZE):
        features, batch = store.stack(rows, layer), [by_row[row] for row in rows]
        clear = np.zeros(features.shape[1:3], "float32")
        covered = np.stack([example.masks[layer] if example.masks else clear for example in batch])
        labels = np.array([example.label for example in batch], "int32")
        is_known = np.array([not example.marked for example in batch], "float32")
        yield ExampleBatch(features, labels, covered, is_known)


def _background_images(
    backgrounds: Sequence[Array],
    image_format: ImageFormat,
    num_images: int,
    recipe: Recipe,
    rng: np.random.Generator,
    progress: Progress,
) -> Iterator[Array]:
    """Yield the user's backgrounds at the model's size, or generated clutter if there are none.

    If `background_kernels` is above 0, occluders are pasted on them, so that those kernels cover
    the occluders too.
    """
    painter, pasted = occluders_from(backgrounds, image_format), recipe.background_kernels > 0
    order = rng.permutation(len(painter.textures))[:MOST_BACKGROUNDS]
    photos = [painter.textures[number] for number in order]
    if photos:
        count = MOST_BACKGROUNDS if pasted else len(photos)
    else:
        count = min(MOST_BACKGROUNDS, max(_FEWEST_GENERATED_BACKGROUNDS, num_images))
    for number in progress.track(range(count), count):
        photo = [photos[number % len(photos)]] if photos else []
        image = Occluders(photo, image_format.value_range).fill("texture", image_format.shape, rng)
        if pasted:
            image, _ = painter.cut_paste(image, rng)
        elif painter.cutouts and number % 2:
            image, _ = painter.paint(image, "object", "L2", rng)
        yield image


def _white_and_noise(
    backgrounds: Sequence[Array],
    image_format: ImageFormat,
    recipe: Recipe,
    rng: np.random.Generator,
) -> list[list[Array]]:
    """Return the images for the occluder model of white, and those for the model of noise.

    As in the authors' code, each is a background with a box over its middle, so that the model
    knows a box's edges too. With `background_kernels`, the other occluder models have learned such
    edges already, and these images are plain.
    """
    if not recipe.white_and_noise:
        return []
    painter, shape = occluders_from(backgrounds, image_format), image_format.shape
    if recipe.background_kernels:
        counts = {"white": 1, "noise": _NOISE_IMAGES}
        return [[painter.fill(kind, shape, rng) for _ in range(n)] for kind, n in counts.items()]
    top, left = (round(side * (1 - _BOX_SIDE) / 2) for side in shape[:2])
    box = np.s_[top : shape[0] - top, left : shape[1] - left]

    def with_box(kind: str) -> Array:
        image = painter.fill("texture", shape, rng)
        image[box] = painter.fill(kind, shape, rng)[box]
        return image

    return [[with_box(kind) for _ in range(_BOXED_IMAGES)] for kind in ("white", "noise")]


def _report_gaps(without_class: int, clean: list[Example], class_names: Sequence[str]) -> None:
    """Warn of images that were left out, and refuse data in which a class has no image."""
    if without_class:
        warnings.warn(
            f"Adapting leaves out {without_class:,} images whose label row names no class, or "
            "several.",
            stacklevel=1,
        )
    found = {example.label for example in clean}
    if missing := [name for label, name in enumerate(class_names) if label not in found]:
        raise ValueError(
            f"There is no training image of the classes {missing}. Give every class some, and "
            "shuffle data of which `steps` or `validation_split` takes only a part."
        )


def _usual_range(darkest: float, brightest: float) -> tuple[float, float]:
    """Widen the pixels' range to 0-1 or 0-255. Standardised pixels keep their own range."""
    if darkest < 0 or brightest > 255:
        return darkest, brightest
    return 0, 1 if brightest <= 1 else 255
