"""Cutting backgrounds out of photos, where no box is."""

import numpy as np
from PIL import Image

from comp_keras.core.aliases import Array
from comp_keras.data.photos import Photo, Photos

MOST_PATCHES = 300
_MOST_PER_PHOTO, _TRIES = 4, 40
_SIDES = (0.15, 0.6)  # Of a patch, as shares of the photo's short side.
_LARGEST_SIDE = 224


def background_patches(photos: Photos, rng: np.random.Generator) -> list[Array]:
    """Return at most 300 RGB squares that touch no box, crowd or `DontCare` region."""
    per_photo = int(np.clip(MOST_PATCHES // max(len(photos), 1), 1, _MOST_PER_PHOTO))
    patches: list[Array] = []
    for row in rng.permutation(len(photos)):
        photo = photos[int(row)]
        if len(windows := _free_windows(photo, rng)[:per_photo]):
            image = Image.fromarray(photo.read())
            for window in windows.tolist():
                side = min(window[2] - window[0], _LARGEST_SIDE)
                patches.append(np.asarray(image.resize((side, side), box=window)))
        if len(patches) >= MOST_PATCHES:
            break
    return patches[:MOST_PATCHES]


def _free_windows(photo: Photo, rng: np.random.Generator) -> Array:
    """Try squares at random, and return the (K, 4) free ones, largest first."""
    sides = np.ceil(min(photo.size) * np.sort(rng.uniform(*_SIDES, _TRIES))[::-1, None])
    corners = np.floor(rng.random((_TRIES, 2)) * (photo.size[::-1] - sides))
    windows = np.hstack([corners, corners + sides]).astype(int)
    taken = np.concatenate([photo.boxes, photo.ignored])
    apart = (windows[:, None, 2:] <= taken[:, :2]) | (windows[:, None, :2] >= taken[:, 2:])
    return windows[np.all(np.any(apart, axis=2), axis=1)]
