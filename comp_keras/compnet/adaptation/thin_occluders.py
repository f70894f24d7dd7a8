"""Training the thin filter on painted crops of the training images."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.compnet.adaptation.paint import Canvas, two_painters
from comp_keras.compnet.adaptation.sample import TrainingSubset
from comp_keras.compnet.auto.painting import thin_colours, thin_opacity
from comp_keras.compnet.auto.thin_filter import ThinFilter, kernel_shapes, run_decoder, run_encoder
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.distribution import without_all_reduce
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import at_most, read_ahead
from comp_keras.core.tensors import traced
from comp_keras.data.occluders import Occluders
from comp_keras.data.resizing import resize_array

FEWEST_IMAGES = 40  # With fewer, it could not learn what the classes' own stripes are like.
FALSE_ALARMS = 0.03  # The share of held-out images without a thin occluder that it mends.
_SCENES, _MATERIALS, _CHECKED_SCENES = 600, 400, 256  # The first two are less for few steps.
_CROP, _PAINTED_CROPS, _PLAIN_CROPS = 96, 12, 4
_RATE = 3e-3
_UNNORMALIZED = ("alarm", "pixels", "lift8", "lift4", "lift2")


def train_thin_filter(
    thin_filter: ThinFilter | None,
    sample: TrainingSubset,
    backgrounds: Sequence[Array],
    canvas: Canvas,
    steps: int,
    rng: np.random.Generator,
    progress: Progress,
) -> None:
    """Set the filter's weights, if the model has one and there are enough images."""
    rows: dict[bool, list[int]] = {False: [], True: []}
    for row, example in enumerate(sample.paintable):
        rows[example.held_out].append(row)
    if thin_filter is None or len(sample.paintable) < FEWEST_IMAGES or not rows[True]:
        return
    usual, unseen = two_painters(backgrounds, canvas)
    size = (thin_filter.side, thin_filter.side)
    count = min(_SCENES, steps // 2 + _PAINTED_CROPS)
    scenes = _scenes(sample, rows[False], count, usual, size, rng)
    shapes = np.stack([_bytes(thin_opacity(size, rng), (0, 1)) for _ in range(count)])
    materials = np.stack(
        [
            _bytes(thin_colours(scenes.shape[1:], usual, rng), canvas.value_range)
            for _ in range(min(_MATERIALS, count))
        ]
    )
    trainer = _Trainer(thin_filter.channels, steps, rng)
    step = traced(trainer.step)
    batches = (_batch(scenes, shapes[..., None], materials, rng) for _ in range(steps))
    for batch in progress(read_ahead(batches), "Thin occluders", total=steps):
        step(*batch)
    trainer.write_to(thin_filter)
    black, white = canvas.value_range
    thin_filter.scale.assign(2 / max(white - black, 1e-12))
    thin_filter.offset.assign(-1 - black * thin_filter.scale)
    _set_alarm(thin_filter, _scenes(sample, rows[True], _CHECKED_SCENES, unseen, size, rng))


def _scenes(
    sample: TrainingSubset,
    rows: list[int],
    most: int,
    painter: Occluders,
    size: tuple[int, int],
    rng: np.random.Generator,
) -> Array:
    """Return uint8 images without a thin occluder. A third have solid ones, to be left alone."""
    scenes = []
    for number, row in enumerate(at_most(most, rows * 2)):
        image = resize_array(sample.pixels.read(row, 0), size)
        if number % 3 == 2:
            image, _ = painter.cut_paste(image, rng)
        scenes.append(_bytes(image, painter.value_range))
    return np.stack(scenes)


def _bytes(values: Array, value_range: tuple[float, float]) -> Array:
    black, white = value_range
    shares = (values - black) / max(white - black, 1e-12)
    return np.clip(255 * shares + 0.5, 0, 255).astype("uint8")


def _batch(
    scenes: Array, shapes: Array, materials: Array, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Return random uint8 crops of the three. The last few scenes get no occluder."""

    def crops(images: Array, count: int) -> Array:
        picked = []
        for number in rng.integers(len(images), size=count):
            top, left = rng.integers(images.shape[1] - _CROP + 1, size=2)
            crop = images[number, top : top + _CROP, left : left + _CROP]
            picked.append(crop[:, ::-1] if rng.integers(2) else crop)
        return np.stack(picked)

    painted = crops(shapes, _PAINTED_CROPS), crops(materials, _PAINTED_CROPS)
    return crops(scenes, _PAINTED_CROPS + _PLAIN_CROPS), *painted


def _set_alarm(thin_filter: ThinFilter, scenes: Array) -> None:
    """Shift the alarm, so that it goes off for few of these scenes, and never at long odds."""
    batches = np.array_split(scenes, 1 + len(scenes) // 16)
    alarms = [thin_filter.alarms(ops.cast(x, "float32") / 127.5 - 1) for x in batches]
    threshold = max(np.quantile(np.concatenate(alarms), 1 - FALSE_ALARMS), -1)
    thin_filter.biases["alarm"].assign_sub([threshold])


class _Trainer:
    """The filter's network with BatchNormalization, which makes it learn in few steps."""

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

    def step(self, scenes: Tensor, shapes: Tensor, materials: Tensor) -> None:
        """Train on the result of `_batch`."""
        padding = ((0, _PLAIN_CROPS), (0, 0), (0, 0), (0, 0))
        opacity = ops.pad(ops.cast(shapes, "float32") / 255, padding)
        scenes, materials = ops.cast(scenes, "float32"), ops.cast(materials, "float32")
        images = scenes + opacity * (ops.pad(materials, padding) - scenes)
        is_painted = np.repeat([1.0, 0.0], [_PAINTED_CROPS, _PLAIN_CROPS]).astype("float32")
        with tf.GradientTape() as tape:
            maps, alarm = run_encoder(self.convolve, images / 127.5 - 1)
            logits = run_decoder(self.convolve, maps)
            loss = ops.mean(ops.binary_crossentropy(opacity, logits, from_logits=True))
            loss += 0.2 * ops.mean(ops.binary_crossentropy(is_painted, alarm, from_logits=True))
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
