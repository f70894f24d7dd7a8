"""Class names: checking them, and matching those of some data to those of a model."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, KeysView, Mapping, Sequence, Set
from typing import Any

import numpy as np

from comp_keras.core.aliases import Array


def match_classes(names: Sequence[str], known: Sequence[str]) -> Array:
    """Return the position of each of `names` among the `known` names, or -1 if it is not there.

    Letter case may differ, as between KITTI's `Car` and VOC's `car`. If either list has two names
    that differ only in case, those must match exactly.

    >>> match_classes(["Car", "tram"], ["bus", "car"]).tolist()
    [1, -1]
    """
    names, known = list(map(str, names)), list(map(str, known))
    exact = {canonical_name(name): number for number, name in enumerate(known)}
    ours, theirs = (Counter(map(folded_name, group)) for group in (names, known))
    loose = {
        key: number
        for number, key in enumerate(map(folded_name, known))
        if ours[key] == theirs[key] == 1
    }
    numbers = [exact.get(canonical_name(name), loose.get(folded_name(name), -1)) for name in names]
    return np.array(numbers, "int32")


def one_spelling(names: Iterable[str], kept_apart: Sequence[str] = ()) -> dict[str, str]:
    """Give names that differ only in letter case their most frequent spelling.

    Single letters stay apart, and so do names that are all in `kept_apart`.

    >>> one_spelling(["CAR", "car", "car", "a", "A"])
    {'CAR': 'car', 'car': 'car', 'a': 'a', 'A': 'A'}
    """
    counts, spellings = Counter(names), defaultdict(list)
    for name, _ in counts.most_common():
        spellings[name if len(name) == 1 else folded_name(name)].append(name)
    apart, chosen = set(kept_apart), dict[str, str]()
    for group in spellings.values():
        chosen |= {name: name if apart.issuperset(group) else group[0] for name in group}
    return {name: chosen[name] for name in counts}


def join_classes(first: Sequence[str], second: Sequence[str]) -> tuple[list[str], Array]:
    """Return the first names and then the new ones, and where each of the second is among them.

    >>> names, numbers = join_classes(["bus", "car"], ["Car", "tram"])
    >>> names, numbers.tolist()
    (['bus', 'car', 'tram'], [1, 2])
    """
    numbers = match_classes(second, first)
    new = np.flatnonzero(numbers < 0)
    numbers[new] = len(first) + np.arange(len(new))
    return [*first, *(second[row] for row in new.tolist())], numbers


def renumbering(data_names: Sequence[str], model_names: Sequence[str]) -> Array | None:
    """Return the model's number for each class of some numbered data, or None to keep the numbers.

    Classes are matched by name. Only if one side has no names, and both have as many classes, are
    they taken by number.
    """
    data, model = ([canonical_name(str(name)) for name in n] for n in (data_names, model_names))
    if data == model:
        return None
    numbers = match_classes(data, model)
    if (numbers >= 0).all():
        return None if np.array_equal(numbers, range(len(model))) else numbers
    if len(data) == len(model) and (are_numbers(data) or are_numbers(model)):
        return None
    unknown = sorted(name for name, number in zip(data, numbers, strict=True) if number < 0)
    raise ValueError(
        f"The data has the classes {unknown}, which are not among the model's {model}. Rename "
        "them, leave them out, or give the model other `class_names`."
    )


def are_numbers(names: Sequence[str]) -> bool:
    """Tell whether each class is named only by its own number."""
    return list(names) == checked_class_names(None, len(names))


def names_to_use(own: Sequence[str], data: Sequence[str], numbers_are_names: bool) -> list[str]:
    """Return a model's class names, or those of some data if the model has none and they fit.

    Args:
        own: The model's names.
        data: The data's names.
        numbers_are_names: Whether the model's class 10 is known to be the data's class "10".
            Otherwise it is the data's eleventh class, as it is for Keras, which sorts by letter.
    """
    matches_by_number = numbers_are_names and set(own) == set(data)
    takes_them = are_numbers(own) and len(data) == len(own) and not matches_by_number
    return checked_class_names(data, len(own)) if takes_them else list(own)


def checked_class_names(class_names: Any, num_classes: int) -> list[str]:
    """Return one name per class. Without names, each class is named by its number."""
    if class_names is None:
        return [str(index) for index in range(num_classes)]
    if isinstance(class_names, str) or len(names := listed_names(class_names)) != num_classes:
        raise ValueError(
            f"`class_names` must list {num_classes} names, one per class, but got {class_names!r}."
        )
    return list(map(printable, names))


def listed_names(class_names: Any) -> list[str]:
    """Return names in the order of their classes, from a list or a dict in either direction.

    >>> listed_names({"pear": 1, "apple": 0}), listed_names({"1": "pear", "0": "apple"})
    (['apple', 'pear'], ['apple', 'pear'])
    """
    if isinstance(class_names, Mapping):
        numbers = checked_class_names(None, len(class_names))
        pairs = [(str(key), str(value)) for key, value in class_names.items()]
        readings = [{number: name for name, number in pairs}, dict(pairs)]
        values_are_names = all(isinstance(value, str) for value in class_names.values())
        for names in readings[::-1] if values_are_names else readings:
            if set(names) == set(numbers):
                return [names[number] for number in numbers]
    elif not isinstance(class_names, Set) or isinstance(class_names, KeysView):
        return list(map(str, class_names))
    raise ValueError(
        "`class_names` must be a list in the order of the classes, or a dict between names and "
        f"the numbers from 0 up, but got {class_names!r}."
    )


def printable(name: str) -> str:
    """Spell out the bytes of a file name that are not UTF-8, so that it can be saved and shown."""
    return name.encode("utf-8", "backslashreplace").decode().replace("\\udc", "\\x")


def canonical_name(name: str) -> str:
    """Join each accent with its letter. macOS writes them apart, and other systems do not."""
    return unicodedata.normalize("NFC", printable(name))


def folded_name(name: str) -> str:
    """Return a name without letter case, wide letters and special spaces, for comparisons."""
    return unicodedata.normalize("NFKC", printable(name)).casefold()
