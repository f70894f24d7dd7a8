"""Giving a thin filter its weights, and setting the threshold at which it acts.

The package ships weights for RGB images, which `tools/train_thin_filter.py` makes with the trainer
in this file. For images with other channels, `adapt` runs that trainer itself.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import keras
import numpy as np
import safetensors.numpy
import tensorflow as tf
from keras import ops

from comp_keras.compnet.auto.painting import thin_colours, thin_opacity
from comp_keras.compnet.auto.thin_filter import ThinFilter, kernel_shapes, run_decoder, run_encoder
from comp_keras.compnet.auto.wire import wire_sheet
from comp_keras.compnet.examples import ImageFormat, TrainingSubset, occluders_from
from comp_keras.core.aliases import Array, Size, Tensor
from comp_keras.core.distribution import without_all_reduce
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import at_most, read_ahead
from comp_keras.core.tensors import BATCH_SIZE, traced
from comp_keras.data.occluders import Occluders
from comp_keras.data.resizing import resize_array

SHIPPED_WEIGHTS = Path(__file__).with_name("thin_filter.safetensors")

# The threshold. These were set by hand.
FEWEST_IMAGES = 40  # With fewer, they cannot show that it leaves 97% of them alone.
FALSE_ALARMS = 0.03  # The fraction of the user's images that it may inpaint.
_FALSE_ALARMS_PER_CLASS = 0.25  # The same for each class, since a rare one may be all stripes.
_CHECKED_IMAGES, _CHECKED_PER_CLASS = 600, 8  # About this many are checked, to bound the time.
# The threshold is never lower than the first of these. If the user's images need more than the
# second, they look as much like fences as most fences do, and the filter is switched off.
_LOWEST_THRESHOLD, _HIGHEST_THRESHOLD = -1.0, 3.0

# The training. These were chosen on held-out vehicle crops from PASCAL VOC, with painted occluders.
_MOST_IMAGES = 600  # The size of the pools that `adapt` draws batches from. It bounds the memory.
_CROP, _PAINTED_CROPS, _PLAIN_CROPS = 96, 11, 5  # A batch's crops: their side and their numbers.
_WIRE_SHARE = 0.6  # The other occluders are slats, coarse meshes, leaves and twigs.
_FULL_OPACITY = 0.5  # A pixel counts as wholly hidden from this opacity on, as blurred wire is.
_RATE = 3e-3  # Adam's highest learning rate.
_ALARM_WEIGHT = 0.2  # The weight of the decision's loss, against 1 for the loss per pixel.
_UNNORMALIZED = ("alarm", "pixels", "lift8", "lift4", "lift2")  # They get no batch normalisation.


def fit_thin_filter(
    thin_filter: ThinFilter,
    subset: TrainingSubset,
    backgrounds: Sequence[Array],
    image_format: ImageFormat,
    steps: int,
    rng: np.random.Generator,
    progress: Progress,
) -> None:
    """Load or train the filter's weights and set its threshold, if there are enough images."""
    examples, size = subset.with_pixels, (thin_filter.side, thin_filter.side)
    if len(examples) < FEWEST_IMAGES:
        return
    rows, labels = np.arange(len(examples)), np.array([example.label for example in examples])
    if thin_filter.channels == 3:
        weights = safetensors.numpy.load_file(SHIPPED_WEIGHTS)
        for weight in thin_filter.convolutions:
            weight.assign(weights[weight.name].astype("float32"))
    else:
        held_out = np.array([example.held_out for example in examples])
        painter, count = occluders_from(backgrounds, image_format), steps // 2 + _PAINTED_CROPS
        chosen = at_most(min(_MOST_IMAGES, count), rows[~held_out].tolist() * 2)
        images = plain_images((subset.pixels.read(row, 0) for row in chosen), painter, size, rng)
        sheets = occluder_sheets(len(images), (*size, thin_filter.channels), painter, rng)
        train(thin_filter, painted_batches(images, sheets, steps, rng), steps, rng, progress)
        rows = rows[held_out] if held_out.any() else rows
    black, white = image_format.value_range
    thin_filter.scale.assign(2 / max(white - black, 1e-12))
    thin_filter.offset.assign(-1 - black * thin_filter.scale)
    thin_filter.flag.assign(1)
    classes = np.unique(labels[rows])
    count = max(_CHECKED_PER_CLASS, _CHECKED_IMAGES // len(classes))
    checked = [row for c in classes for row in at_most(count, rows[labels[rows] == c].tolist())]
    threshold = alarm_threshold(_alarms(thin_filter, subset, checked), labels[checked])
    if threshold <= _HIGHEST_THRESHOLD:
        thin_filter.biases["alarm"].assign_sub([threshold])
    else:
        progress.note("The thin filter is switched off, because many images resemble fences.")
        thin_filter.switch_off()


def alarm_threshold(alarms: Array, labels: Array) -> float:
    """Return the lowest threshold that few alarm scores exceed, and few of any class."""
    overall = np.quantile(alarms, 1 - FALSE_ALARMS, method="higher")
    by_class = [
        np.quantile(alarms[labels == label], 1 - _FALSE_ALARMS_PER_CLASS, method="lower")
        for label in np.unique(labels)
    ]
    return float(max(overall, *by_class, _LOWEST_THRESHOLD)) + 1e-3


def _alarms(thin_filter: ThinFilter, subset: TrainingSubset, rows: list[int]) -> Array:
    @traced(input_signature=[subset.pixels.spec(0)])
    def alarms(images: Tensor) -> Tensor:
        return thin_filter.alarms(thin_filter.standardize(ops.cast(images, "float32")))

    batches = subset.pixels.batches(rows, BATCH_SIZE)
    found = np.concatenate([alarms(subset.pixels.stack(batch, 0)) for batch in batches])
    by_row = dict(zip(np.concatenate(batches), found, strict=True))
    return np.array([by_row[row] for row in rows])


def plain_images(
    images: Iterable[Array], painter: Occluders, size: Size, rng: np.random.Generator
) -> Array:
    """Return uint8 images without a thin occluder. A third get a solid one, to be left alone."""
    pool = []
    for number, image in enumerate(images):
        image = resize_array(image, size)
        if number % 3 == 2:
            image, _ = painter.cut_paste(image, rng)
        pool.append(_bytes(image, painter.value_range))
    return np.stack(pool)


def occluder_sheets(
    count: int, shape: tuple[int, int, int], painter: Occluders, rng: np.random.Generator
) -> Array:
    """Return uint8 thin occluders for images of a shape. Their opacity is a further channel."""

    def sheet() -> Array:
        if rng.random() < _WIRE_SHARE:
            return _bytes(wire_sheet(shape[:2], shape[2], rng), (0, 1))
        colours = _bytes(thin_colours(shape, painter, rng), painter.value_range)
        return np.dstack([colours, _bytes(thin_opacity(shape[:2], rng), (0, 1))])

    return np.stack([sheet() for _ in range(count)])


def painted_batches(
    images: Array, sheets: Array, steps: int, rng: np.random.Generator
) -> Iterator[tuple[Array, Array]]:
    """Yield random uint8 crops and their occluders' opacity. The last few get no occluder."""

    def crops(pool: Array) -> Array:
        picked = []
        for number in rng.integers(len(pool), size=_PAINTED_CROPS + _PLAIN_CROPS):
            top, left = rng.integers(pool.shape[1] - _CROP + 1, size=2)
            crop = pool[number, top : top + _CROP, left : left + _CROP]
            picked.append(crop[:, ::-1] if rng.integers(2) else crop)
        return np.stack(picked)

    for _ in range(steps):
        behind, (colours, opacity) = crops(images), np.split(crops(sheets), [-1], axis=-1)
        opacity[_PAINTED_CROPS:] = 0
        painted = behind + opacity / np.float32(255) * (colours.astype("float32") - behind)
        yield np.round(painted).astype("uint8"), opacity


def train(
    thin_filter: ThinFilter,
    batches: Iterable[tuple[Array, Array]],
    steps: int,
    rng: np.random.Generator,
    progress: Progress,
) -> None:
    """Train the filter's network from the start, on that many `painted_batches`."""
    trainer = _Trainer(thin_filter.channels, steps, rng)
    step = traced(trainer.step)
    for batch in progress.track(read_ahead(batches), steps):
        step(*batch)
    trainer.write_to(thin_filter)


def _bytes(values: Array, value_range: tuple[float, float]) -> Array:
    black, white = value_range
    fractions = (values - black) / max(white - black, 1e-12)
    return np.clip(255 * fractions + 0.5, 0, 255).astype("uint8")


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

    def step(self, images: Tensor, opacity: Tensor) -> None:
        """Train on one batch of `painted_batches`."""
        opacity = ops.cast(opacity, "float32") / 255
        is_painted = ops.cast(ops.max(opacity, axis=(1, 2, 3)) > 0, "float32")
        with tf.GradientTape() as tape:
            maps, alarm = run_encoder(self.convolve, ops.cast(images, "float32") / 127.5 - 1)
            logits = run_decoder(self.convolve, maps)
            target = ops.minimum(opacity / _FULL_OPACITY, 1)
            loss = ops.mean(ops.binary_crossentropy(target, logits, from_logits=True))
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
