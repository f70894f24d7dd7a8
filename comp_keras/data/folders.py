"""Images with one class each: from class folders, from arrays, or cropped out of photos."""

import copy
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from comp_keras.core.aliases import Array, PathLike, Size
from comp_keras.core.checks import as_size, check_choice
from comp_keras.core.class_names import (
    canonical_name,
    join_classes,
    listed_names,
    match_classes,
    one_spelling,
    renumbering,
)
from comp_keras.data.datasets import described
from comp_keras.data.formats.splits import SplitResolver, split_in_folders, split_kind
from comp_keras.data.images import (
    IMAGE_SUFFIXES,
    check_one_white,
    list_files,
    read_image,
    subfolders,
    to_eight_bits,
    white_of,
)
from comp_keras.data.mask_pictures import MaskPictures
from comp_keras.data.masks import box_window, decode_window
from comp_keras.data.photos import Photo, Photos, Tally, describe_split
from comp_keras.data.resizing import ANTIALIASED, NEAREST, RESIZINGS, crop, resize


class LabelledImages:
    """The base class of images with one class each. They are decoded only when they are read."""

    class_names: list[str]
    labels: Array
    has_masks = False

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, row: int) -> Array:
        """Return one image as RGB uint8, at its own size."""
        raise NotImplementedError

    def read_mask(self, row: int) -> Array | None:
        """Return the boolean mask of the object in one image, or None if it is unknown."""
        return None

    def files(self) -> list[Path]:
        """List the file that each image comes from, if they come from files."""
        return []

    def dataset(
        self,
        image_size: int | Size,
        batch_size: int = 32,
        *,
        shuffle: bool = False,
        keep_aspect_ratio: bool = False,
        seed: int | None = None,
        resizing: str = ANTIALIASED,
        masks: bool | None = None,
    ) -> tf.data.Dataset:
        """Stream `(images, labels)` batches of RGB pixels from 0 to 255.

        Args:
            image_size: A side, or (height, width).
            batch_size: The number of images in a batch.
            shuffle: Whether each pass has a new random order.
            keep_aspect_ratio: Whether `image_size` sets only the short side. The images then differ
                in shape, so each batch holds one image.
            seed: Seeds the order.
            resizing: `"antialiased"`, `"bilinear"` or `"nearest"`.
            masks: Whether to give `{"images": ..., "masks": ...}` for the images, as teaching
                needs. By default, only an `ImageFolder` with `masks` does.

        Returns:
            A dataset that carries the class names.
        """
        size, resizing = as_size(image_size), check_choice("resizing", resizing, RESIZINGS)
        masks = self.has_masks and isinstance(self, ImageFolder) if masks is None else masks
        if masks and not self.has_masks:
            raise ValueError("These images have no masks. Pass `masks` when you read them.")

        def load(row: Any, label: Any) -> Any:
            pixels = tf.ensure_shape(tf.numpy_function(self.read, [row], "uint8"), (None, None, 3))
            image = resize(pixels, size, resizing, keep_aspect_ratio=keep_aspect_ratio)
            if not masks:
                return image, label
            mask = tf.ensure_shape(tf.numpy_function(self.read_mask, [row], "bool"), (None, None))
            mask = resize(
                tf.cast(mask[..., None], "uint8"),
                size,
                NEAREST,
                keep_aspect_ratio=keep_aspect_ratio,
            )
            return {"images": image, "masks": tf.cast(mask[..., 0], "int32")}, label

        rows = tf.data.Dataset.from_tensor_slices((np.arange(len(self)), self.labels))
        rows = rows.shuffle(len(self), seed) if shuffle else rows
        images = rows.map(load, num_parallel_calls=tf.data.AUTOTUNE)
        batches = images.batch(1 if keep_aspect_ratio else batch_size).prefetch(2)
        return described(batches, self.class_names, resizing, self.files())


