"""The meaning of single values in label files: flags, occlusion levels and sizes."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from comp_keras.core.aliases import Size
from comp_keras.data.formats.annotations import Annotation, as_number

UNKNOWN_OCCLUSION = 3  # KITTI's level for "unknown", which `Photo.occluded` follows.

_YES = ("true", "yes", "y")
# The phrases for the occlusion levels 0, 1 and 2, such as OVIS's `slight_occlusion`.
_HIDDEN = r"( (occluded|occlusion|hidden|covered))?"
_LEVEL_PHRASES = (
    re.compile(
        rf"|false|n|none|null|(no|not|non){_HIDDEN}|(un|non) ?occluded"
        r"|((fully|completely) )?visible"
    ),
    re.compile(
        r"true|y|yes|occluded|(mostly|largely|partly|partially) visible"
        rf"|(part(ly|ial|ially)?|(s?light|moderate)(ly)?|low|medium){_HIDDEN}"
    ),
    re.compile(
        r"(not |in|(barely|hardly|slightly) )visible|hidden"
        rf"|((large|severe|most|high|complete|total)(ly)?|heav(y|ily)|fully?){_HIDDEN}"
    ),
)


def as_flag(value: Any) -> bool:
    """Parse a yes-or-no value. Any level or fraction above 0 means yes."""
    return as_number(value) > 0 or str(value).strip().lower() in _YES


def as_fraction(value: Any) -> float:
    """Parse a number from 0 to 1. Return NaN for anything else, such as MOT's -1."""
    return number if 0 <= (number := as_number(value)) <= 1 else math.nan


def as_occlusion(value: Any) -> int:
    """Parse a flag, a level, a word or the hidden fraction into a level of `Photo.occluded`.

    >>> [as_occlusion(value) for value in ("false", True, "2", "heavy", 0.3, -1, 4)]
    [0, 1, 2, 2, 1, 3, 2]
    """
    if math.isnan(number := as_number(value)):
        text = re.sub(r"[\s_-]+", " ", str(value).lower()).strip()
        levels = (level for level, words in enumerate(_LEVEL_PHRASES) if words.fullmatch(text))
        return next(levels, UNKNOWN_OCCLUSION)
    if number in (0, 1, 2, UNKNOWN_OCCLUSION):
        return int(number)
    return UNKNOWN_OCCLUSION if number < 0 else 1 if number <= 0.5 else 2


def as_size(height: Any, width: Any) -> Size | None:
    """Parse an image's stated size. Return None if it is absent or 0, as some tools write it."""
    height, width = as_number(height), as_number(width)
    return (int(height), int(width)) if 1 <= height < math.inf and 1 <= width < math.inf else None


# The field of `Annotation` that each attribute sets, and how its value is parsed.
_ATTRIBUTES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    **dict.fromkeys(("truncated", "istruncated", "is_truncated"), ("truncated", as_flag)),
    **dict.fromkeys(("difficult", "isdifficult", "is_difficult"), ("difficult", as_flag)),
    **dict.fromkeys(
        ("occluded", "isoccluded", "is_occluded", "occlusion"), ("occluded", as_occlusion)
    ),
    **dict.fromkeys(("iscrowd", "isgroupof"), ("ignored", as_flag)),
    **dict.fromkeys(("score", "confidence", "conf"), ("scores", as_number)),
    "visibility": ("visibility", as_fraction),
}


def set_attributes(annotation: Annotation, *groups: Any) -> None:
    """Copy the known attributes of an object, in any letter case, from mappings of name to value.

    CVAT writes its own `occluded` of 0 beside the attributes that a user has defined. So a later
    value replaces an earlier one only if it says more than 0 or unknown.
    """
    for group in groups:
        for key, value in group.items() if isinstance(group, Mapping) else ():
            if known := _ATTRIBUTES.get(key.lower()):
                field, parse = known
                parsed, earlier = parse(value), getattr(annotation, field)
                is_unknown = field == "occluded" and parsed == UNKNOWN_OCCLUSION
                if earlier is None or (parsed > 0 and not is_unknown):
                    setattr(annotation, field, parsed)
