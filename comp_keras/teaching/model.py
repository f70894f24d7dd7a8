"""`teach_compositionality`, and the Keras model that it returns. `streams.py` has the equations."""

import copy
import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.backbones.features import find_slots, last_map, layer_list, topmost_outputs
from comp_keras.backbones.graph import Graph, Slot, all_layers, refreeze
from comp_keras.backbones.graph import image_shape as image_shape_of
from comp_keras.backbones.outputs import output_activation, to_probabilities
from comp_keras.backbones.preprocessing import network_size, preprocessing_for, scales_its_input
from comp_keras.backbones.stem import Stem, image_graph
from comp_keras.backbones.tokens import is_transformer
from comp_keras.core import distribution
from comp_keras.core.aliases import Array, Shape, Size, Tensor
from comp_keras.core.checks import check_between, check_choice, checked_size
from comp_keras.core.labels import Accuracy, Crossentropy, has_class_columns
from comp_keras.core.pixels import RAW_PIXELS
from comp_keras.data.folders import LabelledImages
from comp_keras.data.photos import Photos, count_without_mask
from comp_keras.models.base import Wrapper, check_base, policy_of
from comp_keras.models.fit_data import FitCall, LabelledData
from comp_keras.teaching import passes, preparing
from comp_keras.teaching.backgrounds import (
    BackgroundReader,
    Discount,
    evidence,
)
from comp_keras.teaching.classifier import with_head
from comp_keras.teaching.compiling import (
    SAFE_LEARNING_RATE,
    as_loss_reads,
    as_numbered_rows,
    compile_arguments,
    needs_class_numbers,
)
from comp_keras.teaching.objects import (
    check_masks,
    padded_for_xla,
)
from comp_keras.teaching.photos import (
    check_one_class_each,
    image_batches,
    labelled_batches,
    with_masks,
)
from comp_keras.teaching.streams import (
    AUTO,
    SHRINKS,
    MaskReapply,
    capped,
)

VARIANTS = ("full", "object_only", "no_mask")
LOSS_NAMES = (
    "discriminative_loss",
    "compositional_loss",
    "masked_loss",
    "unmasked_loss",
    "evidence_loss",
)
SWAP_SHARE = 0.25  # Chosen on validation scenes whose backgrounds give the class away.
_BATCH_SIZE = 32  # Keras's default, which holds for photos too.
Weight = float | str | Sequence[float] | Mapping[str, float]


