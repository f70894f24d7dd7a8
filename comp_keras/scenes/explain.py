"""`explain_photo`: checking a user's photo and boxes, and running the scene's graph on them."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Array, Size, Tensor
from comp_keras.core.arguments import check_is_data
from comp_keras.core.labels import check_labels
from comp_keras.core.photos import MAX_BOXES
from comp_keras.core.tracing import traced
from comp_keras.scenes.scene import LEAST_SIDE, clipped, explain_scene

_GRAPHS: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class Scene(dict[str, Array]):
    """The arrays of `explain_photo`. It carries the model's `class_names` along for pictures."""

    def __init__(self, arrays: Any = (), class_names: Sequence[str] = ()) -> None:
        super().__init__(arrays)
        self.class_names = list(class_names)


def explain_photo(
    model: CompositionalNet, image: Any, boxes: Any, class_id: Any = None
) -> dict[str, Array]:
    """Classify the objects of a photo, and tell what is seen of each and which is in front.

    Give all boxes of the photo at once, since each is evidence about its neighbours.

    Args:
        model: Best one that was adapted on photos. Any other takes twice as long, and knows
            neither its classes' surroundings nor their shapes.
        image: (height, width, 3) RGB, as from `read_image`.
        boxes: (N, 4) left, top, right and bottom, in pixels. They are clipped to the image.
        class_id: One class number, or one per box, to explain instead of the winners.

    Returns:
        `class_id` (N,), `probabilities` (N, classes) and `familiarity` (N,), as from `explain`.
        `visible` (N, S, S) is the probability that a place of the clipped box shows its object,
        and `shape` that the object is there, seen or not. `hidden_share` (N,) is the share of
        `shape` that is not `visible`. `in_front` (N, N) is the probability that i is in front of
        j, and 0.5 where they do not meet.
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
    scene = _graph(model, pixels)(pixels, boxes, _class_ids(class_id, len(boxes), model))
    unknown = {"familiarity": np.full(len(boxes), np.nan, "float32")}
    return Scene(unknown | {key: x.numpy() for key, x in scene.items()}, model.class_names)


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


def _graph(model: CompositionalNet, pixels: Array) -> Any:
    """Trace once per model, for photos of any size with any number of boxes."""
    graphs, reference = _GRAPHS.setdefault(model, {}), weakref.ref(model)
    key = (model.knows_boxes, model.calibrated, pixels.dtype, pixels.shape[2])
    to_grey = pixels.shape[2] != model.image_shape[2]

    def run(image: Tensor, boxes: Tensor, class_id: Tensor) -> dict[str, Tensor]:
        net = reference()
        assert net is not None and net.image_size is not None
        prepare = tf.image.rgb_to_grayscale if to_grey else tf.identity
        return explain_scene(net, image, boxes, class_id, net.image_size, prepare)

    if key not in graphs:
        photo = tf.TensorSpec((None, None, pixels.shape[2]), pixels.dtype)
        signature = [photo, tf.TensorSpec((None, 4)), tf.TensorSpec((None,), "int32")]
        graphs[key] = traced(run, input_signature=signature)
    return graphs[key]
