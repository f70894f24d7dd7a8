"""The steps that explain a photo, as one graph. `explain_photo` and `serve_boxes` both run it."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from comp_keras.compnet.model import CompositionalNet
from comp_keras.core.aliases import Size, Tensor
from comp_keras.core.tracing import traced
from comp_keras.layers.box_grid import GRID, MASK_SIDE, Layout, cells_of, layout_of
from comp_keras.scenes.completion import complete, hidden_share, sharpened, usual_shape
from comp_keras.scenes.neighbours import Neighbours, for_each, greatest
from comp_keras.scenes.objects import Seen, rescore, see
from comp_keras.scenes.order import compete, depth_order

LEAST_SIDE = 0.25  # Of a box, in pixels.
_BATCH_SIZE = 16
_TRUST_IN_HEADS = 0.4  # Where they see an occluder. They take some unusual backgrounds for one.
_MASK, _CELLS = tf.TensorSpec((MASK_SIDE, MASK_SIDE)), tf.TensorSpec((GRID * GRID,))


def explain_scene(
    model: CompositionalNet,
    image: Tensor,
    boxes: Tensor,
    class_id: Tensor,
    size: Size,
    prepare: Callable[[Tensor], Tensor],
) -> dict[str, Tensor]:
    """Return the outputs that `scene_specs` lists.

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

    def lay_out(near: Neighbours) -> Layout:
        return layout_of(boxes[near.row], near.boxes, tf.shape(image)[:2])

    layout = for_each(boxes, lay_out, Layout(_CELLS, _CELLS), in_crop=True)
    seen = in_batches(
        functools.partial(see, model, prepare, size, image), (boxes, layout, class_id)
    )
    scene = settle(model, seen, boxes, class_id)
    scene["in_front"] = scene["in_front"][:, :count]
    return {
        key: tf.ensure_shape(scene[key][:count], spec.shape)
        for key, spec in scene_specs(model).items()
    }


def settle(
    model: CompositionalNet, seen: Seen, boxes: Tensor, class_id: Tensor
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
    named = in_batches(lambda *batch: rescore(model.parts, *batch), (seen, lost, class_id))
    shapes = model.outliner.shapes_of(named["class_id"])
    shape = complete(visible, tf.maximum(covered, _TRUST_IN_HEADS * seen.occluder), shapes)
    masks = {"visible": visible, "shape": shape, "hidden_share": hidden_share(visible, shape)}
    return {**named, **masks, "in_front": in_front}


def scene_specs(model: CompositionalNet) -> dict[str, tf.TensorSpec]:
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
