"""Running the painted pictures through the backbone, each once."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from comp_keras.compnet.adaptation.corpus import Example, FeatureDataset
from comp_keras.compnet.adaptation.paint import TRUNCATED, AugmentedImage
from comp_keras.compnet.adaptation.sample import TrainingSubset
from comp_keras.compnet.auto.thin_filter import ThinFilter
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.core.aliases import Array, Shape
from comp_keras.core.sequences import read_ahead
from comp_keras.core.tensors import traced
from comp_keras.data.resizing import shrink_array

_BATCH_SIZE = 16
Picture = TypeVar("Picture")


def extract_corpus(
    sample: TrainingSubset,
    backgrounds: Iterable[Array],
    white_and_noise: Iterable[Iterable[Array]],
    copies: Iterable[AugmentedImage],
    thin_filter: ThinFilter | None,
) -> FeatureDataset:
    """Add the features of (H, W, channels) images and of copies to the sample's store.

    The copies go through the thin filter first, as images will when the model is used.
    """
    store = sample.store

    def rows_of(images: Iterable[Array]) -> list[int]:
        batches = _batches(images, lambda image: image.shape)
        return [row for batch in batches for row in store.extend(np.stack(batch))]

    background_rows = rows_of(backgrounds)
    plain_rows = [rows_of(group) for group in white_and_noise]
    mend = thin_filter and traced(thin_filter.__call__, reduce_retracing=True)
    examples = list(sample.difficult)
    for batch in _batches(copies, lambda copy: copy.image.shape):
        images = np.stack([copy.image for copy in batch])
        thin = np.zeros(images.shape[:3], "float32")
        if mend:
            images, thin = map(np.asarray, mend(images))
        for row, copy, found in zip(store.extend(images), batch, thin, strict=True):
            examples.append(_as_example(store, row, copy, found))
    return FeatureDataset(store, sample.examples, examples, background_rows, plain_rows)


def _as_example(store: FeatureStore, row: int, copy: AugmentedImage, thin: Array) -> Example:
    """Describe a stored copy, of which the (H, W) shares `thin` were painted out."""
    left = copy.mask * (1 - thin)
    return dataclasses.replace(
        copy.source,
        row=row,
        kind=copy.kind,
        framing=None if copy.kind == TRUNCATED else copy.source.framing,
        hidden_share=float(copy.mask.mean()),
        thin_share=float(thin.mean()),
        masks=[shrink_array(left, store.grid([row], layer)) for layer in range(store.columns)],
    )


def _batches(
    pictures: Iterable[Picture], shape_of: Callable[[Picture], Shape]
) -> Iterator[list[Picture]]:
    """Yield batches of one shape each. The next one is painted while the backbone runs."""

    def batches_of_one_shape() -> Iterator[list[Picture]]:
        for _, alike in itertools.groupby(pictures, shape_of):
            while batch := list(itertools.islice(alike, _BATCH_SIZE)):
                yield batch

    return read_ahead(batches_of_one_shape())
