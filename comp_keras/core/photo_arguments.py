"""Photos as an argument of `adapt` or `fit`: their split, and their classes under a model's."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from comp_keras.core.arguments import checked_class_names
from comp_keras.core.photos import Photos


def refuse_beside_photos(**arguments: Any) -> None:
    for name in (name for name, value in arguments.items() if value is not None):
        raise ValueError(f"Leave `{name}` out: photos bring their labels, and are read whole.")


def split_photos(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """Return `fit`'s training and validation data. Photos take `validation_split` away."""
    x, validation = arguments.get("x"), arguments.get("validation_data")
    share = arguments.pop("validation_split", 0) if isinstance(x, Photos) else 0
    if isinstance(x, Photos) and share and validation is None:
        end = math.floor(len(x) * (1 - share))
        if not 0 < end < len(x):
            raise ValueError(f"`validation_split={share}` leaves a part of the photos empty.")
        return x[:end], x[end:]
    return x, validation


def adopted_names(class_names: Sequence[str], photos: Photos) -> list[str]:
    """Return a model's class names, or the photos' if it has none yet."""
    unnamed = list(class_names) == checked_class_names(None, len(class_names))
    if not unnamed or set(class_names) <= set(photos.class_names):
        return list(class_names)
    if len(photos.class_names) != len(class_names):
        raise ValueError(
            f"The model has {len(class_names)} classes without names, but the photos have "
            f"{len(photos.class_names)}. Make it with `class_names=photos.class_names`."
        )
    return list(photos.class_names)


def matched_photos(photos: Photos, names: list[str], needs_all: bool = False) -> Photos:
    """Number the objects as a model does, and report those that it has no class for."""
    matched = photos.with_classes(names)
    missing = [name for name, count in matched.counts().items() if not count]
    if len(missing) == len(names) or (missing and needs_all):
        found = [name for name, count in photos.counts().items() if count]
        raise ValueError(
            f"{photos.source} has no box of the model's classes {missing}. Classes are matched by "
            f"name: make the model with `class_names` from {found}."
        )
    counts = zip(photos.counts().items(), photos.numbers_in(names), strict=True)
    if others := {name: count for (name, count), number in counts if count and number < 0}:
        warnings.warn(
            f"Left out the boxes of classes that the model lacks: {others}.", stacklevel=4
        )
    return matched
