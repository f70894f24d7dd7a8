"""Finding fences, slats and twigs in the pixels, and painting them out."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.compnet.base_layers import OptionalLayer
from comp_keras.core.aliases import Tensor
from comp_keras.core.tensors import never_zero
from comp_keras.models.runtimes import CONVERTING, HISTOGRAM

TILE = 32  # Colours are counted in squares of this side.
_ALARM_SIDE = 128  # The middle of an image tells whether there is an occluder, at a third the cost.
_COLOUR_STEPS, _RARE = 8, 0.003
_FILL_LEVELS = 7

# Applies the convolution of that name in `kernel_shapes`, with a stride.
Convolve = Callable[[str, Tensor, int], Tensor]


class ThinFilter(OptionalLayer, saved_as="thin_filter", since_format=2):
    """Maps images (B, H, W, channels) to mended ones, and to (B, H, W) occluder probabilities.

    A thin occluder touches every cell of a feature map, so the heads find no cell to trust. Here a
    small U-Net finds its pixels, and they take the colours around them. The encoder first judges
    whether there is one at all; other images pass unchanged, and skip the rest.

    Args:
        channels: Of the images.
        side: What the U-Net's input is resized to; a multiple of 32.
    """

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.channels, self.side = channels, side
        self.scale, self.offset = self.add_table("scale"), self.add_table("offset")
        self.kernels, self.biases = {}, {}
        for name, shape in kernel_shapes(channels).items():
            self.kernels[name] = self.add_table(f"{name}_kernel", shape)
            self.biases[name] = self.add_table(f"{name}_bias", shape[-1:])
        self.built = True

    def call(self, images: Tensor) -> tuple[Tensor, Tensor]:
        alarms = self.alarms(self.standardize(images)) > 0

        mend = self._mend_together if CONVERTING.get() else self._mend_in_turn
        return tf.cond(
            tf.reduce_any(alarms), lambda: mend(images, alarms), lambda: _unchanged(images)
        )

    def alarms(self, standardized: Tensor) -> Tensor:
        """Return (B,) scores, which are positive where the image is to be mended."""
        margin = max(0, self.side - _ALARM_SIDE) // 2
        middle = slice(margin, self.side - margin)
        return run_encoder(self.convolve, standardized[:, middle, middle])[1]

    def standardize(self, images: Tensor) -> Tensor:
        """Return the U-Net's input, from -1 for black to 1 for white."""
        if tuple(images.shape[1:3]) != (self.side, self.side):
            images = tf.image.resize(images, (self.side, self.side))
        return _shaped(images * never_zero(self.scale) + self.offset)

    def convolve(self, name: str, x: Tensor, stride: int) -> Tensor:
        kernel, bias = (tf.reshape(w, w.shape) for w in (self.kernels[name], self.biases[name]))
        return tf.nn.bias_add(tf.nn.conv2d(x, kernel, stride, "SAME"), bias)

    def _mend_in_turn(self, images: Tensor, alarms: Tensor) -> tuple[Tensor, ...]:
        """Every shape is fixed here, which XLA needs."""

        def mend_row(row: Sequence[Tensor]) -> tuple[Tensor, ...]:
            image = row[0][None]
            mended, found = tf.cond(row[1], lambda: self._mend(image), lambda: _unchanged(image))
            return mended[0], found[0]

        return tf.map_fn(mend_row, (images, alarms), fn_output_signature=(tf.float32,) * 2)

    def _mend_together(self, images: Tensor, alarms: Tensor) -> tuple[Tensor, ...]:
        """There is no loop here, which LiteRT needs."""
        mended = self._mend(_shaped(tf.gather(images, tf.where(alarms)[:, 0])))
        batch, counted = tf.shape(images)[0], tf.cumsum(tf.cast(alarms, "int32"))
        places = tf.where(alarms, batch + counted - 1, tf.range(batch))
        pairs = zip(_unchanged(images), mended, strict=True)
        return tuple(tf.gather(tf.concat(pair, axis=0), places) for pair in pairs)

    def _mend(self, images: Tensor) -> tuple[Tensor, Tensor]:
        maps, _ = run_encoder(self.convolve, self.standardize(images))
        logits = tf.image.resize(run_decoder(self.convolve, maps), ops.shape(images)[1:3])
        # A pixel of the occluder that stays would smear, so fill the doubtful ones too.
        return fill(images, ops.sigmoid(5 * logits + 5)), ops.sigmoid(logits)[..., 0]


def _shaped(batch: Tensor) -> Tensor:
    """State a shape anew, as for the weights: within a branch, the converter to ONNX loses it."""
    return tf.reshape(batch, (-1, *ops.shape(batch)[1:]))


def _unchanged(images: Tensor) -> tuple[Tensor, Tensor]:
    return images, tf.zeros_like(images[..., 0])


def kernel_shapes(channels: int) -> dict[str, tuple[int, int, int, int]]:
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
    """Map (B, H, W, channels) to (B, H, W, 1), on a log scale that tells flat from nearly flat."""
    around = tf.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "SYMMETRIC")
    across = around[:, 1:-1, 2:] - around[:, 1:-1, :-2]
    down = around[:, 2:, 1:-1] - around[:, :-2, 1:-1]
    mean = ops.full((x.shape[-1], 1), 1 / x.shape[-1], "float32")
    return ops.log(ops.matmul(ops.abs(across) + ops.abs(down), mean) + 1 / 64) + 2


def colour_spread(x: Tensor) -> Tensor:
    """Say of each pixel's colour how common it is in a typical tile, and in all: (B, H, W, 2).

    An object's colours each have their place, while those of a thin occluder turn up everywhere.
    """
    batch, (height, width, channels) = tf.shape(x)[0], x.shape[1:]
    steps = ops.clip(ops.floor((x[..., :3] + 1) * _COLOUR_STEPS / 2), 0, _COLOUR_STEPS - 1)
    places = np.float32(_COLOUR_STEPS) ** np.arange(min(channels, 3), dtype="float32")
    colours, count = ops.cast(ops.matmul(steps, places[:, None])[..., 0], "int32"), _COLOUR_STEPS**3
    rows, columns = np.mgrid[:height, :width].astype("int32") // TILE
    tiles, image = height * width // TILE**2, tf.range(batch)[:, None, None]
    bins = (image * tiles + rows * (width // TILE) + columns) * count + colours
    bins = ops.reshape(bins, (-1,))
    ones = tf.ones_like(bins, "float32")
    shares = tf.math.unsorted_segment_sum(ones, bins, batch * tiles * count, name=HISTOGRAM)
    shares = ops.reshape(shares, (-1, tiles, count)) / TILE**2 + _RARE
    table = ops.stack([ops.mean(ops.log(shares), 1), ops.log(ops.mean(shares, 1))], axis=-1)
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
    """Give (B, H, W, 1) holes the mean colour of the smallest surroundings that have any."""
    levels = [ops.concatenate([images, ops.ones_like(holes)], axis=-1) * (1 - holes)]
    for _ in range(_FILL_LEVELS):  # Each has the known colours times their share, and that share.
        halved = 2 * tf.nn.avg_pool2d(levels[-1], 2, 2, "SAME")
        levels.append(halved / ops.maximum(halved[..., -1:], 1))
    filled = levels[-1][..., :-1] / ops.maximum(levels[-1][..., -1:], 1e-6)
    for level in levels[-2::-1]:
        coarse = tf.image.resize(filled, ops.shape(level)[1:3])
        filled = level[..., :-1] + (1 - level[..., -1:]) * coarse
    return filled
