"""`explain_photo` and `add_masks`, and the runner that takes a photo with boxes through a model."""

import dataclasses
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from comp_keras.compnet.amodal.grid import enlarge_mask
from comp_keras.compnet.amodal.pipeline import (
    LEAST_SIDE,
    clipped,
    explain_boxes,
    in_batches,
    output_specs,
)
from comp_keras.compnet.model import CompositionalNet, compositional_net
from comp_keras.core.aliases import Array, Size, Tensor
from comp_keras.core.class_names import match_classes
from comp_keras.core.distribution import on_one_device
from comp_keras.core.labels import check_labels
from comp_keras.core.progress import Progress
from comp_keras.core.tensors import traced
from comp_keras.data.masks import encode_window
from comp_keras.data.photos import MAX_BOXES, Photo, Photos, count_without_mask
from comp_keras.data.resizing import crops
from comp_keras.models.fit_data import check_is_data
from comp_keras.models.image_runner import ImageRunner

# `explain_photo` keeps one runner per model, because tracing the graph takes seconds.
_RUNNERS: weakref.WeakKeyDictionary[Any, "PhotoRunner"] = weakref.WeakKeyDictionary()
# Masks do not depend on the compositional head, so `add_masks` adapts the smallest possible one.
_SMALLEST: dict[str, Any] = {"recipe": "paper", "num_kernels": 8, "num_mixtures": 1, "seed": 0}


class PhotoExplanation(dict[str, Array]):
    """The arrays that `explain_photo` returns, with the model's `class_names` for `plot_photo`."""

    def __init__(self, arrays: Any = (), class_names: Sequence[str] = ()) -> None:
        super().__init__(arrays)
        self.class_names = list(class_names)


class PhotoRunner:
    """Runs a model on the boxes of one photo, for `explain_photo`, the commands and the exports.

    A CompositionalNet gives all outputs of `explain_photo`. Any other classifier gives `class_id`
    and `probabilities`, from a tight crop of each box.
    """

    def __init__(self, image_runner: ImageRunner) -> None:
        self.image_runner = image_runner
        self._graphs: dict[Any, Any] = {}

    def __call__(
        self, image: Array, boxes: Array, class_id: Array | None = None
    ) -> PhotoExplanation:
        """Explain (N, 4) float32 boxes that lie within an (H, W, channels) image."""
        class_id = np.full(len(boxes), -1, "int32") if class_id is None else class_id
        outputs = self._graph_for(image)(image, boxes, class_id)
        arrays = {key: values.numpy() for key, values in outputs.items()}
        if "visible" in arrays:
            arrays.setdefault("familiarity", np.full(len(boxes), np.nan, "float32"))
        return PhotoExplanation(arrays, self.image_runner.class_names)

    def run(self, image: Tensor, boxes: Tensor, class_id: Tensor = None) -> dict[str, Tensor]:
        """As calling the runner, but inside a graph. A `class_id` of -1 explains the winner."""
        runner, size = self.image_runner, self.image_runner.image_size
        if isinstance(runner.model, CompositionalNet):
            class_id = tf.fill(tf.shape(boxes)[:1], -1) if class_id is None else class_id
            return explain_boxes(runner.model, image, boxes, class_id, size, runner.prepare)
        probabilities = in_batches(
            lambda batch: runner(crops(image, batch, size, margin=0))["probabilities"], (boxes,)
        )
        return {"class_id": tf.argmax(probabilities, axis=-1), "probabilities": probabilities}

    @property
    def output_specs(self) -> dict[str, tf.TensorSpec]:
        """The shapes and types that `run` returns for a CompositionalNet."""
        return output_specs(self.image_runner.model)

    def _graph_for(self, image: Array) -> Any:
        """Trace `run` once for photos of any size, and again only if the model's state changes."""
        model = self.image_runner.model
        state = [getattr(model, name, None) for name in ("knows_boxes", "calibrated")]
        if (key := (*state, image.dtype, image.shape[2])) not in self._graphs:
            photo = tf.TensorSpec((None, None, image.shape[2]), image.dtype)
            signature = [photo, tf.TensorSpec((None, 4)), tf.TensorSpec((None,), "int32")]
            self._graphs[key] = traced(self.run, input_signature=signature)
        return self._graphs[key]


