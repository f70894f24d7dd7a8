"""The tables of the README and the manual, made from `results.json`.

A page marks a table's place with the lines `<!-- table: NAME -->` and `<!-- end -->`. The table
holds the rows that any test has under that name.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results.json"
PAGES = [ROOT / "README.md", *(ROOT / f"docs/{x}.md" for x in ("results", "performance", "method"))]
BACKBONE_NAMES = {"resnet18": "ResNet-18", "dinov2": "DINOv2-S", "vgg16": "VGG16"}
# The README's tables: the tables that they draw on, the rows that they keep, and the columns.
HEADLINES = {
    "headline": (
        ("real occlusion", "pasted occlusion"),
        "behind others|25-80% hidden|Vehicles, clean|Vehicles, people",
        ("Probe", "Augmented probe", "comp_keras"),
    ),
    "teaching headline": (
        ("backgrounds",),
        "Waterbirds, frozen: (plain|taught)",
        ("Usual", "Unusual"),
    ),
}
_MARKED = re.compile(r"(?s)(<!-- table: (.*?) -->\n).*?(<!-- end -->)")
_FRACTIONS = re.compile("AUC|IoU|[Ss]hare|[Rr]atio|GB")  # These columns get two decimals.

Rows = dict[tuple[str, ...], dict[str, Any]]  # The figures by column, for each row's labels.


def markdown(rows: Rows, titles: Sequence[str]) -> str:
    """Format rows under the `titles` of their labels."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [[*titles, *columns], ["---"] * (len(titles) + len(columns))]
    lines += [[*key, *(_cell(row.get(c), c) for c in columns)] for key, row in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _cell(value: Any, column: str) -> str:
    """Format a count, a figure, or a figure with the two ends of its interval."""
    if isinstance(value, list):
        mean, low, high = (_cell(float(x), column) for x in value)
        return f"{mean} ({low} to {high})"
    if isinstance(value, float):
        return f"{value:z.{2 if _FRACTIONS.search(column) else 1}f}"
    return f"{value:,}" if isinstance(value, int) else value or ""


def table(name: str, results: Mapping[str, Any]) -> str:
    if name == "origins":
        return _origins(results)
    sources, kept, columns = HEADLINES.get(name, ((name,), "", None))
    rows: Rows = {}
    for source in sources:
        for test, result in results.items():
            backbone = [BACKBONE_NAMES[part] for part in test.split("/")[1:]]
            for label, row in result["tables"].get(source, {}).items():
                if re.search(kept, label):  # A headline has no intervals, and no table has targets.
                    means = {c: x[0] if isinstance(x, list) else x for c, x in row.items()}
                    own = {c: means[c] for c in columns} if columns else row
                    rows[label, *backbone] = {c: x for c, x in own.items() if c != "Target"}
    if not rows:
        raise ValueError(f"No test in {RESULTS} has a table named {name!r}.")
    return markdown(rows, ["Test", "Backbone"][: len(next(iter(rows)))])


def _origins(results: Mapping[str, Any]) -> str:
    tests: dict[tuple[str, ...], list[str]] = {}
    for name, result in results.items():
        tests.setdefault((result["commit"], result["processor"]), []).append(f"`{name}`")
    rows = {key: {"Tests": ", ".join(names)} for key, names in tests.items()}
    return markdown(rows, ["Commit", "Processor"])


def filled(page: str, results: Mapping[str, Any]) -> str:
    """Return a page's text with each marked table made anew."""
    return _MARKED.sub(lambda m: f"{m[1]}\n{table(m[2], results)}\n{m[3]}", page)


def write_pages() -> None:
    results = json.loads(RESULTS.read_text("utf-8"))
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8"), results), "utf-8")
