"""Painting fences on photos, and training the thin filter's network to find them."""

from collections.abc import Iterable, Iterator

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.compnet.auto.painting import thin_colours, thin_opacity
from comp_keras.compnet.auto.thin_filter import ThinFilter, kernel_shapes, run_decoder, run_encoder
from comp_keras.core.aliases import Array, Size, Tensor
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import read_ahead
from comp_keras.core.tensors import traced
from comp_keras.data.occluders import Occluders
from comp_keras.data.resizing import resize_array
from tools.thin_filter.wire import wire_sheet

# These were chosen on held-out vehicle crops from PASCAL VOC, with painted occluders.
_CROP, _PAINTED_CROPS, _PLAIN_CROPS = 96, 11, 5  # A batch's crops: their side and their numbers.
_WIRE_SHARE = 0.6  # The other occluders are slats, coarse meshes, leaves and twigs.
_FULL_OPACITY = 0.5  # A pixel counts as wholly hidden from this opacity on, as blurred wire is.
_RATE = 3e-3  # Adam's highest learning rate.
_ALARM_WEIGHT = 0.2  # The weight of the decision's loss, against 1 for the loss per pixel.
_UNNORMALIZED = ("alarm", "pixels", "lift8", "lift4", "lift2")  # They get no batch normalisation.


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
        self.optimizer.apply(gradients, self.variables)

    def write_to(self, thin_filter: ThinFilter) -> None:
        """Fold each normalisation into the convolution before it."""
        for name, kernel in self.kernels.items():
            factor, bias = 1.0, self.biases.get(name)
            if norm := self.norms.get(name):
                factor = norm.gamma * ops.rsqrt(norm.moving_variance + norm.epsilon)
                bias = norm.beta - factor * norm.moving_mean
            thin_filter.kernels[name].assign(kernel * factor)
            thin_filter.biases[name].assign(bias)
