"""A folder of mask pictures: which picture belongs to an image, and which of its values are object.

One value can mean different things. 255 is the object in a black and white mask, but the border in
one of PASCAL VOC's. So the meaning is decided once, from a sample of the whole folder.
"""

import numbers
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from comp_keras.core.aliases import Array, PathLike
from comp_keras.core.class_names import canonical_name
from comp_keras.core.sequences import at_most
from comp_keras.data.images import list_files, read_header, read_values, turn_upright

_BORDER = 255
# The next four were set by hand.
_SAMPLE = 200  # The number of masks that decide what the values mean.
_LARGEST_INDEX = 100  # A value up to this is taken for the number of a class or an object.
_SOFT_VALUES = 8  # A mask with at least this many values, up to nearly white, is a soft matte.
_NEARLY_WHITE = 200


class MaskPictures:
    """Reads the mask of each image of a folder.

    Args:
        folder: Holds one picture per image, under the same relative path or the same stem.
        images: The image files.
        root: The folder to which their paths are relative.
        foreground: The values that are the object, or None to tell them from the pictures.
    """

    def __init__(
        self, folder: PathLike, images: Sequence[Path], root: Path, foreground: Any
    ) -> None:
        self.paths = _pair_up(Path(folder), images, root)
        self._foreground = None if foreground is None else _checked_foreground(foreground)
        sample = at_most(_SAMPLE, list(self.paths.values()))
        found = [np.unique(self._values(path)) for path in sample]
        brightest = max(values[-1] for values in found)
        self._is_soft = any(map(_is_soft_matte, found))
        self._threshold = brightest / 2
        self._has_border = not self._is_soft and any(map(_has_border, found))
        for path, values in zip(sample, found, strict=True):
            self._object_values(values, path)
        if self._foreground is not None and not np.isin(np.hstack(found), self._foreground).any():
            raise ValueError(
                f"No mask in {folder} holds a value of `foreground`, {self._foreground}. They hold "
                f"{_listed(np.unique(np.hstack(found)))}."
            )

    def read(self, image: Path) -> Array:
        """Return the boolean mask of an image, at that image's upright size."""
        path, header = self.paths[image], read_header(image)
        values = self._values(path)
        mask = np.isin(values, self._object_values(np.unique(values), path))
        if not _has_proportions(mask, header.size) and _has_proportions(mask, header.stored_size):
            mask = turn_upright(mask, header.orientation)  # It was drawn on the image as stored.
        if not _has_proportions(mask, header.size):
            raise ValueError(
                f"The mask {path} is {mask.shape[1]} x {mask.shape[0]}, but its image {image} is "
                f"{header.size[1]} x {header.size[0]}. Save the mask in the image's proportions."
            )
        picture = Image.fromarray(mask.astype("uint8"))
        return np.asarray(picture.resize(header.size[::-1], Image.Resampling.NEAREST)) > 0

    def _values(self, path: Path) -> Array:
        return read_values(path, as_indices=self._foreground is not None)

    def _object_values(self, values: Array, path: Path) -> Sequence[int] | Array:
        """Choose the object's among the sorted values of one mask."""
        if self._foreground is not None:
            return self._foreground
        if self._is_soft:
            return values[values > self._threshold]
        if self._has_border and (values[values != _BORDER] <= _LARGEST_INDEX).all():
            return values[(values > 0) & (values != _BORDER)]
        if np.count_nonzero(values) <= 1:
            return values[values > 0]
        raise ValueError(
            f"The mask {path} holds the values {_listed(values)}, and it is not clear which are "
            "the object. Name those as `foreground`, such as `foreground=[1, 3]` for the trimaps "
            "of Oxford Pets."
        )


def _is_soft_matte(values: Array) -> bool:
    is_between = (values > _LARGEST_INDEX) & (values < values[-1])
    is_grey = _NEARLY_WHITE <= values[-1] <= np.iinfo("uint16").max
    return bool(len(values) >= _SOFT_VALUES and is_grey and is_between.any())


def _has_border(values: Array) -> bool:
    return bool(values[-1] == _BORDER and len(values) > 1 and 0 < values[-2] <= _LARGEST_INDEX)


def _has_proportions(mask: Array, size: Sequence[int]) -> bool:
    """Tell whether a mask is a scaled version of an image, up to rounding."""
    height, width = mask.shape
    return abs(height * size[1] - width * size[0]) <= max(height + width, sum(size)) / 2


def _listed(values: Array) -> str:
    words = [f"{value:#08x}" if value > 0xFFFF else str(value) for value in values[:12].tolist()]
    return ", ".join(words) + " and more" * (len(values) > len(words))


def _checked_foreground(foreground: Any) -> list[int]:
    values: list[Any] = (
        [foreground] if isinstance(foreground, numbers.Number | str) else list(foreground)
    )
    if not values or not all(isinstance(value, numbers.Integral) for value in values):
        raise ValueError(
            f"`foreground` must list the object's whole numbers, but got {foreground!r}."
        )
    return list(map(int, values))


def _pair_up(folder: Path, images: Sequence[Path], root: Path) -> dict[Path, Path]:
    """Find each image's mask. A stem alone counts only if no other image or mask has it."""

    def keys(path: Path, start: Path) -> list[str]:
        relative = path.relative_to(start)
        names = (f"/{relative}", f"/{relative.with_suffix('')}/", path.stem)
        return list(map(canonical_name, names))

    masks: dict[str, list[Path]] = defaultdict(list)
    for mask in list_files(folder)[0]:
        for key in keys(mask, folder):
            masks[key].append(mask)
    sharing = Counter(key for image in images for key in keys(image, root))
    pairs = {}
    for image in images:
        if not (key := next((key for key in keys(image, root) if key in masks), "")):
            raise ValueError(
                f"{folder} has no mask for {image}. Give every image a picture with the same "
                "relative path, or the same name before its suffix."
            )
        if len(masks[key]) > 1 or sharing[key] > 1:
            raise ValueError(
                f"It is not clear whether {masks[key][0]} is the mask of {image}, since other "
                f"files have that name too. Give each one the same path in {folder} as in {root}."
            )
        pairs[image] = masks[key][0]
    return pairs
