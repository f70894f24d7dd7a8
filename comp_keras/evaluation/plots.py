"""Pictures of occlusion maps, back-traces and curves.

Each `plot_` function returns a Matplotlib figure, which its `savefig` writes to a file. Each
`draw_` function draws into existing axes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.ndimage
import scipy.special
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from comp_keras.core.aliases import Array

# Colours and sizes, all set by hand. One colour map is for occlusion scores, and the other for the
# probability that a position is hidden.
_SCORE_COLOURS = LinearSegmentedColormap.from_list(
    "occlusion", [(0, (1, 0.8, 0, 0)), (0.3, (1, 0.55, 0, 0.6)), (1, (0.85, 0, 0.1, 0.85))]
)
_HIDDEN_COLOURS = LinearSegmentedColormap.from_list(
    "hidden",
    [
        (0, (1, 0.6, 0, 0)),
        (0.2, (1, 0.6, 0, 0)),
        (0.5, (1, 0.4, 0, 0.35)),
        (1, (0.9, 0, 0.1, 0.55)),
    ],
)
_PHOTO_INCHES, _TITLE_INCHES, _MIN_WIDTH_INCHES = 6.4, 0.6, 3.2
_MAX_PIXELS = 2000  # A longer side is subsampled, since no figure shows that much detail.
# The colour scale reaches at least this occlusion score, so that a map of low scores looks faint.
_MIN_TOP_SCORE = 4


def plot_occlusion(image: Array, occlusion: Array, title: str = "") -> Figure:
    """Draw an image, and beside it the positive scores of its median-filtered occlusion map.

    Args:
        image: (H, W, 3) pixels.
        occlusion: Its (h, w) map, from `explain`.
        title: The text above the picture.

    Returns:
        A Matplotlib figure.

    Examples:
        >>> figure = plot_occlusion(np.zeros((64, 64, 3)), np.ones((4, 4)), "bus")
    """
    if np.ndim(image) != 3 or np.ndim(occlusion) != 2:
        raise ValueError(
            "Expected one image (height, width, channels) and its map (h, w), but got "
            f"{np.shape(image)} and {np.shape(occlusion)}. Take one row of each batch."
        )
    height, width = image.shape[:2]
    image = image[:: 1 + height // _MAX_PIXELS, :: 1 + width // _MAX_PIXELS]
    panel_height = float(np.clip(3.3 * height / width, 1.4, 4.5))
    figure = Figure(figsize=(7.6, panel_height + 0.5), layout="compressed")
    plain, overlaid = figure.subplots(1, 2)
    draw_image(plain, image)
    figure.colorbar(draw_occlusion(overlaid, image, occlusion), label="occlusion score")
    figure.suptitle(title, parse_math=False)
    return figure


def plot_hidden(image: Array, occlusion: Array, title: str) -> Figure:
    """Draw an image in its own proportions, tinted red where it is hidden, under a title."""
    height, width = _PHOTO_INCHES * np.divide(image.shape[:2], max(image.shape[:2]))
    figure = Figure(figsize=(max(width, _MIN_WIDTH_INCHES), height + _TITLE_INCHES))
    top = height / (height + _TITLE_INCHES)
    axes, extent = figure.add_axes((0, 0, 1, top)), (0, width, height, 0)
    axes.imshow(displayable(subsampled(image)), extent=extent)
    draw_hidden(axes, occlusion, extent)
    axes.set_axis_off()
    figure.text(0.5, (1 + top) / 2, title, ha="center", va="center", size=12, parse_math=False)
    return figure


def plot_curves(
    panels: Mapping[str, Mapping[str, tuple[Any, Any]]], x_label: str, y_label: str
) -> Figure:
    """Draw learning curves, ROC curves or accuracy against data size.

    Args:
        panels: Maps each panel's title to its lines, and each line's name to its `(x, y)`. If `y`
            has one row per run, the line is their mean, in a band from minimum to maximum.
        x_label: The label of every panel's x axis.
        y_label: The label of the y axis, which stands beside the first panel.
    """
    figure = Figure(figsize=(3.6 * len(panels) + 1.8, 3.3), layout="constrained")
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    handles = {}
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, lines) in zip(all_axes, panels.items(), strict=True):
        for name, (x, y) in lines.items():
            runs, colour = np.atleast_2d(y), f"C{names.index(name)}"
            marker = "o" if len(x) < 8 else None
            (handles[name],) = axes.plot(x, runs.mean(axis=0), color=colour, marker=marker)
            axes.fill_between(x, runs.min(axis=0), runs.max(axis=0), color=colour, alpha=0.15, lw=0)
        axes.set_title(title, parse_math=False)
        axes.set_xlabel(x_label)
        axes.grid(alpha=0.3)
    all_axes[0].set_ylabel(y_label)
    legend = figure.legend(
        list(handles.values()), list(handles), loc="outside right center", frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def plot_maps(
    images: Array | Sequence[Array], maps: Mapping[str, Array], *, shared_scale: bool = False
) -> Figure:
    """Draw a row of images, and below it one row of activation shifts or back-traces per model.

    Args:
        images: N images.
        maps: Each model's N maps, under its name.
        shared_scale: Whether one colour means the same value in all maps of an image.

    Returns:
        A Matplotlib figure.

    Examples:
        >>> figure = ck.evaluation.plot_maps(images[:2], {"plain": np.ones((2, 8, 8))})
    """
    figure = Figure(figsize=(1.3 * len(images) + 0.4, 1.35 * (len(maps) + 1)), layout="constrained")
    grid = figure.subplots(len(maps) + 1, len(images), squeeze=False)
    for column, image in enumerate(images):
        grid[0, column].imshow(displayable(image))
        top = max(np.max(rows[column]) for rows in maps.values())
        for axes, rows in zip(grid[1:, column], maps.values(), strict=True):
            own_top = np.quantile(np.float32(rows[column]), 0.995)  # A map may be boolean.
            axes.imshow(rows[column], cmap="magma", vmin=0, vmax=top if shared_scale else own_top)
    for axes in grid.ravel():
        axes.set(xticks=[], yticks=[])
    for axes, name in zip(grid[:, 0], ["image", *maps], strict=True):
        axes.set_ylabel(name, fontsize=8, parse_math=False)
    return figure


def draw_hidden(axes: Axes, occlusion: Array, extent: tuple[float, float, float, float]) -> None:
    """Tint each position by the probability that it is hidden: the sigmoid of its score."""
    hidden = scipy.special.expit(median_filter(occlusion))
    axes.imshow(
        hidden, cmap=_HIDDEN_COLOURS, vmin=0, vmax=1, extent=extent, interpolation="bicubic"
    )


def draw_image(axes: Axes, image: Array) -> None:
    axes.imshow(displayable(image), extent=(0, image.shape[1], image.shape[0], 0))
    axes.set_axis_off()


def draw_occlusion(axes: Axes, image: Array, occlusion: Array) -> AxesImage:
    """Draw an image under its positive occlusion scores, and return those for a colour bar."""
    draw_image(axes, image)
    scores = np.maximum(median_filter(occlusion), 0)
    return axes.imshow(
        scores,
        cmap=_SCORE_COLOURS,
        vmin=0,
        vmax=max(scores.max(), _MIN_TOP_SCORE),
        extent=(0, image.shape[1], image.shape[0], 0),
        interpolation="bilinear",
    )


def median_filter(occlusion: Array) -> Array:
    """Apply the paper's 3 x 3 median filter to one map."""
    return scipy.ndimage.median_filter(np.asarray(occlusion, "float32"), size=3, mode="mirror")


def subsampled(image: Array, max_side: int = _MAX_PIXELS) -> Array:
    """Keep every n-th row and column, so that no side is longer than `max_side`."""
    step = 1 + max(image.shape[:2]) // max_side
    return image[::step, ::step]


def displayable(image: Array) -> Array:
    """Convert an image to RGB from 0 to 1. It may range to 1 or to 255, or be standardised."""
    image = np.asarray(image, "float32")
    if image.min() < 0:
        image = (image - image.min()) / max(float(np.ptp(image)), 1e-12)
    elif image.max() > 1:
        image = image / max(255, image.max())
    return np.broadcast_to(image, (*image.shape[:2], 3))
