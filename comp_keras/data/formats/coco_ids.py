"""COCO's ids. They are kept exactly as stated, because `COCOeval` tells 7 from "7"."""

from collections.abc import Iterable
from typing import Any

Id = Any  # A number or a text.


class IdIndex:
    """Finds the listed id that a reference means. Exporters mix 1, 1.0 and "1" in one file."""

    def __init__(self, ids: Iterable[Id]) -> None:
        self._exact = {key: key for key in ids}
        self._loose = {loose_id(key): key for key in reversed(self._exact)}

    def find(self, reference: Any) -> Id | None:
        key = as_id(reference)
        return self._exact[key] if key in self._exact else self._loose.get(loose_id(key))


def is_coco(content: Any) -> bool:
    sections = ("images", "annotations", "categories")
    return isinstance(content, dict) and all(isinstance(content.get(k), list) for k in sections)


def as_id(value: Any) -> Id:
    """Return a value as it is, unless it cannot serve as an id, as a list or a NaN cannot."""
    is_usable = isinstance(value, int | str) or (isinstance(value, float) and value == value)
    return value if is_usable else "none"


def loose_id(key: Id) -> int | str:
    """Return an id as a whole number if it is one in any spelling, or else as text."""
    if isinstance(key, int):
        return key
    text = str(key).strip().removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 100 else text
