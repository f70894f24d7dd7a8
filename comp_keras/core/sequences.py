"""Batching, thinning out and prefetching of plain Python sequences."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield lists of `size` items. The last list may be shorter."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def at_most(count: int, rows: Sequence[Any]) -> list[Any]:
    """Return `count` of the rows, evenly spread from first to last, or all if there are fewer."""
    count = min(count, len(rows))
    return [rows[number * len(rows) // count] for number in range(count)]


def read_ahead(batches: Iterable[Item]) -> Iterator[Item]:
    """Prepare the next batch on another thread, while the caller works on the current one."""
    remaining = iter(batches)
    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(next, remaining, None)
        while (batch := upcoming.result()) is not None:
            upcoming = reader.submit(next, remaining, None)
            yield batch
