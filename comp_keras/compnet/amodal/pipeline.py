"""The steps that explain a photo's boxes, as one graph that `explain_photo` and the exports share.

1. `segment_boxes` classifies each box and finds its mask, from its own crop alone.
2. `resolve_overlaps` lets neighbours compete for the points that they share, and orders them. It
   then classifies each object again without what its neighbours show, and completes its shape.

The backbone runs in the first step only.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.compnet.amodal import overlaps, probes
from comp_keras.compnet.amodal.foreground import ForegroundSegmenter
from comp_keras.compnet.amodal.grid import (
    BORDER,
    FINE,
    GRID,
    MASK_SIDE,
    CellLayout,
    cells_of,
    layout_of,
    mask_of_cells,
    without_margin,
)
from comp_keras.compnet.amodal.overlaps import Neighbours, for_each, greatest
from comp_keras.compnet.amodal.segmentation_head import weighted_mean
from comp_keras.compnet.head import HeadScores, compete, score_heads, summed_logits
from comp_keras.compnet.inference import Prediction, Sublayers, blended, describe, visible_evidence
from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Tensor
from comp_keras.core.tensors import BATCH_SIZE, argmax, shrink_mask, traced, unit_length
from comp_keras.data.resizing import MARGIN
from comp_keras.models.image_runner import ImageRunner

LEAST_SIDE = 0.25  # In pixels. A narrower box counts as empty.
# The next two were chosen with DINOv2-S on PASCAL VOC's training photos.
# The log odds above which a cell counts as occluded. Unusual backgrounds also score above 0, but
# lower than real occluders.
_OCCLUDER_THRESHOLD = 1.5
_TRUST_IN_HEADS = 0.4  # Scales the probability of an occluder that only the heads have found.
# For the classifier, a cell in another box counts as lost by this much. On those photos, a higher
# value gains at most half a point, and makes the class differ from that of `predict` more often.
_DOUBT_IN_OVERLAP = 0.5
_MASK, _CELLS = tf.TensorSpec((MASK_SIDE, MASK_SIDE)), tf.TensorSpec((GRID * GRID,))


class BoxPredictions(NamedTuple):
    """What each of B objects' own crops shows. S is the side of a mask."""

    class_id: Tensor  # (B,)
    mask: Tensor  # (B, S, S)
    order_scores: Tensor  # What `depth_order` needs of each crop.
    occluder: Tensor  # (B, S, S): the probability of an occluder, according to the heads.
    shared: Tensor  # (B, grid, grid): 1 where another box covers the cell too.
    pooling_weights: Tensor  # (B, cells), for the box classifier of an earlier format.
    features: list[Tensor]  # Per layer, (B, h, w, D) float16 of unit length.
    inpainted: Tensor  # (B, grid, grid): the fraction of each cell that the thin filter inpainted.


class _Scene(NamedTuple):
    """What is known of a photo's N objects once they are ordered."""

    boxes: Tensor  # (N, 4)
    class_id: Tensor  # (N,)
    visible: Tensor  # (N, S, S)
    covered: Tensor  # (N, S, S): the probability that something is in front.
    in_front: Tensor  # (N, N)


class _ByRules:
    """Finds the order and the hidden parts from the classes' typical shapes alone."""

    def __init__(self, sublayers: Sublayers) -> None:
        self.segmentation_head, self.probes = sublayers.segmentation_head, sublayers.probes

    def order_scores(self, cells: Tensor, segmenter: ForegroundSegmenter) -> Tensor:
        return mask_of_cells(segmenter.ownership())

    def depth_order(self, alone: BoxPredictions, visible: Tensor, boxes: Tensor) -> Tensor:
        usual = overlaps.usual_shape(self.segmentation_head.shapes_of(alone.class_id))
        return overlaps.depth_order(visible, alone.order_scores, usual, boxes, alone.class_id)

    def hidden_parts(self, alone: BoxPredictions, scene: _Scene) -> tuple[Tensor, Tensor]:
        """Return the amodal masks and the hidden shares."""
        shapes = self.segmentation_head.shapes_of(scene.class_id)
        amodal = overlaps.amodal_mask(scene.visible, scene.covered, shapes)
        return amodal, overlaps.hidden_share(scene.visible, amodal)


