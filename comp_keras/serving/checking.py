"""The check before an export is written: each of its outputs is compared with the Keras model's.

A correct export does not give the very same numbers. It rounds differently, and in a near tie that
is enough to choose another class or mixture, and so another occlusion map. An output therefore
passes if it is close to what the Keras model gives for some way of breaking such a tie.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from comp_keras.compnet.amodal.explain import PhotoRunner
from comp_keras.compnet.inference import describe
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Array, Size, Tensor
from comp_keras.data.clutter import clutter_image
from comp_keras.models.image_runner import ImageRunner

Outputs = Mapping[str, Tensor]  # Named outputs, each with one row per image or box.
_LABELS = ("class_id", "class_name")


class Tolerance(NamedTuple):
    """How far an export may be from the Keras model. A map is judged by its root mean square."""

    fraction: float  # For the outputs that run from 0 to 1.
    log_odds: float  # For the occlusion map.
    tie: float  # Two mixtures tie if their scores differ by less than this fraction.
    remedy: str  # What to do if the Keras model is sound, and the export is still too far off.


# These were set by hand. The first leaves room for 16-bit arithmetic in the backbone, and the
# second catches only a broken file, since 8 bits can change single answers a lot.
FLOAT = Tolerance(0.02, 0.2, 0.01, "A layer computes something else there. Try another format.")
EIGHT_BITS = Tolerance(0.5, 2.0, 0.2, "The weights do not bear rounding. Leave `quantize` out.")


def sample_images(size: Size) -> Array:
    """Return four uint8 images: clutter, the same behind slats, and another such pair.

    The slats are there to set off the thin filter.
    """
    rng, slats = np.random.default_rng(0), np.indices(size).sum(axis=0) % 16 < 5
    plain = [np.asarray(tf.image.resize(clutter_image(rng), size), "uint8") for _ in range(2)]
    return np.stack([x for image in plain for x in (image, np.where(slats[..., None], 240, image))])


def sample_boxes(size: Size) -> Array:
    """Return two boxes that overlap, for an image of that size."""
    fractions = np.array([[0, 0, 0.7, 0.8], [0.4, 0.3, 1, 1]])
    return (fractions * np.tile(size[::-1], 2)).astype("float32")


def check_images(
    served: Outputs, runner: ImageRunner, images: Array, where: str, tolerance: Tolerance = FLOAT
) -> None:
    """Raise an error unless `served` is the model's answer to the `sample_images`.

    `where` names the export in that error.
    """
    pixels = runner.resize(tf.constant(images, "float32"))

    def answers() -> Iterator[Outputs]:
        yield runner(pixels)
        if isinstance(runner.model, CompositionalNet):
            prepared = runner.prepare(pixels)
            yield from _other_winners(runner.model, prepared, served["class_id"], tolerance.tie)

    _compare(served, answers, runner, where, tolerance)


def check_boxes(
    served: Outputs, runner: ImageRunner, image: Array, boxes: Array, where: str
) -> None:
    """As `check_images`, for the `sample_boxes` of one photo."""

    def answers() -> Iterator[Outputs]:
        for class_id in (None, served["class_id"]):
            yield PhotoRunner(runner).run(tf.constant(image), tf.constant(boxes), class_id)

    _compare(served, answers, runner, where, FLOAT)


def _other_winners(
    model: CompositionalNet, images: Tensor, class_id: Tensor, tie: float
) -> Iterator[Outputs]:
    """Explain the given classes, while each mixture and occluder in turn wins its ties."""
    images, inpainted = model.inpaint(images)
    features = model.backbone_features(images)
    prediction = model.classify(features)
    for head, scores in enumerate(prediction.head_scores):
        for mixture, occluder in np.ndindex(*scores.pair_scores.shape[2:]):
            pairs, head_scores = np.array(scores.pair_scores), list(prediction.head_scores)
            pairs[:, :, mixture, occluder] += tie * (1 + np.abs(pairs.max(axis=(2, 3))))
            head_scores[head] = scores._replace(pair_scores=tf.constant(pairs))
            favoured = prediction._replace(head_scores=head_scores)
            yield describe(model.sublayers, features, favoured, inpainted, tf.constant(class_id))


def _compare(
    served: Outputs,
    answers: Callable[[], Iterator[Outputs]],
    runner: ImageRunner,
    where: str,
    tolerance: Tolerance,
) -> None:
    """Raise an error if an output is far from all `answers`. The first is the model's own."""
    served = {key: np.asarray(values) for key, values in served.items()}
    gaps: dict[str, Array] = {}
    for answer in answers():
        for key in served.keys() - _LABELS:
            gaps[key] = np.minimum(gaps.get(key, np.inf), _row_gaps(served[key], answer[key]))
        wrong = [key for key in sorted(gaps) if _is_too_far(key, gaps[key], tolerance)]
        if not wrong:
            break
    if wrong:
        faults = " and ".join(f"`{key}` is off by {gaps[key].max():.2g}" for key in wrong)
        cause = _fault_of_model(next(answers()), next(answers())) or tolerance.remedy
        raise ValueError(f"Nothing was exported: in {where}, {faults}. {cause}")
    if not _has_right_labels(served, runner):
        raise ValueError(
            f"Nothing was exported: in {where}, `class_id` or `class_name` is not that of the "
            f"most likely class. {tolerance.remedy}"
        )


def _row_gaps(served: Array, expected: Tensor) -> Array:
    """Return each row's largest difference, or for a map the root mean square of them."""
    if served.shape != tuple(expected.shape):
        return np.full(len(expected), np.inf)
    gaps = np.abs(served - np.asarray(expected, "float64")).reshape(len(served), -1)
    return np.sqrt(np.mean(gaps**2, axis=1)) if served.ndim > 2 else gaps.max(axis=1)


def _is_too_far(key: str, gaps: Array, tolerance: Tolerance) -> bool:
    """Tell whether an output is NaN, or is off for both samples of one kind.

    A single sample may lie on a threshold by chance, such as that of the thin filter's alarm.
    """
    limit = tolerance.log_odds if key == "occlusion" else tolerance.fraction
    return not gaps.reshape(2, -1).min(axis=0).max() <= limit


def _has_right_labels(served: Outputs, runner: ImageRunner) -> bool:
    probabilities, class_id = served["probabilities"], served["class_id"]
    is_chosen = np.arange(probabilities.shape[1]) == class_id[:, None]
    chosen = np.where(is_chosen, probabilities, -1).max(axis=1)
    if not np.allclose(chosen, probabilities.max(axis=1), atol=1e-4):
        return False
    names = [runner.class_names[number].encode() for number in class_id]
    return list(served.get("class_name", names)) == names


def _fault_of_model(first: Outputs, second: Outputs) -> str | None:
    """Say what is wrong with the Keras model, from two answers to the same input, if anything."""
    if not all(np.isfinite(values).all() for values in first.values()):
        return "The Keras model itself gives NaN or infinity. Look for such weights."
    if not all(np.allclose(first[key], second[key], atol=1e-4) for key in first):
        return "The Keras model itself is random. Look for a layer called with `training=True`."
    return None
