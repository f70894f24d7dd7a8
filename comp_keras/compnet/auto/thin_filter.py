"""The thin filter, which removes fences by inpainting them before the backbone.

A thin occluder, such as a fence, slats or twigs, touches every cell of a feature map, so the heads
find no cell to trust. Here a small U-Net finds the occluder's pixels, and they are filled with the
colours around them. The U-Net's encoder first decides whether there is a thin occluder at all.
Other images skip the rest, and pass unchanged. `thin_fitting.py` gives the filter its weights.
"""

from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.compnet.base_layers import Addition, value_now
from comp_keras.core.aliases import Size, Tensor
from comp_keras.core.tensors import never_zero
from comp_keras.models.runtimes import CONVERTING, HISTOGRAM

# The network. Saved models depend on all of these.
SMALLEST_SIDE = 96  # A smaller image gets no filter, since a slat would be a pixel or two wide.
_LARGEST_SIDE = 224  # A larger image is shrunk to this for the U-Net.
TILE = 32  # Colours are counted in squares of this side.
_COLOUR_STEPS = 8  # Each channel is rounded to this many values for that count.
_RARE = 0.003  # Added to each colour's frequency, to keep its logarithm finite.
_FILL_LEVELS = 7  # Inpainting halves the image this often, so it can fill holes of 128 px.

# Applies the convolution that has the given name in `kernel_shapes`, with the given stride.
Convolve = Callable[[str, Tensor, int], Tensor]


class ThinFilter(Addition):
    """Maps images (B, H, W, channels) to inpainted ones, and to (B, H, W) occluder probabilities.

    Args:
        channels: The images' number of channels.
        side: What the U-Net's input is resized to. It must be a multiple of 32.
    """

    def __init__(self, channels: int, side: int) -> None:
        super().__init__(name="thin_filter")
        self.channels, self.side = channels, side
        self.scale, self.offset = self.add_table("scale"), self.add_table("offset")
        self.kernels, self.biases = {}, {}
        for name, shape in kernel_shapes(channels).items():
            self.kernels[name] = self.add_table(f"{name}_kernel", shape)
            self.biases[name] = self.add_table(f"{name}_bias", shape[-1:])
        self.alarm_margin = self.add_table("alarm_margin")  # Pixels per side that raise no alarm.
        self.built = True

    @property
    def switch(self) -> int:
        return int(value_now(self.alarm_margin))

    @property
    def convolutions(self) -> list[keras.Variable]:
        return [*self.kernels.values(), *self.biases.values()]

    def call(self, images: Tensor) -> tuple[Tensor, Tensor]:
        alarms = self.alarms(self.standardize(images)) > 0
        inpaint = self._inpaint_together if CONVERTING.get() else self._inpaint_in_turn
        return tf.cond(
            tf.reduce_any(alarms), lambda: inpaint(images, alarms), lambda: _unchanged(images)
        )

    def alarms(self, standardized: Tensor) -> Tensor:
        """Return (B,) scores, which are positive where the image has a thin occluder."""
        middle = slice(self.switch, self.side - self.switch)
        return run_encoder(self.convolve, standardized[:, middle, middle])[1]

    def standardize(self, images: Tensor) -> Tensor:
        """Return the U-Net's input, from -1 for black to 1 for white."""
        if tuple(images.shape[1:3]) != (self.side, self.side):
            images = tf.image.resize(images, (self.side, self.side))
        return _shaped(images * never_zero(self.scale) + self.offset)

    def convolve(self, name: str, x: Tensor, stride: int) -> Tensor:
        # The reshape changes nothing, but tells the ONNX converter the shapes inside a branch.
        kernel, bias = (tf.reshape(w, w.shape) for w in (self.kernels[name], self.biases[name]))
        return tf.nn.bias_add(tf.nn.conv2d(x, kernel, stride, "SAME"), bias)

    def _inpaint_in_turn(self, images: Tensor, alarms: Tensor) -> tuple[Tensor, ...]:
        """Inpaint one image at a time. All shapes are then fixed, which XLA needs."""

        def inpaint_row(row: Sequence[Tensor]) -> tuple[Tensor, ...]:
            image = row[0][None]
            filled, found = tf.cond(row[1], lambda: self._inpaint(image), lambda: _unchanged(image))
            return filled[0], found[0]

        return tf.map_fn(inpaint_row, (images, alarms), fn_output_signature=(tf.float32,) * 2)

    def _inpaint_together(self, images: Tensor, alarms: Tensor) -> tuple[Tensor, ...]:
        """Inpaint the chosen images as one batch. That needs no loop, which LiteRT lacks."""
        filled = self._inpaint(_shaped(tf.gather(images, tf.where(alarms)[:, 0])))
        batch, counted = tf.shape(images)[0], tf.cumsum(tf.cast(alarms, "int32"))
        rows = tf.where(alarms, batch + counted - 1, tf.range(batch))
        pairs = zip(_unchanged(images), filled, strict=True)
        return tuple(tf.gather(tf.concat(pair, axis=0), rows) for pair in pairs)

    def _inpaint(self, images: Tensor) -> tuple[Tensor, Tensor]:
        maps, _ = run_encoder(self.convolve, self.standardize(images))
        logits = tf.image.resize(run_decoder(self.convolve, maps), ops.shape(images)[1:3])
        # A missed pixel of the occluder would smear, so the doubtful ones are filled too.
        return fill(images, ops.sigmoid(5 * logits + 5)), ops.sigmoid(logits)[..., 0]


