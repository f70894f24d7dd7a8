"""Classifying image files, one record for each."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from comp_keras.compnet.batches import read_ahead
from comp_keras.compnet.inference import GAUGED
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.classifier import BATCH_SIZE, PixelClassifier
from comp_keras.explaining.plots import plot_hidden
from comp_keras.pixels.files import list_files, read_image
from comp_keras.workflows.outputs import Pictures

PRESENT = 0.5  # A multi-label model's classes are listed from this probability up.

Record = dict[str, Any]  # As `predict --json` prints it.


class _Loaded(NamedTuple):
    path: Path
    resized: Tensor
    image: Any  # The whole one, if a map is to be drawn on it.


def list_inputs(inputs: Sequence[Path]) -> list[tuple[Path, list[Path]]]:
    """Return each file or folder with its images, before any map is written among them."""
    return [(given, list_files(given)[0] if given.is_dir() else [given]) for given in inputs]


def predict_files(
    classifier: PixelClassifier,
    listed: Sequence[tuple[Path, list[Path]]],
    maps: Pictures | None = None,
    top: int | None = None,
) -> Iterator[Record | Exception]:
    """Yield a record for each image from `list_inputs`, or the error that it gave.

    With `maps`, each image's occlusion map is drawn into that folder. With `top`, a record
    lists that many of the likeliest classes.
    """
    batches = read_ahead(_batches(classifier, listed, keep_images=bool(maps)))
    for batch in batches:
        resized = [entry.resized for entry in batch if isinstance(entry, _Loaded)]
        outputs = classifier.classify_resized(resized) if resized else {}
        rows = (dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True))
        for entry in batch:
            if isinstance(entry, Exception):
                yield entry
                continue
            row = next(rows)
            record = describe(entry.path, row, classifier, top)
            if maps:
                title = "\n".join(verdict({**record, "top": None}))
                picture = plot_hidden(entry.image, row["occlusion"], title)
                record["map"] = str(maps.save(picture, entry.path.stem, "occlusion"))
            yield record


def _batches(
    classifier: PixelClassifier, listed: Sequence[tuple[Path, list[Path]]], keep_images: bool
) -> Iterator[list[_Loaded | Exception]]:
    """Read and resize the files. Whole images are large, so those that are kept come singly."""

    def entries() -> Iterator[_Loaded | Exception]:
        for given, paths in listed:
            if not paths:
                yield ValueError(f"{given} holds no images. Check the path.")
            for path in paths:
                try:
                    image = read_image(path)
                except (ValueError, OSError) as error:
                    yield error
                    continue
                yield _Loaded(path, classifier.resize(image), image if keep_images else None)

    remaining = entries()
    while batch := list(itertools.islice(remaining, 1 if keep_images else BATCH_SIZE)):
        yield batch


def verdict(record: Record) -> list[str]:
    """Say in a few words what a record holds: its classes, and then its gauges if it has any."""
    shown = [(entry["class_name"], entry["probability"]) for entry in record.get("top") or [record]]
    if record.get("classes") and not record.get("top"):
        shown = list(record["classes"].items())
    phrases = [", ".join(f"{name} {share:.1%}" for name, share in shown)]
    if not math.isnan(record.get("hidden_share", math.nan)):
        phrases.append(f"{record['hidden_share']:.0%} hidden")
        if not math.isnan(record["familiarity"]):
            phrases[-1] += f", familiarity {record['familiarity']:.2f}"
    if record.get("behind"):
        phrases.append(f"behind {', '.join(f'#{other}' for other in record['behind'])}")
    return phrases


def describe(
    path: Path, outputs: dict[str, Array], classifier: PixelClassifier, top: int | None
) -> Record:
    """Return the record of one image's or one object's outputs."""
    probabilities = outputs["probabilities"]
    order = (-probabilities).argsort(kind="stable")
    ranked = [(classifier.class_names[number], float(probabilities[number])) for number in order]
    record: Record = {"file": str(path), "class_name": ranked[0][0], "probability": ranked[0][1]}
    if classifier.multi_label:
        record["classes"] = {name: share for name, share in ranked if share >= PRESENT}
    if top:
        record["top"] = [{"class_name": name, "probability": p} for name, p in ranked[:top]]
    if "occlusion" in outputs:  # Every CompositionalNet's records have the same keys.
        record |= dict.fromkeys(GAUGED, math.nan)
    return record | {key: float(value) for key, value in outputs.items() if value.ndim == 0}