def explain_photo(
    model: CompositionalNet, image: Any, boxes: Any, class_id: Any = None
) -> dict[str, Array]:
    """Classify the objects of a photo, and tell what is visible of each and which is in front.

    Give all boxes of the photo at once, because each box is evidence about its neighbours.

    Args:
        model: A CompositionalNet, best one that was adapted on photos. One that was adapted on
            crops takes twice as long and gives rougher masks.
        image: (height, width, 3) RGB, as from `read_image`.
        boxes: (N, 4) left, top, right and bottom, in pixels. They are clipped to the image.
        class_id: One class number, or one per box, to explain instead of the winners.

    Returns:
        `class_id` (N,), `probabilities` (N, classes) and `familiarity` (N,), as from `explain`.
        `visible` (N, S, S) is the visible mask: the probability that each point of the clipped box
        shows its object. `shape` (N, S, S) is the amodal mask: the probability that the object is
        there, visible or not. `hidden_share` (N,) is the fraction of `shape` that is not `visible`.
        `in_front` (N, N) is the probability that object i is in front of object j. It is 0.5 where
        their boxes do not meet.
    """
    if not isinstance(model, CompositionalNet):
        raise TypeError(f"`model` must come from `compositional_net`, but is a {type(model)}.")
    model.check_ready()
    if not model.knows_boxes:
        warnings.warn(
            "The model was adapted on crops, so its masks and hidden shares are rough. Adapt one "
            "on photos with boxes, from `read_boxes`.",
            stacklevel=2,
        )
    pixels = _checked_image(image, model)
    boxes = checked_boxes(boxes, pixels.shape[:2])
    if model not in _RUNNERS:
        _RUNNERS[model] = PhotoRunner(ImageRunner(weakref.proxy(model), from_files=False))
    arrays = _RUNNERS[model](pixels, boxes, _class_ids(class_id, len(boxes), model))
    return PhotoExplanation(arrays, model.class_names)


def checked_boxes(boxes: Any, size: Size) -> Array:
    """Return (N, 4) float32 boxes, clipped to a photo of that height and width."""
    try:
        given = np.asarray(boxes, "float64")
    except (TypeError, ValueError) as error:
        raise ValueError(f"`boxes` must be rows of four numbers ({error}).") from error
    given = given.reshape(0, 4) if not given.size else given
    if given.ndim != 2 or given.shape[1] != 4:
        raise ValueError(
            f"`boxes` must have shape (N, 4), but has {given.shape}. Give one box as `[box]`."
        )
    if len(given) > MAX_BOXES:
        raise ValueError(f"`boxes` has over {MAX_BOXES:,} rows. Keep the most confident ones.")
    inside = clipped(given.clip(-1e9, 1e9).astype("float32"), size).numpy()
    for fault, sound in (
        ("is not finite", np.isfinite(given)),
        ("is empty or inverted", given[:, 2:] > given[:, :2]),
        (
            f"has no whole pixel of the {size[1]} x {size[0]} image",
            (inside[:, 2:] - inside[:, :2] >= LEAST_SIDE) & (given.max(initial=0) > 1),
        ),
    ):
        for row in np.flatnonzero(~sound.all(axis=1)):
            raise ValueError(
                f"Row {row} of `boxes`, {given[row].tolist()}, {fault}. A box is left, top, right "
                "and bottom, in pixels."
            )
    return inside


