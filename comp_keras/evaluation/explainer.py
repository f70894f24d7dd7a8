"""The layout of the `Explainer`'s pictures.

Pictures of what a CompositionalNet has learned, drawn from its training images.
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

from comp_keras.compnet.head import fit_to_grid, view_of_class
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.checks import check_choice
from comp_keras.core.tensors import traced
from comp_keras.data.folders import LabelledImages, under_classes
from comp_keras.data.resizing import resize_array
from comp_keras.evaluation.plots import draw_image, draw_occlusion
from comp_keras.models.image_runner import ImageRunner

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


KERNELS_PER_PICTURE, CLASSES_PER_PICTURE = 36, 6
_SUPPORTING_PARTS, _THUMBNAIL = 4, (72, 72)


class Explainer:
    """Goes through labelled images once, to draw a model's parts, viewpoints and predictions.

    Each `plot_` method returns a Matplotlib figure. `kernels` lists all kernels, the classes taking
    turns, with the most telling ones first.

    Args:
        model: An adapted CompositionalNet.
        data: Its training images, or some of them, such as an `ImageFolder`.
        layer: One of `model.layer_names`. Defaults to the finest.
        preprocess: Needed unless the model was wrapped with it.
        verbose: Whether to show progress on standard error.
    """

    def __init__(
        self,
        model: CompositionalNet,
        data: LabelledImages,
        *,
        layer: str | None = None,
        preprocess: str | keras.Layer | None = None,
        verbose: bool = True,
    ) -> None:
        if not isinstance(model, CompositionalNet):
            raise ValueError(
                f"Model {model.name!r} has no parts to draw. Make one with `compositional_net` or "
                "`comp-keras train`."
            )
        data = under_classes(data, model.class_names)
        self._classifier = ImageRunner(model, preprocess=preprocess)
        self._model, self._data, self._layer = model, data, model.sublayers.finest_first[0]
        if layer is not None:
            names = tuple(model.layer_names)
            self._layer = names.index(check_choice("layer", layer, names))
        self._head = model.heads[self._layer]
        self._inspect = traced(self._inspect_batch, reduce_retracing=True)
        self._image = functools.lru_cache(512)(lambda row: self._resized(data.read(row)))
        count = self._head.vmf.num_kernels
        # Per kernel, the best images' (log L, row, top, left), with the place as a share of a side.
        self._nearest = np.full((count, STRIP_LENGTH, 4), -np.inf)
        self._uses = np.zeros((model.num_classes, count))
        self._members: dict[tuple[int, int], list[tuple[float, int]]] = defaultdict(list)
        self._scan(verbose)
        self.kernels = _most_telling_first(self._uses)

    def plot_kernels(self, kernels: Sequence[int] | None = None) -> Figure:
        """Draw the patches nearest to each of these kernels; by default the first 36 `kernels`."""
        chosen = self.kernels[:KERNELS_PER_PICTURE] if kernels is None else kernels
        _check_numbers("kernels", chosen, len(self._nearest))
        return plot_strips({self._describe(k): self._patches(k) for k in chosen})

    def plot_viewpoints(self, class_ids: Sequence[int] | None = None) -> Figure:
        """Draw the images that each mixture of these classes fits best; by default of six."""
        names = self._model.class_names
        chosen = range(len(names))[:CLASSES_PER_PICTURE] if class_ids is None else class_ids
        _check_numbers("class_ids", chosen, len(names))
        strips = {}
        for (label, mixture), members in sorted(self._members.items()):
            if label in chosen:
                best = sorted(members, reverse=True)[:STRIP_LENGTH]
                title = f"{names[label]}, mixture {mixture}: {len(members)} images"
                strips[title] = [resize_array(self._image(row), _THUMBNAIL) for _, row in best]
        return plot_strips(strips)

    def plot_prediction(self, image: Array) -> Figure:
        """Draw one RGB image's occlusion map, and the parts that most put its class ahead."""
        if np.ndim(image) != 3 or np.shape(image)[2] != 3:
            raise ValueError(
                f"`image` must be one RGB image (height, width, 3), but is {np.shape(image)}."
            )
        resized = self._resized(image)
        found = {key: value[0].numpy() for key, value in self._inspect(resized[None]).items()}
        support, kernel_at = found["lead"], found["kernel"]
        totals, parts = np.bincount(kernel_at.ravel(), support.ravel()), []
        for kernel in np.argsort(-totals)[: min(_SUPPORTING_PARTS, np.count_nonzero(totals))]:
            place = _places(np.argmax(support * (kernel_at == kernel)), support.shape)
            title = f"{self._describe(kernel)}; {totals[kernel] / totals.sum():.0%} of the lead"
            parts.append(SupportingPart(title, patch_box(resized, place), self._patches(kernel)))
        label = found["class_id"]
        verdict = f"{self._model.class_names[label]} {found['probabilities'][label]:.0%}"
        return plot_support(resized, found["occlusion"], parts, verdict)

    def _inspect_batch(self, images: Tensor, labels: Tensor = None) -> dict[str, Tensor]:
        """Return this layer's answers for resized images, and for each position three more.

        Those are `log_l` (B, h, w, K), the class's `lead` over the runner-up (B, h, w), and the
        `kernel` (B, h, w) that explains the position best for that class.
        """
        features = self._model.features(self._classifier.prepare(tf.cast(images, "float32")))
        judgement, log_l = self._model.classify(features), self._head.vmf(features[self._layer])
        class_id = tf.argmax(judgement.probabilities, -1) if labels is None else labels
        own = view_of_class(judgement.contests[self._layer], class_id)
        own_class = tf.one_hot(class_id, self._model.num_classes)
        runner_up = tf.argmax(judgement.probabilities - 2 * own_class, -1)
        rival = view_of_class(judgement.contests[self._layer], runner_up)
        # A position adds to a class's score what the class explains there beyond the occluders.
        lead = tf.nn.relu(-own.occlusion) - tf.nn.relu(-rival.occlusion)
        alpha = tf.gather(self._head.mixture.mixtures, class_id, axis=2)
        alpha = tf.gather(tf.transpose(alpha, (2, 0, 1, 3, 4)), own.mixture, axis=3, batch_dims=1)
        alpha = fit_to_grid(alpha, keras.ops.shape(log_l)[1:3], first_axis=1)
        return {
            "probabilities": judgement.probabilities,
            "class_id": class_id,
            "occlusion": own.occlusion,
            "mixture": own.mixture,
            "log_l": log_l,
            "lead": tf.nn.relu(lead),
            "kernel": tf.argmax(log_l + tf.math.log(tf.maximum(alpha, 1e-30)), -1),
        }

    def _scan(self, verbose: bool) -> None:
        size, keep = self._classifier.image_size, self._classifier.keep_aspect_ratio
        batches, row = self._data.dataset(size, 16, keep_aspect_ratio=keep), 0
        for images, labels in tqdm(batches, "Parts", unit=" batches", disable=not verbose):
            found = {key: value.numpy() for key, value in self._inspect(images, labels).items()}
            for index, label in enumerate(labels.numpy().tolist()):
                log_l, occlusion = found["log_l"][index], found["occlusion"][index]
                self._keep_nearest(row, log_l)
                np.add.at(self._uses[label], found["kernel"][index][occlusion < 0], 1)
                fit = float(np.maximum(-occlusion, 0).mean())
                self._members[label, int(found["mixture"][index])].append((fit, row))
                row += 1

    def _keep_nearest(self, row: int, log_l: Array) -> None:
        flat, kernels = log_l.reshape(-1, log_l.shape[-1]), np.arange(log_l.shape[-1])
        places = _places(flat.argmax(axis=0), log_l.shape[:2])
        entries = np.column_stack([flat.max(axis=0), np.full(len(kernels), row), *places])
        worst = self._nearest[..., 0].argmin(axis=1)
        better = entries[:, 0] > self._nearest[kernels, worst, 0]
        self._nearest[kernels[better], worst[better]] = entries[better]

    def _patches(self, kernel: int) -> list[Array]:
        patches = []
        for closeness, row, *place in sorted(self._nearest[kernel].tolist(), reverse=True):
            if closeness > 0:
                image = self._image(int(row))
                top, left, side = patch_box(image, place)
                patches.append(resize_array(image[top:, left:][:side, :side], _THUMBNAIL))
        return patches

    def _describe(self, kernel: int) -> str:
        uses = self._uses[:, kernel]
        owner = f"{uses.max() / max(uses.sum(), 1):.0%} {self._model.class_names[uses.argmax()]}"
        return f"kernel {kernel}, {owner if uses.any() else 'on no object'}"

    def _resized(self, image: Array) -> Array:
        return np.round(self._classifier.resize(image)).astype("uint8")


def _places(cells: Array | np.integer, grid: tuple[int, ...]) -> list[Array]:
    """Return the centres of numbered cells, as shares of the height and of the width."""
    return [(i + 0.5) / side for i, side in zip(np.unravel_index(cells, grid), grid, strict=True)]


def _most_telling_first(uses: Array) -> list[int]:
    """Order kernels by their rank within the class that uses them most."""
    owner, weight = uses.argmax(axis=0), uses.max(axis=0) ** 2 / np.maximum(uses.sum(axis=0), 1)
    rank = ((owner[:, None] == owner) & (weight[:, None] < weight)).sum(axis=1)
    return np.lexsort((owner, rank, weight == 0)).tolist()


def _check_numbers(name: str, numbers: Sequence[int], count: int) -> None:
    if np.ndim(numbers) != 1 or not len(numbers) or not all(n in range(count) for n in numbers):
        raise ValueError(f"`{name}` must list numbers from 0 to {count - 1}, but got {numbers!r}.")
