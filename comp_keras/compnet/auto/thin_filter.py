"""The thin filter, which removes fences by inpainting them before the backbone, and its training.

A thin occluder, such as a fence, slats or twigs, touches every cell of a feature map, so the heads
find no cell to trust. Here a small U-Net finds the occluder's pixels, and they are filled with the
colours around them. The U-Net's encoder first decides whether there is a thin occluder at all.
Other images skip the rest, and pass unchanged.
"""

from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.compnet.auto.painting import split_occluders, thin_colours, thin_opacity
from comp_keras.compnet.base_layers import OptionalLayer
from comp_keras.compnet.examples import ImageFormat, TrainingSubset
from comp_keras.core.aliases import Array, Size, Tensor
from comp_keras.core.distribution import without_all_reduce
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import at_most, read_ahead
from comp_keras.core.tensors import never_zero, traced
from comp_keras.data.occluders import Occluders
from comp_keras.data.resizing import resize_array
from comp_keras.models.runtimes import CONVERTING, HISTOGRAM

# The network. Saved models depend on all of these.
SMALLEST_SIDE = 96  # A smaller image gets no filter, since a slat would be a pixel or two wide.
_LARGEST_SIDE = 224  # A larger image is shrunk to this for the U-Net.
_ALARM_SIDE = 128  # The decision looks only at the middle of this size, for a third of the cost.
TILE = 32  # Colours are counted in squares of this side.
_COLOUR_STEPS = 8  # Each channel is rounded to this many values for that count.
_RARE = 0.003  # Added to each colour's frequency, to keep its logarithm finite.
_FILL_LEVELS = 7  # Inpainting halves the image this often, so it can fill holes of 128 px.

# Its training. These were chosen on held-out vehicle crops from PASCAL VOC, with painted occluders.
FEWEST_IMAGES = 40  # With fewer, it cannot learn to leave the classes' own stripes alone.
FALSE_ALARMS = 0.03  # The fraction of held-out images without a thin occluder that it may inpaint.
_MOST_IMAGES, _MOST_MATERIALS = 600, 400  # Pools that batches draw from. They bound the memory.
_CHECKED_IMAGES = 256  # The held-out images on which the false alarms are counted.
_CROP, _PAINTED_CROPS, _PLAIN_CROPS = 96, 12, 4  # A batch's crops: their side and their numbers.
_RATE = 3e-3  # Adam's highest learning rate.
_ALARM_WEIGHT = 0.2  # The weight of the decision's loss, against 1 for the loss per pixel.
_UNNORMALIZED = ("alarm", "pixels", "lift8", "lift4", "lift2")  # They get no batch normalisation.

# Applies the convolution that has the given name in `kernel_shapes`, with the given stride.
Convolve = Callable[[str, Tensor, int], Tensor]


class ThinFilter(OptionalLayer, saved_as="thin_filter", since_format=2):
    """Maps images (B, H, W, channels) to inpainted ones, and to (B, H, W) occluder probabilities.

    Args:
        channels: The images' number of channels.
        side: What the U-Net's input is resized to. It must be a multiple of 32.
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
        inpaint = self._inpaint_together if CONVERTING.get() else self._inpaint_in_turn
        return tf.cond(
            tf.reduce_any(alarms), lambda: inpaint(images, alarms), lambda: _unchanged(images)
        )

    def alarms(self, standardized: Tensor) -> Tensor:
        """Return (B,) scores, which are positive where the image has a thin occluder."""
        margin = max(0, self.side - _ALARM_SIDE) // 2
        middle = slice(margin, self.side - margin)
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


def train_thin_filter(
    thin_filter: ThinFilter,
    subset: TrainingSubset,
    backgrounds: Sequence[Array],
    image_format: ImageFormat,
    steps: int,
    rng: np.random.Generator,
    progress: Progress,
) -> None:
    """Train the filter on training images with painted occluders, if there are enough of them."""
    rows: dict[bool, list[int]] = {False: [], True: []}
    for row, example in enumerate(subset.with_pixels):
        rows[example.held_out].append(row)
    if len(subset.with_pixels) < FEWEST_IMAGES or not rows[True]:
        return
    painter, held_out_painter = split_occluders(backgrounds, image_format)
    size = (thin_filter.side, thin_filter.side)
    count = min(_MOST_IMAGES, steps // 2 + _PAINTED_CROPS)
    images = _training_images(subset, rows[False], count, painter, size, rng)
    shapes = np.stack([_bytes(thin_opacity(size, rng), (0, 1)) for _ in range(count)])
    materials = np.stack(
        [
            _bytes(thin_colours(images.shape[1:], painter, rng), image_format.value_range)
            for _ in range(min(_MOST_MATERIALS, count))
        ]
    )
    trainer = _Trainer(thin_filter.channels, steps, rng)
    step = traced(trainer.step)
    batches = (_batch(images, shapes[..., None], materials, rng) for _ in range(steps))
    for batch in progress(read_ahead(batches), "Thin occluders", total=steps):
        step(*batch)
    trainer.write_to(thin_filter)
    black, white = image_format.value_range
    thin_filter.scale.assign(2 / max(white - black, 1e-12))
    thin_filter.offset.assign(-1 - black * thin_filter.scale)
    _set_alarm(
        thin_filter,
        _training_images(subset, rows[True], _CHECKED_IMAGES, held_out_painter, size, rng),
    )


def _training_images(
    subset: TrainingSubset,
    rows: list[int],
    most: int,
    painter: Occluders,
    size: tuple[int, int],
    rng: np.random.Generator,
) -> Array:
    """Return uint8 images without a thin occluder. A third get a solid one, to be left alone."""
    images = []
    for number, row in enumerate(at_most(most, rows * 2)):
        image = resize_array(subset.pixels.read(row, 0), size)
        if number % 3 == 2:
            image, _ = painter.cut_paste(image, rng)
        images.append(_bytes(image, painter.value_range))
    return np.stack(images)


def _bytes(values: Array, value_range: tuple[float, float]) -> Array:
    black, white = value_range
    fractions = (values - black) / max(white - black, 1e-12)
    return np.clip(255 * fractions + 0.5, 0, 255).astype("uint8")


def _batch(
    images: Array, shapes: Array, materials: Array, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Return random uint8 crops of the three pools. The last few images get no occluder."""

    def crops(pool: Array, count: int) -> Array:
        picked = []
        for number in rng.integers(len(pool), size=count):
            top, left = rng.integers(pool.shape[1] - _CROP + 1, size=2)
            crop = pool[number, top : top + _CROP, left : left + _CROP]
            picked.append(crop[:, ::-1] if rng.integers(2) else crop)
        return np.stack(picked)

    painted = crops(shapes, _PAINTED_CROPS), crops(materials, _PAINTED_CROPS)
    return crops(images, _PAINTED_CROPS + _PLAIN_CROPS), *painted


