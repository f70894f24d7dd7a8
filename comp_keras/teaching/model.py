"""`teach_compositionality`, and the Keras model that it returns. `streams.py` has the equations."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.backbones.features import find_slots, layer_list, topmost_outputs
from comp_keras.backbones.graph import Graph
from comp_keras.backbones.outputs import output_activation, to_probabilities
from comp_keras.backbones.preprocessing import preprocessing_layer
from comp_keras.core import distribution
from comp_keras.core.aliases import Shape, Tensor
from comp_keras.core.checks import check_between, check_choice, checked_size
from comp_keras.core.labels import Crossentropy, has_class_columns
from comp_keras.data.photos import Photos, count_without_mask
from comp_keras.models.base import Wrapper, check_base, policy_of
from comp_keras.models.fit_data import FitCall, LabelledData
from comp_keras.teaching.classifier import with_head
from comp_keras.teaching.objects import Objects, check_arrays, choose_objects, fit_for_xla
from comp_keras.teaching.photos import (
    check_one_class_each,
    image_batches,
    labelled_batches,
    with_masks,
)
from comp_keras.teaching.streams import (
    AUTO,
    AUTO_WEIGHTS,
    SHRINKS,
    MaskReapply,
    capped,
    compositional_loss,
    counted_cells,
    refuse_geometric_layers,
    run_masked,
)
from comp_keras.teaching.swapping import swap_backgrounds

VARIANTS = ("full", "object_only", "no_mask")
LOSS_NAMES = ("discriminative_loss", "compositional_loss", "masked_loss", "unmasked_loss")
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
) -> "TaughtModel":
    """Wrap a CNN so that `fit` uses object masks. The wrapper trains the weights of `base`.

    Args:
        base: A classifier, or a backbone if `num_classes` is given.
        layers: The layers after which the mask is reapplied and the compositional loss Lc is taken.
            Defaults to the topmost two convolution, block or pooling outputs.
        variant: `"full"` also asks for no activations on the background. `"object_only"` compares
            only the object's own cells. `"no_mask"` does not reapply the mask.
        gamma: The weight of the masked stream in the classification loss Ld.
        compositional_weight: Lambda, the weight of a layer's term in Lc. It is one number, or one
            per layer as a list or by name. `"auto"` suits activations of any scale.
        objects: `"random"` draws one object per image and step, `"all"` averages over them.
        num_classes: Puts pooling and a dense layer on a base that has no head.
        multi_label: Whether classes are independent, with sigmoid cross-entropy.
        preprocess: The name of a `keras.applications` family, a layer or `"raw"`. If it is given,
            the model takes RGB pixels from 0 to 255. Otherwise it takes whatever `base` takes.
        class_names: Saved and exported with the model.
        seed: Seeds the drawing of objects, and a new head.
        mask_shrink: How a mask is shrunk to a map: `"any"` is 1 wherever a cell touches the
            object, and `"area"` averages.
        swap_share: The fraction of training images whose objects get the background of another
            image in their batch. 0 is the paper's method.

    >>> base = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(4, 3)])
    >>> taught = teach_compositionality(base, num_classes=2)
    >>> x = {"images": np.ones((2, 8, 8, 3)), "masks": np.ones((2, 8, 8), int)}
    >>> "compositional_loss" in taught.fit(x, np.array([0, 1]), verbose=0).history
    True
    """
    check_base(base, preprocess)
    distribution.check_same_strategy(base)
    model = TaughtModel(
        with_head(base, num_classes, multi_label, seed),
        layers=layers,
        variant=variant,
        gamma=gamma,
        compositional_weight=compositional_weight,
        objects=objects,
        multi_label=multi_label,
        preprocess=preprocessing_layer(preprocess),
        class_names=class_names,
        seed=seed,
        mask_shrink=mask_shrink,
        swap_share=swap_share,
    )
    model.build()
    model.compile()
    return model


@keras.saving.register_keras_serializable("comp_keras")
class TaughtModel(Wrapper):
    """What `teach_compositionality` returns. On plain images it equals `base_model`."""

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
        image_shape: Shape | None = None,
        layer_steps: Sequence[int] | None = None,
        mask_shrink: str = "area",  # These two defaults are for files from before format 3.
        swap_share: float = 0.0,
        **kwargs: Any,
    ) -> None:
        if variant not in VARIANTS:
            raise ValueError(f"`variant` must be one of {VARIANTS}, but got {variant!r}.")
        if objects not in ("random", "all"):
            raise ValueError(f'`objects` must be "random" or "all", but got {objects!r}.')
        if not 0 <= gamma <= 1:
            raise ValueError(f"`gamma` must be from 0 to 1, but got {gamma}.")
        if image_shape and not base_model.built:  # Loading would build it only after this call.
            base_model(keras.Input(tuple(image_shape)))
        graph = Graph(base_model)
        for layer in (kwargs["preprocess"], *(step.operation for step in graph.steps)):
            refuse_geometric_layers(layer)
        activation, num_outputs = output_activation(graph), graph.outputs[0].shape[-1]
        if multi_label and activation == "softmax":
            raise ValueError(
                "`multi_label=True` needs independent classes, but the model ends in a softmax. "
                "End it in a sigmoid or in logits."
            )
        num_classes = num_outputs if multi_label else max(num_outputs, 2)
        kwargs.setdefault("dtype", policy_of(step.operation for step in graph.steps))
        super().__init__(num_classes, loss_names=LOSS_NAMES, autocast=False, **kwargs)

        self.base_model = base_model
        self.graph = graph
        self.image_shape = graph.input_shape
        self.image_size = checked_size(None, self.image_shape)
        self.activation, self.num_outputs = activation, num_outputs
        self.multi_label = multi_label or (activation == "sigmoid" and num_outputs > 1)
        if layer_steps and not graph.stable_names:
            layers = [graph.steps[number].name for number in layer_steps]
        if layers is None:
            by_name = isinstance(compositional_weight, Mapping)
            layers = list(compositional_weight) if by_name else topmost_outputs(graph)  # type: ignore[arg-type]
        self.layer_names = layer_list(layers)
        find_slots(graph, self.layer_names)
        self.layer_weights = _weight_per_layer(compositional_weight, self.layer_names)
        self.variant, self.gamma, self.objects, self.seed = variant, gamma, objects, seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.swap_share = check_between("swap_share", swap_share, 0, 1, closed=True)
        self.mask_shrink = check_choice("mask_shrink", mask_shrink, SHRINKS)
        self.reapply = MaskReapply(mask_shrink, dtype="float32", name="mask_reapply")
        self.reapply.build(None)

    def build(self, input_shape: Shape | None = None) -> None:
        if self.preprocess is not None:
            self.preprocess(keras.Input(self.image_shape))

    def get_build_config(self) -> dict[str, Any]:
        return {"input_shape": None}

    def build_from_config(self, config: dict[str, Any]) -> None:
        self.build((None, *self.image_shape))  # Keras's exports trace the shape given here.

    def compile(self, optimizer: Any = "adam", loss: Any = None, **kwargs: Any) -> None:
        """As in Keras, with Adam and the cross-entropy that fits the head as defaults."""
        sigmoid = self.multi_label or self.num_outputs == 1
        loss = loss or Crossentropy(from_logits=self.activation is None, sigmoid=sigmoid)
        super().compile(optimizer, loss, **kwargs)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in Keras. `x` holds `images`, `masks` and, for several objects, `object_labels`.

        `x` may also be photos from `read_boxes`. A box without a mask then gets one from
        `add_masks`, which uses this model's own network.
        """
        call = FitCall(self, (x, y, *args), kwargs, batch_size=_BATCH_SIZE, takes_names=True)
        data = call.training
        if isinstance(x, Photos):
            check_one_class_each(self, data.x)
            if count_without_mask(data.x):
                masked = with_masks(self, x, call.options.get("verbose", 1))
                data.x = masked.with_classes(call.class_names)
        elif isinstance(x, dict):
            check_arrays(data.x, self.num_classes)
            self.check_scale(data.x.get("images"))
        call.split_off_validation()
        self.record_training_photos(call.training.x)
        call.replace_photos(self.photo_data)
        if self.jit_compile is True and isinstance(call.training.x, tf.data.Dataset):
            pads = self.objects != "all"
            call.training.x = fit_for_xla(call.training.x, self.num_outputs, pads)
        self.class_names = call.class_names
        return self.run_fit(call)

    def photo_data(self, data: LabelledData) -> LabelledData:
        check_one_class_each(self, data.x)
        return data.served_as(labelled_batches(self, data))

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
        if "objects" not in inputs:
            return self.forward(inputs["images"], training)
        return self._run_streams(inputs["images"], Objects(*inputs["objects"]), bool(training))

    def serve(self, images: Tensor) -> dict[str, Tensor]:
        outputs = self(images, training=False)
        return {"probabilities": to_probabilities(outputs, self.activation, self.multi_label)}

    def train_step(self, data: Any) -> dict[str, Tensor]:
        return super().train_step(self._with_objects(data, self.objects, self.swap_share))

    def test_step(self, data: Any) -> dict[str, Tensor]:
        x, _, _ = keras.utils.unpack_x_y_sample_weight(data)
        if isinstance(x, dict) and "masks" in x:
            # A fixed choice keeps validation losses comparable between epochs.
            how = "all" if self.objects == "all" else "largest"
            return super().test_step(self._with_objects(data, how))
        logs = super().test_step(data)
        return {name: value for name, value in logs.items() if name not in LOSS_NAMES}

    def get_metrics_result(self) -> dict[str, Any]:
        """Leave out the losses that plain images do not have, as `test_step` does.

        If the two methods returned different names, Keras would report an unweighted mean of the
        replicas' logs.
        """
        results = super().get_metrics_result()
        if tf.executing_eagerly() and not float(self.loss_trackers[0].count.numpy()):
            return {name: value for name, value in results.items() if name not in LOSS_NAMES}
        return results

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
        objects = Objects(*x["objects"])
        batch_size, per_image = ops.shape(objects.weights)
        weights = objects.weights * ops.cast(per_image, "float32")
        if sample_weight is not None:
            weights *= ops.reshape(ops.cast(sample_weight, "float32"), (-1, 1))
        weights = ops.reshape(weights, (-1,))
        targets = self._object_targets(ops.reshape(objects.labels, (-1,)), y)

        # Keras's loss includes the layers' regularisers, which must count only once.
        penalty = sum(ops.sum(ops.cast(loss, "float32")) for loss in self.losses)
        masked = self.compiled_loss_mean(targets, y_pred["masked"], weights) - penalty
        unmasked = self.compiled_loss_mean(y, y_pred["unmasked"], sample_weight) - penalty
        discriminative = self.gamma * masked + (1 - self.gamma) * unmasked
        per_object = weights * y_pred["compositional"]
        if self.mask_shrink == "any" and set(self.layer_weights) == {AUTO}:
            per_object = capped(per_object, discriminative)
        compositional = distribution.replica_mean(per_object)
        terms = (discriminative, compositional, masked, unmasked)
        self.track_losses(dict(zip(LOSS_NAMES, terms, strict=True)), batch_size)
        return distribution.replica_loss(discriminative + compositional + penalty, batch_size)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        y_pred = y_pred["unmasked"] if isinstance(y_pred, dict) else y_pred
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def get_config(self) -> dict[str, Any]:
        step_of = {step.outputs[0]: number for number, step in enumerate(self.graph.steps)}
        return {
            **super().get_config(),
            "base_model": keras.saving.serialize_keras_object(self.base_model),
            "layers": list(self.layer_names),
            "layer_steps": [step_of[slot] for slot in find_slots(self.graph, self.layer_names)],
            "variant": self.variant,
            "gamma": self.gamma,
            "compositional_weight": list(self.layer_weights),
            "objects": self.objects,
            "multi_label": self.multi_label,
            "seed": self.seed,
            "mask_shrink": self.mask_shrink,
            "swap_share": self.swap_share,
            "image_shape": list(self.image_shape),
        }

    def _with_objects(self, data: Any, how: str, swap_share: float = 0) -> Any:
        """Choose a batch's objects, and swap some of its backgrounds."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if y is None:
            raise ValueError("Teaching needs image labels: pass `y`, or yield `(x, y)` batches.")
        objects = choose_objects(x, y, self.num_classes, how, self.seed_generator)
        images = x["images"]
        if swap_share:
            images = swap_backgrounds(x, y, self.num_outputs, swap_share, self.seed_generator)
        return {"images": images, "objects": list(objects)}, y, sample_weight

    def _run_streams(self, images: Tensor, objects: Objects, training: bool) -> dict[str, Tensor]:
        """Return the outputs of both streams, and Lc for each object."""
        taps, output = find_slots(self.graph, self.layer_names), self.graph.outputs[0]
        images = ops.cast(images, "float32")
        scenes = self.graph.run(self.prepare(images, training), [output, *taps])

        def per_object(per_image: Tensor) -> Tensor:
            count = ops.shape(objects.weights)[1]
            return per_image if objects.weights.shape[1] == 1 else ops.repeat(per_image, count, 0)

        masks, others = (
            ops.reshape(planes, (-1, *ops.shape(planes)[2:]))
            for planes in (objects.masks, objects.others)
        )
        on_black = per_object(images) * masks[..., None]
        reapply = None if self.variant == "no_mask" else self.reapply
        alone = run_masked(
            self.graph, taps, self.prepare(on_black, training), masks, scenes, reapply, training
        )
        # Keras averages sigmoid cross-entropy over the classes, which shrinks Ld by their number.
        auto_weight = AUTO_WEIGHTS[self.mask_shrink] / (self.num_outputs if self.multi_label else 1)
        compositional = 0.0
        for tap, weight in zip(taps, self.layer_weights, strict=True):
            keep = counted_cells(masks, others, alone[tap], self.variant, self.mask_shrink)
            scene = per_object(scenes[tap])
            compositional += compositional_loss(alone[tap], scene, keep, weight, auto_weight)
        return {"unmasked": scenes[output], "masked": alone[output], "compositional": compositional}

    def _object_targets(self, labels: Tensor, y: Tensor) -> Tensor:
        """Write object labels the way that `y` is written, which is what the loss expects."""
        binary = self.num_outputs == 1 and not self.multi_label
        if not binary and (self.num_outputs == 1 or has_class_columns(y, self.num_outputs)):
            labels = ops.one_hot(labels, self.num_outputs)
        return ops.cast(ops.reshape(labels, (-1, *y.shape[1:])), y.dtype)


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
