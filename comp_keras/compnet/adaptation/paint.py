"""Painting what the training data lacks: scenes without the classes, and occluded copies.

Each function is a generator, so that no more than a batch of pictures is in memory.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from comp_keras.compnet.adaptation.corpus import Example
from comp_keras.compnet.adaptation.sample import HELD_OUT_EVERY, TrainingSubset
from comp_keras.compnet.amodal.grid import BORDER, GRID
from comp_keras.compnet.auto.painting import (
    coarsen,
    paint_intruder,
    paint_rival,
    paint_thin,
    truncate,
)
from comp_keras.compnet.recipe import Recipe
from comp_keras.core.aliases import Array
from comp_keras.core.progress import Progress
from comp_keras.data.occluders import Occluders
from comp_keras.data.resizing import resize_array

PASTED, INTRUDER, RIVAL, THIN = "pasted", "intruder", "rival", "thin"
TRUNCATED, DISTANT = "truncated", "distant"
# The share of each kind among varied copies. Other copies are all pasted.
VARIED_KINDS = {PASTED: 0.4, INTRUDER: 0.12, RIVAL: 0.15, THIN: 0.11, TRUNCATED: 0.12, DISTANT: 0.1}
MAX_COPIES_PER_IMAGE, MAX_VARIED_COPIES_PER_IMAGE = 16, 32
_MOST_SCENES, _FEWEST_GENERATED_SCENES = 200, 16
_NOISE_IMAGES = 4


class Canvas(NamedTuple):
    """What the model's images are like."""

    shape: tuple[int, int, int]  # Height, width and channels.
    value_range: tuple[float, float]  # Black and white.


class AugmentedImage(NamedTuple):
    """A training image with an occluder on it, or framed anew."""

    source: Example
    kind: str
    image: Array  # (H, W, channels)
    mask: Array  # (H, W): 1 on the occluder.


def paint_backgrounds(
    backgrounds: Sequence[Array],
    canvas: Canvas,
    num_images: int,
    recipe: Recipe,
    rng: np.random.Generator,
    progress: Progress,
) -> Iterator[Array]:
    """Yield scenes without the classes: the user's backgrounds, or else generated clutter.

    Kernels that are clustered from them must know all occluders, so then those are pasted on.
    """
    painter, pasted = _painter(backgrounds, canvas), recipe.background_kernels > 0
    photos = [painter.textures[i] for i in rng.permutation(len(painter.textures))[:_MOST_SCENES]]
    if photos:
        count = _MOST_SCENES if pasted else len(photos)
    else:
        count = min(_MOST_SCENES, max(_FEWEST_GENERATED_SCENES, num_images))
    for number in progress(range(count), "Backgrounds"):
        photo = [photos[number % len(photos)]] if photos else []
        scene = Occluders(photo, canvas.value_range).fill("texture", canvas.shape, rng)
        if pasted:
            scene, _ = painter.cut_paste(scene, rng)
        elif painter.cutouts and number % 2:
            scene, _ = painter.paint(scene, "object", "L2", rng)
        yield scene


def paint_plain(canvas: Canvas, rng: np.random.Generator) -> Iterator[list[Array]]:
    """Yield two groups of images: a white one, and some of noise."""
    painter = Occluders(value_range=canvas.value_range)
    yield [painter.fill("white", canvas.shape, rng)]
    yield [painter.fill("noise", canvas.shape, rng) for _ in range(_NOISE_IMAGES)]


def paint_copies(
    sample: TrainingSubset,
    backgrounds: Sequence[Array],
    canvas: Canvas,
    recipe: Recipe,
    rng: np.random.Generator,
    progress: Progress,
    outlines: Mapping[int, Array] | None = None,
) -> Iterator[AugmentedImage]:
    """Yield the recipe's copies. The images take turns, in a random order.

    With `outlines`, the masks of the boxes by row, a rival is cut out along its own.
    """
    if not recipe.occluded_copies:
        return
    most, kinds = MAX_COPIES_PER_IMAGE, list(VARIED_KINDS)
    if recipe.varied_copies:  # A stream of its own: the same seed gives the same copies anywhere.
        most, rng = MAX_VARIED_COPIES_PER_IMAGE, rng.spawn(1)[0]
    usual, unseen = two_painters(backgrounds, canvas)
    order = rng.permutation(len(sample.paintable))
    rival_of = _rival_picker(sample, outlines or {}, rng)
    for number in progress(range(min(recipe.occluded_copies, most * len(order))), "Painted copies"):
        row = order[number % len(order)]
        source, image = sample.paintable[row], sample.pixels.read(row, 0).astype("float32")
        painter, mask = unseen if source.held_out else usual, np.zeros(image.shape[:2], bool)
        kind = PASTED
        if recipe.varied_copies:
            kind = str(rng.choice(kinds, p=list(VARIED_KINDS.values())))
        if kind == PASTED:
            image, mask = painter.cut_paste(image, rng)
        elif kind == INTRUDER:
            image, mask = paint_intruder(image, painter, rng)
        elif kind == RIVAL:
            image, mask = paint_rival(image, *rival_of(source), rng)
        elif kind == THIN:
            image, mask = paint_thin(image, painter, rng)
        else:
            reframed = truncate(image, rng) if kind == TRUNCATED else coarsen(image, rng)
            if kind == TRUNCATED and source.framing and number % 4:  # As `predict` may get it.
                reframed = resize_array(_box_of(image), canvas.shape[:2])
            image = reframed
        yield AugmentedImage(source, kind, image, mask)


def _rival_picker(
    sample: TrainingSubset, outlines: Mapping[int, Array], rng: np.random.Generator
) -> Callable[[Example], tuple[Array, Array | None]]:
    """Return a function that draws an image of another class, from the same side of the split.

    One that has an outline comes with it, and without its margin.
    """
    labels = np.array([example.label for example in sample.paintable])
    held_out = np.array([example.held_out for example in sample.paintable])

    def rival_of(source: Example) -> tuple[Array, Array | None]:
        others = labels != source.label
        alike = others & (held_out == source.held_out)
        row = rng.choice(np.flatnonzero(alike if alike.any() else others))
        image, outline = sample.pixels.read(row, 0), outlines.get(sample.paintable[row].row)
        return image if outline is None else _box_of(image), outline

    return rival_of


def _box_of(crop: Array) -> Array:
    top, left = (side * BORDER // GRID for side in crop.shape[:2])
    return crop[top : len(crop) - top, left : crop.shape[1] - left]


def _painter(backgrounds: Sequence[Array], canvas: Canvas) -> Occluders:
    if canvas.shape[2] == 4:  # Then a fourth channel is no alpha, and must not be taken for one.
        backgrounds = [image[..., :3] for image in backgrounds]
    return Occluders(backgrounds, canvas.value_range)


def two_painters(backgrounds: Sequence[Array], canvas: Canvas) -> tuple[Occluders, Occluders]:
    """Keep a fifth of the occluders for held-out images, so that settings suit unseen ones."""
    everything = _painter(backgrounds, canvas)
    usual: list[Array] = []
    unseen: list[Array] = []
    for group in (everything.textures, everything.cutouts):
        usual += [image for number, image in enumerate(group, 1) if number % HELD_OUT_EVERY]
        unseen += group[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY] or group
    value_range = everything.value_range
    return Occluders(usual, value_range), Occluders(unseen, value_range, clutter_set=1)
