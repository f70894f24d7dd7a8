"""`Explainer`: pictures of what a CompositionalNet has learned, made from its training images.

A part is one vMF kernel, shown by the image patches whose features lie nearest to it. A viewpoint
is one mixture of a class, shown by the images that it fits best.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from tqdm import tqdm

from comp_keras.compnet.head import fit_to_grid, summed_logits, view_of_class
from comp_keras.compnet.inference import OUT_OF_VIEW, Prediction, blended
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.checks import check_choice
from comp_keras.core.pixels import RAW_PIXELS, check_scale
from comp_keras.core.tensors import BATCH_SIZE, traced
from comp_keras.data.folders import LabelledImages
from comp_keras.data.resizing import resize_array
from comp_keras.evaluation.inputs import as_object_images
from comp_keras.evaluation.plots import draw_image, draw_occlusion
from comp_keras.models.image_runner import ImageRunner

# The layout of the pictures, all set by hand. A strip is a titled row of small images.
KERNELS_PER_PICTURE, CLASSES_PER_PICTURE = 36, 6
_STRIP_LENGTH = 6
_STRIP_GAP = 0.04  # The space between a strip's images, as a fraction of their side.
_THUMBNAIL = (72, 72)
_PATCH_SIDE = 0.3  # The side of a part's patch, as a fraction of the image's short side.
_PART_COLOURS = ("#0072b2", "#009e73", "#cc33aa", "#7a4cd9")  # One per part that is shown.

_CACHED_IMAGES = 512  # A limit on the resized training images that stay in memory.


class _SupportingPart(NamedTuple):
    title: str
    box: tuple[int, int, int]  # Its top, left and side in the explained image.
    patches: Sequence[Array]


class Explainer:
    """Goes through labelled images once, to draw a model's parts, viewpoints and predictions.

    Each `plot_` method returns a Matplotlib figure. The attribute `kernels` lists the numbers of
    all kernels: first the most characteristic one of each class, then each class's second, and so
    on. `class_ids` lists the classes that the data has.

    Args:
        model: An adapted CompositionalNet.
        data: Its training images, or some of them, in any form that `evaluate_occlusion` takes.
        layer: One of `model.layer_names`. It defaults to the one with the finest grid.
        preprocess: Needed unless the model was wrapped with it.
        resizing: As in `export`.
        verbose: Whether to show progress on standard error.

    Examples:
        >>> explainer = ck.Explainer(model, photos, verbose=False)
        >>> explainer.plot_kernels([0, 1]).savefig("kernels.png")
    """

    def __init__(
        self,
        model: CompositionalNet,
        data: Any,
        *,
        layer: str | None = None,
        preprocess: str | keras.Layer | None = None,
        resizing: str | None = None,
        verbose: bool = True,
    ) -> None:
        if not isinstance(model, CompositionalNet):
            raise ValueError(
                f"Model {model.name!r} has no parts to draw. Make one with `compositional_net` or "
                "`comp-keras train`."
            )
        self._runner = ImageRunner(model, preprocess=preprocess, resizing=resizing)
        data = as_object_images(self._runner, data)
        self._model, self._layer = model, model.sublayers.finest_first[0]
        if layer is not None:
            names = tuple(model.layer_names)
            self._layer = names.index(check_choice("layer", layer, names))
        self._head = model.heads[self._layer]
        self._inspect = traced(self._inspect_batch, reduce_retracing=True)
        self._image = functools.lru_cache(_CACHED_IMAGES)(lambda row: self._resize(data.read(row)))

        num_kernels = self._head.vmf.num_kernels
        # For each kernel, its best position in each of the images that match it best. An entry is
        # (log L, the image's row, y, x), with y and x as fractions of the height and the width.
        self._nearest = np.full((num_kernels, _STRIP_LENGTH, 4), -np.inf)
        # For each class and kernel, the number of unoccluded positions that the kernel explains.
        self._uses = np.zeros((model.num_classes, num_kernels))
        # For each class and mixture, the (score, row) of every image that the mixture wins.
        self._members: dict[tuple[int, int], list[tuple[float, int]]] = defaultdict(list)
        self._scan(data, verbose)
        self.class_ids = sorted(set(data.labels.tolist()))
        self.kernels = _most_characteristic_first(self._uses)

    def plot_kernels(self, kernels: Sequence[int] | None = None) -> Figure:
        """Draw the six patches nearest to each kernel, and name the class that uses it most.

        Args:
            kernels: Their numbers. The default is the first 36 of `kernels`.

        Returns:
            A Matplotlib figure.
        """
        chosen = self.kernels[:KERNELS_PER_PICTURE] if kernels is None else kernels
        _check_numbers("kernels", chosen, len(self._nearest))
        return _plot_strips({self._kernel_title(k): self._patches(k) for k in chosen})

    def plot_viewpoints(self, class_ids: Sequence[int] | None = None) -> Figure:
        """Draw the images that each mixture fits best.

        Args:
            class_ids: The classes. The default is the first six.

        Returns:
            A Matplotlib figure.
        """
        names = self._model.class_names
        chosen = range(len(names))[:CLASSES_PER_PICTURE] if class_ids is None else class_ids
        _check_numbers("class_ids", chosen, len(names))
        strips = {}
        for (label, mixture), members in sorted(self._members.items()):
            if label in chosen:
                best = sorted(members, reverse=True)[:_STRIP_LENGTH]
                title = f"{names[label]}, mixture {mixture}: {len(members)} images"
                strips[title] = [resize_array(self._image(row), _THUMBNAIL) for _, row in best]
        return _plot_strips(strips)

    def plot_prediction(self, image: Array) -> Figure:
        """Draw one RGB image's occlusion map, and the parts that speak most for its class.

        Those are the kernels that add most to the predicted class's lead over the runner-up. The
        title says how much of that lead is this layer's. The rest is from other layers, and from
        the linear term.

        Args:
            image: (H, W, 3) RGB from 0 to 255, of any size.

        Returns:
            A Matplotlib figure.
        """
        if np.ndim(image) != 3 or np.shape(image)[2] != 3:
            raise ValueError(
                f"`image` must be one RGB image (height, width, 3), but is {np.shape(image)}."
            )
        check_scale([np.asarray(image)], RAW_PIXELS, "values of `image`")
        resized = self._resize(image)
        outputs = {key: value[0].numpy() for key, value in self._inspect(resized[None]).items()}
        lead, kernel_at = outputs["lead"], outputs["kernel"]
        lead_by_kernel = np.bincount(kernel_at.ravel(), lead.ravel())
        count = min(len(_PART_COLOURS), np.count_nonzero(lead_by_kernel))
        parts = []
        for kernel in np.argsort(-lead_by_kernel)[:count]:
            centre = self._centres(np.argmax(lead * (kernel_at == kernel)), lead.shape)
            fraction = outputs["share"] * lead_by_kernel[kernel] / lead_by_kernel.sum()
            title = f"{self._kernel_title(kernel)}; {fraction:.0%} of the lead"
            parts.append(_SupportingPart(title, patch_box(resized, centre), self._patches(kernel)))
        label = outputs["class_id"]
        title = f"{self._model.class_names[label]} {outputs['probabilities'][label]:.0%}"
        titles = title, f"Occlusion; parts made {outputs['share']:.0%} of the lead"
        occlusion = self._model.view.place(outputs["occlusion"][None], OUT_OF_VIEW)[0]
        return _plot_supporting_parts(resized, np.asarray(occlusion), parts, titles)

    def _scan(self, data: LabelledImages, verbose: bool) -> None:
        """Run the model on all images, and fill `_nearest`, `_uses` and `_members`."""
        size, keep_aspect_ratio = self._runner.image_size, self._runner.keep_aspect_ratio
        options: dict[str, Any] = {
            "keep_aspect_ratio": keep_aspect_ratio,
            "resizing": self._runner.resizing,
        }
        batches, row = data.dataset(size, BATCH_SIZE, masks=False, **options), 0
        for images, labels in tqdm(batches, "Parts", unit=" batches", disable=not verbose):
            outputs = {key: value.numpy() for key, value in self._inspect(images, labels).items()}
            for index, label in enumerate(labels.numpy().tolist()):
                occlusion = outputs["occlusion"][index]
                self._update_nearest(row, outputs["log_l"][index])
                np.add.at(self._uses[label], outputs["kernel"][index][occlusion < 0], 1)
                score = float(np.maximum(-occlusion, 0).mean())
                self._members[label, int(outputs["mixture"][index])].append((score, row))
                row += 1

    def _inspect_batch(self, images: Tensor, labels: Tensor = None) -> dict[str, Tensor]:
        """Look into the chosen layer's head, for the given classes or else the predicted ones.

        Returns:
            `probabilities`, `class_id`, `occlusion` and `mixture`, as `explain` does. For each
            position, `log_l` (B, h, w, K) is the log likelihood of every kernel, `lead` (B, h, w)
            is what it adds to the class's lead over the runner-up, and `kernel` (B, h, w) is the
            kernel that explains it best under the class's mixture. `share` (B,) is this head's part
            of the model's lead.
        """
        features = self._model.features(self._runner.prepare(tf.cast(images, "float32")))
        prediction = self._model.classify(features)
        probabilities, head_scores = prediction.probabilities, prediction.head_scores[self._layer]
        class_id = tf.argmax(probabilities, -1) if labels is None else labels
        runner_up_id = tf.argmax(
            probabilities - 2 * tf.one_hot(class_id, self._model.num_classes), -1
        )
        own, runner_up = (view_of_class(head_scores, ids) for ids in (class_id, runner_up_id))
        # A position raises a class's score by as much as the class beats the occluder there. That
        # is minus its occlusion score, or nothing where it is occluded.
        lead = tf.nn.relu(-own.occlusion)
        if self._model.num_classes > 1:  # An only class has no rival but the occluders.
            lead -= tf.nn.relu(-runner_up.occlusion)

        log_l = self._head.vmf(features[self._layer])
        alpha = tf.gather(self._head.mixture.mixtures, class_id, axis=2)
        alpha = tf.gather(tf.transpose(alpha, (2, 0, 1, 3, 4)), own.mixture, axis=3, batch_dims=1)
        alpha = fit_to_grid(alpha, keras.ops.shape(log_l)[1:3], first_axis=1)
        return {
            "probabilities": probabilities,
            "class_id": class_id,
            "occlusion": self._model.sublayers.prior_margin(own.occlusion),
            "mixture": own.mixture,
            "log_l": log_l,
            "share": self._share_of_lead(features, prediction, class_id, runner_up_id),
            "lead": tf.nn.relu(lead),
            "kernel": tf.argmax(log_l + tf.math.log(tf.maximum(alpha, 1e-30)), -1),
        }

    def _share_of_lead(
        self, features: list[Tensor], prediction: Prediction, class_id: Tensor, rival: Tensor
    ) -> Tensor:
        """Return the (B,) fraction of a class's lead in the logits that this layer's head gives."""
        sublayers, head_scores = self._model.sublayers, prediction.head_scores
        whole = summed_logits(sublayers.heads, head_scores)
        without = whole - self._head.temperature * head_scores[self._layer].scores
        leader = tf.argmax(whole, -1)
        whole, without = (
            blended(sublayers, features, head_scores, logits, leader) for logits in (whole, without)
        )
        count = self._model.num_classes
        signs = tf.one_hot(class_id, count) - tf.one_hot(rival, count) * (count > 1)
        own, total = (tf.reduce_sum(signs * x, -1) for x in (whole - without, whole))
        return tf.clip_by_value(tf.math.divide_no_nan(own, total), 0, 1)

    def _update_nearest(self, row: int, log_l: Array) -> None:
        """Let one image's best position replace each kernel's worst entry, where it is better."""
        flat, kernels = log_l.reshape(-1, log_l.shape[-1]), np.arange(log_l.shape[-1])
        centres = self._centres(flat.argmax(axis=0), log_l.shape[:2])
        entries = np.column_stack([flat.max(axis=0), np.full(len(kernels), row), *centres])
        worst = self._nearest[..., 0].argmin(axis=1)
        better = entries[:, 0] > self._nearest[kernels, worst, 0]
        self._nearest[kernels[better], worst[better]] = entries[better]

    def _centres(self, positions: Array | np.integer, grid: tuple[int, ...]) -> list[Array]:
        """Turn flat indices of a grid into their centres' y and x, as fractions of the image."""
        (rows, columns), (height, width) = np.unravel_index(positions, grid), grid
        return self._model.view.in_image((rows + 0.5) / height, (columns + 0.5) / width)

    def _patches(self, kernel: int) -> list[Array]:
        """Return the patches nearest to a kernel, the nearest first."""
        patches = []
        for log_l, row, *centre in sorted(self._nearest[kernel].tolist(), reverse=True):
            if log_l > 0:  # Any other entry is unfilled, or has no likeness to the kernel.
                image = self._image(int(row))
                top, left, side = patch_box(image, centre)
                patches.append(resize_array(image[top:, left:][:side, :side], _THUMBNAIL))
        return patches

    def _kernel_title(self, kernel: int) -> str:
        """Name a kernel and the class that uses it most, as in "kernel 7, 80% bus"."""
        uses = self._uses[:, kernel]
        owner = f"{uses.max() / max(uses.sum(), 1):.0%} {self._model.class_names[uses.argmax()]}"
        return f"kernel {kernel}, {owner if uses.any() else 'on no object'}"

    def _resize(self, image: Array) -> Array:
        return np.round(self._runner.resize(image)).astype("uint8")


