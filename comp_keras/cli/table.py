"""Printing prediction records as CSV."""

import csv
import math
import sys
from typing import Any

from comp_keras.workflows.prediction import Record

_FORMULA_STARTS = ("=", "+", "-", "@")


class CsvPrinter:
    """Prints one row per record, under a header from the first. Text is always quoted."""

    def __init__(self) -> None:
        self._writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        self._has_header = False

    def __call__(self, record: Record) -> None:
        row = _flattened(record)
        if not self._has_header:
            print(",".join(row))
            self._has_header = True
        self._writer.writerow(map(_cell, row.values()))
        sys.stdout.flush()


def _flattened(record: Record) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in record.items():
        if key == "box":
            row |= zip(("xmin", "ymin", "xmax", "ymax"), value, strict=True)
        elif key != "top":
            row[key] = " ".join(map(str, value)) if key == "behind" else value
    if "classes" in row:
        row["classes"] = "; ".join(row["classes"])
    for rank, entry in enumerate(record.get("top", [])[1:], start=2):
        row |= {f"{key}_{rank}": value for key, value in entry.items()}
    return row


def _cell(value: str | float) -> str | float:
    """Leave a missing figure blank, and keep a spreadsheet from taking text for a formula."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) else value
    return "" if math.isnan(value) else round(value, 6)