class ImageSubset(LabelledImages):
    """Some rows of other labelled images."""

    def __init__(self, source: LabelledImages, rows: Array) -> None:
        self._source, self._rows, self.labels = source, rows, source.labels[rows]
        self.class_names, self.has_masks = source.class_names, source.has_masks

    def read(self, row: int) -> Array:
        return self._source.read(self._rows[row])

    def read_mask(self, row: int) -> Array | None:
        return self._source.read_mask(self._rows[row])

    def files(self) -> list[Path]:
        files = self._source.files()
        return [files[row] for row in self._rows] if files else []


class ImageArrays(LabelledImages):
    """Images in memory, with the masks of their objects if those are known.

    Args:
        images: Of any sizes. Pixels range from 0 to 255, or as floats from 0 to 1.
        labels: The class number of each.
        class_names: The name of each class.
        masks: For each image, where its object is.

    Examples:
        >>> len(ck.data.ImageArrays(images, labels, ["a", "b", "c"]))
        6
    """

    def __init__(
        self,
        images: Sequence[Array] | Array,
        labels: Array,
        class_names: Sequence[str],
        masks: Sequence[Array] | Array | None = None,
    ) -> None:
        if len(images) != len(labels) or (masks is not None and len(masks) != len(labels)):
            raise ValueError(
                f"Each image needs one label, and one mask if there are any, but got {len(images)} "
                f"images and {len(labels)} labels."
            )
        self._white = 255
        if any(np.asarray(image).dtype != np.uint8 for image in images):
            ranges = np.array([(np.min(image), np.max(image)) for image in images], float)
            is_float = np.asarray(images[0]).dtype.kind == "f"
            try:
                self._white = white_of(ranges.min(), ranges.max(), is_float)
            except ValueError as error:
                raise ValueError(f"`images` cannot be read: {error}.") from error
        self.images, self.masks, self.has_masks = images, masks, masks is not None
        self.labels, self.class_names = np.asarray(labels, "int32"), listed_names(class_names)

    def read(self, row: int) -> Array:
        pixels = np.atleast_3d(to_eight_bits(np.asarray(self.images[row]), self._white))
        return np.repeat(pixels, 3, axis=2) if pixels.shape[2] == 1 else pixels

    def read_mask(self, row: int) -> Array | None:
        return None if self.masks is None else np.atleast_3d(self.masks[row])[..., 0] > 0