def patch_box(image: Array, centre: Sequence[Any]) -> tuple[int, int, int]:
    """Return the top, left and side of a square patch, moved if need be to lie inside the image.

    Its `centre` is given as fractions of the image's height and width.
    """
    sides = np.array(image.shape[:2])
    side = max(1, round(_PATCH_SIDE * sides.min()))
    top, left = np.clip(np.round(sides * centre - side / 2), 0, sides - side).astype(int).tolist()
    return top, left, side


def _most_characteristic_first(uses: Array) -> list[int]:
    """Order the kernels, given how often each class uses each, as (classes, kernels).

    A kernel belongs to the class that uses it most. Its weight is that count, times the class's
    fraction of all its uses. The classes take turns, each with its heaviest kernel that is left,
    and unused kernels come last.
    """
    owner, weight = uses.argmax(axis=0), uses.max(axis=0) ** 2 / np.maximum(uses.sum(axis=0), 1)
    rank = ((owner[:, None] == owner) & (weight[:, None] < weight)).sum(axis=1)
    return np.lexsort((owner, rank, weight == 0)).tolist()


def _check_numbers(name: str, numbers: Sequence[int], count: int) -> None:
    if np.ndim(numbers) != 1 or not len(numbers) or not all(n in range(count) for n in numbers):
        raise ValueError(f"`{name}` must list numbers from 0 to {count - 1}, but got {numbers!r}.")


