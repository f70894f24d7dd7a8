"""A Keras model as one flat list of steps, which can be inspected and run again with changes.

Nested models are inlined, so any feature map can be read or replaced, however deep it lies. A
`Step` is one call of a layer, and a `Slot` stands for one tensor that flows between steps.
"""

import contextlib
import dataclasses
import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from comp_keras.core.aliases import Shape, Size, Tensor

# A model that takes images of any size is traced at this height and width. It was set by hand, as
# a size that the usual networks accept and that their strides divide.
PROBE_SIDE = 256
# What a model or layer raises if it cannot be called on a placeholder.
TRACING_ERRORS = (ValueError, TypeError, NotImplementedError, AttributeError)
_BORDER_LAYERS = (keras.layers.ZeroPadding2D, keras.layers.Cropping2D)
GLOBAL_POOLS = (keras.layers.GlobalAveragePooling2D, keras.layers.GlobalMaxPooling2D)


@dataclasses.dataclass(frozen=True)
class Slot:
    """A placeholder for one tensor of the graph."""

    index: int
    shape: Shape
    # Pixels per cell of a feature map, after the model's own resizing. Other tensors have None.
    stride: float | None
    learned: bool = False  # Whether a convolution or a dense layer lies before it.
    # For a tensor that is no feature map, the last feature map before it.
    last_map: "Slot | None" = dataclasses.field(default=None, compare=False, repr=False)


@dataclasses.dataclass
class Step:
    """One call of a layer or operation. Its arguments hold a slot in place of each tensor.

    `name` is unique in the graph. `path` is the layer's name after those of the models it is
    nested in, as in "vgg16/block4_pool". A step is `added` if the model does not list it among its
    own: it belongs to the preprocessing or to a `Pipeline`, or picks one of a layer's outputs.
    """

    name: str
    path: str
    operation: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    outputs: list[Slot]
    added: bool = False

    @property
    def inputs(self) -> list[Slot]:
        return [leaf for leaf in keras.tree.flatten(self.arguments) if isinstance(leaf, Slot)]


Values = dict[Slot, Tensor]
StepCall = Callable[[Step, tuple[Any, ...], dict[str, Any]], Any]