class _ByProbes(_ByRules):
    """Finds the same with the probes, for a model whose features were good enough to fit them."""

    # The prior for occluders without a box. The share probe counts those, so the mask need not
    # guess at them on what may be bare background.
    UNBOXED = 0.02

    def order_scores(self, cells: Tensor, segmenter: ForegroundSegmenter) -> Tensor:
        return self.probes.cell_scores(cells)

    def depth_order(self, alone: BoxPredictions, visible: Tensor, boxes: Tensor) -> Tensor:
        return self.probes.depth_order(visible, alone.order_scores, boxes, alone.class_id)

    def hidden_parts(self, alone: BoxPredictions, scene: _Scene) -> tuple[Tensor, Tensor]:
        ahead = probes.neighbours_ahead(scene.visible, scene.in_front, scene.boxes)
        shapes = self.segmentation_head.shapes_of(scene.class_id)
        by_shape, usual = super().hidden_parts(alone, scene)[1], overlaps.usual_shape(shapes)
        # The heads' occluders do not count here, since they find some in any unfamiliar scene.
        covered = weighted_mean(ahead[..., None], cells_of(usual))[:, 0]
        share = in_batches(
            self._share, (alone, scene.visible, ahead, scene.class_id, by_shape, covered)
        )
        amodal = overlaps.amodal_mask(scene.visible, scene.covered, shapes, self.UNBOXED)
        return overlaps.limited(scene.visible, amodal, share), share

    def _share(
        self,
        alone: BoxPredictions,
        visible: Tensor,
        ahead: Tensor,
        class_id: Tensor,
        by_shape: Tensor,
        covered: Tensor,
    ) -> Tensor:
        """Return a batch's hidden shares. A thin occluder hides a part of what seems visible."""
        cells = self.segmentation_head.cells(alone.features)
        inputs = self.probes.share_inputs(cells, visible, ahead, class_id)
        thin = tf.reduce_mean(alone.inpainted[:, BORDER:-BORDER, BORDER:-BORDER], axis=(1, 2))
        solid = self.probes.hidden_share(inputs, tf.nn.relu(by_shape - thin), covered)
        return 1 - (1 - solid) * (1 - thin)


def _reasoning(sublayers: Sublayers) -> _ByRules:
    return (_ByProbes if sublayers.probes.fitted else _ByRules)(sublayers)


def explain_boxes(
    model: CompositionalNet,
    image: Tensor,
    boxes: Tensor,
    class_id: Tensor,
    runner: ImageRunner,
    masks: Tensor = None,
) -> dict[str, Tensor]:
    """Return the outputs that `output_specs` lists.

    Args:
        model: An adapted model.
        image: The photo, as (H, W, channels).
        boxes: (N, 4) boxes within the image, none of them empty. N may be 0.
        class_id: (N,) classes to explain, or -1 for the winner.
        runner: Cuts the crops, and turns them into what the model takes.
        masks: (N, S, S) visible masks to use instead of our own. One of zeros stands for none.
    """
    count = tf.shape(boxes)[0]
    spare = tf.cast(count == 0, "int32")  # The loops need a box, so a photo without any gets one.
    boxes = tf.concat([boxes, tf.tile([[0.0, 0.0, 1.0, 1.0]], (spare, 1))], axis=0)
    class_id = tf.pad(class_id, [[0, spare]])
    masks = None if masks is None else tf.pad(masks, [[0, spare], [0, 0], [0, 0]])

    def lay_out(near: Neighbours) -> CellLayout:
        return layout_of(boxes[near.row], near.boxes, tf.shape(image)[:2])

    layout = for_each(boxes, lay_out, CellLayout(_CELLS, _CELLS), in_crop=True)
    segment = functools.partial(segment_boxes, model, runner, image)
    alone = in_batches(segment, (boxes, layout, class_id))
    outputs = resolve_overlaps(model.sublayers, alone, boxes, class_id, masks)
    outputs["in_front"] = outputs["in_front"][:, :count]
    return {
        key: tf.ensure_shape(outputs[key][:count], spec.shape)
        for key, spec in output_specs(model).items()
    }


