"""Choosing among the training, validation and test parts of a data set."""

from collections.abc import Sequence
from pathlib import Path

from comp_keras.data.photos import Tally

SPLITS = ("train", "val", "valid", "validation", "test")
HELD_OUT = "held-out"  # Stands for the validation part, or else the test part.
_MEANINGS = {"train": SPLITS[:1], HELD_OUT: SPLITS[1:], **dict.fromkeys(SPLITS[1:4], SPLITS[1:4])}


def choose_split(parts: Sequence[str], wanted: str | None, path: Path, tally: Tally | None) -> str:
    """Return the wanted part, by default the first. `tally` notes a choice among several."""
    fitting = [part for part in _MEANINGS.get(wanted or "", [wanted or ""]) if part in parts]
    if not fitting and wanted in SPLITS:
        raise ValueError(f"{path} has no part {wanted!r}. Choose a `split` from {list(parts)}.")
    chosen = (fitting or parts)[0]
    if tally is not None and len(parts) > 1 and wanted not in SPLITS:
        tally.add(f"of the parts {', '.join(parts)} was read: {chosen}; `split` chooses", "")
    return chosen
