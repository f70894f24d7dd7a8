"""The objects of photos as labelled images, for whatever takes one object per image."""

import functools

import numpy as np

from comp_keras.core.aliases import Array
from comp_keras.core.photos import Photo, Photos
from comp_keras.data.folders import LabelledImages


class PhotoCrops(LabelledImages):
    """One crop per object that is not marked difficult, with a margin as far as the photo goes."""

    def __init__(self, photos: Photos, margin: float = 0) -> None:
        self.class_names, self.margin = photos.class_names, margin
        self.objects = [
            (photo, row)
            for photo in photos
            for row in range(len(photo.boxes))
            if photo.difficult is None or not photo.difficult[row]
        ]
        self.labels = np.array([photo.labels[row] for photo, row in self.objects], "int32")
        self._pixels = functools.lru_cache(1)(Photo.read)

    def read(self, row: int) -> Array:
        return self._pixels(self.objects[row][0])[self._window(row, self.margin)].copy()

    def read_mask(self, row: int) -> Array:
        """Return the object's mask, or else its box."""
        photo, index = self.objects[row]
        mask, box = photo.mask(index), self._window(row, 0)
        if mask is None or not mask[box].any():
            mask = np.zeros(photo.size, bool)
            mask[box] = True
        return mask[self._window(row, self.margin)]

    def _window(self, row: int, margin: float) -> tuple[slice, slice]:
        photo, index = self.objects[row]
        start, end = photo.boxes[index].reshape(2, 2)
        return photo.window(np.append(start - margin * (end - start), end + margin * (end - start)))
