"""What `fit` does before its epochs: survey the data, set the discount, fit the head, cache."""

import math
from collections.abc import Sequence

import keras

from comp_keras.backbones.graph import Slot
from comp_keras.core import distribution
from comp_keras.core.aliases import Size, Tensor
from comp_keras.data.datasets import is_stream
from comp_keras.models.base import Wrapper
from comp_keras.models.fit_data import Files, FitCall, LabelledData
from comp_keras.teaching import head, passes
from comp_keras.teaching.backgrounds import BackgroundClassifier, BackgroundReader, Discount
from comp_keras.teaching.survey import Survey

# These limits bound time and memory, and were set by hand.
_MOST_IMAGES, _MOST_PER_CLASS = 10_000, 50  # A survey stops at the larger, unless it is cached.
_MOST_CACHED_BYTES = 2**31


def prepare(
    model: Wrapper, call: FitCall, given: Sequence[LabelledData | None], size: Size
) -> Slot | None:
    """Do what is due. If the call's data is now features, return the slot that they belong to.

    Args:
        model: The `TaughtModel` to train.
        call: The call of `fit`, with its data checked and served as batches of images.
        given: The training and the validation data, before folders and photos were served.
        size: That of the images.
    """
    graph, options = model.graph, call.options
    fixed = _cacheable(model, size, given)
    early, dense = None, None
    if model.adds_terms:
        early = BackgroundReader.early(graph, model.stem(True).end, size)
        if not (model.has_trained or options.get("initial_epoch")):
            dense = head.dense_on_pooled(graph, model.last_map.slot)
    if (end := fixed or (dense and dense.inputs[0]) or (early and early.slot)) is None:
        return None

    def surveyed(
        data: LabelledData, how: str, swaps: float, reader: BackgroundReader | None
    ) -> Survey:
        def encode(x: dict[str, Tensor], y: Tensor) -> passes.Results:
            if data is call.training or "masks" in x:
                x = passes.draw(model, x, y, how, swaps, generator)
            with keras.StatelessScope():
                return passes.encode(model, x, end, reader, with_objects=bool(fixed or dense))

        limit = None if fixed else max(_MOST_IMAGES, _MOST_PER_CLASS * model.num_classes)
        steps = data.steps and data.steps * options.get("epochs", 1)
        verbose = bool(options.get("verbose", "auto"))
        return Survey.of(data, encode, limit, steps, model.seed, verbose)

    generator = keras.random.SeedGenerator(model.seed)
    # Beside the discount, swaps that stay the same in every epoch did harm in trials.
    swap_share = model.swap_share if fixed and not early else 0
    survey = surveyed(call.training, "random", swap_share, early)
    classifier = survey.background_classifier(model.num_outputs) if early else None
    _set_discount(model, classifier, early)
    if dense is not None:
        class_weight = options.get("class_weight") or {}
        survey.fit_head(graph, end, dense, classifier, class_weight, model.gamma)
    if fixed is not None:
        call.training = survey.as_data(given[0], classifier)
        if call.validation is not None and _count(given[1]):
            call.validation = surveyed(call.validation, "largest", 0, None).as_data(given[1], None)
    return fixed


def _cacheable(model: Wrapper, size: Size, given: Sequence[LabelledData | None]) -> Slot | None:
    """Return the slot at which the features can be computed once for all epochs, or None."""
    if not _count(given[0]) or model.objects == "all":
        return None
    slot = head.fixed_features(model.graph, model.last_map.slot, (*size, model.image_shape[2]))
    if slot is None:
        return None
    # The scenes, the objects and the backgrounds each take four bytes per value.
    needed = 3 * 4 * sum(map(_count, given)) * math.prod(slot.shape[1:])
    return slot if needed <= _MOST_CACHED_BYTES else None


def _count(data: LabelledData | None) -> int:
    """Return how many images each epoch has, or 0 if they may differ between epochs."""
    if data is None or is_stream(data.x) or data.steps:
        return 0
    return len(data.x if isinstance(data.x, Files) else keras.tree.flatten(data.x)[0])


def _set_discount(
    model: Wrapper, classifier: BackgroundClassifier | None, reader: BackgroundReader | None
) -> None:
    discount, strategy = model.discount, model.distribute_strategy
    if classifier is None or reader is None:
        discount = None
    else:
        follows = head.trains(model.graph.steps_for([reader.slot]))
        if discount is None or (discount.reader, discount.follows) != (reader, follows):
            with strategy.scope():
                discount = Discount(model.graph, reader, model.num_classes, follows)
        discount.take(classifier)
        distribution.copy_from_chief(strategy, discount.variables)
    if discount is not model.discount:
        model.discount, model.train_function = discount, None  # Keras then traces the step again.
