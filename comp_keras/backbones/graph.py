"""A Keras model as one flat list of steps, which can be inspected and run again with changes.

Nested models are inlined, so any feature map can be read or replaced, however deep it lies. A
`Step` is one call of a layer, and a `Slot` stands for one tensor that flows between steps.
"""

import dataclasses
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from comp_keras.core.aliases import Shape, Size, Tensor

# A model that takes images of any size is traced at this height and width. It was set by hand, as
# a size that the usual networks accept and that their strides divide.
PROBE_SIDE = 256
_BORDER_LAYERS = (keras.layers.ZeroPadding2D, keras.layers.Cropping2D)
_GLOBAL_POOLS = (keras.layers.GlobalAveragePooling2D, keras.layers.GlobalMaxPooling2D)


@dataclasses.dataclass(frozen=True)
class Slot:
    """A placeholder for one tensor of the graph."""

    index: int
    shape: Shape
    stride: float | None  # Image pixels per cell of a feature map. Any other tensor has None.


@dataclasses.dataclass
class Step:
    """One call of a layer or operation. Its arguments hold a slot in place of each tensor.

    `name` is unique in the graph. `path` is the layer's name after those of the models it is
    nested in, as in "vgg16/block4_pool".
    """

    name: str
    path: str
    operation: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    outputs: list[Slot]

    @property
    def inputs(self) -> list[Slot]:
        return [leaf for leaf in keras.tree.flatten(self.arguments) if isinstance(leaf, Slot)]


Values = dict[Slot, Tensor]
StepCall = Callable[[Step, tuple[Any, ...], dict[str, Any]], Any]


class Graph:
    """The steps of a model that takes one batch of images, in running order.

    A model that takes images of any size is traced at `size`, or else at `PROBE_SIDE`.
    """

    def __init__(self, model: keras.Model, size: Size | None = None) -> None:
        self.steps: list[Step] = []
        self.nested_outputs: dict[str, Slot] = {}
        self.input_shape = image_shape(model)
        # This is False for a subclassed model, whose layers get new names each time it is loaded.
        self.stable_names = True
        # Slots are found by their tensor's `id`. The tensor is kept too, so that no id is reused.
        self._slots: dict[int, tuple[Tensor, Slot]] = {}

        shape = size or tuple(side or PROBE_SIDE for side in self.input_shape[:2])
        images = keras.Input((*shape, self.input_shape[2]))
        self.input = self._add_slot(images, stride=1)
        try:
            outputs = self._trace_model(model, images, scope="")
        except (ValueError, TypeError, NotImplementedError, AttributeError) as error:
            raise ValueError(
                f"The layers of model {model.name!r} cannot be tapped, because its `call` does not "
                "run on a `keras.Input`. Write it with Keras layers and `keras.ops` instead of "
                "raw `tf` functions, or build it as a Sequential or Functional model."
            ) from error
        self.outputs = [self._slot(tensor) for tensor in keras.tree.flatten(outputs)]
        self._slots.clear()
        self._make_names_unique()

    def steps_for(self, targets: Iterable[Slot]) -> list[Step]:
        """Return the steps that the targets depend on."""
        wanted, steps = set(targets), []
        for step in reversed(self.steps):
            if wanted.intersection(step.outputs):
                wanted.update(step.inputs)
                steps.append(step)
        return steps[::-1]

    def run(self, images: Tensor, targets: Sequence[Slot], call: StepCall | None = None) -> Values:
        """Compute the targets, and return them with all tensors that were computed on the way.

        If `call` is given, `call(step, args, kwargs)` runs in place of each step's operation.
        """
        values = {self.input: images}
        for step in self.steps_for(targets):
            args, kwargs = keras.tree.map_structure(
                lambda leaf: values[leaf] if isinstance(leaf, Slot) else leaf, step.arguments
            )
            result = call(step, args, kwargs) if call else step.operation(*args, **kwargs)
            values.update(zip(step.outputs, keras.tree.flatten(result), strict=True))
        return values

    def _slot(self, tensor: Tensor) -> Slot:
        return self._slots[id(tensor)][1]

    def _add_slot(self, tensor: Tensor, stride: float | None) -> Slot:
        slot = Slot(len(self._slots), tuple(tensor.shape), stride)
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
            except (ValueError, TypeError, NotImplementedError, AttributeError):
                del self.steps[first_step:]  # The nested model then becomes a single step.
            else:
                for step in self.steps[first_step:]:
                    if "training" in kwargs and isinstance(step.operation, keras.Layer):
                        step.arguments[1].setdefault("training", kwargs["training"])
                if isinstance(outputs, keras.KerasTensor):
                    self.nested_outputs[operation.name] = self._slot(outputs)
                return outputs

        outputs = operation(*args, **kwargs)
        arguments = keras.tree.map_structure(
            lambda leaf: self._slot(leaf) if isinstance(leaf, keras.KerasTensor) else leaf,
            (args, kwargs),
        )
        name = operation.name
        if not isinstance(operation, keras.Layer) and self.steps:
            # The name of an operation such as `a + b` changes from process to process, so we name
            # it after the step before it.
            name = f"{self.steps[-1].name}_{type(operation).__name__.lower()}"
        step = Step(name, scope + name, operation, arguments, [])
        step.outputs = [self._add_slot(t, _stride(step, t)) for t in keras.tree.flatten(outputs)]
        self.steps.append(step)
        return outputs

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


def image_shape(model: keras.Model) -> Shape:
    """Return the (height, width, channels) that a model takes. A side of any length is None."""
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


def _stride(step: Step, output: Tensor) -> float | None:
    """Return the image pixels per cell of a step's output, or None if it is no feature map."""
    sources = [(slot.stride, slot.shape[1]) for slot in step.inputs if slot.stride]
    operation = step.operation
    if not sources or len(output.shape) != 4 or isinstance(operation, _GLOBAL_POOLS):
        return None
    stride, height = min(sources)
    if isinstance(operation, _BORDER_LAYERS) or not (height and output.shape[1]):
        return stride
    if hasattr(operation, "strides") and not isinstance(operation, keras.layers.Conv2DTranspose):
        return stride * keras.tree.flatten(operation.strides)[0]
    return stride * 2.0 ** round(math.log2(height / output.shape[1]))
