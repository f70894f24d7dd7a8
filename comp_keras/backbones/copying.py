"""Making a backbone: a copy of a user's model, up to the layers whose features we use.

The user's model is never changed. A layer is copied through its config, which a custom layer may
not fill in completely, so every copy is checked against its original. A layer that fails this gets
a `StandIn` instead. Such a backbone can still be saved if the whole model's config is complete.
"""

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from comp_keras.backbones.features import find_slots, layer_list, stage_outputs, voting_map
from comp_keras.backbones.graph import PROBE_SIDE, Graph, Slot, Step, Values, all_layers, infer
from comp_keras.backbones.stand_in import StandIn
from comp_keras.backbones.stem import is_keras_image_layer
from comp_keras.backbones.tokens import (
    TokensToMap,
    is_transformer,
    last_tokens,
    token_grids,
    token_steps,
    unknown_grid,
)
from comp_keras.core.aliases import Array, Shape, Size, Tensor

_INPUT_NAME = "backbone_images"
# A copy's output may differ from the original's by this fraction of its largest value. It was set
# by hand, to leave room for 16-bit arithmetic.
_TOLERANCE = 0.02
# Two calls of one layer may differ by this fraction, as the order of a sum may vary between them.
_REPEAT_TOLERANCE = 1e-4
_REPEATS = 12  # A random layer, such as a flip, may give the same output a few times by chance.
# These are raised by a config that is missing, or from which a layer cannot be built.
_CONFIG_ERRORS = (TypeError, ValueError, NotImplementedError, AttributeError, LookupError)


def tap(
    graph: Graph,
    layers: str | Sequence[str] | None,
    size: Size | None,
    token_grid: Any,
    votes: bool = False,
) -> tuple[keras.Model, list[str]]:
    """Return a copy of a model with one (B, h, w, D) output per layer, and the layers' names.

    Args:
        graph: A CNN or a vision transformer, traced at `size`.
        layers: The names of the layers. The default is a CNN's last two stages, or a transformer's
            last tokens.
        size: The images' size, if it is known. A transformer needs it, because the size decides its
            grid of tokens.
        token_grid: As for `compositional_net`.
        votes: Whether to add one last output for them: the `voting_map` at half its size, if the
            model has such a map.
    """
    if layers is not None:
        names = layer_list(layers)
    elif token_steps(graph) and (token_grid is not None or is_transformer(graph)):
        names = [last_tokens(graph).name]
    else:
        names = stage_outputs(graph)
    grids = token_grids(graph, token_grid)
    for step in token_steps(graph):
        if (step.name in names or step.path in names) and step.outputs[0] not in grids:
            raise unknown_grid(step, token_grid)
    slots = find_slots(graph, names, grids)
    after: dict[Slot, keras.Layer] = {
        slot: TokensToMap(*grids[slot], name=f"token_map_{number}")
        for number, slot in enumerate(slots)
        if slot in grids
    }
    if after and size is None:
        raise ValueError("The transformer takes images of any size. Pass `image_size` to fix one.")
    shape = graph.input.shape[1:] if after else graph.input_shape
    if votes and (early := voting_map(graph, slots)):
        slots.append(early)
        after[early] = keras.layers.AveragePooling2D(
            2, padding="same", data_format="channels_last", name="voting_map"
        )
    return copy_up_to(graph, slots, shape, after), names


def copy_up_to(
    graph: Graph, slots: Sequence[Slot], shape: Shape, after: Mapping[Slot, keras.Layer] = {}
) -> keras.Model:
    """Copy the layers and weights that lead to the slots into one flat model.

    The model takes images of `shape`, and has one output per slot. If `after` maps a slot to a
    layer, that layer is applied to the slot's output. A layer that was called with `training=True`
    follows the mode of the new model instead.
    """
    images = keras.Input(shape, name=_INPUT_NAME)
    values, copies = _call_copies(graph, slots, images, stand_ins=())
    if unfaithful := _unfaithful_copies(graph, slots, copies, shape):
        values, copies = _call_copies(graph, slots, images, stand_ins=unfaithful)
    if stand_ins := {key for key, copy in copies.items() if isinstance(copy, StandIn)}:
        with contextlib.suppress(*_CONFIG_ERRORS):
            return _rebuilt_backbone(graph, slots, shape, after, stand_ins)
    outputs = [after[slot](values[slot]) if slot in after else values[slot] for slot in slots]
    return keras.Model(images, outputs, name="backbone")