def teach_compositionality(
    base: keras.Model,
    *,
    layers: str | Sequence[str] | None = None,
    variant: str = "full",
    gamma: float = 0.5,
    compositional_weight: Weight = AUTO,
    objects: str = "random",
    num_classes: int | None = None,
    multi_label: bool = False,
    preprocess: str | keras.Layer | None = None,
    class_names: Sequence[str] | None = None,
    seed: int | None = None,
    mask_shrink: str = "any",
    swap_share: float = SWAP_SHARE,
    discount_background: bool = True,
) -> "TaughtModel":
    """Wrap a classifier so that `fit` frees it from backgrounds. That trains the weights of `base`.

    If `base` is a compiled classifier, the wrapper takes its optimizer's settings, its loss and its
    metrics. Otherwise it gets Adam at a rate of 0.0001, cross-entropy and accuracy.

    Args:
        base: A classifier, or a backbone if `num_classes` is given.
        layers: The layers after which the mask is reapplied and the compositional loss Lc is taken.
            Defaults to the topmost two convolution, block or pooling outputs, or none for a ViT.
        variant: `"full"` also asks for no activations on the background. `"object_only"` compares
            only the object's own cells. `"no_mask"` does not reapply the mask.
        gamma: The weight of the masked stream in the classification loss Ld.
        compositional_weight: Lambda, the weight of a layer's term in Lc. It is one number, or one
            per layer as a list or by name. `"auto"` suits activations of any scale.
        objects: `"random"` draws one object per image and step, `"all"` averages over them.
        num_classes: Puts pooling and a dense layer on a base that has no head. One unit gets a
            sigmoid, which tells two classes apart.
        multi_label: Whether classes are independent, with sigmoid cross-entropy.
        preprocess: The name of a `keras.applications` family, a layer or `"raw"`. If it is given,
            the model takes RGB pixels from 0 to 255. Otherwise it takes whatever `base` takes.
        class_names: Saved and exported with the model. They default to the training data's.
        seed: Seeds the drawing of objects, and a new head.
        mask_shrink: How a mask is shrunk to a map: `"any"` is 1 wherever a cell touches the
            object, and `"area"` averages.
        swap_share: The fraction of training images whose objects get the background of another
            image in their batch. The paper has 0.
        discount_background: Whether to add our two terms, which take from the backgrounds what
            they say about the class, and need no masks. The first `fit` then also fits a dense
            head on pooled features to convergence. The paper has none of this, nor has a
            multi-label model.

    Returns:
        A compiled `TaughtModel`.

    Examples:
        >>> base = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(4, 3)])
        >>> taught = teach_compositionality(base, num_classes=2)
        >>> x = {"images": np.ones((2, 8, 8, 3)), "masks": np.stack([np.tri(8)] * 2)}
        >>> "compositional_loss" in taught.fit(x, np.array([0, 1]), verbose=0).history
        True
    """
    check_base(base)
    distribution.check_same_strategy(base)
    graph = Graph(base)
    layer = preprocessing_for(base, preprocess, graph)
    model = TaughtModel(
        with_head(graph, num_classes, class_names, multi_label, seed),
        layers=layers,
        variant=variant,
        gamma=gamma,
        compositional_weight=compositional_weight,
        objects=objects,
        multi_label=multi_label,
        preprocess=layer,
        class_names=class_names,
        seed=seed,
        mask_shrink=mask_shrink,
        swap_share=swap_share,
        discount_background=discount_background,
    )
    if layer is None and scales_its_input(graph):
        model.record_range(RAW_PIXELS)
    model.build()
    model.stem(training=True)  # A layer that masks cannot follow is refused now.
    model.compile()
    return model


