"""Batching, thinning out, shuffling and prefetching of plain Python sequences."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from comp_keras.core.aliases import Array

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


def stable_key(seed: int, content: bytes) -> int:
    """Return a random number of 64 bits that is always the same for one seed and content."""
    return int.from_bytes(hashlib.sha256(b"%d %b" % (seed, content)).digest()[:8])


def stable_order(keys: Sequence[int] | Array, rng: np.random.Generator) -> Array:
    """Return the indices of some `stable_key`s in a random order.

    For one state of `rng`, two keys come in the same order whatever other keys there are.
    """
    odd = rng.integers(2**64, dtype="uint64") | np.uint64(1)
    return np.argsort(np.asarray(keys, "uint64") * odd, kind="stable")


def read_ahead(batches: Iterable[Item]) -> Iterator[Item]:
    """Prepare the next batch on another thread, while the caller works on the current one."""
    remaining = iter(batches)
    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(next, remaining, None)
        while (batch := upcoming.result()) is not None:
            upcoming = reader.submit(next, remaining, None)
            yield batch
