"""The HTML page of `comp-keras evaluate --report`. It has no script, and needs no network."""

import base64
import html
import io
import math
from collections import Counter
from typing import Any

from comp_keras.evaluation.outcomes import Outcomes

GROUP_HEADINGS = {  # For the groups of `Outcomes.summary`.
    "classes": "By class",
    "marks": "By the label file's marks",
    "levels": "By estimated occlusion level",
    "hidden": "By the hidden share that the model sees",
}
_MAX_CLASSES = 40  # A limit on the confusion matrix, which keeps it readable.
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 72rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin-bottom: .2rem } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
p, small { color: #566070 } table { border-collapse: collapse } th { font-weight: 500 }
.groups { display: grid; grid-template-columns: repeat(auto-fit, minmax(20rem, 1fr)); gap: 0 3rem }
.groups table { width: 100% } .groups th { text-align: left; width: 32% }
.groups td { text-align: right; white-space: nowrap; padding-left: .6rem }
.bar { width: 40% } .bar div { height: .7rem; background: #2f6fbd }
.matrix { overflow-x: auto; font-size: 13px; white-space: nowrap }
.matrix td { min-width: 2rem; height: 1.6rem; text-align: center; border: 1px solid #e6e9ee }
.matrix th { text-align: right; padding-right: .5rem }
.matrix thead th { vertical-align: bottom; text-align: center; padding: 0 0 .4rem }
.matrix thead span { writing-mode: vertical-rl; rotate: 180deg }
.mistakes { display: grid; grid-template-columns: repeat(auto-fill, minmax(13rem, 1fr)); gap: 1rem }
figure { margin: 0 } img { width: 100% } small { display: block; font-size: 11px }
"""


def report_page(outcomes: Outcomes, title: str, notes: str = "") -> str:
    """Return the page. Class names, file names, `title` and `notes` are escaped as plain text."""
    summary = outcomes.summary()
    tables = [
        _accuracy_table(heading, summary[key])
        for key, heading in GROUP_HEADINGS.items()
        if key in summary
    ]
    remark = ""
    if difficult := len(outcomes.rows) - summary["images"]:
        remark = f" The {difficult} that are marked difficult count only under their mark."
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>{html.escape(title)}</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><style>{_STYLE}</style></head><body>
<h1>{html.escape(title)}</h1>
<p><b>Accuracy: {summary["accuracy"]:.1%}</b> of {summary["images"]} objects.{remark}</p>
<p>{"<br>".join(map(html.escape, notes.splitlines()))}</p>
<div class="groups"><div>{tables[0]}</div><div>{"".join(tables[1:])}</div></div>
{_confusion_matrix(outcomes)}
{_worst_mistakes(outcomes)}
</body></html>
"""


def _accuracy_table(heading: str, groups: dict[str, Any]) -> str:
    rows = (
        f"<tr><th>{html.escape(name)}</th>"
        f'<td class="bar"><div style="width:{group["accuracy"]:.1%}"></div></td>'
        f"<td>{group['accuracy']:.1%}</td><td>of {group['images']}</td></tr>"
        for name, group in groups.items()
    )
    return f"<h2>{heading}</h2><table>{''.join(rows)}</table>"


def _confusion_matrix(outcomes: Outcomes) -> str:
    """Return the matrix of all classes, or of those that are in the most mistakes."""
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


def _worst_mistakes(outcomes: Outcomes) -> str:
    figures = []
    for outcome, draw in outcomes.worst_mistakes():
        picture = io.BytesIO()
        draw().savefig(picture, format="jpeg", pil_kwargs={"quality": 85})
        label, predicted = (
            html.escape(outcomes.class_names[n]) for n in (outcome.label, outcome.predicted)
        )
        hidden = "" if math.isnan(outcome.hidden_share) else f", {outcome.hidden_share:.0%} hidden"
        figures.append(
            f'<figure><img alt="{label}" src="data:image/jpeg;base64,'
            f'{base64.b64encode(picture.getvalue()).decode()}"><figcaption><b>{label}</b> taken '
            f"for <b>{predicted}</b> {outcome.probability:.0%}{hidden}"
            f"<small>{html.escape(outcome.where)}</small></figcaption></figure>"
        )
    legend = (
        "The most confident first. Blue marks what the model takes for the object; hatching or red "
        "marks what it takes for hidden."
    )
    return (
        f"<h2>Worst mistakes</h2><p>{legend if figures else 'There are none.'}</p>"
        f'<div class="mistakes">{"".join(figures)}</div>'
    )
