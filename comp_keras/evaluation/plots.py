"""Pictures of measurements. Each function returns a Matplotlib figure; call its `savefig`."""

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

_OVERLAY = LinearSegmentedColormap.from_list(
    "occlusion", [(0, (1, 0.8, 0, 0)), (0.3, (1, 0.55, 0, 0.6)), (1, (0.85, 0, 0.1, 0.85))]
)
_VEIL = LinearSegmentedColormap.from_list(
    "hidden",
    [
        (0, (1, 0.6, 0, 0)),
        (0.2, (1, 0.6, 0, 0)),
        (0.5, (1, 0.4, 0, 0.35)),
        (1, (0.9, 0, 0.1, 0.55)),
    ],
)
_PHOTO_INCHES, _TITLE_INCHES, _LEAST_WIDTH = 6.4, 0.6, 3.2
_FULL_COLOUR = 4  # The least score at the top of the scale, so that a faint map looks faint.


def plot_occlusion(image: Array, occlusion: Array, title: str = "") -> Figure:
    """Draw an image, and beside it the positive scores of its median-filtered occlusion map.

    >>> figure = plot_occlusion(np.zeros((64, 64, 3)), np.ones((4, 4)), "bus")
    """
    if np.ndim(image) != 3 or np.ndim(occlusion) != 2:
        raise ValueError(
            "Expected one image (height, width, channels) and its map (h, w), but got "
            f"{np.shape(image)} and {np.shape(occlusion)}. Take one row of each batch."
        )
    height, width = image.shape[:2]
    image = image[:: 1 + height // 2000, :: 1 + width // 2000]  # Plenty for the figure.
    panel_height = float(np.clip(3.3 * height / width, 1.4, 4.5))
    figure = Figure(figsize=(7.6, panel_height + 0.5), layout="compressed")
    plain, covered = figure.subplots(1, 2)
    draw_image(plain, image)
    figure.colorbar(draw_occlusion(covered, image, occlusion), label="occlusion score")
    figure.suptitle(title, parse_math=False)
    return figure


def plot_hidden(image: Array, occlusion: Array, title: str) -> Figure:
    """Draw a photo in its own proportions, veiled where it is hidden, under two lines of title."""
    step = 1 + max(image.shape[:2]) // 2000
    height, width = _PHOTO_INCHES * np.divide(image.shape[:2], max(image.shape[:2]))
    figure = Figure(figsize=(max(width, _LEAST_WIDTH), height + _TITLE_INCHES))
    top = height / (height + _TITLE_INCHES)
    axes, extent = figure.add_axes((0, 0, 1, top)), (0, width, height, 0)
    axes.imshow(displayable(image[::step, ::step]), extent=extent)
    draw_veil(axes, occlusion, extent)
    axes.set_axis_off()
    figure.text(0.5, (1 + top) / 2, title, ha="center", va="center", size=12, parse_math=False)
    return figure


def draw_veil(axes: Axes, occlusion: Array, extent: tuple[float, float, float, float]) -> None:
    hidden = scipy.special.expit(median_filter(occlusion))
    axes.imshow(hidden, cmap=_VEIL, vmin=0, vmax=1, extent=extent, interpolation="bicubic")


def draw_image(axes: Axes, image: Array) -> None:
    axes.imshow(displayable(image), extent=(0, image.shape[1], image.shape[0], 0))
    axes.set_axis_off()


def draw_occlusion(axes: Axes, image: Array, occlusion: Array) -> AxesImage:
    draw_image(axes, image)
    scores = np.maximum(median_filter(occlusion), 0)
    return axes.imshow(
        scores,
        cmap=_OVERLAY,
        vmin=0,
        vmax=max(scores.max(), _FULL_COLOUR),
        extent=(0, image.shape[1], image.shape[0], 0),
        interpolation="bilinear",
    )


def median_filter(occlusion: Array) -> Array:
    """Apply the paper's 3 x 3 median filter to one map."""
    return scipy.ndimage.median_filter(np.asarray(occlusion, "float32"), size=3, mode="mirror")


def plot_curves(
    panels: Mapping[str, Mapping[str, tuple[Any, Any]]], x_label: str, y_label: str
) -> Figure:
    """Draw learning curves, ROC curves or accuracy against data size.

    Args:
        panels: For each panel's title, each line's `(x, y)`. Where `y` has one row per run, the
            line is their mean, within a band from the least to the greatest.
        x_label: Shared by all panels.
        y_label: Shared by all panels.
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
    """Draw images above one row of shift maps or back-traces per model.

    With `shared_scale`, one colour means the same value in every row of a column.
    """
    figure = Figure(figsize=(1.3 * len(images) + 0.4, 1.35 * (len(maps) + 1)), layout="constrained")
    grid = figure.subplots(len(maps) + 1, len(images), squeeze=False)
    for column, image in enumerate(images):
        grid[0, column].imshow(displayable(image))
        top = max(np.max(rows[column]) for rows in maps.values())
        for axes, rows in zip(grid[1:, column], maps.values(), strict=True):
            own_top = np.quantile(np.float32(rows[column]), 0.995)  # It may be a boolean mask.
            axes.imshow(rows[column], cmap="magma", vmin=0, vmax=top if shared_scale else own_top)
    for axes in grid.ravel():
        axes.set(xticks=[], yticks=[])
    for axes, name in zip(grid[:, 0], ["image", *maps], strict=True):
        axes.set_ylabel(name, fontsize=8, parse_math=False)
    return figure


def displayable(image: Array) -> Array:
    """Return RGB from 0 to 1, for pixels from 0 to 1, from 0 to 255, or standardised."""
    image = np.asarray(image, "float32")
    if image.min() < 0:
        image = (image - image.min()) / max(float(np.ptp(image)), 1e-12)
    elif image.max() > 1:
        image = image / max(255, image.max())
    return np.broadcast_to(image, (*image.shape[:2], 3))
