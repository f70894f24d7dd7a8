"""`background_reliance`: whether a classifier leans on the backgrounds of its images."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import scipy.stats
import tensorflow as tf

from comp_keras.backbones.graph import Graph, infer
from comp_keras.backbones.stem import Stem
from comp_keras.core.aliases import Array, Size, Tensor
from comp_keras.core.labels import label_columns, single_class
from comp_keras.core.tensors import BATCH_SIZE, traced
from comp_keras.data.photos import Photos
from comp_keras.data.scenes import photo_batches
from comp_keras.evaluation.inputs import Batch, Measured, file_batches
from comp_keras.models.fit_data import Files
from comp_keras.models.image_runner import ImageRunner
from comp_keras.teaching.backgrounds import BackgroundClassifier, BackgroundReader

NOT_MULTI_LABEL = (
    "The measure of backgrounds needs one class per image, but the model is multi-label."
)
GROUP_TITLES = {"usual": "the right class", "unusual": "another class"}
# These were set by hand.
_BORDER = 1 / 8  # Without a mask, all but this fraction on each side is blanked out.
_COMPONENTS = 16  # The most that the classifier of backgrounds sees; one per ten images.
_FEWEST_IMAGES = 10  # Each of its five folds needs some.
_FEWEST_UNUSUAL = 20  # With fewer, the interval spans 40 points or more.


@dataclasses.dataclass(frozen=True)
class RelianceReport:
    """The result of `background_reliance`. Print it for the figures and what they mean.

    Attributes:
        rows: The position of each measured image in the data.
        labels: Its class.
        predicted: The model's class for it.
        suggested: The class that its background alone points to.
    """

    rows: Array
    labels: Array
    predicted: Array
    suggested: Array

    def to_dict(self) -> dict[str, Any]:
        """Return the figures, from 0 to 1. A group without images has no accuracy or interval."""
        usual, classes = self.suggested == self.labels, np.unique(self.labels)
        return {
            "images": len(self.labels),
            "chance": 1 / len(classes),
            "background_alone": float(np.mean([usual[self.labels == c].mean() for c in classes])),
            "usual": _group((self.predicted == self.labels)[usual]),
            "unusual": _group((self.predicted == self.labels)[~usual]),
        }

    @property
    def backgrounds_tell(self) -> bool:
        """Whether the backgrounds give the class more often than chance explains."""
        found, counts = self.to_dict(), np.unique(self.labels, return_counts=True)[1]
        chance = found["chance"]
        noise = np.sqrt(chance * (1 - chance) * np.sum(1 / counts)) / len(counts)
        return bool(found["background_alone"] >= chance + 2 * noise)

    @property
    def verdict(self) -> str:
        """What the figures mean, in words."""
        found = self.to_dict()
        usual, unusual = found["usual"], found["unusual"]
        if not self.backgrounds_tell:
            return (
                "The backgrounds of these images say little about the class, so the two groups "
                "tell nothing. Measure on images that were taken like the training images."
            )
        if unusual["images"] < _FEWEST_UNUSUAL:
            return (
                f"Only {unusual['images']} backgrounds point to another class, which is too few to "
                f"tell. That takes {_FEWEST_UNUSUAL}."
            )
        if unusual["interval"][1] < usual["interval"][0]:
            return "The model does worse where the background points to another class."
        return "These images show no clear drop where the background points to another class."

    @property
    def headline(self) -> str:
        found = self.to_dict()
        return (
            f"Backgrounds alone give the class for {found['background_alone']:.1%} of "
            f"{found['images']} images, where chance is {found['chance']:.1%}."
        )

    def __str__(self) -> str:
        found = self.to_dict()
        lines = [self.headline, "Accuracy where the background points to"]
        for key, title in GROUP_TITLES.items():
            lines.append(f"  {title:<18}{group_text(found[key])}")
        return "\n".join([*lines, self.verdict])


def group_text(group: dict[str, Any]) -> str:
    if not group["images"]:
        return "no image"
    low, high = group["interval"]
    return f"{group['accuracy']:.1%} ({low:.1%} to {high:.1%}) of {group['images']}"


def _group(right: Array) -> dict[str, Any]:
    if not len(right):
        return {"images": 0, "accuracy": None, "interval": None}
    interval = scipy.stats.binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson")
    return {
        "images": len(right),
        "accuracy": float(right.mean()),
        "interval": [*map(float, interval)],
    }


def background_reliance(
    model: keras.Model,
    images: Any,
    labels: Any = None,
    masks: Any = None,
    *,
    preprocess: Any = None,
) -> RelianceReport:
    """Measure how much worse a classifier does where the background points to another class.

    The objects are blanked out, and a small classifier learns the class from what is left, in five
    folds. Its mistakes include ordinary backgrounds, so the true drop is larger than this one.

    Args:
        model: Any Keras classifier with one class per image, or one of our models.
        images: As the model takes them. They should be new to it, but taken like its training
            images. They may also be a folder, photos, `Scenes` or a dataset, with their labels.
        labels: Integer or one-hot labels, if `images` is an array. An image that has no class or
            several is left out.
        masks: (N, H, W), positive on the objects. Without them, the border is the background.
        preprocess: For a plain classifier, as in `export`.

    Returns:
        A report to print. Its `to_dict()` has the number of `images`, the class-balanced accuracy
        of the `background_alone`, and `chance`. `usual` and `unusual` are the images whose
        background points to their own class and to another, each with `images`, `accuracy` and a
        95% `interval`.

    Examples:
        >>> many = np.tile(images, (3, 1, 1, 1)), np.tile(labels, 3)
        >>> ck.evaluation.background_reliance(classifier, *many).to_dict()["images"]
        18
    """
    if labels is None and masks is not None:
        raise ValueError("`masks` go with arrays of `images` and `labels`. Other data has its own.")
    if masks is not None:
        images = {"images": images, "masks": np.asarray(masks) > 0}
    measured = Measured(model, preprocess)
    return measure_reliance(
        measured, measured.batches(images if labels is None else (images, labels))
    )


def runner_reliance(runner: ImageRunner, data: Files) -> RelianceReport:
    """As `background_reliance`, for files with the runner's classes, read as the runner does."""
    size, resizing, keeps = runner.image_size, runner.resizing, runner.keep_aspect_ratio
    if isinstance(data, Photos):
        stream = photo_batches(data, size, BATCH_SIZE, resizing=resizing)
    else:
        options = {"keep_aspect_ratio": keeps, "masks": data.has_masks}
        stream = data.dataset(size, BATCH_SIZE, resizing=resizing, **options)
    return measure_reliance(Measured(runner.model, None), file_batches(stream), runner.prepare)


