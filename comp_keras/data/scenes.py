"""Scenes: images with a mask and a label for each object, which is what teaching takes.

A scene is either composed of cut-outs on a background, as in the data sets of Stone et al. (2017),
or read from a photo. Its masks form one instance map, which holds the number of the object that
each pixel shows, or 0 for the background.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from comp_keras.core.aliases import Array, PathLike, Size
from comp_keras.core.class_names import renumbering
from comp_keras.data.datasets import described
from comp_keras.data.masks import box_window, decode_window, mask_box
from comp_keras.data.photos import Photo, Photos, largest_areas
from comp_keras.data.resizing import ANTIALIASED, resize_array

OBJECTS_PER_SCENE = {"single": 1, "multi": 2}  # For the paper's Single and Multi sets.
# A new object is placed at random until it leaves this fraction of each earlier object visible.
# After this many tries, the best place is taken. Both values are set by hand.
MIN_VISIBLE = 0.5
_PLACEMENT_TRIES = 20

SceneArrays = tuple[Array, Array, Array]  # An image, its instance map and its objects' labels.


@dataclasses.dataclass(frozen=True)
class Cutouts:
    """Objects to compose scenes of.

    Attributes:
        images: RGBA uint8 arrays of any size; alpha is the object's mask.
        labels: The class number of each image.
        class_names: The name of each class.
        instances: For each image, the number of the physical object within its class. This is only
            needed if several images show the same object.

    Examples:
        >>> squares = np.full((10, 8, 8, 4), 255, "uint8")
        >>> train, test = ck.data.Cutouts(squares, np.zeros(10, int), ["a"]).split(0.2)
    """

    images: Sequence[Array] | Array
    labels: Array
    class_names: Sequence[str]
    instances: Array | None = None

    def __post_init__(self) -> None:
        if not len(self.images) or len(self.images) != len(self.labels):
            raise ValueError(
                f"Cut-outs need one label each, but got {len(self.images)} images and "
                f"{len(self.labels)} labels."
            )
        for index, image in enumerate(self.images):
            if image.shape[2:] != (4,) or image.dtype != np.uint8 or not image[..., 3].any():
                raise ValueError(
                    f"Cut-out {index} must be RGBA uint8 with the object's mask as alpha, but is "
                    f"{image.dtype} {image.shape}, or fully transparent."
                )

    def take(self, rows: Array) -> "Cutouts":
        instances = None if self.instances is None else self.instances[rows]
        images = [self.images[row] for row in rows]
        return Cutouts(images, np.asarray(self.labels)[rows], self.class_names, instances)

    def split(
        self, test_share: float = 0.2, *, setting: str = "category", seed: int = 0
    ) -> tuple["Cutouts", "Cutouts"]:
        """Hold some cut-outs out.

        Args:
            test_share: The fraction to hold out.
            setting: `"category"` holds out whole objects of each class, and `"inst"` some views of
                each object.
            seed: Seeds the choice.

        Returns:
            The training and the test cut-outs.
        """
        if setting not in ("category", "inst"):
            raise ValueError(f'`setting` must be "category" or "inst", but got {setting!r}.')
        rng, rows = np.random.default_rng(seed), np.arange(len(self.labels))
        labels = np.asarray(self.labels)
        instances = rows if self.instances is None else self.instances
        if setting == "category":
            groups, units = labels, instances
        else:
            groups, units = labels * (instances.max() + 1) + instances, rows
        held_out = np.zeros(len(rows), bool)
        for group in np.unique(groups):
            members = np.unique(units[groups == group])
            count = min(max(1, round(test_share * len(members))), len(members) - 1)
            held_out |= (groups == group) & np.isin(units, rng.permutation(members)[:count])
        if not held_out.any():
            raise ValueError(
                f"The {setting!r} setting needs several "
                + ("objects per class." if setting == "category" else "views of each `instances`.")
            )
        return self.take(rows[~held_out]), self.take(rows[held_out])


@dataclasses.dataclass(frozen=True)
class Scenes:
    """Images with their objects, in the form that `teach_compositionality` takes.

    Attributes:
        images: (N, H, W, 3) uint8.
        masks: (N, H, W). 0 is background, and i is the object in `object_labels[:, i - 1]`.
        object_labels: (N, K), padded with -1.
        class_names: The name of each class.

    Examples:
        >>> sorted(scenes.inputs)
        ['images', 'masks', 'object_labels']
    """

    images: Array
    masks: Array
    object_labels: Array
    class_names: Sequence[str]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice | Array) -> "Scenes":
        return Scenes(
            self.images[rows], self.masks[rows], self.object_labels[rows], self.class_names
        )

    @property
    def inputs(self) -> dict[str, Array]:
        """The arrays to pass to `fit` as `x`."""
        return {"images": self.images, "masks": self.masks, "object_labels": self.object_labels}

    @property
    def labels(self) -> Array:
        """The multi-hot labels to pass to `fit` as `y`, of shape (N, classes)."""
        classes = np.arange(len(self.class_names))
        return (self.object_labels[:, :, None] == classes).any(axis=1).astype("float32")

    def under_classes(self, class_names: Sequence[str] | None) -> "Scenes":
        """Renumber the labels to a model's `class_names`, by name. None changes nothing."""
        numbers = None if class_names is None else renumbering(self.class_names, class_names)
        if class_names is None or numbers is None:
            return self
        labels = np.append(numbers, -1)[self.object_labels]
        return Scenes(self.images, self.masks, labels, list(class_names))

    def class_mask(self, row: SupportsIndex, label: int | np.integer) -> Array:
        """Return where an image shows objects of one class."""
        return np.isin(self.masks[row], np.flatnonzero(self.object_labels[row] == label) + 1)

    def dataset(
        self, batch_size: int = 32, *, shuffle: bool = False, seed: int | None = None
    ) -> tf.data.Dataset:
        """Stream the scenes.

        Args:
            batch_size: The number of scenes in a batch.
            shuffle: Whether each pass has a new random order.
            seed: Seeds the order.

        Returns:
            Batches of `(inputs, labels)`.
        """
        rows = tf.data.Dataset.from_tensor_slices((self.inputs, self.labels))
        rows = rows.shuffle(len(self), seed) if shuffle else rows
        return described(rows.batch(batch_size), self.class_names, ANTIALIASED)


