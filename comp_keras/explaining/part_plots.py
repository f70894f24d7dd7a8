"""The layout of the `Explainer`'s pictures."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from comp_keras.core.aliases import Array
from comp_keras.explaining.plots import draw_image, draw_occlusion

_PATCH_SHARE = 0.3  # Of the image's short side.
STRIP_LENGTH, _GAP = 6, 0.04
_COLOURS = ("#0072b2", "#009e73", "#cc33aa", "#7a4cd9")


class SupportingPart(NamedTuple):
    title: str
    box: tuple[int, int, int]  # Top, left and side in the explained image.
    patches: Sequence[Array]


def patch_box(image: Array, place: Sequence[Any]) -> tuple[int, int, int]:
    """Return the top, left and side of a square around a place, moved to lie inside the image."""
    sides = np.array(image.shape[:2])
    side = max(1, round(_PATCH_SHARE * sides.min()))
    top, left = np.clip(np.round(sides * place - side / 2), 0, sides - side).astype(int).tolist()
    return top, left, side


def plot_strips(strips: Mapping[str, Sequence[Array]]) -> Figure:
    """Draw titled rows of small images, in up to three columns."""
    columns = min(3, 1 + len(strips) // 4)
    rows = max(1, -(-len(strips) // columns))
    figure = Figure(figsize=(4.2 * columns, 0.98 * rows), layout="constrained")
    for number, (title, images) in enumerate(strips.items(), start=1):
        _draw_strip(figure.add_subplot(rows, columns, number), title, images, "black")
    return figure


def plot_support(
    image: Array, occlusion: Array, parts: Sequence[SupportingPart], verdict: str
) -> Figure:
    """Draw an image, its occlusion map with the parts' boxes, and each part's nearest patches."""
    figure = Figure(figsize=(11.5, 3.9), layout="constrained")
    grid = figure.add_gridspec(len(_COLOURS), 3, width_ratios=(1, 1, 1.2))
    plain, covered = (figure.add_subplot(grid[:, column]) for column in (0, 1))
    draw_image(plain, image)
    draw_occlusion(covered, image, occlusion)
    plain.set_title(verdict, parse_math=False)
    covered.set_title(
        "Occlusion and supporting parts" if parts else "Occlusion; no part supports it"
    )
    for row, (part, colour) in enumerate(zip(parts, _COLOURS, strict=False)):
        top, left, side = part.box
        for width, edge in ((4.5, "white"), (2.5, colour)):
            covered.add_patch(Rectangle((left, top), side, side, fill=False, ec=edge, lw=width))
        _draw_strip(figure.add_subplot(grid[row, 2]), part.title, part.patches, colour)
    return figure


def _draw_strip(axes: Axes, title: str, images: Sequence[Array], colour: str) -> None:
    for number, image in enumerate(images):
        pixels = np.clip(image, 0, 255).astype("uint8")
        axes.imshow(pixels, extent=(number, number + 1 - _GAP, 1 - _GAP, 0))
    axes.set(xlim=(0, STRIP_LENGTH), ylim=(1, 0), aspect="equal")
    axes.set_title(title, fontsize=9, color=colour, loc="left", pad=2, parse_math=False)
    axes.set_axis_off()