class Graph:
    """The steps of a model that takes one batch of images, in running order.

    Args:
        model: The model.
        size: What a model that takes images of any size is traced at. It defaults to `PROBE_SIDE`.
        preprocess: A layer whose steps come before the model's.
        opens_pipelines: Whether each layer of a `keras.layers.Pipeline` is a step of its own.
    """

    def __init__(
        self,
        model: keras.Model,
        size: Size | None = None,
        *,
        preprocess: keras.Layer | None = None,
        opens_pipelines: bool = False,
    ) -> None:
        self.model = model
        self.steps: list[Step] = []
        self.nested_outputs: dict[str, Slot] = {}
        self.input_shape = image_shape(model, preprocess)
        # This is False for a subclassed model, whose layers get new names each time it is loaded.
        self.stable_names = True
        self._opens_pipelines = opens_pipelines
        # Slots are found by their tensor's `id`. The tensors are kept too, so that no id is reused.
        self._slots: dict[int, tuple[Tensor, Slot]] = {}
        self._numbers = itertools.count()

        shape = size or tuple(side or PROBE_SIDE for side in self.input_shape[:2])
        images = keras.Input((*shape, self.input_shape[2]))
        self.input = self._add_slot(images, stride=1)
        if preprocess is not None:
            images = self._trace_call(preprocess, (images,), {}, "preprocess/")
            for step in self.steps:
                step.added = True
        try:
            outputs = self._trace_model(model, images, scope="")
        except TRACING_ERRORS as error:
            raise ValueError(
                f"The layers of model {model.name!r} cannot be tapped, because its `call` does not "
                "run on a `keras.Input`. Write it with Keras layers and `keras.ops` instead of "
                "raw `tf` functions, or build it as a Sequential or Functional model."
            ) from error
        self.outputs = [self._slot(tensor) for tensor in keras.tree.flatten(outputs)]
        self._slots.clear()
        self._make_names_unique()

    @property
    def numbered_steps(self) -> list[Step]:
        """The steps in the order in which saved files number them: the model's own come first."""
        return sorted(self.steps, key=lambda step: step.added)

    def steps_for(self, targets: Iterable[Slot], start: Slot | None = None) -> list[Step]:
        """Return the steps that the targets depend on, without those that only lead to `start`."""
        wanted, steps = set(targets), []
        for step in reversed(self.steps):
            if any(slot in wanted and slot != start for slot in step.outputs):
                wanted.update(step.inputs)
                steps.append(step)
        return steps[::-1]

    def run(
        self,
        inputs: Tensor,
        targets: Sequence[Slot],
        call: StepCall | None = None,
        start: Slot | None = None,
    ) -> Values:
        """Compute the targets, and return them with all tensors that were computed on the way.

        `inputs` are the images, or else the value of the slot `start`. If `call` is given,
        `call(step, args, kwargs)` runs in place of each step's operation.
        """
        values = {start or self.input: inputs}
        for step in self.steps_for(targets, start):
            args, kwargs = keras.tree.map_structure(
                lambda leaf: values[leaf] if isinstance(leaf, Slot) else leaf, step.arguments
            )
            result = call(step, args, kwargs) if call else step.operation(*args, **kwargs)
            values.update(zip(step.outputs, keras.tree.flatten(result), strict=True))
        return values

    def _slot(self, tensor: Tensor) -> Slot:
        return self._slots[id(tensor)][1]

    def _add_slot(self, tensor: Tensor, stride: float | None, step: Step | None = None) -> Slot:
        learned = step is not None and (has_kernel(step) or any(x.learned for x in step.inputs))
        last_map = _last_map(step) if step and not stride else None
        slot = Slot(next(self._numbers), tuple(tensor.shape), stride, learned, last_map)
        self._slots[id(tensor)] = (tensor, slot)
        return slot

    def _alias(self, aliases: Any, originals: Any) -> None:
        """Make some tensors stand for the slots of others, as at the border of a nested model."""
        for alias, original in zip(*map(keras.tree.flatten, (aliases, originals)), strict=True):
            self._slots[id(alias)] = (alias, self._slot(original))

    def _trace_model(self, model: keras.Model, inputs: Any, scope: str) -> Any:
        """Record the steps of a model, and return its outputs for `inputs`.

        The model is traced on placeholders of its own. Keras needs the names in one model to be
        unique, and those of a nested model may clash with the names around it.
        """
        placeholders = keras.tree.map_structure(_placeholder, inputs)
        if not isinstance(model, keras.Sequential | keras.Function):
            self.stable_names = False
            mode = {"training": None} if _takes_training(model) else {}
            model = keras.Model(placeholders, model.call(placeholders, **mode))
        self._alias(placeholders, inputs)
        if isinstance(model, keras.Sequential):
            outputs = placeholders
            for layer in model.layers:
                outputs = self._trace_call(layer, (outputs,), {}, scope)
            clone = keras.Model(placeholders, outputs)
        else:
            clone = keras.models.clone_model(
                # A plain `Model` leaves the subclass and the compiled state behind.
                keras.Model(model.input, model.output),
                input_tensors=keras.tree.pack_sequence_as(
                    model.input, keras.tree.flatten(placeholders)
                ),
                clone_function=lambda operation: operation,
                call_function=lambda op, *args, **kwargs: self._trace_call(op, args, kwargs, scope),
            )
        outputs = clone(keras.tree.pack_sequence_as(clone.input, keras.tree.flatten(inputs)))
        self._alias(outputs, clone.outputs)
        return outputs

    def _trace_call(
        self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], scope: str
    ) -> Any:
        """Record one call as a step, or as many steps if it calls a nested model."""
        if kwargs.get("training") is None:
            kwargs.pop("training", None)
        if isinstance(operation, keras.Model) and len(args) == 1:
            first_step = len(self.steps)
            try:
                outputs = self._trace_model(operation, args[0], f"{scope}{operation.name}/")
            except TRACING_ERRORS:
                del self.steps[first_step:]  # The nested model then becomes a single step.
            else:
                self._pass_on_mode(first_step, kwargs)
                if isinstance(outputs, keras.KerasTensor):
                    self.nested_outputs[operation.name] = self._slot(outputs)
                return outputs
        if self._opens_pipelines and isinstance(operation, keras.layers.Pipeline):
            first_step, outputs = len(self.steps), args[0]
            for layer in operation.layers:
                outputs = self._trace_call(layer, (outputs,), {}, f"{scope}{operation.name}/")
            self._pass_on_mode(first_step, kwargs)
            for step in self.steps[first_step:]:
                step.added = True
            self._add_pick(operation.name, scope, outputs, added=False)
            return outputs

        outputs = operation(*args, **kwargs)
        arguments = keras.tree.map_structure(
            lambda leaf: self._slot(leaf) if isinstance(leaf, keras.KerasTensor) else leaf,
            (args, kwargs),
        )
        name, before = operation.name, next((s for s in reversed(self.steps) if not s.added), None)
        if not isinstance(operation, keras.Layer) and before:
            # The name of an operation such as `a + b` changes from process to process, so we name
            # it after the step before it.
            name = f"{before.name}_{type(operation).__name__.lower()}"
        step = Step(name, scope + name, operation, arguments, [])
        tensors = keras.tree.flatten(outputs)
        step.outputs = [self._add_slot(tensor, _stride(step, tensor), step) for tensor in tensors]
        self.steps.append(step)
        for number, tensor in enumerate(tensors if len(tensors) > 1 else ()):
            self._add_pick(f"{name}:{number}", scope, tensor, added=True)
        return outputs

    def _add_pick(self, name: str, scope: str, tensor: Tensor, *, added: bool) -> None:
        """Record a step that only passes a tensor on, so that the tensor has a name of its own."""
        source = self._slot(tensor)
        step = Step(name, scope + name, _picked, ((source,), {}), [], added)
        step.outputs = [self._add_slot(tensor, source.stride, step)]
        self.steps.append(step)

    def _pass_on_mode(self, first_step: int, kwargs: dict[str, Any]) -> None:
        """Give a container's `training` argument to its layers, which start at `first_step`."""
        for step in self.steps[first_step:]:
            if "training" in kwargs and isinstance(step.operation, keras.Layer):
                step.arguments[1].setdefault("training", kwargs["training"])

    def _make_names_unique(self) -> None:
        """Give every step a name of its own.

        Layers that share a name are called by their paths. If one layer is called several times,
        each call but the last gets a suffix: "#1", "#2" and so on.
        """
        paths_per_name = Counter(name for name, _ in {(s.name, s.path) for s in self.steps})
        calls, seen = Counter(step.path for step in self.steps), Counter[str]()
        for step in self.steps:
            seen[step.path] += 1
            suffix = f"#{seen[step.path]}" if seen[step.path] < calls[step.path] else ""
            step.name = (step.path if paths_per_name[step.name] > 1 else step.name) + suffix
            step.path += suffix


