"""Fitting the probes of `probes.py`, without any label of order or of hidden share.

1. Cut out the training objects that look most whole, and paste them into heaps (`heaps.py`).
2. Fit both probes on the heaps, where the truth is known.
3. On the real training photos, see how often the order probe names the lower object. That tells
   how far lower means nearer there: a lot on a road or a desk, and not at all from above.
4. Anchor the hidden share on the objects that stand free in those photos.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.stats
import tensorflow as tf
from scipy.special import expit
from sklearn.linear_model import Ridge

from comp_keras.compnet.amodal import overlaps, probes
from comp_keras.compnet.amodal.foreground import ForegroundSegmenter
from comp_keras.compnet.amodal.grid import GRID, IN_BOX, MASK_SIDE, BoxInfo, CellLayout, cells_of
from comp_keras.compnet.amodal.heaps import Cutout, Heap, as_ground, compose_heap, cut_out
from comp_keras.compnet.amodal.segmentation_head import SegmentationHead, stored_crops, stored_specs
from comp_keras.compnet.amodal.training_crops import CropStream, crop_layout
from comp_keras.compnet.examples import Example, ImageFormat, TrainingSubset
from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import at_most, batched, read_ahead
from comp_keras.core.tensors import BATCH_SIZE, traced, unit_length
from comp_keras.data.photos import Photo, Photos
from comp_keras.data.resizing import MARGIN

# These bound the time and the memory. A heap takes three passes of the backbone.
MOST_HEAPS, _AUGMENTED_PER_HEAP = 350, 4
_ENOUGH_HEAPS = 120  # For a small data set. A larger one gets one heap per object.
_MOST_CUTOUTS, _FEWEST_PER_CLASS, _MOST_GROUNDS = 500, 3, 60
_MOST_REAL_OBJECTS, _MOST_PER_PHOTO = 1200, 60
# With fewer pairs in the heaps, or with fewer of them ordered rightly, the probes are not used.
# That happens with features that see little but colour. The rules of `overlaps.py` then do better.
_FEWEST_PAIRS, _LEAST_ACCURACY = 60, 0.7

# These were chosen with DINOv2-S on the training photos of a desk and of PASCAL VOC.
_WHOLE_FRACTION = 1 / 3  # Of each class's objects, this many are taken to be whole.
_ORDER_PENALTY = 1.5  # The order probe's ridge penalty, relative to a feature's mean square.
_FOLDS = 5  # Its log odds are scaled on each of these parts of the heaps, as fitted on the others.
_GROUND_DEVIATION = 3.0  # That of the normal prior on the ground weight.
# A smaller ground weight is reduced further. Then a layout that often misleads cannot by itself
# make one object count as being behind another.
_RELIABLE_GROUND = 3.5
_SHARE_PENALTY = 6.0  # On the share probe's squared weights, against its summed loss.
# These were chosen with `probes.UNANCHORED_SHARE`, which the last must stay well below.
_FEWEST_ANCHORS, _ANCHOR_QUANTILE, _HIGHEST_ANCHOR = 10, 0.75, 0.35


class Scene(NamedTuple):
    """N objects of one picture, as the probes see them."""

    rows: Sequence[int]  # Where their features are in the store.
    boxes: Array
    labels: Array  # (N,) int32
    visible: Array  # (N, S, S)
    infos: Sequence[BoxInfo] = ()  # For a real photo.


def heap_count(num_augmented: int, num_objects: int) -> int:
    """Return how many heaps go with a recipe's `occluded_copies`, and that many objects."""
    return min(MOST_HEAPS, num_augmented // _AUGMENTED_PER_HEAP, max(num_objects, _ENOUGH_HEAPS))


class ProbeTrainer:
    """Fits a model's probes, once its segmentation head has learned the classes' masks."""

    def __init__(
        self,
        layer: probes.SceneProbes,
        segmentation_head: SegmentationHead,
        subset: TrainingSubset,
        image_format: ImageFormat,
    ) -> None:
        self.layer, self.head = layer, segmentation_head
        self.subset, self.store = subset, subset.store
        *size, channels = image_format.shape
        self._crop = CropStream(Photos([], []), (size[0], size[1]), channels, MARGIN).cut
        features, layout = stored_specs(self.store)
        pixels = tf.TensorSpec((None, *image_format.shape))
        boxes, labels = tf.TensorSpec((None, 4)), tf.TensorSpec((None,), "int32")
        scene = [features, boxes, labels, tf.TensorSpec((None, MASK_SIDE, MASK_SIDE))]
        self._visible = traced(self._visible_graph, input_signature=[*scene[:3], layout, pixels])
        self._contacts, self._evidence, self._share_inputs = (
            traced(graph, input_signature=scene)
            for graph in (self._contacts_graph, self._evidence_graph, self._share_inputs_graph)
        )

    def fit(
        self, masks: Mapping[int, Array], count: int, rng: np.random.Generator, progress: Progress
    ) -> None:
        """Fit on `count` heaps. `masks` are those of `fit_class_masks`."""
        cutouts = self._cut_out_whole_objects(masks)
        heaps = self._observed_heaps(cutouts, count, rng, progress) if len(cutouts) > 1 else []
        if sum(heap.hides.sum() for heap, _ in heaps) < _FEWEST_PAIRS:
            progress.note("There are too few heaps to learn the order from, so shapes will decide.")
            return
        if (accuracy := self._fit_order(heaps)) < _LEAST_ACCURACY:
            progress.note("The features do not tell what is in front, so shapes will decide.")
            return
        photos = list(self._real_scenes())
        self._fit_share(heaps)
        self._fit_anchor(photos)
        self._fit_ground_weight(photos, accuracy)
        self.layer.flag.assign(1)

    def _cut_out_whole_objects(self, masks: Mapping[int, Array]) -> list[Cutout]:
        """Cut out each class's most whole objects, and store the direction of their features.

        A whole object fills its box, shares little of it with others, and looks like its class.
        """
        examples = self.subset.with_pixels
        own = np.asarray(cells_of(np.array([masks[e.row] for e in examples], "float32")))
        means = np.concatenate(
            [
                unit_length(tf.einsum("bp,bpd->bd", own[span], self.head.cells(features)))
                for span, features, _ in stored_crops(self.store, examples)
            ]
        )
        boxes = [example.box for example in examples if example.box]
        covered = np.array([_covered(box) for box in boxes])
        is_cut = np.array([_is_cut(box) for box in boxes])
        labels, directions = np.array([example.label for example in examples]), []
        most = max(_FEWEST_PER_CLASS, _MOST_CUTOUTS // self.layer.class_directions.shape[0])
        cutouts = []
        for label in range(self.layer.class_directions.shape[0]):
            rows = np.flatnonzero(labels == label)
            signs = covered[rows], -own[rows].sum(axis=1), -means[rows] @ means[rows].mean(axis=0)
            ranks = scipy.stats.rankdata(signs, axis=1).sum(axis=0)
            ranked = rows[np.lexsort((ranks, is_cut[rows]))]
            chosen = ranked[: int(np.clip(_WHOLE_FRACTION * len(rows), 1, most))]
            directions.append(means[chosen].mean(axis=0))
            for index in chosen:
                photo, row = boxes[index].photo, boxes[index].row
                cutouts.append(
                    cut_out(photo.read(), photo.boxes[row], masks[examples[index].row], label)
                )
        self.layer.class_directions.assign(unit_length(np.stack(directions)))
        return [cutout for cutout in cutouts if cutout]

    def _observed_heaps(
        self, cutouts: list[Cutout], count: int, rng: np.random.Generator, progress: Progress
    ) -> list[tuple[Heap, Scene]]:
        """Compose heaps and run the backbone on them. Their pictures are not kept."""
        photos = dict.fromkeys(example.box.photo for example in self.subset.clean if example.box)
        grounds = [
            as_ground(photo.read(), photo.boxes) for photo in at_most(_MOST_GROUNDS, list(photos))
        ]
        composed = (compose_heap(cutouts, grounds[n % len(grounds)], rng) for n in range(count))
        observed = []
        for batch in read_ahead(batched(progress.track(composed, count), BATCH_SIZE // 3)):
            pixels = [self._crop(heap.image, heap.boxes) for heap in batch]
            all_rows = iter(self.store.extend(np.concatenate(pixels)))
            for heap, crops in zip(batch, pixels, strict=True):
                rows, size = [next(all_rows) for _ in crops], heap.image.shape[:2]
                layouts = [crop_layout(heap.boxes, row, size) for row in range(len(rows))]
                scene = self._scene(rows, heap.boxes, heap.labels, layouts, crops)
                observed.append((heap._replace(image=np.zeros(0)), scene))
        return observed

    def _fit_order(self, heaps: list[tuple[Heap, Scene]]) -> float:
        """Regress "in front" or "behind" on each touching cell, and scale the sums to log odds.

        A regression on single cells carries over to real pairs better than one on their mean.
        Returns the probe's cross-validated accuracy on the heaps.
        """
        squares, pairs, folds = 0.0, [], []
        for number, (heap, scene) in enumerate(heaps):
            cells, weights = map(np.asarray, self._contacts(*self._arguments(scene)))
            used = np.einsum("ij,ijpk->kip", heap.hides | heap.hides.T, weights)
            flat, used = cells.reshape(-1, cells.shape[-1]), used.reshape(2, -1)
            squares += np.stack([(flat[w > 1e-3].T * w[w > 1e-3]) @ flat[w > 1e-3] for w in used])
            for front, back in zip(*np.nonzero(heap.hides), strict=True):
                pairs.append(
                    weights[front, back].T @ cells[front] - weights[back, front].T @ cells[back]
                )
                folds.append(number % _FOLDS)
        differences, depth = np.array(pairs), pairs[0].shape[-1]
        penalties = _ORDER_PENALTY * np.einsum("kdd->k", squares) / depth + 1e-6
        sums = np.einsum("nkd,nf->kdf", differences, np.eye(_FOLDS)[folds])
        by_fold = np.linalg.solve(squares + penalties[:, None, None] * np.eye(depth), sums)
        kernels = by_fold.sum(axis=-1)
        without_own = (kernels[..., None] - by_fold) * _FOLDS / (_FOLDS - 1)
        votes = np.einsum("nkd,kdn->nk", differences, without_own[..., folds])
        scales = log_odds_scales(votes)
        self.layer.order_kernel.assign(kernels.T * scales)
        return (np.sum(votes @ scales > 0) + 1) / (len(votes) + 2)

    def _fit_share(self, heaps: list[tuple[Heap, Scene]]) -> None:
        inputs = np.concatenate([self._share_inputs(*self._arguments(scene)) for _, scene in heaps])
        shares = np.concatenate([heap.hidden_share for heap, _ in heaps])
        regression = Ridge(_SHARE_PENALTY).fit(inputs, shares)
        self.layer.share_kernel.assign(regression.coef_)
        self.layer.share_bias.assign(regression.intercept_)

    def _fit_anchor(self, photos: list[Scene]) -> None:
        """Find the share that free objects get. If few are free, take those that are most so."""
        self.layer.shape_weight.assign(1)
        overlap = [np.array([_covered(x) + _is_cut(x) for x in scene.infos]) for scene in photos]
        limit = np.sort(np.concatenate(overlap))[:_FEWEST_ANCHORS].max()
        shares = []
        for scene, is_free in zip(photos, (own <= limit for own in overlap), strict=True):
            if is_free.any():
                inputs = self._share_inputs(*self._arguments(scene))[is_free]
                visible, shapes = scene.visible[is_free], self.head.shapes_of(scene.labels[is_free])
                amodal = overlaps.amodal_mask(visible, 0 * visible, shapes)
                by_shape = overlaps.hidden_share(visible, amodal)
                shares.append(self.layer.hidden_share(inputs, by_shape, 0 * by_shape))
        anchor = np.quantile(np.concatenate(shares), _ANCHOR_QUANTILE)
        self.layer.anchor.assign(min(anchor, _HIGHEST_ANCHOR))

    def _fit_ground_weight(self, photos: list[Scene], accuracy: float) -> None:
        agreements = [np.zeros(0)]
        for scene in photos:
            votes, touch = map(np.asarray, self._evidence(*self._arguments(scene)))
            lowness = np.asarray(probes.lowness(scene.boxes))
            agreements.append((np.sign(votes) * lowness)[np.triu(touch > 0.9, 1)])
        weight = ground_weight(np.concatenate(agreements), accuracy)
        self.layer.ground_weight.assign(weight * min(1, weight / _RELIABLE_GROUND))

    def _real_scenes(self) -> Iterator[Scene]:
        """Yield training photos. Their features are in the store already."""
        by_photo: dict[Photo, list[Example]] = defaultdict(list)
        for example in (*self.subset.clean, *self.subset.difficult):
            assert example.box is not None
            by_photo[example.box.photo].append(example)
        seen = 0
        for photo, examples in by_photo.items():
            if seen < _MOST_REAL_OBJECTS:
                examples, seen = examples[:_MOST_PER_PHOTO], seen + len(examples[:_MOST_PER_PHOTO])
                infos = [example.box for example in examples if example.box]
                boxes, rows = photo.boxes[[info.row for info in infos]], [e.row for e in examples]
                labels, layouts = [e.label for e in examples], [info.layout for info in infos]
                scene = self._scene(rows, boxes, labels, layouts, self._crop(photo.read(), boxes))
                yield scene._replace(infos=infos)

    def _scene(
        self,
        rows: list[int],
        boxes: Array,
        labels: Sequence[int] | Array,
        layouts: list[CellLayout],
        crops: Array,
    ) -> Scene:
        scene = Scene(rows, boxes.astype("float32"), np.array(labels, "int32"), np.zeros(0))
        layout = CellLayout(*np.stack(layouts, axis=1).astype("float32"))
        visible = self._visible(*self._arguments(scene)[:3], layout, crops)
        return scene._replace(visible=visible.numpy())

    def _arguments(self, scene: Scene) -> tuple[list[Array], Array, Array, Array]:
        """Return what the graphs below take."""
        features = [self.store.stack(scene.rows, layer) for layer in range(self.store.columns)]
        return features, scene.boxes, scene.labels, scene.visible

    def _visible_graph(
        self, features: Tensor, boxes: Tensor, labels: Tensor, layout: CellLayout, crops: Tensor
    ) -> Tensor:
        cells = self.head.cells(features)
        masks = ForegroundSegmenter(cells, layout).mask(
            crops, self.head.class_scores(cells, labels)
        )
        return overlaps.sharpened(overlaps.compete(masks, boxes))

    def _contacts_graph(
        self, features: Tensor, boxes: Tensor, labels: Tensor, visible: Tensor
    ) -> Tensor:
        """Return the order probe's (N, cells, depth + 1) inputs and (N, N, cells, 2) weights."""

        def weights(near: overlaps.Neighbours) -> Tensor:
            return near.scatter(probes.contact_weights(near, visible)[0])

        spec = tf.TensorSpec((None, GRID * GRID, 2))
        cells = probes.with_constant(self.head.cells(features))
        return cells, overlaps.for_each(boxes, weights, spec, in_crop=True)

    def _evidence_graph(
        self, features: Tensor, boxes: Tensor, labels: Tensor, visible: Tensor
    ) -> Tensor:
        return probes.order_evidence(
            visible, self.layer.cell_scores(self.head.cells(features)), boxes
        )

    def _share_inputs_graph(
        self, features: Tensor, boxes: Tensor, labels: Tensor, visible: Tensor
    ) -> Tensor:
        in_front = tf.sigmoid(self._evidence_graph(features, boxes, labels, visible)[0])
        ahead = probes.neighbours_ahead(visible, in_front, boxes)
        return self.layer.share_inputs(self.head.cells(features), visible, ahead, labels)


def log_odds_scales(votes: Array) -> Array:
    """Return the factors that best turn (N, K) votes into log odds. A right vote is positive.

    One more wrong vote of the usual size keeps the factors finite if all are right.
    """
    usual = np.abs(votes).mean(axis=0) + 1e-12
    margins = np.vstack([votes / usual, -np.ones_like(usual)])

    def loss(factors: Array) -> float:
        return np.logaddexp(0, -margins @ factors).sum()

    return (
        scipy.optimize.minimize(loss, np.ones_like(usual), bounds=[(0, 20)] * len(usual)).x / usual
    )


def ground_weight(agreements: Array, accuracy: float) -> float:
    """Return the log odds that a clearly lower object is in front, from pairs without a label.

    Args:
        agreements: (N,) for each pair, the `lowness` of the object that the probe puts in front.
        accuracy: How often the probe is right. Its mistakes explain some of the disagreements.
    """

    def loss(weight: float) -> float:
        in_front = expit(weight * agreements)
        likelihoods = accuracy * in_front + (1 - accuracy) * (1 - in_front)
        return (weight / _GROUND_DEVIATION) ** 2 / 2 - np.log(likelihoods).sum()

    return scipy.optimize.minimize_scalar(
        loss, bounds=(0, 2 * _GROUND_DEVIATION), method="bounded"
    ).x


def _covered(info: BoxInfo) -> float:
    """Return the fraction of a box that other boxes cover."""
    return float(info.layout.in_other_box[IN_BOX > 0].mean())


def _is_cut(info: BoxInfo) -> bool:
    """Return whether an object is marked as not whole, or touches its photo's edge."""
    box = info.photo.boxes[info.row]
    return not info.whole or bool(min(*box[:2], *(info.photo.size[::-1] - box[2:])) < 2)
