"""Synthetic occluders, for the occlusion benchmark and for augmentation.

`Occluders` paints them on one image. `with_cut_out` and `with_cut_paste` apply the CutOut and
CutPaste augmentations to batches of `(images, labels)`, with RGB pixels from 0 to 255.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from comp_keras.core.aliases import Array, Size
from comp_keras.core.checks import check_between, check_count
from comp_keras.data.clutter import blob_mask, clutter_image, smooth_noise, stripes
from comp_keras.data.datasets import classes_of, described
from comp_keras.data.resizing import resize_array

# The kinds of occluder, and the range of the occluded fraction at each level, are those of the
# CompositionalNets paper. Diffuse occluders, which are fences and foliage, are our addition.
KINDS = ("white", "noise", "texture", "object")
LEVELS = {"L1": (0.2, 0.4), "L2": (0.4, 0.6), "L3": (0.6, 0.8)}
DIFFUSE = "diffuse"
# The range of the sides of one rectangle or cut-out, as fractions of the object's sides. They are
# set by hand and define the benchmark, so changing them changes all its figures.
BOX_SIDES = (0.3, 0.65)
CUTOUT_SIDES = (0.5, 0.9)
# A piece that would exceed the level is rejected. After the first number of tries the pieces start
# to shrink, and after the second painting stops. Both are set by hand.
_TRIES_AT_FULL_SIZE = 40
_MAX_TRIES = 400
_CLUTTER_SET_SIZE = 500  # The number of generated textures in each set. Set by hand.


class Occluders:
    """Paints random occluders on images, and returns their masks.

    Args:
        images: RGB images to use as textures, and RGBA cut-outs to use as objects. If either kind
            is missing, generated textures are used instead.
        value_range: The values of black and white in the images that will be painted on.
        clutter_set: Which of the disjoint sets of generated textures to use. Training takes 0
            and 1, and `evaluate_occlusion` 2.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> image, mask = Occluders().paint(np.zeros((32, 32, 3), "uint8"), "white", "L2", rng)
        >>> bool(0.4 <= mask.mean() <= 0.6 and (image[mask] == 255).all())
        True
    """

    def __init__(
        self,
        images: Sequence[Array] = (),
        value_range: tuple[float, float] = (0, 255),
        *,
        clutter_set: int = 0,
    ) -> None:
        self.textures = [image for image in images if image.shape[-1] != 4]
        self.cutouts = [image for image in images if image.shape[-1] == 4 and image[..., 3].any()]
        self.value_range, self.clutter_set = value_range, clutter_set

    def paint(
        self,
        image: Array,
        kind: str,
        level: str | tuple[float, float],
        rng: np.random.Generator,
        object_mask: Array | None = None,
    ) -> tuple[Array, Array]:
        """Return an occluded copy of the image, and the boolean mask of the occluder.

        Args:
            image: (height, width, channels).
            kind: `"white"`, `"noise"`, `"texture"`, `"object"` or `"diffuse"`.
            level: `"L1"`, `"L2"`, `"L3"`, or the least and greatest fraction to occlude.
            rng: The source of all randomness.
            object_mask: The mask of the object, of which `level` is a fraction. Defaults to the
                whole image.

        Returns:
            The image and the mask.
        """
        if kind not in (*KINDS, DIFFUSE):
            raise ValueError(f"`kind` must be one of {(*KINDS, DIFFUSE)}, but got {kind!r}.")
        if isinstance(level, str) and level not in LEVELS:
            raise ValueError(
                f"`level` must be one of {list(LEVELS)} or a range, but got {level!r}."
            )
        low, high = LEVELS[level] if isinstance(level, str) else level
        target = np.ones(image.shape[:2], bool) if object_mask is None else object_mask > 0
        if target.shape != image.shape[:2] or not target.any():
            raise ValueError(
                f"`object_mask` must mark some pixels of the {image.shape[:2]} image, "
                f"but has shape {target.shape} and marks {target.sum()}."
            )
        painted = np.array(image)
        if kind == DIFFUSE:
            field = _diffuse_field(target.shape, rng)
            mask = field < np.quantile(field[target], rng.uniform(low + 0.01, high - 0.01))
            painted[mask] = self.fill("texture", painted.shape, rng)[mask]
            return painted, mask
        return painted, self._add_pieces(painted, kind, target, low, high, rng)

    def cut_paste(
        self, image: Array, rng: np.random.Generator, hidden: tuple[float, float] = (0.2, 0.8)
    ) -> tuple[Array, Array]:
        """Paint an occluder of a random kind, over a random fraction in the range `hidden`."""
        low = rng.uniform(hidden[0], max(hidden[0], hidden[1] - 0.1))
        return self.paint(image, str(rng.choice(KINDS)), (low, hidden[1]), rng)

    def fill(self, kind: str, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        """Return a whole (height, width, channels) image of white, noise or a texture."""
        black, white = self.value_range
        if kind == "white":
            return np.full(shape, white, "float32")
        if kind == "noise":
            return black + (white - black) * rng.random(shape, "float32")
        if self.textures:
            texture = self.textures[rng.integers(len(self.textures))]
        else:
            pixels = _clutter(self.clutter_set, int(rng.integers(_CLUTTER_SET_SIZE)))
            texture = black + (white - black) / 255 * pixels.astype("float32")
        return with_channels(resize_array(texture, (shape[0], shape[1])), shape[2])

    def _add_pieces(
        self,
        image: Array,
        kind: str,
        target: Array,
        low: float,
        high: float,
        rng: np.random.Generator,
    ) -> Array:
        """Paint pieces in the target's box, and return their mask.

        Pieces are added until they cover the fraction `low` of the target, but never over `high`.
        """
        corner = np.argwhere(target).min(axis=0) if not target.all() else np.zeros(2, int)
        extent = np.array([np.ptp(np.flatnonzero(target.any(axis=a))) + 1 for a in (1, 0)])
        mask, area = np.zeros_like(target), target.sum()
        for attempt in range(_MAX_TRIES):
            if (mask & target).sum() >= low * area:
                break
            room = extent * 0.98 ** max(0, attempt - _TRIES_AT_FULL_SIZE)
            shape, pixels = self._piece(kind, room, image.shape[2], rng)
            top, left = corner + rng.integers(extent - shape.shape + 1)
            window = np.s_[top : top + shape.shape[0], left : left + shape.shape[1]]
            grown = mask.copy()
            grown[window] |= shape
            if (grown & target).sum() <= high * area:
                mask = grown
                np.copyto(image[window], pixels, casting="unsafe", where=shape[..., None])
        return mask

    def _piece(
        self, kind: str, room: Array, channels: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return the mask and the pixels of one random piece that fits into the size `room`."""
        if kind == "object" and self.cutouts:
            cutout = self.cutouts[rng.integers(len(self.cutouts))]
            proportions = np.divide(cutout.shape[:2], max(cutout.shape[:2]))
            cutout = resize_array(
                cutout, whole_size(room * proportions * rng.uniform(*CUTOUT_SIDES))
            )
            alpha = cutout[..., 3]
            return alpha > alpha.max() / 2, with_channels(cutout[..., :3], channels)
        size = whole_size(room * rng.uniform(*(CUTOUT_SIDES if kind == "object" else BOX_SIDES), 2))
        shape = blob_mask(size, rng) if kind == "object" else np.ones(size, bool)
        return shape, self.fill(kind, (*size, channels), rng)


