"""Pictures of objects and their masks: a whole photo, or one object for a report.

The visible mask is tinted. The rest of the amodal mask, which is the hidden part, is hatched.
"""

from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from comp_keras.compnet.amodal.detections import read_detections
from comp_keras.compnet.amodal.overlaps import hidden_by
from comp_keras.core.aliases import Array
from comp_keras.evaluation.plots import displayable, draw_hidden, subsampled

# The legend calls an object unfamiliar below this familiarity. It was set by hand. Familiarity is
# a quantile, so about 2% of the objects that are like the training data fall below it too.
_UNFAMILIAR = 0.02

# The layout, all set by hand. First come a photo and its legend, then the picture of one object.
_COLOURS = [matplotlib.colormaps["tab10"](number)[:3] for number in (0, 1, 2, 4, 9, 6, 8, 3, 5)]
_MAX_LEGEND_LINES, _COLUMN_INCHES, _LINE_INCHES = 30, 4.4, 0.22
_OBJECT_COLOUR = (0.0, 0.75, 1.0)
_OBJECT_INCHES, _OBJECT_PIXELS = 2.6, 600
_OBJECT_MARGIN = 0.25  # The surroundings on each side, as a fraction of the box's longer side.


def plot_photo(
    image: Array,
    boxes: Array,
    scene: Mapping[str, Array],
    class_names: Sequence[str] | None = None,
) -> Figure:
    """Draw a photo with each object tinted where it is visible, and hatched where it is hidden.

    A legend lists the first 30 objects, each with its class, its hidden share, and the objects in
    front of it. Ignored detections are left out.

    Args:
        image: The photo, as given to `explain_photo`.
        boxes: Its boxes, as given to `explain_photo`.
        scene: What `explain_photo` returned.
        class_names: The names for the legend. The result of `explain_photo` carries the model's
            names, so they are needed only if `scene` was copied into a plain dict.

    Returns:
        A Matplotlib figure.

    Examples:
        >>> scene = ck.explain_photo(model, photo.read(), photo.boxes)
        >>> ck.plot_photo(photo.read(), photo.boxes, scene).savefig("scene.png")
    """
    height, width = np.shape(image)[:2]
    boxes = read_detections(boxes, (height, width)).boxes
    if len(boxes) != len(scene["class_id"]):
        raise ValueError(
            f"There are {len(boxes)} `boxes`, but `scene` has {len(scene['class_id'])} objects. "
            "Pass the boxes that `explain_photo` got."
        )
    if class_names is None:
        class_names = getattr(scene, "class_names", [])
    shown = np.flatnonzero(~scene.get("ignored", np.zeros(len(boxes), bool))).tolist()
    lines = _legend_lines(scene, shown, list(class_names))

    inches_per_pixel = min((13.2 if width > 2 * height else 8.8) / width, 7 / height)
    figure_width = max(inches_per_pixel * width, _COLUMN_INCHES)
    columns = int(figure_width / _COLUMN_INCHES + 0.01)
    rows = -(-len(lines) // columns)
    legend_inches = _LINE_INCHES * (rows + 0.5) if lines else 0
    figure = Figure(figsize=(figure_width, inches_per_pixel * height + legend_inches))
    legend_top = legend_inches / figure.get_figheight()

    axes = figure.add_axes((0, legend_top, 1, 1 - legend_top))
    axes.imshow(displayable(subsampled(np.asarray(image))), extent=(0, width, height, 0))
    for number, row in enumerate(shown):
        box, colour = boxes[row], _colour(number)
        _draw_object(axes, box, scene["visible"][row], scene["shape"][row], colour)
        tag = {"facecolor": colour, "edgecolor": "none", "pad": 1.2}
        axes.text(
            box[0], box[1], str(row), color="white", size=9, weight="bold", va="top", bbox=tag
        )
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()

    for number, line in enumerate(lines):
        column, row = divmod(number, rows)
        x = column / columns + 0.1 / figure_width
        y = legend_top * (1 - (row + 0.75) / (rows + 0.5))
        figure.text(x, y, "■", color=_colour(number), size=11, va="center")
        figure.text(x + 0.2 / figure_width, y, line, size=9.5, va="center", parse_math=False)
    return figure


def thumbnail(image: Array) -> Array:
    """Return a copy of as many pixels as `plot_crop` shows, so that the image can be freed."""
    return subsampled(image, _OBJECT_PIXELS).copy()


def box_thumbnail(image: Array, box: Array) -> tuple[Array, Array]:
    """Return a `thumbnail` of a box and its surroundings, and the box's place in it."""
    reach = (0.5 + _OBJECT_MARGIN) * max(*(box[2:] - box[:2]), 8)
    centre = (box[:2] + box[2:]) / 2
    left, top = np.floor(centre - reach).clip(0).astype(int)
    right, bottom = np.ceil(centre + reach).astype(int)
    window = image[top:bottom, left:right]
    pixels = thumbnail(window)
    down, across = np.divide(pixels.shape[:2], window.shape[:2])
    return pixels, (box - (left, top, left, top)) * (across, down, across, down)


def plot_box(image: Array, box: Array, visible: Array | None, shape: Array | None) -> Figure:
    """Draw what `box_thumbnail` returns, with the object's masks if there are any."""
    figure, axes = _square_figure(image)
    limits, blank = (*axes.get_xlim(), *axes.get_ylim()), np.zeros((2, 2))
    if visible is None or shape is None:
        visible = shape = blank
    _draw_object(axes, box, visible, shape, _OBJECT_COLOUR)
    axes.axis(limits)
    return figure


def plot_crop(image: Array, occlusion: Array | None) -> Figure:
    """Draw a `thumbnail`, tinted red where it is hidden if there is an occlusion map."""
    figure, axes = _square_figure(image)
    if occlusion is not None:
        draw_hidden(axes, occlusion, (0, image.shape[1], image.shape[0], 0))
    return figure


def _draw_object(
    axes: Axes, box: Array, visible: Array, shape: Array, colour: Sequence[float]
) -> None:
    """Draw one object's box, given its (S, S) visible mask and amodal mask (`shape`)."""
    left, top, right, bottom = box
    axes.add_patch(
        Rectangle((left, top), right - left, bottom - top, fill=False, ec=colour, lw=0.6)
    )
    # A border of zeros on the box's edges closes the contours that reach them.
    centres = np.clip((np.arange(len(visible) + 2) - 0.5) / len(visible), 0, 1)
    x, y = left + centres * (right - left), top + centres * (bottom - top)
    tinted, hatched = (np.pad(mask, 1) for mask in (visible, shape - visible))
    if tinted.max() > 0.5:
        axes.contourf(x, y, tinted, [0.5, 2], colors=[(*colour, 0.2)])
        axes.contour(x, y, tinted, [0.5], colors=[colour], linewidths=1.6)
    if hatched.max() > 0.5:
        hatch = axes.contourf(x, y, hatched, [0.5, 2], colors="none", hatches=["////"])
        hatch.set(edgecolor=colour, linewidth=0.8, zorder=3)


def _legend_lines(
    explanation: Mapping[str, Array], rows: list[int], class_names: list[str]
) -> list[str]:
    lines, count = [], len(rows)
    for row in rows[:_MAX_LEGEND_LINES]:
        number = explanation["class_id"][row]
        name = class_names[number] if class_names else f"class {number}"
        line = f"{row}  {name[:22]} {explanation['probabilities'][row, number]:.0%}"
        line += ", unfamiliar" if explanation["familiarity"][row] < _UNFAMILIAR else ""
        line += f", {explanation['hidden_share'][row]:.0%} hidden"
        in_front = hidden_by(explanation, row)[:3]
        lines.append(f"{line}, behind {', '.join(map(str, in_front))}" if in_front else line)
    return lines + ([f"and {count - len(lines)} more"] if count > len(lines) else [])


def _colour(row: int) -> tuple[float, ...]:
    return _COLOURS[row % len(_COLOURS)]


def _square_figure(image: Array) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_OBJECT_INCHES, _OBJECT_INCHES))
    axes, extent = figure.add_axes((0, 0, 1, 1)), (0, image.shape[1], image.shape[0], 0)
    axes.imshow(displayable(image), extent=extent)
    axes.set_axis_off()
    return figure, axes
