"""A photo with what `explain_photo` says of its objects.

Small square pictures of one object each, for a report.
"""

from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from comp_keras.compnet.amodal.explain import checked_boxes
from comp_keras.compnet.amodal.overlaps import hidden_by
from comp_keras.core.aliases import Array
from comp_keras.evaluation.plots import displayable, draw_veil

UNFAMILIAR = 0.02  # Below this familiarity, an object's line says so.
_COLOURS = [matplotlib.colormaps["tab10"](number)[:3] for number in (0, 1, 2, 4, 9, 6, 8, 3, 5)]
_MOST_LISTED, _COLUMN_INCHES, _LINE_INCHES = 30, 4.4, 0.22


def plot_photo(
    image: Array,
    boxes: Array,
    scene: Mapping[str, Array],
    class_names: Sequence[str] | None = None,
) -> Figure:
    """Draw a photo with each object tinted where it is seen, and hatched where it is hidden.

    Below it, the first 30 objects are listed with their class, hidden share and occluder.

    Args:
        image: As given to `explain_photo`.
        boxes: Likewise.
        scene: Its result.
        class_names: Defaults to the model's, unless `scene` is a copy.
    """
    height, width = np.shape(image)[:2]
    boxes = checked_boxes(boxes, (height, width))
    if len(boxes) != len(scene["class_id"]):
        raise ValueError(
            f"There are {len(boxes)} `boxes`, but `scene` has {len(scene['class_id'])} objects. "
            "Pass the boxes that `explain_photo` got."
        )
    scale = min((13.2 if width > 2 * height else 8.8) / width, 7 / height)
    inches = max(scale * width, _COLUMN_INCHES)
    lines = _lines(
        scene, getattr(scene, "class_names", []) if class_names is None else list(class_names)
    )
    columns = int(inches / _COLUMN_INCHES + 0.01)
    rows = -(-len(lines) // columns)
    below = _LINE_INCHES * (rows + 0.5) if lines else 0
    figure = Figure(figsize=(inches, scale * height + below))
    share = below / figure.get_figheight()
    axes = figure.add_axes((0, share, 1, 1 - share))
    step = 1 + max(height, width) // 2000
    axes.imshow(displayable(np.asarray(image)[::step, ::step]), extent=(0, width, height, 0))
    for row, box in enumerate(boxes):
        colour = _colour(row)
        draw_object(axes, box, scene["visible"][row], scene["shape"][row], colour)
        tag = {"facecolor": colour, "edgecolor": "none", "pad": 1.2}
        axes.text(
            box[0], box[1], str(row), color="white", size=9, weight="bold", va="top", bbox=tag
        )
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    for row, line in enumerate(lines):
        x, y = (
            (row // rows) / columns + 0.1 / inches,
            share * (1 - (row % rows + 0.75) / (rows + 0.5)),
        )
        figure.text(x, y, "■", color=_colour(row), size=11, va="center")
        figure.text(x + 0.2 / inches, y, line, size=9.5, va="center", parse_math=False)
    return figure


def draw_object(
    axes: Axes, box: Array, visible: Array, shape: Array, colour: Sequence[float]
) -> None:
    """Draw one object's box and its two (S, S) maps."""
    left, top, right, bottom = box
    axes.add_patch(
        Rectangle((left, top), right - left, bottom - top, fill=False, ec=colour, lw=0.6)
    )
    centres = np.clip((np.arange(len(visible) + 2) - 0.5) / len(visible), 0, 1)
    x, y = left + centres * (right - left), top + centres * (bottom - top)
    seen, hidden = (np.pad(maps, 1) for maps in (visible, shape - visible))
    if seen.max() > 0.5:
        axes.contourf(x, y, seen, [0.5, 2], colors=[(*colour, 0.2)])
        axes.contour(x, y, seen, [0.5], colors=[colour], linewidths=1.6)
    if hidden.max() > 0.5:
        hatch = axes.contourf(x, y, hidden, [0.5, 2], colors="none", hatches=["////"])
        hatch.set(edgecolor=colour, linewidth=0.8, zorder=3)


def _lines(scene: Mapping[str, Array], class_names: list[str]) -> list[str]:
    lines, count = [], len(scene["class_id"])
    for row, number in enumerate(scene["class_id"][:_MOST_LISTED]):
        name = class_names[number] if class_names else f"class {number}"
        line = f"{row}  {name[:22]} {scene['probabilities'][row, number]:.0%}"
        line += ", unfamiliar" if scene["familiarity"][row] < UNFAMILIAR else ""
        line += f", {scene['hidden_share'][row]:.0%} hidden"
        ahead = hidden_by(scene, row)[:3]
        lines.append(f"{line}, behind {', '.join(map(str, ahead))}" if ahead else line)
    return lines + ([f"and {count - len(lines)} more"] if count > len(lines) else [])


def _colour(row: int) -> tuple[float, ...]:
    return _COLOURS[row % len(_COLOURS)]


_INCHES, _MOST_PIXELS = 2.6, 600
_CONTEXT = 0.25  # Of a box's longer side, shown on each side.
_COLOUR = (0.0, 0.75, 1.0)


def plot_box(image: Array, box: Array, visible: Array | None, shape: Array | None) -> Figure:
    """Draw a box in its surroundings, with its masks if there are any."""
    reach = (0.5 + _CONTEXT) * max(*(box[2:] - box[:2]), 8)
    centre = (box[:2] + box[2:]) / 2
    left, top = np.floor(centre - reach).clip(0).astype(int)
    right, bottom = np.ceil(centre + reach).astype(int)
    figure, axes = _showing(image[top:bottom, left:right])
    limits, blank = (*axes.get_xlim(), *axes.get_ylim()), np.zeros((2, 2))
    if visible is None or shape is None:
        visible = shape = blank
    draw_object(axes, box - (left, top, left, top), visible, shape, _COLOUR)
    axes.axis(limits)
    return figure


def plot_crop(image: Array, occlusion: Array | None) -> Figure:
    """Draw an image, veiled where it is hidden if that is known."""
    figure, axes = _showing(image)
    if occlusion is not None:
        draw_veil(axes, occlusion, (0, image.shape[1], image.shape[0], 0))
    return figure


def _showing(image: Array) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_INCHES, _INCHES))
    axes, step = figure.add_axes((0, 0, 1, 1)), 1 + max(image.shape[:2]) // _MOST_PIXELS
    axes.imshow(displayable(image[::step, ::step]), extent=(0, image.shape[1], image.shape[0], 0))
    axes.set_axis_off()
    return figure, axes