def _set_alarm(thin_filter: ThinFilter, images: Array) -> None:
    """Set the threshold so that few of these images set off the alarm, but no lower than -1."""
    batches = np.array_split(images, 1 + len(images) // 16)
    alarms = [thin_filter.alarms(ops.cast(x, "float32") / 127.5 - 1) for x in batches]
    threshold = max(np.quantile(np.concatenate(alarms), 1 - FALSE_ALARMS), -1)
    thin_filter.biases["alarm"].assign_sub([threshold])


class _Trainer:
    """The filter's network with batch normalisation added, which makes it learn in few steps."""

    def __init__(self, channels: int, steps: int, rng: np.random.Generator) -> None:
        self.kernels, self.biases, self.norms = {}, {}, {}
        for name, shape in kernel_shapes(channels).items():
            start = keras.initializers.LecunNormal(int(rng.integers(2**31)))
            self.kernels[name] = keras.Variable(start(shape, "float32"))
            if name in _UNNORMALIZED:
                self.biases[name] = keras.Variable(np.zeros(shape[-1], "float32"))
            else:
                self.norms[name] = keras.layers.BatchNormalization(momentum=0.97, dtype="float32")
                self.norms[name].build((None, None, None, shape[-1]))
        self.variables = [*self.kernels.values(), *self.biases.values()]
        self.variables += [w for norm in self.norms.values() for w in norm.trainable_weights]
        warmup = steps // 10
        rate = keras.optimizers.schedules.CosineDecay(
            _RATE / 10, steps - warmup, warmup_target=_RATE, warmup_steps=warmup
        )
        self.optimizer = keras.optimizers.Adam(rate, beta_2=0.99)
        self.optimizer.build(self.variables)

    def convolve(self, name: str, x: Tensor, stride: int) -> Tensor:
        x = tf.nn.conv2d(x, self.kernels[name].value, stride, "SAME")
        return self.norms[name](x, training=True) if name in self.norms else x + self.biases[name]

    def step(self, images: Tensor, shapes: Tensor, materials: Tensor) -> None:
        """Train on the result of `_batch`."""
        padding = ((0, _PLAIN_CROPS), (0, 0), (0, 0), (0, 0))
        opacity = ops.pad(ops.cast(shapes, "float32") / 255, padding)
        images, materials = ops.cast(images, "float32"), ops.cast(materials, "float32")
        painted = images + opacity * (ops.pad(materials, padding) - images)
        is_painted = np.repeat([1.0, 0.0], [_PAINTED_CROPS, _PLAIN_CROPS]).astype("float32")
        with tf.GradientTape() as tape:
            maps, alarm = run_encoder(self.convolve, painted / 127.5 - 1)
            logits = run_decoder(self.convolve, maps)
            loss = ops.mean(ops.binary_crossentropy(opacity, logits, from_logits=True))
            alarm_loss = ops.binary_crossentropy(is_painted, alarm, from_logits=True)
            loss += _ALARM_WEIGHT * ops.mean(alarm_loss)
        gradients = tape.gradient(loss, self.variables)
        without_all_reduce(self.optimizer.apply, gradients, self.variables)

    def write_to(self, thin_filter: ThinFilter) -> None:
        """Fold each normalisation into the convolution before it."""
        for name, kernel in self.kernels.items():
            factor, bias = 1.0, self.biases.get(name)
            if norm := self.norms.get(name):
                factor = norm.gamma * ops.rsqrt(norm.moving_variance + norm.epsilon)
                bias = norm.beta - factor * norm.moving_mean
            thin_filter.kernels[name].assign(kernel * factor)
            thin_filter.biases[name].assign(bias)
