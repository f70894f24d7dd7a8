"""Looking at each box of a photo by itself, and again once its neighbours are known.

The steps that explain a photo, as one graph. `explain_photo` and `serve_boxes` both run it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from comp_keras.compnet import inference
from comp_keras.compnet.amodal.foreground import ForegroundSegmenter
from comp_keras.compnet.amodal.grid import (
    BORDER,
    FINE,
    GRID,
    MASK_SIDE,
    CellLayout,
    box_part,
    cells_of,
    layout_of,
    without_margin,
)
from comp_keras.compnet.amodal.overlaps import (
    Neighbours,
    compete,
    complete,
    depth_order,
    for_each,
    greatest,
    hidden_share,
    sharpened,
    usual_shape,
)
from comp_keras.compnet.amodal.segmentation_head import own_weights, pool
from comp_keras.compnet.model import CompositionalNet
from comp_keras.compnet.parts import Sublayers
from comp_keras.core.aliases import Size, Tensor
from comp_keras.core.tensors import traced, unit_length
from comp_keras.data.resizing import crops

_OCCLUDER_LEAD = 1.5  # Unusual backgrounds lead a class too, but by less than occluders do.


class BoxPredictions(NamedTuple):
    """B objects, each as its own crop shows it. S is the side of a mask."""

    class_id: Tensor  # (B,)
    mask: Tensor  # (B, S, S)
    claims: Tensor  # (B, S, S): as from `FigureGround.claims`.
    occluder: Tensor  # (B, S, S): the probability of something foreign, to the heads.
    own_weights: Tensor  # (B, cells)
    features: list[Tensor]  # Per head, (B, h, w, D) float16 of unit length.
    thin: Tensor  # (B, grid, grid): the share that the thin filter painted out.


def segment_boxes(
    model: CompositionalNet,
    prepare: Callable[[Tensor], Tensor],
    size: Size,
    image: Tensor,
    boxes: Tensor,
    layout: CellLayout,
    class_id: Tensor,
) -> BoxPredictions:
    """Classify and outline a batch of boxes. The arguments are those of `explain_scene`."""
    parts = model.sublayers
    assert parts.outliner is not None

    def run(pixels: Tensor) -> tuple[list[Tensor], Tensor]:
        mended, thin = model.inpaint(prepare(pixels))
        units = [unit_length(tf.cast(x, "float32")) for x in model.backbone_features(mended)]
        return units, tf.zeros_like(pixels[..., 0]) if thin is None else thin

    pixels = crops(image, boxes, size)
    features, thin = run(pixels)
    cells = parts.outliner.cells(features)
    if not model.knows_boxes:  # Its heads have only ever seen tight crops.
        features, thin = run(crops(image, boxes, size, margin=0))
    parted = ForegroundSegmenter(cells, layout)
    weights, thin_cells = own_weights(parted), _resized(thin, GRID)
    clues = inference.BoxContext(pool(cells, weights))
    answer = inference.explain_batch(parts, features, None, class_id, clues)
    class_id = tf.cast(answer["class_id"], "int32")
    mask = parted.mask(pixels, parts.outliner.class_scores(cells, class_id))
    solid, thin = (_on_box(x, model.knows_boxes) for x in (answer["occlusion"], thin))
    halves = [tf.cast(maps, "float16") for maps in features]
    return BoxPredictions(
        class_id,
        mask * (1 - thin),
        box_part(parted.claims()),
        tf.maximum(tf.sigmoid(solid - _OCCLUDER_LEAD), thin),
        weights,
        halves,
        thin_cells,
    )


def rescore(
    parts: Sublayers, seen: BoxPredictions, lost: Tensor, class_id: Tensor
) -> dict[str, Tensor]:
    """Classify a batch again, without the (B, grid, grid) shares of the crops that are `lost`."""
    assert parts.outliner is not None
    features = [tf.cast(maps, "float32") for maps in seen.features]
    if parts.outliner.knows_boxes:
        weights = seen.own_weights * (1.01 - tf.reshape(lost, (-1, GRID * GRID)))
        clues = inference.BoxContext(pool(parts.outliner.cells(features), weights), lost)
    else:
        clues = inference.BoxContext(None, lost[:, BORDER:-BORDER, BORDER:-BORDER])
    answer = inference.explain_batch(parts, features, seen.thin, class_id, clues)
    named: dict[str, Tensor] = {
        key: answer[key] for key in ("probabilities", "familiarity") if key in answer
    }
    return {"class_id": tf.cast(answer["class_id"], "int32"), **named}


def _on_box(maps: Tensor, has_margin: bool) -> Tensor:
    if has_margin:
        return without_margin(_resized(maps, FINE * GRID))
    return _resized(maps, FINE * (GRID - 2 * BORDER))


def _resized(maps: Tensor, side: int) -> Tensor:
    return tf.image.resize(maps[..., None], (side, side), antialias=True)[..., 0]


LEAST_SIDE = 0.25  # Of a box, in pixels.
_BATCH_SIZE = 16
_TRUST_IN_HEADS = 0.4  # Where they see an occluder. They take some unusual backgrounds for one.
_MASK, _CELLS = tf.TensorSpec((MASK_SIDE, MASK_SIDE)), tf.TensorSpec((GRID * GRID,))


def explain_boxes(
    model: CompositionalNet,
    image: Tensor,
    boxes: Tensor,
    class_id: Tensor,
    size: Size,
    prepare: Callable[[Tensor], Tensor],
) -> dict[str, Tensor]:
    """Return the outputs that `output_specs` lists.

    Args:
        model: An adapted one.
        image: (H, W, channels).
        boxes: (N, 4) within the image, none of them empty. N may be 0.
        class_id: (N,) classes to explain, or -1 for the winner.
        size: Of the crops.
        prepare: Turns a batch of crops into what the model takes.
    """
    count = tf.shape(boxes)[0]
    spare = tf.cast(count == 0, "int32")  # The loops cannot run on nothing.
    boxes = tf.concat([boxes, tf.tile([[0.0, 0.0, 1.0, 1.0]], (spare, 1))], axis=0)
    class_id = tf.pad(class_id, [[0, spare]])

    def lay_out(near: Neighbours) -> CellLayout:
        return layout_of(boxes[near.row], near.boxes, tf.shape(image)[:2])

    layout = for_each(boxes, lay_out, CellLayout(_CELLS, _CELLS), in_crop=True)
    seen = in_batches(
        functools.partial(segment_boxes, model, prepare, size, image), (boxes, layout, class_id)
    )
    scene = resolve_overlaps(model, seen, boxes, class_id)
    scene["in_front"] = scene["in_front"][:, :count]
    return {
        key: tf.ensure_shape(scene[key][:count], spec.shape)
        for key, spec in output_specs(model).items()
    }


def resolve_overlaps(
    model: CompositionalNet, seen: BoxPredictions, boxes: Tensor, class_id: Tensor
) -> dict[str, Tensor]:
    """Let the objects compete for places, order them, rescore them, and complete their shapes."""
    assert model.outliner is not None
    visible = sharpened(compete(seen.mask, boxes))
    usual = usual_shape(model.outliner.shapes_of(seen.class_id))
    in_front = depth_order(visible, seen.claims, usual, boxes, seen.class_id)

    def cover(near: Neighbours) -> Tensor:
        ahead = tf.gather(in_front[:, near.row], near.rows)[:, None, None]
        return greatest(ahead * near.view(visible))

    covered = for_each(boxes, cover, _MASK)
    # What a neighbour that is likely in front shows, is its own.
    visible *= 1 - tf.nn.relu(2 * covered - 1)
    taken = for_each(
        boxes,
        lambda near: greatest(near.view(visible, GRID)),
        tf.TensorSpec((GRID, GRID)),
        in_crop=True,
    )
    lost = taken * (1 - tf.reshape(cells_of(visible), (-1, GRID, GRID)))
    named = in_batches(lambda *batch: rescore(model.sublayers, *batch), (seen, lost, class_id))
    shapes = model.outliner.shapes_of(named["class_id"])
    shape = complete(visible, tf.maximum(covered, _TRUST_IN_HEADS * seen.occluder), shapes)
    masks = {"visible": visible, "shape": shape, "hidden_share": hidden_share(visible, shape)}
    return {**named, **masks, "in_front": in_front}


def output_specs(model: CompositionalNet) -> dict[str, tf.TensorSpec]:
    """Describe the outputs for one photo. Only a calibrated model has `familiarity`."""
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
    """Cut (N, 4) boxes to a photo of a height and width."""
    return tf.clip_by_value(boxes, 0, tf.tile(tf.cast(size, "float32")[::-1], [2]))


def in_batches(function: Callable[..., Any], columns: tuple[Any, ...]) -> Any:
    """Call a function on batches of some nested (N, ...) tensors, and join what it returns."""
    flat = tf.nest.flatten(columns)
    specs = [tf.TensorSpec((None, *column.shape[1:]), column.dtype) for column in flat]
    graph = traced(lambda *rows: function(*tf.nest.pack_sequence_as(columns, rows)))
    run = graph.get_concrete_function(*specs)
    outputs = tf.nest.flatten(run.structured_outputs)
    count = (tf.shape(flat[0])[0] - 1) // _BATCH_SIZE + 1

    def step(number: Tensor, arrays: list[Any]) -> tuple[Tensor, list[Any]]:
        rows = (column[number * _BATCH_SIZE : (number + 1) * _BATCH_SIZE] for column in flat)
        results = tf.nest.flatten(run(*rows))
        return number + 1, [a.write(number, x) for a, x in zip(arrays, results, strict=True)]

    empty = [
        tf.TensorArray(x.dtype, count, infer_shape=False, element_shape=x.shape) for x in outputs
    ]
    _, arrays = tf.while_loop(lambda n, _: n < count, step, (0, empty), parallel_iterations=1)
    joined = [tf.ensure_shape(a.concat(), x.shape) for a, x in zip(arrays, outputs, strict=True)]
    return tf.nest.pack_sequence_as(run.structured_outputs, joined)