@keras.saving.register_keras_serializable("comp_keras")
class RebuiltBackbone(keras.Model):
    """A backbone with `StandIn` layers. It is saved as the config of the model that it came from.

    Args:
        plan: JSON of that `model`, the `size` at which it is traced, the `shape` of the backbone's
            images, and the positions among the `numbered_steps` of the `outputs` and `stand_ins`.
        after: For each output, a layer to apply to it, or None.
        trainable: As for any layer.
    """

    def __init__(self, plan: str, after: Sequence[Any], trainable: bool = True) -> None:
        parts = json.loads(plan)
        graph = Graph(keras.saving.deserialize_keras_object(parts["model"]), tuple(parts["size"]))
        steps, images = graph.numbered_steps, keras.Input(tuple(parts["shape"]), name=_INPUT_NAME)
        slots = [steps[number].outputs[0] for number in parts["outputs"]]
        stand_ins = {id(steps[number].operation) for number in parts["stand_ins"]}
        values, copies = _call_copies(graph, slots, images, stand_ins)
        for key in stand_ins:
            copies[key].is_rebuilt = True
        pairs = zip(after, slots, strict=True)
        outputs = [layer(values[slot]) if layer else values[slot] for layer, slot in pairs]
        super().__init__(images, outputs, name="backbone")
        self.trainable, self._plan = trainable, plan
        # As a plain list, these would be saved under other names than a plain backbone's layers.
        self.copied_layers = copies.values
        self._after = json.dumps(keras.saving.serialize_keras_object(list(after)))

    def get_config(self) -> dict[str, Any]:
        return {"plan": self._plan, "after": self._after, "trainable": self.trainable}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "RebuiltBackbone":
        after = keras.saving.deserialize_keras_object(json.loads(config["after"]))
        return cls(config["plan"], after, config["trainable"])


def _rebuilt_backbone(
    graph: Graph,
    slots: Sequence[Slot],
    shape: Shape,
    after: Mapping[Slot, keras.Layer],
    stand_ins: Collection[int],
) -> RebuiltBackbone:
    """As `copy_up_to`, through the whole model's config. It raises an error if that fails too."""
    with warnings.catch_warnings(action="ignore"):  # Keras warns of lambdas that it cannot save.
        config = keras.saving.serialize_keras_object(graph.model)
    steps = graph.numbered_steps
    plan = {
        "model": {**config, "compile_config": None},
        "size": graph.input.shape[1:3],
        "shape": shape,
        "outputs": [[step.outputs[0] for step in steps].index(slot) for slot in slots],
        "stand_ins": [n for n, step in enumerate(steps) if id(step.operation) in stand_ins],
    }
    classes = {type(x).__name__: type(x) for x in all_layers(graph.model) if not _is_from_keras(x)}
    with keras.saving.custom_object_scope(classes):
        backbone = RebuiltBackbone(json.dumps(plan), [after.get(slot) for slot in slots])
    # `_call_copies` meets the layers of both models in the same order.
    used = (step.operation for step in graph.steps_for(slots) if not _crops_only_in_training(step))
    originals = {id(layer): layer for layer in used if isinstance(layer, keras.Layer)}
    copies = dict(zip(originals, backbone.copied_layers(), strict=True))
    for key, layer in originals.items():
        _copy_weights(layer, copies[key])
    if _unfaithful_copies(graph, slots, copies, shape):
        raise ValueError("The model's config does not describe all of its layers.")
    return backbone


def copy_layer(layer: keras.Layer, shape: Shape) -> keras.Layer:
    """Return a built copy, with its weights, of one layer that takes images of `shape`."""

    def built(copy: keras.Layer) -> keras.Layer:
        copy(keras.Input(shape))
        _copy_weights(layer, copy)
        return copy

    noise = _noise([side or PROBE_SIDE for side in shape])
    expected = layer(noise, training=False)
    with contextlib.suppress(*_CONFIG_ERRORS):
        copy = built(_from_config(layer, layer.name))
        if _close(expected, copy(noise, training=False), _TOLERANCE):
            return copy
    return built(StandIn(layer, layer.name))