def measure_reliance(
    measured: Measured, batches: Iterable[Batch], prepare: Callable[[Tensor], Tensor] = tf.identity
) -> RelianceReport:
    """As `background_reliance`. `prepare` turns the batches' pixels into what the model takes."""
    if measured.multi_label:
        raise ValueError(NOT_MULTI_LABEL)
    background_means, columns = None, []
    for x, y in batches:
        images = x["images"].astype("float32")
        background_means = background_means or _reader(measured.graph, images.shape[1:3], prepare)
        masks = x["masks"] if "masks" in x else np.zeros(images.shape[:3])
        means = background_means(images, np.array(list(map(_box, masks)), "float32"))
        predicted = measured.scores(np.asarray(prepare(images))).argmax(axis=1)
        labels = np.asarray(single_class(label_columns(y, measured.num_classes)))
        columns.append((means, predicted, labels))
    means, predicted, labels = map(np.concatenate, zip(*columns, strict=True))
    rows = np.flatnonzero(labels >= 0)
    classes, numbers = np.unique(labels[rows], return_inverse=True)
    if not is_measurable(labels[rows]):
        raise ValueError(
            f"The measure of backgrounds needs {_FEWEST_IMAGES} images with one class each, and "
            f"two classes, but got {len(rows)} of {len(classes)}."
        )
    components = min(_COMPONENTS, max(len(rows) // 10, 2))
    found = BackgroundClassifier.fit(means[rows], np.eye(len(classes))[numbers], components)
    suggested = classes[found.held_out_logits.argmax(axis=1)]
    return RelianceReport(rows, labels[rows], predicted[rows], suggested)


def is_measurable(labels: Array) -> bool:
    return len(labels) >= _FEWEST_IMAGES and bool(np.ptp(labels))


def _reader(graph: Graph, size: Size, prepare: Callable[[Tensor], Tensor]) -> Any:
    """Return a function that blanks boxes out of images, and gives the mean feature of the rest."""
    stem = Stem(graph, training=False)
    reader = BackgroundReader.early(graph, stem.end, size)

    @traced(reduce_retracing=True)
    def background_means(images: Tensor, boxes: Tensor) -> Tensor:
        kept = 1 - boxes[..., None]
        sums = (tf.reduce_sum(x, (1, 2), keepdims=True) for x in (kept * images, kept))
        blanked = kept * images + (1 - kept) * tf.math.divide_no_nan(*sums)
        inputs, boxes = stem.run(prepare(blanked), -boxes)  # A gap that it fills is never -1.
        values = graph.run(inputs, [reader.slot], infer, stem.end)[reader.slot]
        return reader.mean(values, tf.cast(boxes == -1, "float32"), "area")[0]

    return background_means


def _box(mask: Array) -> Array:
    """Return the area to blank out: a box, since the outline of a hole would show the object."""
    rows, columns = (np.flatnonzero(mask.any(axis=axis)) for axis in (1, 0))
    box, (top, left) = np.zeros(mask.shape, bool), np.ceil(np.multiply(mask.shape, _BORDER))
    if len(rows):
        box[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] = True
    if box.all() or not box.any():
        box[:] = False
        box[int(top) : -int(top), int(left) : -int(left)] = True
    return box
