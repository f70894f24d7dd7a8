"""Giving a thin filter the shipped weights, and setting the threshold at which it acts.

`python -m tools.thin_filter` makes those weights.
"""

from pathlib import Path

import numpy as np
import safetensors.numpy
from keras import ops

from comp_keras.compnet.auto.thin_filter import ThinFilter
from comp_keras.compnet.examples import TrainingSubset
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import at_most
from comp_keras.core.tensors import BATCH_SIZE, traced

SHIPPED_WEIGHTS = Path(__file__).with_name("thin_filter.safetensors")

# The threshold. These were set by hand.
FEWEST_IMAGES = 40  # With fewer, they cannot show that it leaves 97% of them alone.
FALSE_ALARMS = 0.03  # The fraction of the user's images that it may inpaint.
_FALSE_ALARMS_PER_CLASS = 0.25  # The same for each class, since a rare one may be all stripes.
_CHECKED_IMAGES, _CHECKED_PER_CLASS = 600, 8  # About this many are checked, to bound the time.
# The threshold is never lower than the first of these. If the user's images need more than the
# second, they look as much like fences as most fences do, and the filter is switched off.
_LOWEST_THRESHOLD, _HIGHEST_THRESHOLD = -1.0, 3.0


def fit_thin_filter(
    thin_filter: ThinFilter,
    subset: TrainingSubset,
    value_range: tuple[float, float],
    progress: Progress,
) -> None:
    """Load the filter's weights and set its threshold, if there are enough grey or RGB images."""
    labels = np.array([example.label for example in subset.with_pixels])
    if len(labels) < FEWEST_IMAGES or thin_filter.channels not in (1, 3):
        return
    weights = {
        k: x.astype("float32") for k, x in safetensors.numpy.load_file(SHIPPED_WEIGHTS).items()
    }
    if thin_filter.channels == 1:  # A grey image then counts as RGB with three equal channels.
        colours, others = np.split(weights["down2_kernel"], [3], axis=2)
        weights["down2_kernel"] = np.concatenate([colours.sum(2, keepdims=True), others], axis=2)
    for weight in thin_filter.convolutions:
        weight.assign(weights[weight.name])
    black, white = value_range
    thin_filter.scale.assign(2 / max(white - black, 1e-12))
    thin_filter.offset.assign(-1 - black * thin_filter.scale)
    classes = np.unique(labels)
    count = max(_CHECKED_PER_CLASS, _CHECKED_IMAGES // len(classes))
    checked = [row for c in classes for row in at_most(count, np.flatnonzero(labels == c).tolist())]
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
