"""Test occluders that share no code and no picture with training: people, vehicles, fences."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import comp_keras as ck
from comp_keras.core.aliases import Array

_LEAST_AREA = 4000  # Pixels. Smaller objects would be blurs.
# Three fences stand before a plain ground. A weighted sum of red, green and blue finds their wire:
# it is clear at the first of the two numbers, and opaque at the second.
_FENCE_KEYS = {
    "08.png": ((0, 0, 1), 50, 120),
    "11.png": ((0, 0, 1), 150, 90),
    "12.png": ((0, -1, 1), 0, 25),
}


class RealOccluders:
    """Paints the objects of a COCO file, and fences. Each method returns an image and its mask."""

    def __init__(self, annotations: Path, fences: Path, class_names: list[str]) -> None:
        self.fences = [_cut_out_fence(fences / name, *key) for name, key in _FENCE_KEYS.items()]
        crops = ck.data.CocoCrops(
            ck.data.CocoInstances(
                annotations,
                annotations.with_suffix(""),
                classes=[*class_names, "person"],
                min_area=_LEAST_AREA,
            )
        )
        self.labels, self.person = crops.labels, len(class_names)
        self.cutouts = [
            Image.fromarray(np.dstack([crops.read(row), 255 * crops.read_mask(row)]).astype("u1"))
            for row in range(len(crops))
        ]

    def people(self, image: Array, label: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Hide 40% to 70% behind one person, who reaches past the left or the right edge."""
        height, width = image.shape[:2]
        while True:
            person = self._scaled(self.labels == self.person, rng.uniform(1, 2.5) * height, rng)
            outside = round(rng.uniform(0, 0.6) * person.width)
            left = -outside if rng.integers(2) else width - person.width + outside
            top = round(rng.uniform(0, 0.6) * (height - person.height))
            painted, mask = _overlaid(image, person, (left, top))
            if 0.4 <= mask.mean() <= 0.7:
                return painted, mask

    def other_vehicles(
        self, image: Array, label: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Hide 20% to 50% behind an object of another class, centred anywhere in the image."""
        height, width = image.shape[:2]
        others = (self.labels != label) & (self.labels != self.person)
        while True:
            other = self._scaled(others, rng.uniform(0.6, 1.3) * height, rng)
            corner = rng.uniform(0, (width, height)) - np.divide(other.size, 2)
            painted, mask = _overlaid(image, other, tuple(corner.astype(int)))
            if 0.2 <= mask.mean() <= 0.5:
                return painted, mask

    def slats(self, image: Array, label: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Hide 20% to 50% behind slats or a mesh of one colour, 2 to 16 px wide at 224 px."""
        side, share, directions = max(image.shape[:2]), rng.uniform(0.2, 0.5), rng.integers(1, 3)
        width = rng.uniform(2, 16) * side / 224
        period = width / (1 - (1 - share) ** (1 / directions))
        canvas = Image.new("L", (8 * side, 8 * side))  # Twice the size, at four times the detail.
        draw = ImageDraw.Draw(canvas)
        for start in np.arange(rng.uniform(-period, 0), 2 * side, period):
            low, high = 4 * start, 4 * (start + width) - 1
            draw.rectangle((low, 0, high, 8 * side), 255)
            if directions == 2:
                draw.rectangle((0, low, 8 * side, high), 255)
        fence = Image.new("RGB", (2 * side, 2 * side), tuple(rng.integers(256, size=3).tolist()))
        fence.putalpha(canvas.rotate(rng.uniform(0, 180)).reduce(4))
        return _overlaid(image, fence, (-side // 2, -side // 2))

    def wire(self, image: Array, label: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Stretch one of the real fences over the whole image, mirrored half of the time."""
        fence = self.fences[rng.integers(len(self.fences))].resize(image.shape[1::-1])
        return _overlaid(image, ImageOps.mirror(fence) if rng.integers(2) else fence, (0, 0))

    def _scaled(self, allowed: Array, long_side: float, rng: np.random.Generator) -> Image.Image:
        cutout = self.cutouts[rng.choice(np.flatnonzero(allowed))]
        size = np.multiply(cutout.size, long_side / max(cutout.size))
        return cutout.resize(tuple(np.ceil(size).astype(int)), Image.Resampling.BILINEAR)


def _cut_out_fence(path: Path, weights: tuple[int, ...], clear: int, opaque: int) -> Image.Image:
    photo = ck.data.read_image(path)[3:-3, 3:-3]  # Some photos have a white frame.
    opacity = np.clip((photo @ np.float32(weights) - clear) / (opaque - clear), 0, 1)
    return Image.fromarray(np.dstack([photo, 255 * opacity]).astype("uint8"))


def _overlaid(image: Array, piece: Image.Image, corner: tuple[int, ...]) -> tuple[Array, Array]:
    layer = Image.new("RGBA", image.shape[1::-1])
    layer.paste(piece, corner)
    pixels = np.asarray(layer, "float32")
    opacity = pixels[..., 3:] / 255
    return image + opacity * (pixels[..., :3] - image), opacity[..., 0] > 0.5