def segment_boxes(
    model: CompositionalNet,
    runner: ImageRunner,
    image: Tensor,
    boxes: Tensor,
    layout: CellLayout,
    class_id: Tensor,
) -> BoxPredictions:
    """Classify and segment a batch of boxes. The arguments are those of `explain_boxes`."""
    sublayers, segmentation_head = model.sublayers, model.sublayers.segmentation_head

    def run_backbone(pixels: Tensor) -> tuple[list[Tensor], Tensor]:
        images, inpainted = model.inpaint(runner.prepare(pixels))
        units = [unit_length(tf.cast(x, "float32")) for x in model.backbone_features(images)]
        return units, tf.zeros_like(pixels[..., 0]) if inpainted is None else inpainted

    pixels = runner.crops(image, boxes, MARGIN)
    features, inpainted = run_backbone(pixels)
    cells = segmentation_head.cells(features)
    if not model.knows_boxes:  # Its heads were adapted on tight crops, so they need one too.
        features, inpainted = run_backbone(runner.crops(image, boxes, 0))
    segmenter = ForegroundSegmenter(cells, layout)
    weights = segmenter.pooling_weights()
    shared = tf.reshape(layout.in_other_box, (-1, GRID, GRID))
    prediction = classify_boxes(sublayers, features, weighted_mean(cells, weights), shared)
    outputs = describe(sublayers, features, prediction, None, class_id)
    class_id = tf.cast(outputs["class_id"], "int32")
    mask = segmenter.mask(pixels, segmentation_head.class_scores(cells, class_id))
    occlusion, thin = (_on_box(x, model.knows_boxes) for x in (outputs["occlusion"], inpainted))
    return BoxPredictions(
        class_id,
        mask=mask * (1 - thin),
        order_scores=_reasoning(sublayers).order_scores(cells, segmenter),
        occluder=tf.maximum(tf.sigmoid(occlusion - _OCCLUDER_THRESHOLD), thin),
        shared=shared,
        pooling_weights=weights,
        features=[tf.cast(maps, "float16") for maps in features],
        inpainted=_resized(inpainted, GRID),
    )


def resolve_overlaps(
    sublayers: Sublayers,
    alone: BoxPredictions,
    boxes: Tensor,
    class_id: Tensor,
    given: Tensor = None,
) -> dict[str, Tensor]:
    """Turn what each crop shows by itself into the outputs for the whole photo."""

    def unless_given(masks: Tensor) -> Tensor:
        if given is None:
            return masks
        return tf.where(tf.reduce_max(given, (1, 2), keepdims=True) > 0, given, masks)

    reasoning = _reasoning(sublayers)
    visible = unless_given(overlaps.sharpened(overlaps.compete(unless_given(alone.mask), boxes)))
    in_front = reasoning.depth_order(alone, visible, boxes)

    def covered_by_neighbours(near: Neighbours) -> Tensor:
        ahead = tf.gather(in_front[:, near.row], near.rows)[:, None, None]
        return greatest(ahead * near.view(visible))

    covered = for_each(boxes, covered_by_neighbours, _MASK)
    # A neighbour that is in front keeps what it shows.
    visible = unless_given(visible * (1 - tf.nn.relu(2 * covered - 1)))
    shown_by_neighbours = for_each(
        boxes,
        lambda near: greatest(near.view(visible, GRID)),
        tf.TensorSpec((GRID, GRID)),
        in_crop=True,
    )
    lost = shown_by_neighbours * (1 - tf.reshape(cells_of(visible), (-1, GRID, GRID)))
    classes = in_batches(functools.partial(_reclassify, sublayers), (alone, lost, class_id))
    covered = tf.maximum(covered, _TRUST_IN_HEADS * alone.occluder)
    scene = _Scene(boxes, classes["class_id"], visible, covered, in_front)
    amodal, share = reasoning.hidden_parts(alone, scene)
    masks = {"visible": visible, "shape": amodal}
    in_front = overlaps.where_touching(in_front, visible, boxes)
    return {**classes, **masks, "hidden_share": share, "in_front": in_front}


def classify_boxes(
    sublayers: Sublayers,
    features: Sequence[Tensor],
    own_mean: Tensor,
    shared: Tensor,
    lost: Tensor = None,
) -> Prediction:
    """As `inference.classify`, with what a photo tells about the crops of its boxes.

    Args:
        sublayers: The model's layers.
        features: As for `inference.classify`.
        own_mean: (B, depth), the mean feature of each object's own cells. Only the box classifier
            of an earlier format uses it.
        shared: As in `BoxPredictions`.
        lost: (B, grid, grid), the fraction of each cell that shows a neighbour.
    """
    heads, segmentation_head = sublayers.heads, sublayers.segmentation_head
    head_scores = whole = score_heads(heads, features)
    # A model that knows no boxes has the features of a tight crop.
    window = np.s_[:] if segmentation_head.knows_boxes else np.s_[:, BORDER:-BORDER, BORDER:-BORDER]
    doubtful = _DOUBT_IN_OVERLAP * shared[window]
    if lost is not None:
        lost = lost[window]
        doubtful = 1 - (1 - doubtful) * (1 - lost)
        fractions = (shrink_mask(sublayers.view.cut(lost), maps)[..., 0] for maps in features)
        head_scores = list(map(_without_cells, whole, fractions))
    # The neighbours are left out of the class once: by the pooling, or else by the heads.
    by_pooling = sublayers.pooling is not None and sublayers.pooling.switch
    logits = summed_logits(heads, whole if by_pooling else head_scores)
    if segmentation_head.has_classifier and sublayers.linear_term is not None:
        stats = visible_evidence(sublayers, features, whole, argmax(logits)).stats
        logits = segmentation_head.logits(logits, own_mean, stats.occluded)
    else:
        logits = blended(sublayers, features, whole, logits, argmax(logits), doubtful)
    return Prediction(tf.nn.softmax(logits), head_scores)