class ImageFolder(LabelledImages):
    """The images of `folder/<class>/`, at any depth.

    Args:
        folder: Its subfolders are the classes. Hidden files and system files are ignored.
        class_names: A model's classes, to which the subfolders are matched by name, in any letter
            case. Not every class needs a subfolder. Defaults to the sorted names of the subfolders.
        masks: A folder with one mask picture per image, under the same relative path or the same
            stem. Pictures with two values and soft mattes are read as they are. Beside small
            numbers, 255 is a border and is left out.
        foreground: The values that are the object, for any other masks, such as trimaps. They are
            palette indices, grey levels, or colours as 0xRRGGBB.

    `skipped` lists the files that are not images, or that lie outside the class folders.
    `read_class_folders` sets `split` and `assumed`, which mean the same as in `Photos`.

    Examples:
        >>> batches = ck.data.ImageFolder("photos/train", masks="photos/masks").dataset(64)
    """

    def __init__(
        self,
        folder: PathLike,
        class_names: Sequence[str] | None = None,
        *,
        masks: PathLike | None = None,
        foreground: int | Sequence[int] | None = None,
    ) -> None:
        self.folder = Path(folder)
        images, self.skipped = list_files(self.folder)
        if masks is None and foreground is not None:
            raise ValueError("`foreground` names values of mask pictures. Pass `masks` too.")
        folders = sorted((canonical_name(path.name), path) for path in subfolders(self.folder))
        if masks is not None and (inner := Path(masks).resolve()).is_relative_to(
            folder_at := self.folder.resolve()
        ):
            if inner.parent != folder_at:
                raise ValueError(f"The `masks` {masks} lie among the images. Move them out.")
            folders = [(name, path) for name, path in folders if path.name != inner.name]
            images = [x for x in images if x.relative_to(self.folder).parts[0] != inner.name]
        if not folders:
            raise ValueError(
                f"{folder} has no class folders. Put the images in one subfolder per class."
            )
        if splits := [path for path, name in _split_folders(self.folder).items() if name]:
            raise ValueError(
                f"{folder} holds the splits {[path.name for path in splits]} of a data set, which "
                f"are not classes. Give one of them, such as {splits[-1]}."
            )
        self.split: str | None = None
        self.assumed = Tally()
        given = [] if class_names is None else listed_names(class_names)
        spelled = one_spelling([name for name, _ in folders], given)
        self.class_names = listed_names(given or list(dict.fromkeys(spelled.values())))
        distinct = list(dict.fromkeys(spelled.values()))
        numbers = dict(zip(distinct, match_classes(distinct, self.class_names), strict=True))
        folder_labels = [numbers[spelled[name]] for name, _ in folders]
        by_folder: dict[str, list[Path]] = {path.name: [] for _, path in folders}
        for image in images:
            by_folder.get(image.relative_to(self.folder).parts[0], self.skipped).append(image)
        self.paths: list[Path] = []
        labels = []
        for (_, path), label in zip(folders, folder_labels, strict=True):
            if not by_folder[path.name]:
                raise ValueError(f"Class folder {path} is empty. Add images to it, or remove it.")
            if label < 0:
                raise ValueError(
                    f"Folder {path} is not one of the model's classes {self.class_names}. "
                    "Rename it, or move it away."
                )
            self.paths += by_folder[path.name]
            labels += [label] * len(by_folder[path.name])
        self.labels = np.array(labels, "int32")
        check_one_white(self.paths)
        self._masks = (
            None if masks is None else MaskPictures(masks, self.paths, self.folder, foreground)
        )
        self.has_masks = masks is not None

    def read(self, row: int) -> Array:
        return read_image(self.paths[row])

    def read_mask(self, row: int) -> Array | None:
        return self._masks.read(self.paths[row]) if self._masks else None

    def files(self) -> list[Path]:
        return self.paths

    def summary(self) -> str:
        """Say what was read, and what was skipped or assumed."""
        text = f"{self.folder}: {len(self)} images in {len(set(self.labels))} classes"
        if self.skipped:
            text += f"; skipped {len(self.skipped)} other files, such as {self.skipped[0]}"
        return "\n".join(
            [text, f"  class folders {describe_split(self.split)}", *self.assumed.lines("  ")]
        )


def read_class_folders(
    folder: PathLike, class_names: Sequence[str] | None = None, *, split: str | None = None
) -> ImageFolder:
    """Open class folders, which may lie in a folder for each split, as in `train/cat`.

    The split is chosen by the same rule as that of `read_boxes`.
    """
    folder = Path(folder)
    splits = SplitResolver(split or None, folder)
    if folder.is_dir() and (split_of := _split_folders(folder)):
        chosen = splits.choose_among(split_of, folder)
        if len(chosen) > 1:
            raise ValueError(f"{folder} holds both {chosen[0]} and {chosen[1]}. Give one of them.")
        folder = chosen[0]
    name = splits.finish()
    images = ImageFolder(folder, class_names)
    images.split, images.assumed = name, splits.assumed
    return images


def join_folders(first: ImageFolder, second: ImageFolder) -> ImageFolder:
    """Return the images of both, with their classes joined by name."""
    both = copy.copy(first)
    both.class_names, numbers = join_classes(first.class_names, second.class_names)
    both.paths, both.skipped = first.paths + second.paths, first.skipped + second.skipped
    both.labels = np.concatenate([first.labels, numbers[second.labels]])
    return both


def take_rows(data: ImageFolder | Photos, rows: Sequence[int] | Array) -> Any:
    """Return some of the images of a folder, or some photos."""
    if isinstance(data, Photos):
        return data.replace(data[row] for row in rows)
    folder = copy.copy(data)
    folder.paths, folder.labels = [data.paths[row] for row in rows], data.labels[list(rows)]
    return folder


