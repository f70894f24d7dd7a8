"""What `comp-keras teach` measures on held-out images, before and after teaching.

That is the reliance on backgrounds, or for a multi-label model the mAP in and out of context.
"""

import dataclasses
from typing import Any

import numpy as np

from comp_keras.cli.outputs import note
from comp_keras.core.aliases import Array
from comp_keras.data import repeats
from comp_keras.data.folders import ImageFolder, take_rows
from comp_keras.data.photos import Photos, largest_areas
from comp_keras.evaluation import reliance
from comp_keras.evaluation.context import context_precision
from comp_keras.models.fit_data import Files
from comp_keras.teaching.model import TaughtModel

# These were set by hand.
MIN_HELD_OUT = 20  # Fewer say too little to be worth taking them out of training.
MAX_HELD_OUT = 300  # The mAP holds them all in memory, and classifies them many times.
_TOLERANCE = 0.3  # For `similar_pictures`. It is wide, since there are no features to go by.
_SHARE, _MULTI_LABEL_SHARE = 0.2, 0.1  # The first is larger, since few backgrounds are unusual.


def first_labels(data: Files) -> Array:
    """Return each image's class, or for a photo that of its largest object."""
    return largest_areas(data).argmax(axis=1) if isinstance(data, Photos) else data.labels


def hold_out(
    data: ImageFolder | Photos, share: float | None, multi_label: bool, seed: int
) -> tuple[Any, Any]:
    """Return the images to train on, and those to measure on, or None if they would be too few.

    Near-duplicates stay on one side.
    """
    share = (_MULTI_LABEL_SHARE if multi_label else _SHARE) if share is None else share
    count = min(round(share * len(data)), MAX_HELD_OUT)
    if count < MIN_HELD_OUT:
        return data, None
    labels, rows = first_labels(data), range(len(data))
    read = (lambda row: data[row].read()) if isinstance(data, Photos) else data.read
    small = np.concatenate([repeats.thumbnails(read(row)[None]) for row in rows])
    groups = repeats.groups_of(len(data), repeats.similar_pictures(small, labels, _TOLERANCE))
    ends = np.round(np.cumsum(np.bincount(labels)) * count / len(data))
    order = np.random.default_rng(seed).permutation(len(data))
    chosen = repeats.hold_out_groups(groups, labels, np.diff(ends, prepend=0), order)
    if chosen.sum() < min(count / 2, MIN_HELD_OUT):
        return data, None
    return take_rows(data, np.flatnonzero(~chosen)), take_rows(data, np.flatnonzero(chosen))


def measure(model: TaughtModel, data: Files | None) -> dict[str, Any]:
    """Return the result as JSON data. It is empty if the images cannot show anything."""
    if data is None:
        return {}
    shown = np.sign(largest_areas(data)) if isinstance(data, Photos) else None
    if model.multi_label:
        if not np.ptp(shown, axis=0).any():  # type: ignore[arg-type]
            return {}
        note(f"Measuring on {len(data)} photos, in and out of context.")
        return {"photos": len(data), "mAP": context_precision(model, data)}
    labels = first_labels(data)
    if not reliance.is_measurable(labels if shown is None else labels[shown.sum(axis=1) == 1]):
        return {}
    note(f"Measuring the reliance on backgrounds on {len(data)} images.")
    report = reliance.background_reliance(model, data)
    return {name: values.tolist() for name, values in vars(report).items()}


def print_comparison(before: dict[str, Any], after: dict[str, Any]) -> None:
    if not after:
        note(
            "Nothing was measured, since the held-out images would be too few or too alike. "
            "`comp-keras evaluate` measures on new ones."
        )
    elif "mAP" in after:
        print(f"mAP on {after['photos']} held-out photos\n{'':<18}{'before':>8}{'after':>8}")
        for key, value in after["mAP"].items():
            print(f"  {key.replace('_', ' '):<16}{before['mAP'][key]:>8.1%}{value:>8.1%}")
    else:
        first = reliance.RelianceReport(**{name: np.array(x) for name, x in before.items()})
        # The groups stay those of the first measure, so that both figures are of the same images.
        second = dataclasses.replace(first, predicted=np.array(after["predicted"]))
        print(f"{first.headline} They were held out.\nAccuracy where the background points to")
        for key, title in reliance.GROUP_TITLES.items():
            for name, when, report in ((title, "before", first), ("", "after", second)):
                print(f"  {name:<18}{when:<8}{reliance.group_text(report.to_dict()[key])}")
        if first.verdict != second.verdict:
            print(f"Before: {first.verdict}\nAfter: ", end="")
        print(second.verdict)