@keras.saving.register_keras_serializable("comp_keras")
class TaughtModel(Wrapper):
    """What `teach_compositionality` returns. The class is public for type checks and for loading.

    Attributes:
        base_model: The classifier that is trained. On plain images, the two give the same outputs.
        layer_names: The layers at which the mask is reapplied.
        class_names: The name of each class.

    Examples:
        >>> ck.teach_compositionality(classifier).base_model is classifier
        True
    """

    def __init__(
        self,
        base_model: keras.Model,
        *,
        layers: str | Sequence[str] | None,
        variant: str,
        gamma: float,
        compositional_weight: Weight,
        objects: str,
        multi_label: bool,
        seed: int | None,
        mask_shrink: str,
        swap_share: float,
        discount_background: bool,
        has_trained: bool = False,
        image_shape: Shape | None = None,
        image_size: Size | None = None,
        layer_steps: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        if variant not in VARIANTS:
            raise ValueError(f"`variant` must be one of {VARIANTS}, but got {variant!r}.")
        if objects not in ("random", "all"):
            raise ValueError(f'`objects` must be "random" or "all", but got {objects!r}.')
        if not 0 <= gamma <= 1:
            raise ValueError(f"`gamma` must be from 0 to 1, but got {gamma}.")
        if image_shape and not base_model.built:  # Loading would build it only after this call.
            _build(base_model, tuple(image_shape))
        if image_shape:
            refreeze(base_model)
        graph = image_graph(base_model, kwargs["preprocess"])
        activation, num_outputs = output_activation(graph), graph.outputs[0].shape[-1]
        if multi_label and activation == "softmax":
            raise ValueError(
                "`multi_label=True` needs independent classes, but the model ends in a softmax. "
                "End it in a sigmoid or in logits."
            )
        num_classes = num_outputs if multi_label else max(num_outputs, 2)
        kwargs.setdefault("dtype", policy_of(step.operation for step in graph.steps))
        if layer_steps and not graph.stable_names:
            layers = [graph.numbered_steps[number].name for number in layer_steps]
        if not is_transformer(graph):
            if layers is None:
                by_name = isinstance(compositional_weight, Mapping)
                layers = list(compositional_weight) if by_name else topmost_outputs(graph)  # type: ignore[arg-type]
            find_slots(graph, layers := layer_list(layers))
        elif layers or not (discount_background or swap_share):
            raise ValueError(
                "A vision transformer has no feature maps to mask, so the paper's method does not "
                "apply. Leave `layers` out, and `discount_background` on."
            )
        layers = list(layers or ())
        layer_weights = _weight_per_layer(compositional_weight, layers)
        super().__init__(num_classes, loss_names=LOSS_NAMES, autocast=False, **kwargs)

        self.base_model = base_model
        self.graph = graph
        self.image_shape = graph.input_shape
        self.image_size = checked_size(image_size, self.image_shape) or network_size(
            base_model, self.preprocess
        )
        self._stems = functools.cache(functools.partial(Stem, graph))
        self.activation, self.num_outputs = activation, num_outputs
        self.multi_label = multi_label or (activation == "sigmoid" and num_outputs > 1)
        self.layer_names, self.layer_weights = layers, layer_weights
        self.variant, self.gamma, self.objects, self.seed = variant, gamma, objects, seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.swap_share = check_between("swap_share", swap_share, 0, 1, closed=True)
        self.mask_shrink = check_choice("mask_shrink", mask_shrink, SHRINKS)
        self.reapply = MaskReapply(mask_shrink, dtype="float32", name="mask_reapply")
        self.reapply.build(None)
        self.discount_background = check_choice(
            "discount_background", discount_background, (False, True)
        )
        self.has_trained = has_trained
        self._last_map = functools.cache(lambda: BackgroundReader(*last_map(graph)))
        self.discount: Discount | None = None
        self._cached_slot: Slot | None = None

    def build(self, input_shape: Shape | None = None) -> None:
        if self.preprocess is not None:
            self.preprocess(keras.Input(self.image_shape))

    def get_build_config(self) -> dict[str, Any]:
        return {"input_shape": None}

    def build_from_config(self, config: dict[str, Any]) -> None:
        self.build((None, *self.image_shape))  # Keras's exports trace the shape given here.

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """As in Keras. What you leave out is as `teach_compositionality` chose it.

        Args:
            optimizer: Replaces the optimizer.
            loss: Replaces the loss, and resets the metrics to `accuracy`.
            **kwargs: As in Keras.
        """
        sigmoid = self.multi_label or self.num_outputs == 1
        form = {"from_logits": self.activation is None, "sigmoid": sigmoid}
        with self.distribute_strategy.scope():
            arguments = {
                "optimizer": keras.optimizers.Adam(SAFE_LEARNING_RATE),
                "loss": Crossentropy(**form),
                "metrics": [Accuracy(**form)],
            }
            taken = compile_arguments(self.base_model)
        if loss is not None:  # The classifier's metrics may read labels in another form.
            taken = {key: x for key, x in taken.items() if not key.endswith(("metrics", "weights"))}
        given = {key: x for key, x in (("optimizer", optimizer), ("loss", loss)) if x is not None}
        super().compile(**arguments | taken | given | kwargs)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in Keras. `x` is images, or a dict with `images`, `masks` and any `object_labels`.

        It may also be an `ImageFolder`, or photos from `read_boxes`. For a CNN, a box without a
        mask gets one from `add_masks`, which uses this model's own network.

        `fit` first goes through the data once, to learn what the backgrounds say. If only the head
        trains, nothing before it is random and `x` is no stream, the epochs reuse those features.

        Args:
            x: The images, with their masks if there are any.
            y: The images' labels, if `x` holds arrays.
            *args: As in Keras.
            **kwargs: As in Keras.

        Returns:
            Keras's `History`.
        """
        call = FitCall(self, (x, y, *args), kwargs, batch_size=_BATCH_SIZE)
        data = call.training
        if isinstance(x, Photos):
            check_one_class_each(self, data.x)
            if self.layer_names and count_without_mask(data.x):
                masked = with_masks(self, x, call.options.get("verbose", 1))
                data.x = masked.with_classes(call.class_names)
        call.split_off_validation()
        given = [copy.copy(call.training), copy.copy(call.validation)]
        with self.learning_from(call.training.x, call.class_names):
            call.replace(Photos, self.photo_data)
            call.replace(LabelledImages, self.folder_data)
            gate = call.admit(self)
            self.record_range(gate.pixels.range)
        if len(gate.sizes) == 1 and None in self.image_shape[:2]:
            (self.image_size,) = gate.sizes
        if gate.sizes:  # Otherwise there is no image, which Keras reports.
            with call.reporting():
                self._cached_slot = distribution.on_one_device(
                    lambda: preparing.prepare(self, call, given, min(gate.sizes))
                )
        self.has_trained = True
        is_dataset = isinstance(call.training.x, tf.data.Dataset)
        if self.jit_compile is True and is_dataset and self.objects != "all":
            call.training.x = padded_for_xla(call.training.x)
        return self.run_fit(call)

    @property
    def taps(self) -> list[Slot]:
        """The outputs of the `layer_names`."""
        return find_slots(self.graph, self.layer_names) if self.layer_names else []

    @property
    def last_map(self) -> BackgroundReader:
        return self._last_map()

    @property
    def adds_terms(self) -> bool:
        return self.discount_background and not self.multi_label

    def stem(self, training: bool) -> Stem:
        """Return the steps that augment, resize or crop. The masked stream starts after them."""
        stem, graph = self._stems(training), self.graph
        steps = graph.steps_for([graph.outputs[0], *self.taps], stem.end)
        if not stem.is_empty and any(graph.input in step.inputs for step in steps):
            last = next(step for step in graph.steps if stem.end in step.outputs)
            raise ValueError(
                f"Layer {last.name!r} augments or moves the images, so all of the model and of "
                f"`layers` {self.layer_names} must come after it. Put it at the model's start."
            )
        return stem

    @property
    def network(self) -> keras.Model:
        return self.base_model

    @property
    def running_statistics(self) -> list[keras.Variable]:
        layers = (
            layer for layer in all_layers(self.base_model) if not isinstance(layer, keras.Model)
        )
        weights = (w for layer in layers if layer.trainable for w in layer.non_trainable_weights)
        return list({id(weight): weight for weight in weights}.values())

    def check_masks(self, x: dict[str, Array]) -> bool:
        return "masks" in x and check_masks(x, self.num_classes)

    @property
    def feeding(self) -> dict[str, Any]:
        return {**super().feeding, "has_trained": self.has_trained}

    def take_feeding(self, feeding: dict[str, Any]) -> None:
        super().take_feeding(feeding)
        self.has_trained = feeding["has_trained"]
        if feeding["image_size"] and None in self.image_shape[:2]:
            self.image_size = checked_size(feeding["image_size"], self.image_shape)

    def folder_data(self, data: LabelledData) -> LabelledData:
        return data.served_as(self.folder_batches(data, masks=data.x.has_masks))

    def photo_data(self, data: LabelledData) -> LabelledData:
        check_one_class_each(self, data.x)
        return data.served_as(labelled_batches(self, data, takes_boxes=not self.layer_names))

    def photo_images(self, photos: Photos, batch_size: int) -> tf.data.Dataset:
        unlabelled = LabelledData(photos, batch_size=batch_size, shuffle=False)
        return image_batches(self, unlabelled).map(lambda x, y: x["images"])

    @property
    def label_columns(self) -> int:
        return self.num_outputs

    def forward(self, inputs: Any, training: bool | None) -> Any:
        if not isinstance(inputs, dict):
            outputs = self.base_model(self.prepare(inputs, training), training=training)
            return keras.tree.flatten(outputs)[0]
        if "encoded" in inputs and self._cached_slot is not None:
            return passes.run_encoded(self, inputs["encoded"], self._cached_slot, bool(training))
        if "is_own" not in inputs:
            return self.forward(inputs["images"], training)
        return passes.run_images(self, inputs, bool(training))

    def serve(self, images: Tensor) -> dict[str, Tensor]:
        outputs = self(images, training=False)
        return {"probabilities": to_probabilities(outputs, self.activation, self.multi_label)}

    def train_step(self, data: Any) -> dict[str, Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if not (isinstance(x, dict) and "encoded" in x):
            x = passes.draw(self, x, y, self.objects, self.swap_share, self.seed_generator)
        return super().train_step((x, y, sample_weight))

    def test_step(self, data: Any) -> dict[str, Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if isinstance(x, dict) and "masks" in x:
            x = passes.draw(self, x, y, self._validated_objects, 0, None)
        return super().test_step((x, y, sample_weight))

    def get_metrics_result(self) -> dict[str, Any]:
        """Leave out the terms that no step has computed, as `compute_metrics` does.

        If the two methods returned different names, Keras would report an unweighted mean of the
        replicas' logs.
        """
        trackers = self.loss_trackers if tf.executing_eagerly() else ()
        unused = {tracker.name for tracker in trackers if not float(tracker.count.numpy())}
        return {key: x for key, x in super().get_metrics_result().items() if key not in unused}

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if not isinstance(y_pred, dict):
            loss = self.compiled_loss_mean(y, y_pred, sample_weight)
            return distribution.replica_loss(loss, ops.shape(y_pred)[0])
        batch_size = ops.shape(y_pred["unmasked"])[0]
        per_image = ops.ones((batch_size,), "float32")
        if sample_weight is not None:
            per_image = ops.reshape(ops.cast(sample_weight, "float32"), (-1,))

        # Keras's loss includes the layers' regularisers, which must count only once.
        penalty = sum(ops.sum(ops.cast(loss, "float32")) for loss in self.losses)
        scenes = y_pred.get("discounted", y_pred["unmasked"])
        discriminative = unmasked = self.compiled_loss_mean(y, scenes, sample_weight) - penalty
        terms = {"unmasked_loss": unmasked}
        if "masked" in y_pred:
            weights = y_pred["object_weights"] * per_image[:, None]
            weights = ops.reshape(weights * ops.cast(ops.shape(weights)[1], "float32"), (-1,))
            targets = self._object_targets(ops.reshape(y_pred["object_labels"], (-1,)), y)
            masked = self.compiled_loss_mean(targets, y_pred["masked"], weights) - penalty
            discriminative = self.gamma * masked + (1 - self.gamma) * unmasked
            terms["masked_loss"] = masked
        terms["discriminative_loss"] = total = discriminative
        if "compositional" in y_pred:
            per_object = weights * y_pred["compositional"]
            if self.mask_shrink == "any" and set(self.layer_weights) == {AUTO}:
                per_object = capped(per_object, discriminative)
            terms["compositional_loss"] = distribution.replica_mean(per_object)
            total += terms["compositional_loss"]
        if self.discount is not None and "background" in y_pred:
            parts = evidence(y_pred["background"], per_image * y_pred["has_background"])
            terms["evidence_loss"] = self.discount.evidence_weight * distribution.replica_mean(
                parts
            )
            total += terms["evidence_loss"]
        self.track_losses({name: terms[name] for name in self._logged(y_pred)}, batch_size)
        return distribution.replica_loss(total + penalty, batch_size)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        unused = set(LOSS_NAMES) - set(self._logged(y_pred))
        y_pred = y_pred["unmasked"] if isinstance(y_pred, dict) else y_pred
        y = as_loss_reads(self.loss, y, self.num_outputs)
        logs = super().compute_metrics(x, y, y_pred, sample_weight)
        return {name: value for name, value in logs.items() if name not in unused}

    def compiled_loss_mean(self, y: Any, y_pred: Tensor, sample_weight: Any) -> Tensor:
        if not needs_class_numbers(self.loss, y, self.num_outputs):
            y = as_loss_reads(self.loss, y, self.num_outputs)
            return super().compiled_loss_mean(y, y_pred, sample_weight)
        # An image may have several classes, or none. It gets the mean of their losses.
        numbers, shares = as_numbered_rows(y)
        if sample_weight is not None:
            shares *= ops.reshape(ops.cast(sample_weight, "float32"), (-1, 1))
        outputs = ops.repeat(y_pred, ops.shape(numbers)[1], axis=0)
        return super().compiled_loss_mean(
            ops.reshape(numbers, (-1,)), outputs, ops.reshape(shares, (-1,))
        )

    def get_config(self) -> dict[str, Any]:
        step_of = {step.outputs[0]: number for number, step in enumerate(self.graph.numbered_steps)}
        return {
            **super().get_config(),
            "base_model": keras.saving.serialize_keras_object(self.base_model),
            "layers": list(self.layer_names),
            "layer_steps": [step_of[slot] for slot in self.taps],
            "variant": self.variant,
            "gamma": self.gamma,
            "compositional_weight": list(self.layer_weights),
            "objects": self.objects,
            "multi_label": self.multi_label,
            "seed": self.seed,
            "mask_shrink": self.mask_shrink,
            "swap_share": self.swap_share,
            "discount_background": self.discount_background,
            "image_shape": list(image_shape_of(self.base_model)),
        }

    @property
    def _validated_objects(self) -> str:
        """A fixed choice keeps validation losses comparable between epochs."""
        return "all" if self.objects == "all" else "largest"

    def _logged(self, y_pred: Any) -> list[str]:
        """Name the terms that a step has computed, and whose weight is not zero."""
        if not isinstance(y_pred, dict):
            return []
        masked = "masked" in y_pred
        has = (True, "compositional" in y_pred, masked and self.gamma, not masked or self.gamma < 1)
        has_terms = zip(LOSS_NAMES, (*has, "background" in y_pred), strict=True)
        return [name for name, is_there in has_terms if is_there]

    def _object_targets(self, labels: Tensor, y: Tensor) -> Tensor:
        """Write object labels the way that `y` is written, which is what the loss expects."""
        binary = self.num_outputs == 1 and not self.multi_label
        if not binary and (self.num_outputs == 1 or has_class_columns(y, self.num_outputs)):
            labels = ops.one_hot(labels, self.num_outputs)
        return ops.cast(ops.reshape(labels, (-1, *y.shape[1:])), y.dtype)


def _build(model: keras.Model, shape: Shape) -> None:
    """Build a model. A `Sequential` that was built by a call keeps to that call's batch size."""
    first = model.get_config()["layers"][0]["config"] if isinstance(model, keras.Sequential) else {}
    model(keras.Input(shape, batch_size=first.get("batch_shape", [None])[0]))


def _weight_per_layer(weight: Any, layers: list[str]) -> list[float | str]:
    if isinstance(weight, Mapping):
        values = [weight[name] for name in layers] if set(weight) == set(layers) else []
    else:
        values = [weight] * len(layers) if np.ndim(weight) == 0 else list(weight)
    if len(values) != len(layers) or not all(
        value == AUTO or (isinstance(value, numbers.Real) and float(value) >= 0) for value in values
    ):
        raise ValueError(
            '`compositional_weight` must be "auto", a number from 0 up, or one for each of the '
            f"layers {layers}, but got {weight!r}."
        )
    return [value if value == AUTO else float(value) for value in values]