def infer(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a step in inference mode, whichever mode the model calls it in."""
    mode = {"training": False} if isinstance(step.operation, keras.Layer) else {}
    return step.operation(*args, **kwargs | mode)


def has_kernel(step: Step) -> bool:
    """Tell whether a step is, or holds, a convolution or a dense layer."""
    return any(len(weight.shape) > 1 for weight in getattr(step.operation, "weights", ()))


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Return a layer and all layers inside it, at any depth."""
    found, waiting = {}, [layer]
    while waiting:
        if id(layer := waiting.pop()) not in found:
            found[id(layer)] = layer
            for value in vars(layer).values():
                members = value.values() if isinstance(value, dict) else value
                members = members if isinstance(value, dict | list | tuple) else [value]
                waiting += [member for member in members if isinstance(member, keras.Layer)]
    return list(found.values())


def image_shape(model: keras.Model, preprocess: keras.Layer | None = None) -> Shape:
    """Return the (height, width, channels) that a model takes. A side of any length is None.

    With `preprocess`, it is what the two take together, which differs if that resizes or crops.
    """
    shape = _own_shape(model)
    if preprocess is None:
        return shape
    stated = getattr(preprocess, "inputs", None) if preprocess.built else None
    outer = tuple(stated[0].shape[1:]) if stated else (None, None, shape[2])
    with contextlib.suppress(*TRACING_ERRORS):  # Some layers cannot be built for any size.
        if None not in preprocess(keras.Input(outer)).shape[1:3]:
            return outer
    if None in shape[:2]:
        return shape
    inner = preprocess(keras.Input(shape)).shape[1:]  # It may cut off or add a border.
    return (2 * shape[0] - inner[0], 2 * shape[1] - inner[1], shape[2])


def _own_shape(model: keras.Model) -> Shape:
    if not isinstance(model, keras.Model):
        if type(model).__module__.startswith("tf_keras"):
            raise TypeError(
                "The model is a Keras 2 (`tf_keras`) model. Rebuild it with `import keras` "
                "(version 3) and copy its weights with `set_weights`."
            )
        raise TypeError(f"Expected a `keras.Model`, but got {type(model).__name__}.")
    if getattr(model, "inputs", None) if model.built else None:
        shapes = [tensor.shape for tensor in model.inputs]
    else:
        built_with = model.get_build_config() or {}
        shapes = [built_with["input_shape"]] if "input_shape" in built_with else []
    if not shapes:
        raise ValueError(
            f"Model {model.name!r} has no input shape yet. Start it with "
            "`keras.Input((height, width, channels))`, or call it once on a batch of images."
        )
    if len(shapes) == 1 and len(shapes[0]) == 3:
        sides = tuple(shapes[0][1:])
        raise ValueError(
            f"Model {model.name!r} takes images of shape {sides}, without a channel axis. Give it "
            f"one: `keras.Sequential([keras.Input({(*sides, 1)}), keras.layers.Reshape({sides}), "
            "model])` shares its weights."
        )
    if len(shapes) != 1 or len(shapes[0]) != 4:
        raise ValueError(
            f"Model {model.name!r} must take one input of shape (batch, height, width, channels), "
            f"but takes {shapes}. Pass only the part that reads the image."
        )
    return tuple(shapes[0][1:])


def _takes_training(model: keras.Model) -> bool:
    return "training" in inspect.signature(model.call).parameters


def _placeholder(tensor: Tensor) -> Tensor:
    return keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype)


