"""Running the painted pictures through the backbone, each once."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from comp_keras.compnet.adaptation.corpus import Corpus, Example
from comp_keras.compnet.adaptation.paint import Copy
from comp_keras.compnet.adaptation.sample import Sample
from comp_keras.compnet.batches import read_ahead
from comp_keras.compnet.features.store import FeatureStore
from comp_keras.core.aliases import Array
from comp_keras.pixels.resizing import shrink_array

_BATCH_SIZE = 16
Picture = TypeVar("Picture")


def extract_corpus(
    sample: Sample,
    backgrounds: Iterable[Array],
    white_and_noise: Iterable[Iterable[Array]],
    copies: Iterable[Copy],
) -> Corpus:
    """Add the features of (H, W, channels) images and of copies to the sample's store."""
    store = sample.store

    def rows_of(images: Iterable[Array]) -> list[int]:
        return [row for row, _ in _add_all(store, images, lambda image: image)]

    background_rows = rows_of(backgrounds)
    plain_rows = [rows_of(group) for group in white_and_noise]
    stored_copies = _add_all(store, copies, lambda copy: copy.image)
    examples = [_as_example(store, row, copy) for row, copy in stored_copies]
    return Corpus(store, sample.examples, examples, background_rows, plain_rows)


def _as_example(store: FeatureStore, row: int, copy: Copy) -> Example:
    masks = [shrink_array(copy.mask, store.grid([row], layer)) for layer in range(store.columns)]
    return dataclasses.replace(copy.source, row=row, masks=masks)


def _add_all(
    store: FeatureStore, pictures: Iterable[Picture], image_of: Callable[[Picture], Array]
) -> Iterator[tuple[int, Picture]]:
    """Yield each picture with its new row. The next batch is painted while the backbone runs."""

    def batches_of_one_shape() -> Iterator[list[Picture]]:
        for _, alike in itertools.groupby(pictures, lambda picture: image_of(picture).shape):
            while batch := list(itertools.islice(alike, _BATCH_SIZE)):
                yield batch

    for batch in read_ahead(batches_of_one_shape()):
        rows = store.extend(np.stack([image_of(picture) for picture in batch]))
        yield from zip(rows, batch, strict=True)
