"""The scale of pixel values: telling whether some images have the one that a model takes.

All limits here were set by hand. They lie far apart from what a dark photo or an augmentation
gives, and so catch only a missing or repeated scaling.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from comp_keras.core.aliases import Array

WHITE = 255
_LOWEST, _HIGHEST = -64, 400  # How far an augmentation may overshoot black and white.
_UNIT_HIGH = 1.5  # Pixels from 0 to 1 stay below this, even if they overshoot.
_STANDARDISED_HIGH = 10  # Pixels that were divided by their deviation stay below this.
_OUTLIERS = 0.005  # This fraction of the values may lie outside the limits, at either end.
_FEW_IMAGES = 8  # Fewer than these may all be so dark that they hold only 0 and 1.
_OTHER_SCALE = 30  # Two ranges that differ by this factor have different scales.
_VALUES_PER_BATCH = 4096  # The size of the sample from which outliers are told.


class PixelRange(NamedTuple):
    """The lowest and the highest value of some images."""

    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_centred(self) -> bool:
        return self.low < -0.3 * self.magnitude

    @property
    def is_like_pixels(self) -> bool:
        """Whether this is the range of usual photos from 0 to 255."""
        return self.low >= _LOWEST and WHITE / 4 < self.high <= _HIGHEST

    @property
    def is_preprocessed(self) -> bool:
        """Whether this is what a usual preprocessing makes of the range from 0 to 255."""
        is_shifted = self.low < _LOWEST and self.high < WHITE
        return is_shifted or 0.4 < self.magnitude < _STANDARDISED_HIGH

    def resembles(self, other: "PixelRange") -> bool:
        """Tell whether two ranges have about the same size, and are both centred or both not."""
        ratio = self.magnitude / max(other.magnitude, 1e-30)
        return 1 / _OTHER_SCALE < ratio < _OTHER_SCALE and self.is_centred == other.is_centred

    def __str__(self) -> str:
        return f"from {self.low:.3g} to {self.high:.5g}"


RAW_PIXELS = PixelRange(0, WHITE)


class PixelSample:
    """Collects what is needed to judge the scale of many images, one batch at a time.

    Args:
        what: What error messages call the images.
    """

    def __init__(self, what: str = "images") -> None:
        self.what, self.count = what, 0
        self._low, self._high = math.inf, -math.inf
        self._values: list[Array] = []

    @property
    def range(self) -> PixelRange:
        return PixelRange(self._low, self._high)

    def add(self, images: Array) -> None:
        if images.size:
            low, high = finite_range(images, self.what)
            self._low, self._high = min(self._low, low), max(self._high, high)
            self.count += len(images)
            places = np.random.default_rng(0).integers(images.size, size=_VALUES_PER_BATCH)
            self._values.append(images.flat[places].astype("float32"))

    def fault(self, expected: PixelRange | None) -> str | None:
        """Say how the images miss the `expected` scale, or return None if they have it."""
        if expected is None or not self.count or not self.range.magnitude:
            return None
        values = np.concatenate(self._values)
        may_be_dark = self.count < _FEW_IMAGES and self._low >= 0 and not np.any(values % 1)
        found = f"The {self.what} range {self.range}"
        low, high = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS])
        if not expected.is_like_pixels:
            ratio = self.range.magnitude / expected.magnitude
            if (
                ratio > _OTHER_SCALE
                or (ratio < 1 / _OTHER_SCALE and not may_be_dark)
                or (expected.is_centred and self._low >= 0 and self.count >= _FEW_IMAGES)
                or (expected.low >= 0 and low < -expected.high / 2)
            ):
                return f"{found}, but the model was trained on images {expected}. Scale them alike."
            return None
        is_small = self.range.magnitude < _STANDARDISED_HIGH
        if low < _LOWEST or (is_small and low < -0.25 * max(high, 1)):
            remedy = "They seem preprocessed already, which would happen twice. Leave that step out"
        elif high > _HIGHEST:
            remedy = "Scale them to 8 bits"
        elif self._high <= _UNIT_HIGH and not may_be_dark:
            remedy = "Do not divide them by 255"
        else:
            return None
        return f"{found}, but the model takes pixels from 0 to 255. {remedy}."


def check_scale(images: Iterable[Array], expected: PixelRange | None, what: str) -> None:
    """Refuse images or batches, of any sizes, that hold NaN or miss the `expected` scale."""
    sample = PixelSample(what)
    for image in images:
        sample.add(image if image.ndim == 4 else image[None])
    if fault := sample.fault(expected):
        raise ValueError(fault)


def finite_range(images: Array, what: str = "images") -> PixelRange:
    """Return the range of some images, and refuse them if they hold NaN or infinity."""
    found = PixelRange(float(images.min()), float(images.max()))
    if not all(map(math.isfinite, found)):
        raise ValueError(f"The {what} hold NaN or infinity. Check how they are scaled.")
    return found