def _picked(tensor: Tensor) -> Tensor:
    return tensor


def _last_map(step: Step) -> Slot | None:
    """Return the finest feature map among a step's inputs, or else the last one before them."""
    maps = [slot for slot in step.inputs if slot.stride]
    maps = maps or [slot.last_map for slot in step.inputs if slot.last_map]
    return min(maps, key=lambda slot: (slot.stride, slot.shape[1] or 0), default=None)


def _stride(step: Step, output: Tensor) -> float | None:
    """Return the pixels per cell of a step's output, or None if it is no feature map."""
    source, operation = _last_map(step), step.operation
    if source is None or len(output.shape) != 4 or isinstance(operation, GLOBAL_POOLS):
        return None
    if source not in step.inputs and not _restores_map(step, source, output.shape):
        return None
    stride, height = source.stride or 1, source.shape[1]
    if isinstance(operation, _BORDER_LAYERS) or not (height and output.shape[1]):
        return stride
    if hasattr(operation, "strides") and not isinstance(operation, keras.layers.Conv2DTranspose):
        return stride * keras.tree.flatten(operation.strides)[0]
    if not source.learned and not has_kernel(step) and source.shape[3] == output.shape[3]:
        return stride  # The image is resized or cropped, which leaves the network the same.
    return stride * 2.0 ** round(math.log2(height / output.shape[1]))


def _restores_map(step: Step, source: Slot, shape: Shape) -> bool:
    """Tell whether a step lays channels, tokens or flat pixels out on the image's grid again."""
    _, height, width, channels = shape
    if None in (*shape[1:], *source.shape[1:3]) or height == 1:
        return False
    keeps_proportions = 0.75 < source.shape[1] * width / (source.shape[2] * height) < 1.33
    return keeps_proportions and any(
        slot.shape[1:3] == (height, width)
        or slot.shape[1:] == (height * width, channels)
        or (slot.shape[1:] == (height * width * channels,) and not slot.learned)
        for slot in step.inputs
    )


def refreeze(model: keras.Model) -> None:
    """Freeze again the parts of a loaded model's frozen layers. Keras makes them trainable."""
    for layer in all_layers(model):
        if not (layer.trainable or isinstance(layer, keras.Model)):
            layer.trainable = True  # TensorFlow skips an assignment that changes nothing.
            layer.trainable = False
