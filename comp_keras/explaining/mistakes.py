"""Small square pictures of one object each, for a report."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from comp_keras.core.aliases import Array
from comp_keras.explaining.photo_plot import draw_object
from comp_keras.explaining.plots import displayable, draw_veil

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
