"""The audit of a data set: the objects that are most worth a look, in three ranked lists."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from matplotlib.figure import Figure

from comp_keras.core.aliases import Array

WRONG_LABEL, MOST_HIDDEN, LEAST_FAMILIAR = "wrong_label", "most_hidden", "least_familiar"
PICTURES_PER_LIST = 12  # This limit keeps the page small.
LISTED_FRACTION = 0.05  # A list holds this fraction of the objects, and at least those pictured.

Draw = Callable[[], Figure]
Item = TypeVar("Item")


class Highest(Generic[Item]):
    """Keeps the items with the highest scores, and yields the highest first."""

    def __init__(self, count: int) -> None:
        # The lowest score is on top of the heap. Of equal scores, the earlier item ranks higher.
        self._heap: list[tuple[float, int, Item]] = []
        self._count, self._numbers = count, itertools.count(step=-1)

    def add(self, score: float, item: Item) -> None:
        heapq.heappush(self._heap, (score, next(self._numbers), item))
        if len(self._heap) > self._count:
            heapq.heappop(self._heap)

    def __iter__(self) -> Iterator[Item]:
        return (item for *_, item in sorted(self._heap, reverse=True))


class Place(NamedTuple):
    """Where an object is. One that fills its image has only a file."""

    file: Path
    number: int | None = None  # Its position among the boxes of its photo.
    box: Sequence[float] = (math.nan,) * 4

    def __str__(self) -> str:
        if self.number is None:
            return str(self.file)
        return f"{self.file} object {self.number}, box {' '.join(f'{x:.0f}' for x in self.box)}"


class Entry(NamedTuple):
    """One labelled object, and what the model makes of it. What is not known is NaN or empty."""

    place: Place
    label: str
    label_probability: float
    rival: str  # The likeliest class other than the label.
    rival_probability: float
    doubt: float  # The log odds against the label.
    hidden_share: float = math.nan
    familiarity: float = math.nan

    def score(self, ranking: str) -> float:
        """Return how high the object stands in one of the lists."""
        scores = {
            WRONG_LABEL: self.doubt,
            MOST_HIDDEN: self.hidden_share,
            LEAST_FAMILIAR: -self.familiarity,
        }
        return scores[ranking]


class Audit:
    """Collects an entry for every object, and the pictures of those that lead a list."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self.pictured = {
            ranking: Highest[tuple[Entry, Draw]](PICTURES_PER_LIST)
            for ranking in (WRONG_LABEL, MOST_HIDDEN, LEAST_FAMILIAR)
        }

    def add(self, entry: Entry, draw: Draw) -> None:
        self._entries.append(entry)
        for ranking, pictured in self.pictured.items():
            if not math.isnan(score := entry.score(ranking)):
                pictured.add(score, (entry, draw))

    def rows(self) -> Iterator[list[Any]]:
        """Yield all lists as rows of `COLUMNS`. Each list starts with its pictured objects."""
        count = max(PICTURES_PER_LIST, math.ceil(LISTED_FRACTION * len(self._entries)))
        for ranking in self.pictured:
            listed = Highest[Entry](count)
            for entry in self._entries:
                if not math.isnan(score := entry.score(ranking)):
                    listed.add(score, entry)
            for rank, entry in enumerate(listed, start=1):
                file, number, box = entry.place
                place = [str(file), math.nan if number is None else number, *box]
                yield [ranking, rank, *place, *entry[1:]]


COLUMNS = ("list", "rank", "file", "object", "xmin", "ymin", "xmax", "ymax", *Entry._fields[1:])


def object_entry(
    place: Place, label: int, outputs: dict[str, Array], class_names: Sequence[str]
) -> Entry:
    """Describe an object that has one class, from the model's outputs for it."""
    probabilities = outputs["probabilities"]
    own, rival, rival_name = float(probabilities[label]), math.nan, ""
    if len(class_names) > 1:
        number = int(np.where(np.arange(len(class_names)) == label, -1, probabilities).argmax())
        rival, rival_name = float(probabilities[number]), class_names[number]
    extras = (float(outputs.get(key, math.nan)) for key in ("hidden_share", "familiarity"))
    return Entry(place, class_names[label], own, rival_name, rival, _log_odds(rival, own), *extras)


def photo_entry(file: Path, name: str, is_labelled: bool, probability: float) -> Entry:
    """Describe a multi-label photo by one class, which it is labelled with or not."""
    doubt = _log_odds(1 - probability, probability)
    if is_labelled:
        return Entry(Place(file), name, probability, "", math.nan, doubt)
    return Entry(Place(file), "", math.nan, name, probability, -doubt)


def _log_odds(first: float, second: float) -> float:
    return math.log((first + 1e-30) / (second + 1e-30))