def _checked_image(image: Any, model: CompositionalNet) -> Array:
    check_is_data(image)
    pixels, channels = np.asarray(image), {model.image_shape[2]}
    channels |= {3} if channels == {1} else set()
    if pixels.ndim != 3 or pixels.shape[2] not in channels or not pixels.size:
        raise ValueError(
            f"`image` must be one photo of shape (height, width, {max(channels)}), but has shape "
            f"{pixels.shape}. Read it with `comp_keras.data.read_image`."
        )
    if pixels.dtype == np.uint8:
        return pixels
    if not np.isfinite(pixels).all():
        raise ValueError("`image` holds NaN or infinity. Check how it is scaled.")
    model.check_scale(pixels)
    return pixels.astype("float32", copy=False)


def _class_ids(class_id: Any, count: int, model: CompositionalNet) -> Array:
    if class_id is None or not count:
        return np.full(count, -1, "int32")
    given = np.reshape(class_id, -1)
    if len(given) not in (1, count):
        raise ValueError(f"`class_id` must be one number or {count}, but has {len(given)}.")
    check_labels(given, model.num_classes, "`class_id`")
    return np.broadcast_to(given, count).astype("int32")


def add_masks(
    photos: Photos,
    model: keras.Model,
    *,
    preprocess: str | keras.Layer | None = None,
    verbose: Any = 1,
) -> Photos:
    """Return the photos with a mask for every box. Masks that they have already are kept.

    Args:
        photos: From `read_boxes`.
        model: A CompositionalNet that was adapted on photos, or a backbone. For a backbone, a
            CompositionalNet is first adapted to these photos. A pretrained one gives better masks.
        preprocess: For a backbone, as in `compositional_net`.
        verbose: 0 hides the progress on standard error.
    """
    if not isinstance(photos, Photos):
        raise TypeError(f"`photos` must come from `read_boxes`, but is a {type(photos).__name__}.")
    if isinstance(model, CompositionalNet) and preprocess is not None:
        raise ValueError("Leave `preprocess` out: a CompositionalNet has its own.")

    def mask_all() -> Photos:
        net, labelled = model, photos
        if not isinstance(net, CompositionalNet):
            labelled = _with_two_classes(photos)
            count = len(labelled.class_names)
            net = compositional_net(model, count, preprocess=preprocess, **_SMALLEST)
            net.adapt(labelled, verbose=verbose)
        numbers = match_classes(labelled.class_names, net.class_names)
        steps = Progress(bool(verbose))(photos, "Masks from boxes", unit="photo")
        pairs = zip(steps, labelled, strict=True)
        return photos.replace(
            _with_masks(photo, net, numbers[twin.labels]) for photo, twin in pairs
        )

    return on_one_device(mask_all) if count_without_mask(photos) else photos


def _with_two_classes(photos: Photos) -> Photos:
    """Keep the classes that have a box.

    A CompositionalNet needs two classes. If only one is left, its first box becomes a second.
    """
    chosen = photos.with_classes([name for name, count in photos.counts().items() if count])
    if len(chosen.class_names) > 1:
        return chosen
    if sum(chosen.counts().values()) < 2:
        raise ValueError(f"{photos.source} has too few boxes to learn masks from. Label more.")
    first = next(photo for photo in chosen if len(photo.boxes))
    apart = dataclasses.replace(first, labels=np.eye(len(first.boxes), dtype="int32")[0])
    return chosen.replace((apart if photo is first else photo for photo in chosen), ["0", "1"])


def _with_masks(photo: Photo, net: CompositionalNet, classes: Any) -> Photo:
    """Give each object without a mask the visible mask that `explain_photo` finds."""
    masks = np.full(len(photo.boxes), None) if photo.run_lengths is None else photo.run_lengths
    if not (missing := [row for row, mask in enumerate(masks) if mask is None]):
        return photo
    known = classes if classes.min() >= 0 else None
    visible, masks = explain_photo(net, photo.read(), photo.boxes, known)["visible"], masks.copy()
    for row in missing:
        window, probabilities = enlarge_mask(visible[row], photo.boxes[row])
        mask = probabilities > 0.5
        # If nothing was found, the label still says that an object is there, so use the whole box.
        masks[row] = encode_window(mask | ~mask.any(), window, photo.size)
    return dataclasses.replace(photo, run_lengths=masks)
