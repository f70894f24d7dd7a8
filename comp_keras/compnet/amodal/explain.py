"""`explain_photo` and `add_masks`, and the runner that takes a photo with boxes through a model."""

import dataclasses
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from comp_keras.backbones.graph import Graph
from comp_keras.backbones.preprocessing import RAW, scales_its_input
from comp_keras.compnet.amodal.detections import MIN_SCORE, read_detections, read_masks
from comp_keras.compnet.amodal.grid import MASK_SIDE, enlarge_mask
from comp_keras.compnet.amodal.pipeline import (
    explain_boxes,
    in_batches,
    output_specs,
)
from comp_keras.compnet.model import CompositionalNet, compositional_net
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.checks import check_between
from comp_keras.core.class_names import match_classes
from comp_keras.core.distribution import on_one_device
from comp_keras.core.labels import check_labels
from comp_keras.core.pixels import check_scale
from comp_keras.core.progress import loop_bar
from comp_keras.core.tensors import traced
from comp_keras.data.masks import encode_window
from comp_keras.data.photos import Photo, Photos, count_without_mask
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
        self,
        image: Array,
        boxes: Array,
        class_id: Array | None = None,
        ignored: Array | None = None,
        masks: Array | None = None,
    ) -> PhotoExplanation:
        """Explain (N, 4) float32 boxes that lie within an (H, W, channels) image.

        Each box that is `ignored` is explained by itself, and all others together. `masks` are as
        in `explain_boxes`.
        """
        class_id = np.full(len(boxes), -1, "int32") if class_id is None else class_id
        ignored = np.zeros(len(boxes), bool) if ignored is None else ignored
        masks = np.zeros((len(boxes), MASK_SIDE, MASK_SIDE), "float32") if masks is None else masks
        arrays: dict[str, Array] = {}
        together = [] if ignored.size and ignored.all() else [np.flatnonzero(~ignored)]
        for rows in (*together, *np.argwhere(ignored)):
            outputs = self._graph_for(image)(image, boxes[rows], class_id[rows], masks[rows])
            for key, values in outputs.items():
                is_pairs = key == "in_front"
                if key not in arrays:
                    shape = (len(boxes), *((len(boxes),) if is_pairs else values.shape[1:]))
                    arrays[key] = np.full(shape, 0.5, values.dtype.name)
                arrays[key][np.ix_(rows, rows) if is_pairs else rows] = values
        if "visible" in arrays:
            arrays.setdefault("familiarity", np.full(len(boxes), np.nan, "float32"))
        return PhotoExplanation({**arrays, "ignored": ignored}, self.image_runner.class_names)

    def run(
        self, image: Tensor, boxes: Tensor, class_id: Tensor = None, masks: Tensor = None
    ) -> dict[str, Tensor]:
        """As calling the runner, but inside a graph. A `class_id` of -1 explains the winner."""
        runner = self.image_runner
        if isinstance(runner.model, CompositionalNet):
            class_id = tf.fill(tf.shape(boxes)[:1], -1) if class_id is None else class_id
            return explain_boxes(runner.model, image, boxes, class_id, runner, masks)
        probabilities = in_batches(
            lambda batch: runner(runner.crops(image, batch, 0))["probabilities"], (boxes,)
        )
        return {"class_id": tf.argmax(probabilities, axis=-1), "probabilities": probabilities}

    @property
    def output_specs(self) -> dict[str, tf.TensorSpec]:
        """The shapes and types that `run` returns for a CompositionalNet."""
        return output_specs(self.image_runner.model)

    def _graph_for(self, image: Array) -> Any:
        """Trace `run` once for photos of any size, and again only if the model's state changes."""
        model = self.image_runner.model
        state = model.sublayers.switches if isinstance(model, CompositionalNet) else ()
        if (key := (*state, image.dtype, image.shape[2])) not in self._graphs:
            photo = tf.TensorSpec((None, None, image.shape[2]), image.dtype)
            signature = [photo, tf.TensorSpec((None, 4)), tf.TensorSpec((None,), "int32")]
            signature.append(tf.TensorSpec((None, MASK_SIDE, MASK_SIDE)))
            self._graphs[key] = traced(self.run, input_signature=signature)
        return self._graphs[key]