def _call_copies(
    graph: Graph, slots: Sequence[Slot], images: Tensor, stand_ins: Collection[int]
) -> tuple[Values, dict[int, keras.Layer]]:
    """Run the graph on copies of its layers. Return its tensors, and the copies.

    Both the copies and the layers that are to get `stand_ins` go by the `id` of the original.
    """
    copies: dict[int, keras.Layer] = {}

    def call_copy(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        original = step.operation
        if not isinstance(original, keras.Layer):
            return original(*args, **kwargs)
        if _crops_only_in_training(step):
            return args[0]
        kwargs = _without_training_mode(step, kwargs)
        if id(original) in copies:
            return copies[id(original)](*args, **kwargs)

        def call_first(copy: keras.Layer) -> Any:
            outputs = copy(*args, **kwargs)
            _copy_weights(original, copy)
            copies[id(original)] = copy
            return outputs

        name = _flat_name(step)
        if id(original) not in stand_ins:
            with contextlib.suppress(*_CONFIG_ERRORS):
                return call_first(_from_config(original, name))
        return call_first(StandIn(original, name))

    return graph.run(images, slots, call_copy), copies


def _flat_name(step: Step) -> str:
    return step.name.split("#")[0].replace("/", "_")


def _without_training_mode(step: Step, kwargs: dict[str, Any]) -> dict[str, Any]:
    if is_keras_image_layer(step.operation):  # These augment unless they are told not to.
        return {**kwargs, "training": False}
    return {key: value for key, value in kwargs.items() if key != "training" or not value}


def _crops_only_in_training(step: Step) -> bool:
    """Recognise a `RandomCrop` that passes whole images at inference, as some versions' does.

    Keras still reports the cropped shape for it, so a copy would give wrong sizes for the maps.
    """
    if not isinstance(step.operation, keras.layers.RandomCrop):
        return False
    images = _noise(step.inputs[0].shape[1:])
    return (
        step.operation(images, training=False).shape
        == images.shape
        != (1, *step.outputs[0].shape[1:])
    )


def _from_config(layer: keras.Layer, name: str) -> keras.Layer:
    if isinstance(layer, keras.layers.Lambda):
        # A copy through the config would lose the global variables that the function uses.
        return keras.layers.Lambda(layer.function, arguments=layer.arguments, name=name)
    with warnings.catch_warnings(action="ignore"):  # Keras warns of lambdas that it cannot save.
        config = {**layer.get_config(), "name": name}
    if "trainable" in config:  # A `Pipeline` takes no such argument.
        config["trainable"] = True
    # A config holds only the names of custom functions and layers, which Keras cannot look up
    # unless they are registered. So we pass the functions and classes themselves.
    callables = {key: value for key in config if callable(value := getattr(layer, key, None))}
    custom = {key: value for key, value in callables.items() if not _is_from_keras(value)}
    classes = {type(x).__name__: type(x) for x in custom.values() if isinstance(x, keras.Layer)}
    functions = {key: x for key, x in custom.items() if not isinstance(x, keras.Layer)}
    with keras.saving.custom_object_scope(classes):
        return type(layer).from_config(config | functions)


def _copy_weights(source: keras.Layer, target: keras.Layer) -> None:
    """Copy the weights of one layer to another that was built with the same configuration."""
    target.set_weights(source.get_weights())
    for layer in all_layers(target):
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            layer.finalize_state()  # This layer caches its weights, so the cache must be renewed.


def restore_frozen_layers(model: keras.Model) -> None:
    """Freeze the sublayers of frozen layers again, after a model was loaded.

    Keras loads the sublayers of a frozen attention layer as trainable.
    """
    for layer in model.layers:
        if not layer.trainable:
            layer.trainable = True  # Keras passes the flag on only when it changes.
            layer.trainable = False


def _unfaithful_copies(
    graph: Graph, slots: Sequence[Slot], copies: Mapping[int, Any], shape: Shape
) -> set[int]:
    """Run the model on an image of noise. Return the `id` of each layer whose copy differs."""
    unfaithful = set()

    def compare(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outputs, layer = infer(step, args, kwargs), step.operation
        if id(layer) not in copies:
            return outputs
        copied = infer(dataclasses.replace(step, operation=copies[id(layer)]), args, kwargs)
        if not _close(outputs, copied, _TOLERANCE):
            unfaithful.add(id(layer))
        if id(layer) in unfaithful or _has_own_code(layer):
            again = (infer(step, args, kwargs) for _ in range(_REPEATS))
            is_random = not all(_close(outputs, other, _REPEAT_TOLERANCE) for other in again)
            statistics = [weight for weight in layer.weights if weight.name == "moving_mean"]
            if is_random or any(scope.get_current_value(x) is not None for x in statistics):
                raise ValueError(
                    f"Layer {step.name!r} stays in training mode, so the answers would not repeat. "
                    "In its `call`, pass on the argument `training` instead of `training=True`, "
                    "and draw random numbers only if that argument is true."
                )
        return outputs

    sides = [
        side or min(traced, PROBE_SIDE)
        for side, traced in zip(shape, graph.input.shape[1:], strict=True)
    ]
    with keras.StatelessScope() as scope:  # It keeps all updates away from the user's variables.
        graph.run(_noise(sides), slots, compare)
    return unfaithful


def _noise(shape: Sequence[int]) -> Tensor:
    """Return a batch of one image of random pixels."""
    pixels = np.random.default_rng(0).uniform(0, 255, (1, *shape))
    return keras.ops.convert_to_tensor(pixels, "float32")


def _has_own_code(layer: keras.Layer) -> bool:
    """Tell whether a layer may run the user's code, which may ignore the mode."""
    containers = keras.layers.Lambda | keras.layers.Pipeline | keras.layers.Wrapper | keras.Model
    return isinstance(layer, containers) or not _is_from_keras(layer)


def _is_from_keras(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").split(".")[0] == "keras"


def _close(first: Any, second: Any, tolerance: float) -> bool:
    return all(
        a.shape == b.shape and np.abs(a - b).max(initial=0) <= tolerance * np.abs(a).max(initial=0)
        for a, b in zip(_finite_arrays(first), _finite_arrays(second), strict=True)
    )


def _finite_arrays(outputs: Any) -> list[Array]:
    floats = (np.asarray(keras.ops.cast(x, "float32")) for x in keras.tree.flatten(outputs))
    return [np.nan_to_num(values, posinf=0, neginf=0) for values in floats]