def with_cut_out(
    batches: tf.data.Dataset, side: int = 70, *, probability: float = 1.0, seed: int | None = None
) -> tf.data.Dataset:
    """Blacken one random square of each image, anew in every epoch.

    Args:
        batches: A dataset of `(images, labels)`.
        side: The square's side, in pixels.
        probability: The chance that an image is changed.
        seed: Seeds the draws.

    Returns:
        The augmented dataset.

    Examples:
        >>> batches = ck.data.with_cut_out(ck.data.ImageFolder("photos/train").dataset(64), 20)
    """
    check_count("side", side)

    def erase(image: Array, rng: np.random.Generator) -> Array:
        row, column = rng.integers(image.shape[:2])
        return cut_out(image, (row, column), side)

    return _augmented(batches, erase, probability, seed)


def with_cut_paste(
    batches: tf.data.Dataset,
    occluders: Sequence[Array] = (),
    *,
    probability: float = 0.8,
    seed: int | None = None,
) -> tf.data.Dataset:
    """Hide 20% to 80% of each image behind white, noise, textures or objects, anew in every epoch.

    Args:
        batches: A dataset of `(images, labels)`.
        occluders: RGB textures and RGBA cut-outs. If either kind is missing, it is generated.
        probability: The chance that an image is changed.
        seed: Seeds the draws.

    Returns:
        The augmented dataset.

    Examples:
        >>> batches = ck.data.with_cut_paste(ck.data.ImageFolder("photos/train").dataset(64))
    """
    painter = Occluders(occluders)
    return _augmented(
        batches, lambda image, rng: painter.cut_paste(image, rng)[0], probability, seed
    )


def cut_out(image: Array, centre: tuple[int, int], side: int, value: float = 0) -> Array:
    """Return a copy of the image with one square, which the border may cut off, set to `value`."""
    top, left = (position - side // 2 for position in centre)
    erased = np.array(image)
    erased[max(top, 0) : top + side, max(left, 0) : left + side] = value
    return erased


def whole_size(sides: Array) -> Size:
    """Round a height and width to whole pixels, and to at least 1."""
    return max(1, round(sides[0])), max(1, round(sides[1]))


def with_channels(pixels: Array, channels: int) -> Array:
    """Return the pixels with that many channels. If the number differs, they become grey."""
    if pixels.shape[-1] == channels:
        return pixels
    return np.repeat(pixels.mean(axis=-1, keepdims=True), channels, axis=-1)


def _augmented(
    batches: tf.data.Dataset,
    change: Callable[[Array, np.random.Generator], Array],
    probability: float,
    seed: int | None,
) -> tf.data.Dataset:
    """Apply `change` to each image with the given probability, with new draws in every epoch."""
    check_between("probability", probability, 0, 1, closed=True)

    def change_batch(images: Array, state: Any) -> Array:
        rng = np.random.default_rng(abs(int(state)))
        return np.stack([change(x, rng) if rng.random() < probability else x for x in images])

    def augment(batch: Any, state: Any) -> Any:
        images, *rest = batch
        changed = tf.numpy_function(change_batch, [images, state], images.dtype)
        return (tf.ensure_shape(changed, images.shape), *rest)

    states = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
    augmented = tf.data.Dataset.zip(batches, states).map(augment)
    classes = classes_of(batches)
    return described(augmented, classes.names if classes and classes.is_certain else None)


@functools.cache
def _clutter(clutter_set: int, number: int) -> Array:
    return clutter_image(np.random.default_rng([clutter_set, number]))


def _diffuse_field(size: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return one value per pixel, such that the lowest values form a fence or foliage."""
    grid = (size[0], size[1])
    if rng.integers(2):
        return smooth_noise(grid, int(rng.integers(12, 28)), rng)[..., 0]
    count, angle = rng.uniform(5, 12), rng.uniform(0, np.pi)
    field = stripes(grid, count, angle, rng.random())
    if rng.integers(2):
        field = np.minimum(field, stripes(grid, count, angle + np.pi / 2, rng.random()))
    return field + 1e-4 * rng.random(grid)  # The noise breaks ties, so any fraction can be met.
