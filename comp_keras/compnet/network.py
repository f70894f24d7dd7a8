"""A CompositionalNet as a Keras model: its forward pass, its loss and its saved form."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.backbones.copying import restore_frozen_layers
from comp_keras.backbones.graph import image_shape
from comp_keras.backbones.preprocessing import output_shape
from comp_keras.backbones.view import View, find_view
from comp_keras.compnet import inference, losses
from comp_keras.compnet.base_layers import is_set
from comp_keras.compnet.batches import read_batches, with_class_ids
from comp_keras.compnet.head import CompositionalHead, check_head_size
from comp_keras.compnet.inference import CALIBRATED_OUTPUTS, Prediction, Sublayers
from comp_keras.compnet.recipe import Recipe
from comp_keras.core import distribution
from comp_keras.core.aliases import Array, Shape, Tensor
from comp_keras.core.labels import Crossentropy, check_labels, label_columns, single_class
from comp_keras.core.saved_files import ADDITIONS, decoded, encoded, read_feeding
from comp_keras.models.base import Wrapper, policy_of
from comp_keras.models.image_runner import run_batches

NO_LABELS = "Labels are missing: pass `y`, or yield `(images, labels)` batches."
_SUBLAYERS = dataclasses.fields(Sublayers)  # The model has each as an attribute.


class CompositionalNetwork(Wrapper):
    """Everything that a `CompositionalNet` computes once it has weights.

    That subclass, in `model.py`, adds how the weights are learned from a user's data.
    """

    def __init__(
        self,
        backbone: keras.Model,
        num_classes: int,
        *,
        layer_names: Sequence[str],
        recipe: Recipe | dict[str, Any],
        image_size: Sequence[int] | None,
        seed: int | None,
        grids: Sequence[Sequence[int]] | None = None,
        chosen: Sequence[dict[str, Any]] = (),
        validation: str = "null",
        view: Sequence[float] | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("dtype", policy_of(backbone.layers))
        recipe = recipe if isinstance(recipe, Recipe) else Recipe(**recipe)
        loss_names = list(losses.loss_weights(recipe))
        super().__init__(num_classes, loss_names=loss_names, autocast=False, **kwargs)
        self.backbone, self.layer_names, self.seed = backbone, list(layer_names), seed
        restore_frozen_layers(backbone)
        self.recipe, self.view = recipe, View(*view or ())
        self.image_shape = image_shape(backbone, self.preprocess)
        takes_any_size = None in self.image_shape[:2] and None in image_shape(backbone)[:2]
        self.keep_aspect_ratio = recipe.keep_aspect_ratio and takes_any_size
        self._chosen = [dict(settings) for settings in chosen]
        self._validation = validation  # As JSON, because Keras would track a dict as state.
        self._awaits_backup = False
        self._adapted = self.add_weight(
            (), "zeros", trainable=False, dtype="float32", name="adapted"
        )
        self.heads = self.new_heads()
        if image_size is not None:
            self._set_image_size(image_size)
        if grids or (image_size is not None and not self.keep_aspect_ratio):
            self.build_sublayers(grids)
        elif image_size is not None:
            self.check_memory(2)

    def check_memory(self, copies: int) -> None:
        """Refuse heads that would not fit that many times."""
        assert self.image_size is not None
        if self.heads[0].built:
            grids = [head.mixture.grid for head in self.heads]
        else:  # The grids will be at least this large.
            shapes = self._map_shapes((*self.image_size, self.image_shape[2]))
            grids = [shape[1:3] for shape in shapes[: len(self.heads)]]
        sizes, positions = self.recipe.head_arguments(), [height * width for height, width in grids]
        shape = (1, max(positions), self.num_classes, sizes["num_mixtures"], sizes["num_kernels"])
        check_head_size(shape, math.ceil(copies * sum(positions) / max(positions)))

    @property
    def network(self) -> keras.Model:
        return self.backbone

    @property
    def adapted(self) -> bool:
        """Whether the model was adapted, or got the weights of one that was."""
        return is_set(self._adapted)

    @property
    def calibrated(self) -> bool:
        """Whether the model gives `hidden_share` and `familiarity`."""
        calibrator = self.sublayers.calibrator
        return calibrator is not None and calibrator.calibrated

    @property
    def knows_boxes(self) -> bool:
        """Whether the model was adapted on photos with boxes, and so on crops with a margin."""
        return self.heads[0].built and self.sublayers.segmentation_head.knows_boxes

    @property
    def sublayers(self) -> Sublayers:
        """The heads and our additions. The additions exist only once the heads are built."""
        found: Any = {field.name: getattr(self, field.name, None) for field in _SUBLAYERS}
        return Sublayers(**found | {"heads": list(self.heads)})

    @property
    def fitted_settings(self) -> dict[str, dict[str, Any]]:
        """For each layer, the values that `adapt` chose or was given."""
        self.check_ready()
        chosen = self._chosen or [{}] * len(self.heads)  # A weights file does not hold these.
        return {
            name: {
                **settings,
                "concentration": float(head.vmf.concentration),
                "occlusion_prior": float(head.mixture.occlusion_prior),
                "temperature": float(head.temperature),
            }
            for name, head, settings in zip(self.layer_names, self.heads, chosen, strict=True)
        }

    @property
    def validation(self) -> dict[str, Any] | None:
        """The accuracy on the images that `adapt` held out, or None if it has measured none.

        `"clean"` is about those images as they are, `"occluded"` about painted versions, and
        `"classes"` about each class's clean ones, by name. Each is None if it has no image. Else it
        holds the accuracies of the `"model"` and of a `"linear_probe"`, the 95% `"margin"` of their
        difference, and the number of `"images"`. `"repeats"` counts the held-out images that were
        `"found"` to nearly repeat a training image, and so were `"left_out"`.
        """
        found = json.loads(self._validation)
        return found and found | {
            "classes": dict(zip(self.class_names, found["classes"], strict=True))
        }

    def check_ready(self) -> None:
        if not self.adapted and not self._awaits_backup:
            raise ValueError(
                "The model has not been adapted to any classes yet. Call `model.fit(images, "
                "labels)` or `model.adapt(images, labels)` first."
            )

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """As in Keras, with the recipe's optimizer and cross-entropy as defaults."""
        if optimizer is None:
            with self.distribute_strategy.scope():
                optimizer = self.recipe.make_optimizer()
        kwargs.setdefault("metrics", ["accuracy"])
        super().compile(optimizer, loss or Crossentropy(), **kwargs)

    def explain(
        self, images: Any, class_id: Any = None, *, batch_size: int = 32
    ) -> dict[str, Array]:
        """Classify images, and show where the winning class, or the given one, is occluded.

        Args:
            images: As for `predict`.
            class_id: One class number, or one per image.
            batch_size: How many images of an array go through the model at once.

        Returns:
            `probabilities` (N, classes), and the explained `class_id` (N,). The other outputs are
            about that class. `occlusion` (N, h, w) is positive where a position is occluded, and
            `mixture` (N,) is the best viewpoint; both come from the finest layer. `hidden_share`
            (N,) is the fraction of the image that is occluded. `familiarity` (N,) is the fraction
            of known images that are less typical of their class, so it is low for an image that is
            out of distribution. The last two are NaN unless the model is `calibrated`, which the
            default recipe makes it.
        """
        self.check_ready()
        class_ids = None if class_id is None else np.reshape(class_id, -1)
        if class_ids is not None:
            check_labels(class_ids, self.num_classes, "`class_id`", binary=False)
        with self.checked_images(images, batch_size) as checked:
            pairs = with_class_ids(read_batches(checked, batch_size=batch_size), class_ids)
            outputs = run_batches(lambda pair: self.explain_batch(*pair), pairs)
        unknown = np.full(len(outputs["class_id"]), np.nan, "float32")
        return outputs | {key: unknown.copy() for key in CALIBRATED_OUTPUTS if key not in outputs}

    def serve(self, images: Tensor) -> dict[str, Tensor]:
        outputs = self.explain_batch(images)
        # The exports add `class_id` themselves, in the same way for every kind of model.
        return {key: value for key, value in outputs.items() if key not in ("class_id", "mixture")}

    def forward(self, inputs: Any, training: bool | None) -> Any:
        self.check_ready()
        if not isinstance(inputs, dict):
            return self.classify(self.features(inputs)).probabilities
        return self.classify(inputs.get("features") or self.features(inputs["images"]))

    def features(self, images: Tensor) -> list[Tensor]:
        """Map images to one batch of (B, h, w, D) maps per head, and one for any votes."""
        return self.backbone_features(self.inpaint(images)[0])

    def inpaint(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Run the thin filter. Returns the images, and (B, H, W) where it acted, or else None."""
        thin_filter = self.sublayers.thin_filter
        return (images, None) if thin_filter is None else thin_filter(self.checked(images))

    def backbone_features(self, images: Tensor) -> list[Tensor]:
        """As `features`, without the thin filter."""
        return self._run_backbone(self.checked(images))

    def classify(self, features: Sequence[Tensor]) -> Prediction:
        return inference.classify(self.sublayers, features)

    def explain_batch(self, images: Tensor, class_id: Tensor = None) -> dict[str, Tensor]:
        """Return all outputs for one batch, for the winning classes or for those given as (B,)."""
        images, inpainted = self.inpaint(ops.convert_to_tensor(images))
        features = self.backbone_features(images)
        prediction = self.classify(features)
        return inference.describe(self.sublayers, features, prediction, inpainted, class_id)

    def build(self, input_shape: Shape | None = None) -> None:
        if not self.heads[0].built:
            self.check_ready()

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.num_classes)

    def get_build_config(self) -> None:
        return None  # `__init__` builds whatever the config describes.

    def train_step(self, data: Any) -> dict[str, Tensor]:
        rate, weights = self.recipe.backbone_learning_rate, self.backbone.trainable_weights
        if not rate or not weights:
            return super().train_step(_with_details(data))
        # Every optimizer's step is linear in its rate. So scaling the backbone's step afterwards
        # gives the backbone a rate of its own.
        before = [tf.identity(weight.value) for weight in weights]
        factor = ops.divide_no_nan(rate, ops.convert_to_tensor(self.optimizer.learning_rate))
        logs = super().train_step(_with_details(data))
        for weight, old in zip(weights, before, strict=True):
            weight.assign(old + factor * (weight.value - old))
        return logs

    def test_step(self, data: Any) -> dict[str, Tensor]:
        return super().test_step(_with_details(data))

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        y = self._as_keras_reads(y)
        if not isinstance(y_pred, Prediction):
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        labels, recipe = single_class(label_columns(y, self.num_classes)), self.recipe
        labels, has_class = ops.maximum(labels, 0), ops.cast(labels >= 0, "float32")
        weights = (
            1.0 if sample_weight is None else ops.reshape(ops.cast(sample_weight, "float32"), (-1,))
        )
        vmf = sum(map(losses.vmf_loss, y_pred.head_scores))
        mixture = sum(
            losses.mixture_loss(head, head_scores, labels, recipe.mixture_loss)
            for head, head_scores in zip(self.heads, y_pred.head_scores, strict=True)
        )
        terms = (
            self.compiled_loss_mean(y, y_pred.probabilities, sample_weight),
            losses.weight_loss(self.backbone.trainable_weights),
            distribution.replica_mean(weights * vmf),
            distribution.replica_mean(weights * has_class * mixture),
        )
        self.track_losses(dict(zip(losses.LOSS_NAMES, terms, strict=True)), ops.shape(labels)[0])
        return distribution.replica_loss(losses.total_loss(terms, recipe), ops.shape(labels)[0])

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        y_pred = y_pred.probabilities if isinstance(y_pred, Prediction) else y_pred
        return super().compute_metrics(x, self._as_keras_reads(y), y_pred, sample_weight)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "backbone": keras.saving.serialize_keras_object(self.backbone),
            "num_classes": self.num_classes,
            "layer_names": list(self.layer_names),
            "recipe": dataclasses.asdict(self.recipe),
            "view": list(dataclasses.astuple(self.view)),
            "seed": self.seed,
            "chosen": [dict(settings) for settings in self._chosen],
            "validation": self._validation,
        }

    @property
    def feeding(self) -> dict[str, Any]:
        grids = [list(head.mixture.grid) for head in self.heads] if self.heads[0].built else None
        return {**super().feeding, "grids": grids}

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store[ADDITIONS] = encoded(list(self.sublayers.additions))
        for name, layer in self.sublayers.additions.items():
            for weight in layer.weights:
                store[f"{name}.{weight.name}"] = weight

    def load_own_variables(self, store: Any) -> None:
        """As in Keras. An addition that the file's model did not have is switched off."""
        entries = {key: store[key] for key in list(store.keys())}
        saved, own = decoded(_take(entries, ADDITIONS)), self.sublayers.additions
        if others := [name for name in saved if name not in own]:
            raise ValueError(
                f"The file's model has a {others[0]}, and this one has none. Make it with the "
                "recipe that the file was saved with."
            )
        with self.retracing_if_switched():
            for name, layer in own.items():
                layer.switch_off()
                for weight in layer.weights if name in saved else ():
                    weight.assign(_take(entries, f"{name}.{weight.name}"))
        super().load_own_variables(entries)

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """As in Keras. A model that takes images of any size gets the file's size."""
        if not self.heads[0].built:
            feeding = read_feeding(filepath)
            if (size := self.image_size or feeding.get("image_size")) is None:
                raise ValueError(
                    f"{filepath} does not say what size of images its model took. Make the model "
                    "with that `image_size`, and load the file again."
                )
            self.take_image_size(size)
            self.build_sublayers(feeding.get("grids"))
        super().load_weights(filepath, *args, **kwargs)
        self._validation, self._chosen = "null", []  # These were found with other weights.

    @contextlib.contextmanager
    def retracing_if_switched(self) -> Iterator[None]:
        """Have Keras trace its graphs again, if a block changes a weight that they depend on."""
        before = self.adapted and self.sublayers.switches
        yield
        if before and before != self.sublayers.switches:
            self.forget_graphs()

    def forget_graphs(self) -> None:
        for make in (self.make_train_function, self.make_test_function, self.make_predict_function):
            make(force=True)

    def new_heads(self) -> list[CompositionalHead]:
        arguments, count = self.recipe.head_arguments(), len(self.layer_names)
        heads = [
            CompositionalHead(self.num_classes, name=f"head_{n}", **arguments) for n in range(count)
        ]
        for head in heads:
            head.mixture.trainable = self.recipe.train_mixtures
        return heads

    def _as_keras_reads(self, labels: Tensor) -> Tensor:
        """Keras takes a single output for a yes or no, so the only class gets the label 1."""
        return ops.ones_like(labels) if self.num_classes == 1 else labels

    def _run_backbone(self, images: Tensor) -> list[Tensor]:
        images = images if self.preprocess is None else self.preprocess(images, training=False)
        # BatchNormalization keeps its statistics, and dropout is off, even if the backbone trains.
        return keras.tree.flatten(self.backbone(images, training=False))

    def build_sublayers(self, grids: Sequence[Sequence[int]] | None) -> None:
        """Make the sublayers' weights, for one (height, width) per layer or for the image size."""
        shapes = self._map_shapes(self.image_shape)
        with self.distribute_strategy.scope():
            for number, (head, shape) in enumerate(zip(self.heads, shapes, strict=False)):
                head.build((None, *(grids[number] if grids else shape[1:3]), shape[-1]))
            sublayers = self.sublayers_around(list(self.heads))
        for name, layer in sublayers.additions.items():
            setattr(self, name, layer)
        self.build()

    def sublayers_around(self, heads: list[CompositionalHead]) -> Sublayers:
        """Give built heads the additions that the recipe asks for."""
        assert self.image_size is not None
        shape = (*self.image_size, self.image_shape[2])
        has_votes = len(self.backbone.outputs) > len(heads)
        voting = self._map_shapes(shape)[-1][1:] if has_votes else None
        return Sublayers.around(heads, self.recipe, shape, self.view, voting)

    def take_image_size(self, size: Sequence[int]) -> None:
        """Set the size of the model's images, and find what it sees of them."""
        self._set_image_size(size)
        if not self.keep_aspect_ratio:
            self.view = find_view(self.backbone, self.preprocess, self.image_size)
        if self.heads[0].built:
            self.sublayers.segmentation_head.view = self.view

    def _set_image_size(self, size: Sequence[int]) -> None:
        self.image_size = (int(size[0]), int(size[1]))
        if not self.keep_aspect_ratio:
            self.image_shape = (*self.image_size, self.image_shape[2])

    def _map_shapes(self, shape: Shape) -> list[Shape]:
        images = keras.Input(output_shape(self.preprocess, shape))
        return [maps.shape for maps in keras.tree.flatten(self.backbone(images))]


def _take(entries: dict[str, Array], name: str) -> Array:
    if name not in entries:
        raise ValueError(
            f"The file lacks the weights of `{name}`. It is damaged: restore it from a copy, or "
            "train the model again."
        )
    return entries.pop(name)


def _with_details(data: Any) -> Any:
    """Put a step's images in a dict, which makes `call` return a whole `Prediction`."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    if y is None:
        raise ValueError(NO_LABELS)
    return x if isinstance(x, dict) else {"images": x}, y, sample_weight