def output_specs(model: CompositionalNet) -> dict[str, tf.TensorSpec]:
    """Return the shapes and types of the outputs. Only a calibrated model has `familiarity`."""
    per_object, masks = tf.TensorSpec((None,)), tf.TensorSpec((None, MASK_SIDE, MASK_SIDE))
    return {
        "class_id": tf.TensorSpec((None,), "int32"),
        "probabilities": tf.TensorSpec((None, model.num_classes)),
        **({"familiarity": per_object} if model.calibrated else {}),
        "visible": masks,
        "shape": masks,
        "hidden_share": per_object,
        "in_front": tf.TensorSpec((None, None)),
    }


def clipped(boxes: Tensor, size: Tensor) -> Tensor:
    """Clip (N, 4) boxes to a photo of a height and width."""
    return tf.clip_by_value(boxes, 0, tf.tile(tf.cast(size, "float32")[::-1], [2]))


def in_batches(function: Callable[..., Any], columns: tuple[Any, ...]) -> Any:
    """Inside a graph, call a function on batches of (N, ...) tensors, and join its results."""
    flat = tf.nest.flatten(columns)
    specs = [tf.TensorSpec((None, *column.shape[1:]), column.dtype) for column in flat]
    graph = traced(lambda *rows: function(*tf.nest.pack_sequence_as(columns, rows)))
    run = graph.get_concrete_function(*specs)
    outputs = tf.nest.flatten(run.structured_outputs)
    count = (tf.shape(flat[0])[0] - 1) // BATCH_SIZE + 1

    def step(number: Tensor, arrays: list[Any]) -> tuple[Tensor, list[Any]]:
        rows = (column[number * BATCH_SIZE : (number + 1) * BATCH_SIZE] for column in flat)
        results = tf.nest.flatten(run(*rows))
        return number + 1, [a.write(number, x) for a, x in zip(arrays, results, strict=True)]

    empty = [
        tf.TensorArray(x.dtype, count, infer_shape=False, element_shape=x.shape) for x in outputs
    ]
    _, arrays = tf.while_loop(lambda n, _: n < count, step, (0, empty), parallel_iterations=1)
    joined = [tf.ensure_shape(a.concat(), x.shape) for a, x in zip(arrays, outputs, strict=True)]
    return tf.nest.pack_sequence_as(run.structured_outputs, joined)


def _reclassify(
    sublayers: Sublayers, alone: BoxPredictions, lost: Tensor, class_id: Tensor
) -> dict[str, Tensor]:
    """Classify a batch again, without the (B, grid, grid) fractions of cells that are `lost`."""
    features, own_mean = [tf.cast(maps, "float32") for maps in alone.features], None
    if sublayers.segmentation_head.has_classifier:
        # A lost cell keeps a hundredth of its weight, so a wholly hidden object still has a mean.
        weights = alone.pooling_weights * (1.01 - tf.reshape(lost, (-1, GRID * GRID)))
        own_mean = weighted_mean(sublayers.segmentation_head.cells(features), weights)
    prediction = classify_boxes(sublayers, features, own_mean, alone.shared, lost)
    outputs = describe(sublayers, features, prediction, alone.inpainted, class_id)
    kept: dict[str, Tensor] = {
        key: outputs[key] for key in ("probabilities", "familiarity") if key in outputs
    }
    return {"class_id": tf.cast(outputs["class_id"], "int32"), **kept}


def _without_cells(head_scores: HeadScores, lost: Tensor) -> HeadScores:
    """Score again, as if an occluder had won the (B, h, w) fractions of cells that are `lost`."""
    best_occluder = ops.max(head_scores.occluders, axis=-1)[..., None, None]
    lead = ops.relu(head_scores.objects - best_occluder)
    return compete(head_scores.objects - lost[..., None, None] * lead, head_scores.occluders)


def _on_box(maps: Tensor, has_margin: bool) -> Tensor:
    """Turn (B, h, w) maps of crops into (B, S, S) maps of their boxes."""
    return without_margin(_resized(maps, FINE * GRID)) if has_margin else _resized(maps, MASK_SIDE)


def _resized(maps: Tensor, side: int) -> Tensor:
    return tf.image.resize(maps[..., None], (side, side), antialias=True)[..., 0]
