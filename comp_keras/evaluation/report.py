"""The HTML page of `comp-keras evaluate --report`. It has no script, and needs no network."""

import base64
import functools
import html
import io
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from comp_keras.core.aliases import Array
from comp_keras.evaluation.audit import LEAST_FAMILIAR, MOST_HIDDEN, WRONG_LABEL, Audit, Draw, Entry
from comp_keras.evaluation.outcomes import (
    MAX_MISTAKES,
    Mistake,
    MultiLabelOutcomes,
    Outcomes,
    share_text,
)
from comp_keras.evaluation.photo_plot import plot_crop, thumbnail
from comp_keras.evaluation.reliance import GROUP_TITLES, RelianceReport

GROUP_HEADINGS = {  # For the groups of `Outcomes.summary`.
    "classes": "By class",
    "marks": "By the label file's marks",
    "levels": "By estimated occlusion level",
    "hidden": "By the hidden share that the model sees",
}
# For the groups of `MultiLabelOutcomes.summary`.
PRECISION_HEADINGS = {"average_precision": "AP by class", "by_size": "mAP by object size"}
_AUDIT_TEXTS = {
    WRONG_LABEL: (
        "Labels that are most likely wrong",
        "These have the lowest odds against another class, even if the model agrees with them.",
    ),
    MOST_HIDDEN: ("Most hidden objects", "These have the highest hidden share."),
    LEAST_FAMILIAR: (
        "Least familiar objects",
        "These resemble the training images least, and may show none of the classes.",
    ),
}
NO_ACCURACY = "There is no accuracy, which takes two classes and images that are new to the model."
SIGNATURE = '<link rel="icon" href="data:,"><style>\nbody { font: 15px/1.45'  # Every report has it.
_MAX_CLASSES = 40  # A limit on the confusion matrix, which keeps it readable.
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 72rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin-bottom: .2rem } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
p, small { color: #566070 } table { border-collapse: collapse } th { font-weight: 500 }
.warning { color: #6b2a00; background: #fff1e0; padding: .6rem .8rem }
.groups { display: grid; grid-template-columns: repeat(auto-fit, minmax(20rem, 1fr)); gap: 0 3rem }
.groups table { width: 100% } .groups th { text-align: left; width: 32% }
.groups td { text-align: right; white-space: nowrap; padding-left: .6rem }
.bar { width: 40% } .bar div { height: .7rem; background: #2f6fbd }
.matrix { overflow-x: auto; font-size: 13px; white-space: nowrap }
.matrix td { min-width: 2rem; height: 1.6rem; text-align: center; border: 1px solid #e6e9ee }
.matrix th { text-align: right; padding-right: .5rem }
.matrix thead th { vertical-align: bottom; text-align: center; padding: 0 0 .4rem }
.matrix thead span { writing-mode: vertical-rl; rotate: 180deg }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(13rem, 1fr)); gap: 1rem }
figure { margin: 0 } img { width: 100% } small { display: block; font-size: 11px }
"""


def report_page(
    outcomes: Outcomes | MultiLabelOutcomes,
    title: str,
    notes: str = "",
    warning: str = "",
    sections: str = "",
) -> str:
    """Return the page. All names and texts are escaped, except `sections`, which is HTML."""
    if isinstance(outcomes, Outcomes):
        headline, tables = _accuracy_figures(outcomes)
        matrix = _confusion_matrix(outcomes)
        legend = (
            "Blue marks what the model takes for the object; hatching or red marks what it takes "
            "for hidden."
        )
    else:
        headline, tables = _precision_figures(outcomes.summary())
        matrix, legend = "", "Each photo is shown with the class that it is most wrong about."
    picture = functools.cache(_picture)  # An object may stand in several lists.
    banner = f'<p class="warning"><b>Warning:</b> {html.escape(warning)}</p>' if warning else ""
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>{html.escape(title)}</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><style>{_STYLE}</style></head><body>
<h1>{html.escape(title)}</h1>
<p>{headline}</p>{banner}
<p>{"<br>".join(map(html.escape, notes.splitlines()))}</p>
<div class="groups"><div>{tables[0]}</div><div>{"".join(tables[1:])}</div></div>
{matrix}
{sections}
{_worst_mistakes(outcomes.mistakes, legend, picture)}
{_audit(outcomes.audit, picture) if isinstance(outcomes, Outcomes) else ""}
</body></html>
"""


def backgrounds_section(
    report: RelianceReport, class_names: Sequence[str], read: Callable[[int], tuple[Any, Array]]
) -> str:
    """Return the measure of backgrounds, with the images whose background points to another class.

    `read` gives the name and the pixels of one of the measured data's rows.
    """
    if not report.backgrounds_tell:  # Where a background points is then chance.
        return f"<p>{report.headline} {report.verdict}</p>"
    found = report.to_dict()
    groups = [(title, found[key]) for key, title in GROUP_TITLES.items() if found[key]["images"]]
    rows = [(title, group["accuracy"], f"of {group['images']}") for title, group in groups]
    unusual = np.flatnonzero(report.suggested != report.labels)
    is_right = (report.predicted == report.labels)[unusual]
    figures = []
    for index in unusual[np.argsort(is_right, kind="stable")][:MAX_MISTAKES]:
        where, pixels = read(report.rows[index])
        label, suggested, predicted = (
            class_names[x[index]] for x in (report.labels, report.suggested, report.predicted)
        )
        own, other, said = (f"<b>{html.escape(name)}</b>" for name in (label, suggested, predicted))
        caption = f"{own} on a background of {other}: " + (
            "right" if predicted == label else f"taken for {said}"
        )
        draw = functools.partial(plot_crop, thumbnail(pixels), None)
        figures.append(_figure(_picture(draw), label, caption, str(where)))
    table = _bar_table("Accuracy by where the background points", rows)
    text = f"{len(figures)} of {len(unusual)}, the model's mistakes first."
    return (
        f'<div class="groups"><div>{table}</div></div><p>{report.headline} {report.verdict}</p>'
        + _gallery("Backgrounds that point to another class", text, figures) * bool(figures)
    )


def _accuracy_figures(outcomes: Outcomes) -> tuple[str, list[str]]:
    """Return the headline and the tables of a single-label model."""
    summary = outcomes.summary()
    shares = f" {share_text(summary['hidden_share'])}" if "hidden_share" in summary else ""
    if math.isnan(summary["accuracy"]):
        return NO_ACCURACY + shares, [""]
    headline = f"<b>Accuracy: {summary['accuracy']:.1%}</b> of {summary['images']} objects.{shares}"
    if names := summary.get("not_measured"):
        headline += f" These classes have none: {html.escape(', '.join(names))}."
    if difficult := len(outcomes.rows) - summary["images"]:
        headline += f" The {difficult} that are marked difficult count only under their mark."
    tables = [
        _bar_table(
            heading,
            [(name, row["accuracy"], f"of {row['images']}") for name, row in summary[key].items()],
        )
        for key, heading in GROUP_HEADINGS.items()
        if key in summary
    ]
    return headline, tables


def _precision_figures(summary: dict[str, Any]) -> tuple[str, list[str]]:
    """Return the headline and the tables of a multi-label model."""
    if not summary["images"]:
        return NO_ACCURACY, [""]
    headline = (
        f"<b>mAP: {summary['mean_average_precision']:.1%}</b> on {summary['images']} images. "
        f"Top-k accuracy: {summary['top_k_accuracy']:.1%}."
    )
    tables = [
        _bar_table(heading, [(n, ap, "") for n, ap in summary[key].items() if not math.isnan(ap)])
        for key, heading in PRECISION_HEADINGS.items()
    ]
    return headline, tables


def _bar_table(heading: str, rows: list[tuple[str, float, str]]) -> str:
    """Return a bar for each row, which is a name, a fraction and a remark."""
    cells = (
        f"<tr><th>{html.escape(name)}</th>"
        f'<td class="bar"><div style="width:{fraction:.1%}"></div></td>'
        f"<td>{fraction:.1%}</td><td>{remark}</td></tr>"
        for name, fraction, remark in rows
    )
    return f"<h2>{heading}</h2><table>{''.join(cells)}</table>" if rows else ""


def _confusion_matrix(outcomes: Outcomes) -> str:
    """Return the matrix of all classes, or of those that are in the most mistakes."""
    if not outcomes.rows or len(outcomes.class_names) == 1:
        return ""
    pairs = Counter((row.label, row.predicted) for row in outcomes.counted)
    totals = Counter(row.label for row in outcomes.counted)
    errors = Counter(dict.fromkeys((number for pair in pairs for number in pair), 0))
    for (label, predicted), count in pairs.items():
        errors.update(dict.fromkeys({label, predicted}, count * (label != predicted)))
    shown = sorted(number for number, _ in errors.most_common(_MAX_CLASSES))
    names = {number: html.escape(outcomes.class_names[number]) for number in shown}

    def cell(label: int, predicted: int) -> str:
        if not (count := pairs[label, predicted]):
            return "<td></td>"
        colour = "47,111,189" if label == predicted else "214,69,40"
        strength = 0.1 + 0.5 * math.sqrt(count / totals[label])
        return f'<td style="background:rgba({colour},{strength:.2f})">{count}</td>'

    head = "".join(f"<th><span>{name}</span></th>" for name in names.values())
    body = "".join(
        f"<tr><th>{names[label]}</th>{''.join(cell(label, other) for other in shown)}</tr>"
        for label in shown
    )
    remark = ""
    if len(errors) > len(shown):
        remark = f" These are the {len(shown)} most confused classes."
    return (
        f"<h2>Confusion matrix</h2><p>Rows are labels, and columns are predictions.{remark}</p>"
        f'<div class="matrix"><table><thead><tr><th></th>{head}</tr></thead>{body}</table></div>'
    )


def _worst_mistakes(
    mistakes: Iterable[Mistake], legend: str, picture: Callable[[Draw], str]
) -> str:
    figures = [_figure(picture(m.draw), m.label or "", _caption(m), m.where) for m in mistakes]
    text = f"The most confident first. {legend}" if figures else "There are none."
    return _gallery("Worst mistakes", text, figures)


def _audit(audit: Audit, picture: Callable[[Draw], str]) -> str:
    """Return a gallery for each list that the model can make."""
    galleries = []
    for ranking, pictured in audit.pictured.items():
        figures = [
            _figure(picture(draw), entry.label, _audit_caption(entry, ranking), str(entry.place))
            for entry, draw in pictured
        ]
        heading, text = _AUDIT_TEXTS[ranking]
        galleries += [_gallery(heading, f"{text} audit.csv has more.", figures)] if figures else []
    return "".join(galleries)


def _gallery(heading: str, text: str, figures: list[str]) -> str:
    return f'<h2>{heading}</h2><p>{text}</p><div class="gallery">{"".join(figures)}</div>'


def _figure(address: str, name: str, caption: str, where: str) -> str:
    return (
        f'<figure><img alt="{html.escape(name)}" src="{address}"><figcaption>{caption}'
        f"<small>{html.escape(where)}</small></figcaption></figure>"
    )


def _picture(draw: Draw) -> str:
    """Return an address that holds the picture itself."""
    picture = io.BytesIO()
    draw().savefig(picture, format="jpeg", pil_kwargs={"quality": 85})
    return f"data:image/jpeg;base64,{base64.b64encode(picture.getvalue()).decode()}"


def _audit_caption(entry: Entry, ranking: str) -> str:
    label, rival = (f"<b>{html.escape(name)}</b>" for name in (entry.label, entry.rival))
    if ranking == WRONG_LABEL:
        rival = f"{rival} {entry.rival_probability:.0%}"
        return f"Labelled {label} {entry.label_probability:.0%}, against {rival}"
    if ranking == MOST_HIDDEN:
        return f"{label}, {entry.hidden_share:.0%} hidden"
    return f"{label}, familiarity {entry.familiarity:.3f}"


def _caption(mistake: Mistake) -> str:
    label, predicted = (
        f"<b>{html.escape(name or '')}</b>" for name in (mistake.label, mistake.predicted)
    )
    if mistake.predicted is None:
        return f"{label} is there, but got {mistake.probability:.0%}"
    if mistake.label is None:
        return f"{predicted} is not there, but got {mistake.probability:.0%}"
    hidden = "" if math.isnan(mistake.hidden_share) else f", {mistake.hidden_share:.0%} hidden"
    return f"{label} taken for {predicted} {mistake.probability:.0%}{hidden}"