def _plot_strips(strips: Mapping[str, Sequence[Array]]) -> Figure:
    """Draw a strip of images under each title, in up to three columns."""
    columns = min(3, 1 + len(strips) // 4)
    rows = max(1, -(-len(strips) // columns))
    figure = Figure(figsize=(4.2 * columns, 0.98 * rows), layout="constrained")
    for number, (title, images) in enumerate(strips.items(), start=1):
        _draw_strip(figure.add_subplot(rows, columns, number), title, images, "black")
    return figure


def _plot_supporting_parts(
    image: Array, occlusion: Array, parts: Sequence[_SupportingPart], titles: tuple[str, str]
) -> Figure:
    """Draw an image, its occlusion map with the parts' boxes, and each part's nearest patches."""
    figure = Figure(figsize=(11.5, 3.9), layout="constrained")
    grid = figure.add_gridspec(len(_PART_COLOURS), 3, width_ratios=(1, 1, 1.2))
    plain, overlaid = (figure.add_subplot(grid[:, column]) for column in (0, 1))
    draw_image(plain, image)
    draw_occlusion(overlaid, image, occlusion)
    plain.set_title(titles[0], parse_math=False)
    overlaid.set_title(titles[1], fontsize="medium")
    for row, (part, colour) in enumerate(zip(parts, _PART_COLOURS, strict=False)):
        top, left, side = part.box
        for width, edge in ((4.5, "white"), (2.5, colour)):
            overlaid.add_patch(Rectangle((left, top), side, side, fill=False, ec=edge, lw=width))
        _draw_strip(figure.add_subplot(grid[row, 2]), part.title, part.patches, colour)
    return figure


def _draw_strip(axes: Axes, title: str, images: Sequence[Array], colour: str) -> None:
    for number, image in enumerate(images):
        pixels = np.clip(image, 0, 255).astype("uint8")
        axes.imshow(pixels, extent=(number, number + 1 - _STRIP_GAP, 1 - _STRIP_GAP, 0))
    axes.set(xlim=(0, _STRIP_LENGTH), ylim=(1, 0), aspect="equal")
    axes.set_title(title, fontsize=9, color=colour, loc="left", pad=2, parse_math=False)
    axes.set_axis_off()
