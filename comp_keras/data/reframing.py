"""Moving boxes and masks between a photo and the picture that its labels were drawn on.

That picture may lack the EXIF rotation, or be a smaller or larger copy.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from comp_keras.core.aliases import Size
from comp_keras.data.images import Header, turn_upright
from comp_keras.data.masks import RunLengths, box_window, decode_window, encode_window, mask_box

Box = tuple[float, float, float, float]
_UNDONE_BY = {6: 8, 8: 6}  # Every other EXIF orientation undoes itself.


class Reframing(NamedTuple):
    """Applies the orientation of a `source` picture, and then scales that to a `size`."""

    source: Header
    size: Size

    @property
    def inverse(self) -> "Reframing":
        orientation = _UNDONE_BY.get(self.source.orientation, self.source.orientation)
        return Reframing(Header(self.size, orientation), self.source.stored_size)

    def box(self, box: Sequence[float]) -> Box:
        left, top, right, bottom = self._turned(box)
        down, across = (new / old for new, old in zip(self.size, self.source.size, strict=True))
        return left * across, top * down, right * across, bottom * down

    def mask(self, mask: RunLengths) -> RunLengths:
        if self.source == Header(self.size, 1):
            return mask
        box = mask_box(mask)
        pixels = turn_upright(decode_window(mask, box_window(box)), self.source.orientation)
        left, top, right, bottom = (round(edge) for edge in self.box(box.tolist()))
        width, height = max(right - left, 1), max(bottom - top, 1)
        if pixels.size and pixels.shape != (height, width):
            pixels = np.asarray(Image.fromarray(pixels).resize((width, height)))
        return encode_window(pixels, np.s_[top : top + height, left : left + width], self.size)

    def _turned(self, box: Sequence[float]) -> Box:
        """Move a box in the way that the orientation moves pixels: swap the axes, then mirror."""
        (left, top, right, bottom), orientation = box, self.source.orientation
        if orientation > 4:
            left, top, right, bottom = top, left, bottom, right
        height, width = self.source.size
        if orientation in (2, 3, 6, 7):
            left, right = width - right, width - left
        if orientation in (3, 4, 7, 8):
            top, bottom = height - bottom, height - top
        return left, top, right, bottom