def compose_scenes(
    cutouts: Cutouts,
    backgrounds: Sequence[Array] | Array,
    count: int,
    *,
    image_size: int = 128,
    objects: int | tuple[int, int] = 1,
    object_scale: tuple[float, float] = (0.45, 0.7),
    seed: int = 0,
) -> Scenes:
    """Put cut-outs of distinct classes at random places on random crops of the backgrounds.

    Args:
        cutouts: The objects.
        backgrounds: RGB uint8 images of any size. Use other ones for a test set.
        count: Number of scenes.
        image_size: Side of each scene.
        objects: Objects per scene, or their least and greatest number. They may overlap.
        object_scale: Range of an object's longer side, as a fraction of the scene's side.
        seed: The same seed gives the same scenes.

    Returns:
        The scenes with their masks.

    Examples:
        >>> cutouts = ck.data.Cutouts(np.full((1, 8, 8, 4), 255, "uint8"), np.zeros(1, int), ["a"])
        >>> ck.data.compose_scenes(cutouts, images, 5, image_size=32).images.shape
        (5, 32, 32, 3)
    """
    fewest, most = (objects, objects) if isinstance(objects, int) else objects
    classes = np.unique(cutouts.labels)
    if not 1 <= fewest <= most <= len(classes):
        raise ValueError(
            f"`objects` must be from 1 to {len(classes)}, the number of classes, but got {objects}."
        )
    if not len(backgrounds):
        raise ValueError("`backgrounds` is empty. Pass at least one RGB image.")
    if any(np.asarray(background).dtype != np.uint8 for background in backgrounds):
        raise ValueError("`backgrounds` must be uint8, from 0 to 255. Scale and convert them.")
    if not 0 < object_scale[0] <= object_scale[1] <= 1:
        raise ValueError(f"`object_scale` must be a range within (0, 1], but got {object_scale}.")
    rng = np.random.default_rng(seed)
    rows_of = {label: np.flatnonzero(np.asarray(cutouts.labels) == label) for label in classes}
    images = np.empty((count, image_size, image_size, 3), "uint8")
    masks = np.zeros((count, image_size, image_size), "uint8")
    object_labels = np.full((count, most), -1, "int32")
    for row in range(count):
        canvas = _random_crop(backgrounds[int(rng.integers(len(backgrounds)))], image_size, rng)
        labels = rng.choice(classes, rng.integers(fewest, most + 1), replace=False)
        object_labels[row, : len(labels)] = labels
        areas: list[int] = []
        for number, label in enumerate(labels, start=1):
            side = max(1, round(image_size * rng.uniform(*object_scale)))
            cutout = _trim_and_scale(cutouts.images[rng.choice(rows_of[label])], side)
            shape = np.asarray(cutout)[..., 3] >= 128
            top, left = _find_place(shape, masks[row], areas, rng)
            canvas.paste(cutout, (left, top), cutout)
            masks[row, top : top + cutout.height, left : left + cutout.width][shape] = number
            areas.append(int(shape.sum()))
        images[row] = canvas
    return Scenes(images, masks, object_labels, cutouts.class_names)