def _split_folders(folder: Path) -> dict[Path, str | None]:
    """Map each subfolder to its split, or return nothing if the subfolders are classes.

    They are splits if their names say so, and one of them has all its images in subfolders.
    """
    split_of = {path: split_in_folders(Path(path.name)) for path in subfolders(folder)}
    kinds = {split_kind(name) for name in split_of.values() if name}
    if len(kinds) < 2 and not all(split_kind(path.name) for path in split_of):
        return {}
    holds_classes = any(
        subfolders(path) and not any(p.suffix.lower() in IMAGE_SUFFIXES for p in path.iterdir())
        for path, name in split_of.items()
        if name
    )
    return split_of if holds_classes else {}


class PhotoCrops(LabelledImages):
    """One crop per object that has a class and is not labelled as difficult.

    The crops are framed as in training, by `resizing.crop`, but keep the scale of their photo.

    Args:
        photos: The photos with their boxes.
        margin: The context on each side of a box, as a fraction of the box's side.
    """

    has_masks = True

    def __init__(self, photos: Photos, margin: float = 0) -> None:
        self.class_names, self.margin = photos.class_names, margin
        self.objects = [
            (photo, row)
            for photo in photos
            for row in range(len(photo.boxes))
            if photo.labels[row] >= 0 and (photo.difficult is None or not photo.difficult[row])
        ]
        self.labels = np.array([photo.labels[row] for photo, row in self.objects], "int32")
        # The objects of one photo follow each other, so the last photo is kept decoded.
        self._read_photo = functools.lru_cache(1)(Photo.read)

    def read(self, row: int) -> Array:
        photo, index = self.objects[row]
        pixels = self._crop(self._read_photo(photo), photo.boxes[index])
        return pixels.round().clip(0, 255).astype("uint8")

    def read_mask(self, row: int) -> Array:
        """Return the object's mask within its crop. An object without a mask fills its box."""
        photo, index = self.objects[row]
        box = photo.boxes[index]
        # `crop` fills what lies outside the image with the mean, but a mask must be empty there. So
        # the mask is put on a blank canvas that holds the box, its margin and the filter's reach.
        border = math.ceil(self.margin * max(box[2:] - box[:2])) + 2
        corner = np.floor(box[:2]) - border
        width, height = (np.ceil(box[2:]) + border - corner).astype(int)
        canvas, offset = np.zeros((height, width, 1), bool), np.tile(corner, 2)
        if photo.run_lengths is not None and photo.run_lengths[index] is not None:
            window = box_window(offset + np.array([0, 0, width, height]))
            mask = decode_window(photo.run_lengths[index], window)
            left, top = (-corner).clip(0).astype(int)
            canvas[top : top + mask.shape[0], left : left + mask.shape[1], 0] = mask
            if (cropped := self._crop(canvas, box - offset)[..., 0] >= 0.5).any():
                return cropped
        canvas[:] = False
        canvas[box_window(box - offset)] = True
        return self._crop(canvas, box - offset)[..., 0] >= 0.5

    def files(self) -> list[Path]:
        return [photo.path for photo, _ in self.objects]

    def _crop(self, image: Array, box: Array) -> Array:
        width, height = np.maximum(1, np.round((1 + 2 * self.margin) * (box[2:] - box[:2])))
        size = int(height), int(width)
        return np.asarray(crop(image, np.asarray(box, "float32"), size, self.margin))


def under_classes(data: LabelledImages, class_names: Sequence[str]) -> LabelledImages:
    """Return the images with their labels renumbered to a model's classes, matched by name."""
    if (numbers := renumbering(data.class_names, class_names)) is not None:
        data = copy.copy(data)
        data.labels, data.class_names = numbers[data.labels], list(class_names)
    if not len(data) or data.labels.max() >= len(class_names):
        raise ValueError(
            f"`data` must have images, of the model's {len(class_names)} classes only. "
            "Read it with the model's `class_names`."
        )
    return data