def explain_photo(
    model: CompositionalNet,
    image: Any,
    boxes: Any,
    class_id: Any = None,
    *,
    min_score: float = MIN_SCORE,
    masks: Any = None,
) -> dict[str, Array]:
    """Classify the objects of a photo, and tell what is visible of each and which is in front.

    Give all boxes of the photo at once, because each box is evidence about its neighbours.

    Args:
        model: A CompositionalNet, best one that was adapted on photos. One that was adapted on
            crops takes twice as long and gives rougher masks.
        image: (height, width, 3) RGB, as from `read_image`.
        boxes: (N, 4) left, top, right and bottom, in pixels. They are clipped to the image. A
            detector's (N, 5) or (N, 6) rows with the score in the fifth column work too, and so
            does any object with `xyxy`, and with `confidence` or `conf`.
        class_id: One class number, or one per box, to explain instead of the winners.
        min_score: A detection with a lower score is ignored. So is a duplicate, which has an IoU
            over 0.8 with a box that scores higher. A box without a score is never ignored.
        masks: (N, height, width) visible masks from a segmenter or from labels, which then replace
            the model's own. It defaults to the `mask` of `boxes`. An empty mask counts as none.

    Returns:
        `class_id` (N,), `probabilities` (N, classes) and `familiarity` (N,), as from `explain`.
        `visible` (N, S, S) is the visible mask: the probability that each point of the clipped box
        shows its object. `shape` (N, S, S) is the amodal mask: the probability that the object is
        there, visible or not. `hidden_share` (N,) is the fraction of the whole object that cannot
        be seen, inside the box or beyond it. `in_front` (N, N) is the probability that object i is
        in front of object j. It is near 0.5 where the two do not touch. `ignored` (N,) marks the
        detections that get answers of their own, but change no other's. Their `in_front` is 0.5.

    Examples:
        >>> scene = ck.explain_photo(model, photo.read(), photo.boxes)
        >>> scene["visible"].shape
        (3, 48, 48)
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
    detections = read_detections(boxes, pixels.shape[:2])
    ignored = detections.ignored(check_between("min_score", min_score, 0, 1, closed=True))
    if model not in _RUNNERS or _RUNNERS[model].image_runner.resizing != model.resizing:
        _RUNNERS[model] = PhotoRunner(ImageRunner(weakref.proxy(model), from_files=False))
    if masks is None and hasattr(boxes, "xyxy"):
        masks = getattr(boxes, "mask", None)
    if masks is not None:
        masks = read_masks(masks, detections.boxes, pixels.shape[:2])
    class_id = _class_ids(class_id, len(ignored), model)
    arrays = _RUNNERS[model](pixels, detections.boxes, class_id, ignored, masks)
    return PhotoExplanation(arrays, model.class_names)


def _checked_image(image: Any, model: CompositionalNet) -> Array:
    check_is_data(image)
    pixels, channels = np.asarray(image), {model.image_shape[2]}
    channels |= {3} if channels == {1} else set()
    if pixels.ndim != 3 or pixels.shape[2] not in channels or not pixels.size:
        raise ValueError(
            f"`image` must be one photo of shape (height, width, {max(channels)}), but has shape "
            f"{pixels.shape}. Read it with `comp_keras.data.read_image`."
        )
    check_scale([pixels], model.pixel_range, "values of `image`")
    return pixels if pixels.dtype == np.uint8 else pixels.astype("float32", copy=False)


def _class_ids(class_id: Any, count: int, model: CompositionalNet) -> Array:
    if class_id is None or not count:
        return np.full(count, -1, "int32")
    given = np.reshape(class_id, -1)
    if len(given) not in (1, count):
        raise ValueError(f"`class_id` must be one number or {count}, but has {len(given)}.")
    check_labels(given, model.num_classes, "`class_id`", binary=False)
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
        preprocess: For a backbone, as in `compositional_net`. It is needed unless the backbone
            scales its pixels itself.
        verbose: 0 hides the progress on standard error.

    Returns:
        New `Photos`, in the same order.

    Examples:
        >>> ck.add_masks(photos, model, verbose=0)[0].masks.shape
        (3, 70, 130)
    """
    if not isinstance(photos, Photos):
        raise TypeError(f"`photos` must come from `read_boxes`, but is a {type(photos).__name__}.")
    if isinstance(model, CompositionalNet) and preprocess is not None:
        raise ValueError("Leave `preprocess` out: a CompositionalNet has its own.")

    def mask_all() -> Photos:
        net, labelled = model, photos
        if not isinstance(net, CompositionalNet):
            labelled = photos.with_classes([name for name, n in photos.counts().items() if n])
            count = len(labelled.class_names)
            is_raw = preprocess is None and scales_its_input(Graph(model))
            net = compositional_net(
                model, count, preprocess=RAW if is_raw else preprocess, **_SMALLEST
            )
            net.adapt(labelled, verbose=verbose)
        numbers = match_classes(labelled.class_names, net.class_names)
        steps = loop_bar(photos, "Masks from boxes", bool(verbose), unit="photo")
        pairs = zip(steps, labelled, strict=True)
        return photos.replace(
            _with_masks(photo, net, numbers[twin.labels]) for photo, twin in pairs
        )

    return on_one_device(mask_all) if count_without_mask(photos) else photos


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