def _random_crop(background: Array, side: int, rng: np.random.Generator) -> Image.Image:
    height, width = background.shape[:2]
    crop = rng.uniform(0.5, 1) * min(height, width)
    top, left = rng.uniform(0, height - crop), rng.uniform(0, width - crop)
    box = (left, top, left + crop, top + crop)
    image = Image.fromarray(background).convert("RGB")
    return image.resize((side, side), Image.Resampling.BILINEAR, box)


def _trim_and_scale(cutout: Array, side: int) -> Image.Image:
    """Trim a cut-out to its object, and scale it so that its longer side is `side`."""
    image = Image.fromarray(cutout)
    image = image.crop(image.getbbox())
    width, height = (max(1, round(length * side / max(image.size))) for length in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR)


def _find_place(
    shape: Array, mask: Array, areas: list[int], rng: np.random.Generator
) -> tuple[int, int]:
    """Return the top and left for a new object, such that the earlier ones stay visible enough."""
    candidates = []
    for _ in range(_PLACEMENT_TRIES):
        top, left = rng.integers(np.subtract(mask.shape, shape.shape) + 1).tolist()
        left_over = mask.copy()
        left_over[top : top + shape.shape[0], left : left + shape.shape[1]][shape] = 0
        visible = np.bincount(left_over.ravel(), minlength=len(areas) + 1)[1:]
        least = (visible / np.maximum(areas, 1)).min(initial=1)
        candidates.append((least, top, left))
        if least >= MIN_VISIBLE:
            break
    return max(candidates)[1:]


def mnist_scenes(
    kind: str,
    backgrounds: Sequence[Array],
    *,
    path: PathLike | None = None,
    counts: tuple[int, int] = (1280, 320),
    image_size: int = 120,
    seed: int = 0,
) -> tuple[Scenes, Scenes]:
    """Compose the MNIST scenes of Stone et al.

    Args:
        kind: `"single"` or `"multi"`, for one digit per scene or several.
        backgrounds: RGB images. A fifth is reserved for the test scenes.
        path: An `mnist.npz`. By default Keras downloads it.
        counts: The numbers of training and test scenes.
        image_size: The side of a scene.
        seed: The same seed gives the same scenes.

    Returns:
        The training scenes, and test scenes of MNIST's test digits.

    Examples:
        >>> train, test = ck.data.mnist_scenes("multi", images)  # doctest: +SKIP
    """
    if kind not in OBJECTS_PER_SCENE:
        raise ValueError(f'`kind` must be "single" or "multi", but got {kind!r}.')
    train, test = (
        compose_scenes(
            digits, photos, count, image_size=image_size, objects=OBJECTS_PER_SCENE[kind], seed=own
        )
        for digits, photos, count, own in zip(
            mnist_cutouts(path),
            split_backgrounds(backgrounds, seed),
            counts,
            (2 * seed, 2 * seed + 1),
            strict=True,
        )
    )
    return train, test


def mnist_cutouts(path: PathLike | None = None) -> tuple[Cutouts, Cutouts]:
    """Return MNIST's training and test digits, from an `mnist.npz` or Keras's download."""
    if path is None:
        train, test = keras.datasets.mnist.load_data()
    else:
        with np.load(path) as file:
            train, test = ((file[f"x_{name}"], file[f"y_{name}"]) for name in ("train", "test"))
    return digit_cutouts(*train), digit_cutouts(*test)


def digit_cutouts(digits: Array, labels: Array) -> Cutouts:
    """Turn grey uint8 digits on black into white cut-outs."""
    images = np.full((*digits.shape, 4), 255, "uint8")
    images[..., 3] = digits
    return Cutouts(images, labels.astype("int32"), [str(digit) for digit in range(10)])