def make_thin_filter(size: Size, channels: int) -> ThinFilter | None:
    """Return an untrained filter for images of that size, or None if they are too small."""
    if min(size) < SMALLEST_SIDE:
        return None
    return ThinFilter(channels, min(_LARGEST_SIDE, max(size) // TILE * TILE))


def with_thin_occluders(occlusion: Tensor, inpainted: Tensor) -> Tensor:
    """Turn the log odds of a solid occluder into those of a solid or a thin one.

    Both arguments are (B, h, w). `inpainted` is the fraction of each cell that was inpainted.
    """
    fraction = ops.clip(inpainted, 1e-12, 0.999)
    thin = ops.log(fraction)  # What follows is `logaddexp`, in operations that every runtime has.
    both = ops.maximum(occlusion, thin) + ops.log(
        (1 + ops.exp(-abs(occlusion - thin))) / (1 - fraction)
    )
    return ops.where(inpainted > 0, both, occlusion)


def _shaped(batch: Tensor) -> Tensor:
    """Reshape a batch to its own shape, which the ONNX converter loses inside a branch."""
    return tf.reshape(batch, (-1, *ops.shape(batch)[1:]))


def _unchanged(images: Tensor) -> tuple[Tensor, Tensor]:
    return images, tf.zeros_like(images[..., 0])


def kernel_shapes(channels: int) -> dict[str, tuple[int, int, int, int]]:
    """List the U-Net's convolutions. The number in a name is the stride of its output."""
    return {
        "down2": (4, 4, channels + 3, 16),
        "down4": (3, 3, 16, 32),
        "down8": (3, 3, 32, 48),
        "down16": (3, 3, 48, 64),
        "wide": (3, 3, 64, 64),
        "alarm": (1, 1, 64, 1),
        "lift8": (1, 1, 64, 48),
        "up8": (3, 3, 48, 48),
        "lift4": (1, 1, 48, 32),
        "up4": (3, 3, 32, 32),
        "lift2": (1, 1, 32, 16),
        "up2": (3, 3, 16, 16),
        "pixels": (3, 3, 16, 4),
    }


def edge_strength(x: Tensor) -> Tensor:
    """Return the (B, H, W, 1) log of the gradient's size, which tells flat from nearly flat."""
    around = tf.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "SYMMETRIC")
    across = around[:, 1:-1, 2:] - around[:, 1:-1, :-2]
    down = around[:, 2:, 1:-1] - around[:, :-2, 1:-1]
    mean = ops.full((x.shape[-1], 1), 1 / x.shape[-1], "float32")
    return ops.log(ops.matmul(ops.abs(across) + ops.abs(down), mean) + 1 / 64) + 2


def colour_spread(x: Tensor) -> Tensor:
    """Return (B, H, W, 2): how common each pixel's colour is in a typical tile, and in the image.

    An object's colours are each confined to some tiles, but a thin occluder's appear in all.
    """
    batch, (height, width, channels) = tf.shape(x)[0], x.shape[1:]
    steps = ops.clip(ops.floor((x[..., :3] + 1) * _COLOUR_STEPS / 2), 0, _COLOUR_STEPS - 1)
    digits = np.float32(_COLOUR_STEPS) ** np.arange(min(channels, 3), dtype="float32")
    colours, count = ops.cast(ops.matmul(steps, digits[:, None])[..., 0], "int32"), _COLOUR_STEPS**3
    rows, columns = np.mgrid[:height, :width].astype("int32") // TILE
    tiles, image = height * width // TILE**2, tf.range(batch)[:, None, None]
    bins = (image * tiles + rows * (width // TILE) + columns) * count + colours
    bins = ops.reshape(bins, (-1,))
    ones = tf.ones_like(bins, "float32")
    counts = tf.math.unsorted_segment_sum(ones, bins, batch * tiles * count, name=HISTOGRAM)
    counts = ops.reshape(counts, (-1, tiles, count)) / TILE**2 + _RARE
    table = ops.stack([ops.mean(ops.log(counts), 1), ops.log(ops.mean(counts, 1))], axis=-1)
    return tf.gather(ops.reshape(table + 3.6, (-1, 2)), image * count + colours)


def run_encoder(convolve: Convolve, x: Tensor) -> tuple[list[Tensor], Tensor]:
    """Return the maps at strides 2 to 16, and (B,) logits of there being a thin occluder."""
    x, maps = ops.concatenate([x, edge_strength(x), colour_spread(x)], axis=-1), []
    for stride in (2, 4, 8, 16):
        x = ops.relu(convolve(f"down{stride}", x, 2))
        maps.append(x)
    maps[-1] = ops.relu(convolve("wide", x, 1))
    return maps, ops.mean(convolve("alarm", maps[-1], 1), axis=(1, 2, 3))


def run_decoder(convolve: Convolve, maps: Sequence[Tensor]) -> Tensor:
    """Return (B, H, W, 1) logits of each pixel showing a thin occluder."""
    x = maps[-1]
    for stride, skipped in zip((8, 4, 2), maps[-2::-1], strict=True):
        lifted = convolve(f"lift{stride}", x, 1)
        doubled = tf.nn.depth_to_space(tf.concat([lifted] * 4, axis=-1), 2)
        x = ops.relu(convolve(f"up{stride}", doubled + skipped, 1))
    return tf.nn.depth_to_space(convolve("pixels", x, 1), 2)


def fill(images: Tensor, holes: Tensor) -> Tensor:
    """Fill (B, H, W, 1) holes with the mean colour of the nearest pixels that are no holes."""
    levels = [ops.concatenate([images, ops.ones_like(holes)], axis=-1) * (1 - holes)]
    # Each level holds the known colours times the known fraction, and then that fraction.
    for _ in range(_FILL_LEVELS):
        halved = 2 * tf.nn.avg_pool2d(levels[-1], 2, 2, "SAME")
        levels.append(halved / ops.maximum(halved[..., -1:], 1))
    filled = levels[-1][..., :-1] / ops.maximum(levels[-1][..., -1:], 1e-6)
    for level in levels[-2::-1]:
        coarse = tf.image.resize(filled, ops.shape(level)[1:3])
        filled = level[..., :-1] + (1 - level[..., -1:]) * coarse
    return filled
