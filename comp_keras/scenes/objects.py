"""Looking at each box of a photo by itself, and again once its neighbours are known."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from comp_keras.compnet import inference
from comp_keras.compnet.model import CompositionalNet
from comp_keras.compnet.parts import Parts
from comp_keras.core.aliases import Size, Tensor
from comp_keras.layers.box_grid import BORDER, FINE, GRID, Layout, box_part, without_margin
from comp_keras.layers.figure_ground import FigureGround
from comp_keras.layers.numerics import unit_length
from comp_keras.layers.outliner import own_weights, pool
from comp_keras.pixels.cropping import crops

_OCCLUDER_LEAD = 1.5  # Unusual backgrounds lead a class too, but by less than occluders do.


class Seen(NamedTuple):
    """B objects, each as its own crop shows it. S is the side of a mask."""

    class_id: Tensor  # (B,)
    mask: Tensor  # (B, S, S)
    claims: Tensor  # (B, S, S): as from `FigureGround.claims`.
    occluder: Tensor  # (B, S, S): the probability of something foreign, to the heads.
    own_weights: Tensor  # (B, cells)
    features: list[Tensor]  # Per head, (B, h, w, D) float16 of unit length.
    thin: Tensor  # (B, grid, grid): the share that the thin filter painted out.


def see(
    model: CompositionalNet,
    prepare: Callable[[Tensor], Tensor],
    size: Size,
    image: Tensor,
    boxes: Tensor,
    layout: Layout,
    class_id: Tensor,
) -> Seen:
    """Classify and outline a batch of boxes. The arguments are those of `explain_scene`."""
    parts = model.parts
    assert parts.outliner is not None

    def run(pixels: Tensor) -> tuple[list[Tensor], Tensor]:
        mended, thin = model.mend(prepare(pixels))
        units = [unit_length(tf.cast(x, "float32")) for x in model.backbone_features(mended)]
        return units, tf.zeros_like(pixels[..., 0]) if thin is None else thin

    pixels = crops(image, boxes, size)
    features, thin = run(pixels)
    cells = parts.outliner.cells(features)
    if not model.knows_boxes:  # Its heads have only ever seen tight crops.
        features, thin = run(crops(image, boxes, size, margin=0))
    parted = FigureGround(cells, layout)
    weights, thin_cells = own_weights(parted), _resized(thin, GRID)
    clues = inference.Clues(pool(cells, weights))
    answer = inference.answer(parts, features, None, class_id, clues)
    class_id = tf.cast(answer["class_id"], "int32")
    mask = parted.mask(pixels, parts.outliner.class_scores(cells, class_id))
    solid, thin = (_on_box(x, model.knows_boxes) for x in (answer["occlusion"], thin))
    halves = [tf.cast(maps, "float16") for maps in features]
    return Seen(
        class_id,
        mask * (1 - thin),
        box_part(parted.claims()),
        tf.maximum(tf.sigmoid(solid - _OCCLUDER_LEAD), thin),
        weights,
        halves,
        thin_cells,
    )


def rescore(parts: Parts, seen: Seen, lost: Tensor, class_id: Tensor) -> dict[str, Tensor]:
    """Classify a batch again, without the (B, grid, grid) shares of the crops that are `lost`."""
    assert parts.outliner is not None
    features = [tf.cast(maps, "float32") for maps in seen.features]
    if parts.outliner.knows_boxes:
        weights = seen.own_weights * (1.01 - tf.reshape(lost, (-1, GRID * GRID)))
        clues = inference.Clues(pool(parts.outliner.cells(features), weights), lost)
    else:
        clues = inference.Clues(None, lost[:, BORDER:-BORDER, BORDER:-BORDER])
    answer = inference.answer(parts, features, seen.thin, class_id, clues)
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