def split_backgrounds(
    backgrounds: Sequence[Array], seed: int = 0
) -> tuple[list[Array], list[Array]]:
    """Split backgrounds at random into four fifths for training and one fifth for testing."""
    if len(backgrounds) < 2:
        raise ValueError("At least two `backgrounds` are needed, since test scenes get their own.")
    shuffled = [
        backgrounds[row] for row in np.random.default_rng(seed).permutation(len(backgrounds))
    ]
    held_out = max(1, len(shuffled) // 5)
    return shuffled[held_out:], shuffled[:held_out]


def photo_batches(
    photos: Photos,
    size: Size,
    batch_size: int,
    *,
    shuffle: bool = False,
    flip: bool = False,
    seed: int | None = None,
    resizing: str = ANTIALIASED,
) -> tf.data.Dataset:
    """Stream photos as batches of scenes, with multi-hot labels."""
    read = functools.partial(read_scene, photos, size, resizing=resizing)
    labels = (largest_areas(photos) > 0).astype("float32")
    batches = scene_batches(read, labels, size, batch_size, shuffle=shuffle, flip=flip, seed=seed)
    return described(batches, None, resizing, [photo.path for photo in photos])


def read_scene(photos: Photos, size: Size, row: int, resizing: str = ANTIALIASED) -> SceneArrays:
    """Decode one of the photos, and return it as a scene of the given size."""
    photo = photos[int(row)]
    return photo_scene(photo, photo.read(), size, resizing)


def photo_scene(
    photo: Photo, pixels: Array, size: Size, resizing: str = ANTIALIASED
) -> SceneArrays:
    """Turn a photo and its decoded pixels into a scene of the given size.

    An object without a mask fills its box. Where objects overlap, the smaller one is on top. The
    ignored regions lie below all objects, and form one last object with the label -1.
    """
    instances = np.zeros(photo.size, "int32")
    for box in photo.ignored:
        instances[box_window(box)] = len(photo.boxes) + 1
    for index in np.argsort(-photo.areas, kind="stable"):
        if photo.run_lengths is None or (mask := photo.run_lengths[index]) is None:
            instances[box_window(photo.boxes[index])] = index + 1
        else:  # A mask may reach outside its stated box.
            window = box_window(mask_box(mask))
            instances[window][decode_window(mask, window)] = index + 1
    resized = Image.fromarray(instances).resize(size[::-1], Image.Resampling.NEAREST)
    return (
        resize_array(pixels, size, resizing),
        np.asarray(resized),
        np.array([*photo.labels, -1], "int32"),
    )


def scene_batches(
    read: Callable[[int], SceneArrays],
    labels: Array,
    size: Size,
    batch_size: int,
    *,
    shuffle: bool,
    flip: bool,
    seed: int | None,
) -> tf.data.Dataset:
    """Stream `({"images", "masks", "object_labels"}, labels)`, calling `read` for each row."""

    def load(row: Any, label: Any) -> Any:
        image, mask, objects = tf.numpy_function(read, [row], ("float32", "int32", "int32"))
        x = {
            "images": tf.ensure_shape(image, (*size, 3)),
            "masks": tf.ensure_shape(mask, size),
            "object_labels": tf.ensure_shape(objects, (None,)),
        }
        return x, label

    rows = tf.data.Dataset.from_tensor_slices((np.arange(len(labels)), labels))
    rows = rows.shuffle(len(labels), seed) if shuffle else rows
    scenes = rows.map(load, num_parallel_calls=tf.data.AUTOTUNE)
    scenes = _flip_half(scenes, seed) if flip else scenes
    padding = ({"images": 0.0, "masks": 0, "object_labels": -1}, 0.0)
    return scenes.padded_batch(batch_size, padding_values=padding).prefetch(2)


def stacked_scenes(read: Callable[[int], SceneArrays], count: int) -> SceneArrays:
    """Call `read` for every row, and stack the results into the three arrays of `Scenes`."""
    images, masks, labels = zip(*map(read, range(count)), strict=True)
    width = max(map(len, labels))
    padded = [np.pad(row, (0, width - len(row)), constant_values=-1) for row in labels]
    pixels = np.stack([image.round().astype("uint8") for image in images])
    return pixels, np.stack(masks), np.stack(padded)


def _flip_half(scenes: tf.data.Dataset, seed: int | None) -> tf.data.Dataset:
    """Mirror a random half of the unbatched scenes, together with their masks."""

    def mirror(scene: Any, coin: Any) -> Any:
        x, labels = scene
        axes = tf.ones([coin % 2], "int32")  # Either [1], the axis of the width, or empty.
        return {**x, **{key: tf.reverse(x[key], axes) for key in ("images", "masks")}}, labels

    coins = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
    return tf.data.Dataset.zip(scenes, coins).map(mirror)
