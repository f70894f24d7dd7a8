"""What a `TaughtModel` computes for a batch, on the way to its losses.

    draw         chooses the objects, and swaps some backgrounds
    run_images   runs the streams, and gives each term of the loss what it needs
    encode       runs them only up to the head, for `fit`'s first pass over the data
    run_encoded  as `run_images`, from what `encode` gave

The results are dicts. `unmasked` and `masked` are the streams' outputs, `compositional` is Lc for
each object, `discounted` is `unmasked` with the discount, and `background` the logits of the
backgrounds alone. An entry is missing if its term does not apply.
"""

from typing import Any

import keras
from keras import ops

from comp_keras.backbones.graph import Slot, Values, infer
from comp_keras.backbones.outputs import from_logits, logits_in
from comp_keras.core.aliases import Tensor
from comp_keras.models.base import Wrapper
from comp_keras.teaching import head
from comp_keras.teaching.backgrounds import BackgroundReader
from comp_keras.teaching.objects import Objects, choose_objects, through_stem
from comp_keras.teaching.streams import AUTO_WEIGHTS, compositional_loss, counted_cells, run_masked
from comp_keras.teaching.swapping import swap_backgrounds

NO_LABELS = "Teaching needs image labels: pass `y`, or yield `(x, y)` batches."
Results = dict[str, Tensor]


def draw(model: Wrapper, x: Any, y: Any, how: str, swap_share: float, seed: Any) -> Results:
    """Return the `images`, any `objects`, and `is_own`: 1 where an image kept its background."""
    if y is None:
        raise ValueError(NO_LABELS)
    if model.adds_terms and (not isinstance(x, dict) or set(x) == {"images"}):
        (images,) = keras.tree.flatten(x)
        return {"images": images, "is_own": ops.ones((ops.shape(images)[0],), "float32")}
    objects = choose_objects(x, y, model.num_classes, how, seed)
    images = own = ops.cast(x["images"], "float32")
    if swap_share:
        images = swap_backgrounds(x, y, model.num_outputs, swap_share, seed)
    is_own = ops.cast(ops.all(images == own, axis=(1, 2, 3)), "float32")
    return {"images": images, "objects": list(objects), "is_own": is_own}


def run_images(model: Wrapper, drawn: Results, training: bool) -> Results:
    output, discount = model.graph.outputs[0], model.discount
    scenes, masks, results = _run_streams(model, drawn, output, training, None, with_objects=True)
    if not training or discount is None:
        return results
    # A swapped background says nothing about the class, so there is nothing to discount.
    discounts = drawn["is_own"][:, None] * discount(scenes, model.stem(True).end, masks)
    results["discounted"] = _discounted(model, scenes, discounts)
    if head.passes_through(model.graph, (last := model.last_map).slot):
        alone, results["has_background"] = last.filled(scenes[last.slot], masks)
        results["background"] = _logits_from(model, last.slot, alone)
    return results


def encode(
    model: Wrapper,
    drawn: Results,
    end: Slot,
    early: BackgroundReader | None,
    with_objects: bool,
) -> Results:
    """Return the features at the slot `end`, and with an `early` reader those of the backgrounds.

    `context` is then what the classifier of backgrounds reads, and `background` what the head does.
    """
    scenes, masks, found = _run_streams(model, drawn, end, early is not None, infer, with_objects)
    if early is None:
        return found
    found["context"], has_background = early.mean(scenes[early.slot], masks)
    found["is_discounted"] = drawn["is_own"] * has_background
    if end == early.slot:
        del found["unmasked"]
    elif head.passes_through(model.graph, (last := model.last_map).slot):
        alone, found["has_background"] = last.filled(scenes[last.slot], masks)
        found["background"] = model.graph.run(alone, [end], infer, last.slot)[end]
    return found


def run_encoded(model: Wrapper, encoded: Results, start: Slot, training: bool) -> Results:
    graph, output = model.graph, model.graph.outputs[0]
    scenes = graph.run(encoded["unmasked"], [output], start=start)
    results = {**encoded, "unmasked": scenes[output]}
    if "masked" in encoded:
        alone = run_masked(
            graph, [], start, encoded["masked"], None, scenes, None, training, output
        )
        results["masked"] = alone[output]
    if "discounts" in encoded:
        results["discounted"] = _discounted(model, scenes, encoded["discounts"])
    if "background" in encoded:
        results["background"] = _logits_from(model, start, encoded["background"])
    return results


def _run_streams(
    model: Wrapper, drawn: Results, end: Slot, training: bool, call: Any, with_objects: bool
) -> tuple[Values, Tensor, Results]:
    """Run up to a slot. Return the scenes' values, their (B, H, W) masks if any, and results."""
    graph, taps, stem = model.graph, model.taps, model.stem(training)
    pixels = model.checked(drawn["images"])
    if "objects" in drawn:
        images, objects = through_stem(stem, pixels, Objects(*drawn["objects"]))
        on_any = objects.masks[:, 0] + objects.others[:, 0]
    else:
        images, on_any = stem.run(pixels, pixels[..., 0] * 0)[0], None
    # Lc is taken only where it can reach a trainable weight.
    compared = {
        tap: weight
        for tap, weight in zip(taps, model.layer_weights, strict=True)
        if weight and call is None and head.trains(graph.steps_for([tap]))
    }
    scenes = graph.run(images, [end, *compared], call, stem.end)
    if on_any is None or not (with_objects and taps and (model.gamma or compared)):
        return scenes, on_any, {"unmasked": scenes[end]}

    def per_object(per_image: Tensor) -> Tensor:
        count = ops.shape(objects.weights)[1]
        return per_image if objects.weights.shape[1] == 1 else ops.repeat(per_image, count, 0)

    masks, others = (
        ops.reshape(planes, (-1, *ops.shape(planes)[2:]))
        for planes in (objects.masks, objects.others)
    )
    black = ops.cast(stem.black(pixels), images.dtype)
    on_black = ops.where(masks[..., None] > 0, per_object(images), black)
    reapply = None if model.variant == "no_mask" else model.reapply
    alone = run_masked(graph, taps, stem.end, on_black, masks, scenes, reapply, training, end)
    results = {"unmasked": scenes[end], "masked": alone[end]}
    results |= {"object_weights": objects.weights, "object_labels": objects.labels}
    # Keras averages sigmoid cross-entropy over the classes, which shrinks Ld by their number.
    auto_weight = AUTO_WEIGHTS[model.mask_shrink] / (model.num_outputs if model.multi_label else 1)
    for tap, weight in compared.items():
        keep = counted_cells(masks, others, alone[tap], model.variant, model.mask_shrink)
        term = compositional_loss(alone[tap], per_object(scenes[tap]), keep, weight, auto_weight)
        results["compositional"] = results.get("compositional", 0.0) + term
    return scenes, on_any, results


def _discounted(model: Wrapper, scenes: Values, discounts: Tensor) -> Tensor:
    logits = logits_in(model.graph, scenes, model.activation) + discounts
    return from_logits(logits, model.activation, model.num_outputs)


def _logits_from(model: Wrapper, start: Slot, features: Tensor) -> Tensor:
    with keras.StatelessScope():
        values = model.graph.run(features, model.graph.outputs, infer, start)
    return logits_in(model.graph, values, model.activation)
