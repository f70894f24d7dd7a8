"""The base class of our two models, and the saved format that they share."""

import contextlib
import inspect
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras import migrations
from comp_keras.backbones.graph import PROBE_SIDE, image_shape
from comp_keras.backbones.preprocessing import network_size
from comp_keras.core import distribution
from comp_keras.core.aliases import Array, PathLike, Shape, Size, Tensor
from comp_keras.core.checks import check_choice, check_tensorflow
from comp_keras.core.class_names import are_numbers, checked_class_names, match_classes
from comp_keras.core.distribution import patched_strategy
from comp_keras.core.files import atomic_write
from comp_keras.core.pixels import RAW_PIXELS, PixelRange
from comp_keras.core.saved_files import FEEDING, FORMAT_VERSION, decoded, encoded, read_feeding
from comp_keras.core.tensors import BATCH_SIZE
from comp_keras.data.datasets import files_in, is_stream, resizing_of
from comp_keras.data.folders import LabelledImages
from comp_keras.data.photos import Photos
from comp_keras.data.resizing import ANTIALIASED, BILINEAR, RESIZINGS
from comp_keras.models import fingerprint, runtimes
from comp_keras.models.divergence import DivergenceGuard
from comp_keras.models.fit_data import (
    DEFAULT_SIZE,
    Files,
    FitCall,
    LabelledData,
    check_is_data,
    check_takes_files,
    class_names_for,
    read_labelled,
    stacked,
)
from comp_keras.models.gate import Gate
from comp_keras.models.onnx_translations import ONNX_OPSET, onnx_converter

_BATCH_THEM = (
    "Give a single image a batch axis with `image[None]`, and a dataset with `.batch(32)`."
)


class Wrapper(keras.Model):
    """The base of the models that `compositional_net` and `teach_compositionality` return.

    It checks and preprocesses images, remembers how it was fed, logs the terms of the loss, and
    makes training and saving work on several devices.
    """

    multi_label = False
    keep_aspect_ratio = False
    image_shape: Shape  # Height, width and channels; None marks a free side.
    image_size: Size | None = None  # What image files are resized to.
    seed: int | None

    def __init__(
        self,
        num_classes: int,
        *,
        preprocess: keras.Layer | None,
        class_names: Sequence[str] | None,
        loss_names: Iterable[str],
        training_files: str = "",
        numbers_are_names: bool | None = None,
        resizing: str | None = None,
        pixel_range: Sequence[float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_classes = num_classes
        self.preprocess = preprocess
        self.training_files = training_files  # See `fingerprint.py`.
        self.class_names = checked_class_names(class_names, num_classes)
        # See `names_to_use`. This becomes true once the model has been given names, or trained.
        self.numbers_are_names = (
            class_names is not None if numbers_are_names is None else numbers_are_names
        )
        self._resizing = resizing
        self._own_range = pixel_range and tuple(pixel_range)  # It counts without `preprocess`.
        self.loss_trackers = [keras.metrics.Mean(name=name) for name in loss_names]

    @property
    def resizing(self) -> str:
        """How files are resized for the model: as its training data was, or else as Keras does."""
        return self._resizing or BILINEAR

    @resizing.setter
    def resizing(self, value: str) -> None:
        self._resizing = check_choice("resizing", value, RESIZINGS)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "resizing":  # TensorFlow would skip the setter if the value is the default.
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def pixel_range(self) -> PixelRange | None:
        """The values that the model takes, if it has declared them or has been trained on some."""
        if self.preprocess is not None:
            return RAW_PIXELS
        return PixelRange(*self._own_range) if self._own_range else None

    @property
    def network(self) -> keras.Model:
        """The plain model that takes the preprocessed images."""
        raise NotImplementedError

    @property
    def file_size(self) -> Size:
        """The size at which files are read: the model's, its network's, or a usual one."""
        return self.image_size or network_size(self.network, self.preprocess) or DEFAULT_SIZE

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return distribution.call_on_some_rows(lambda rows: self.forward(rows, training), inputs)

    def forward(self, inputs: Any, training: bool | None) -> Any:
        """Map images to predictions. The train and test steps pass a dict, and get more back."""
        raise NotImplementedError

    def serve(self, images: Tensor) -> dict[str, Tensor]:
        """Return float32 `probabilities` for one batch, and whatever else an export offers."""
        raise NotImplementedError

    def check_ready(self) -> None:
        """Raise an error if the model cannot predict yet."""

    def prepare(self, images: Tensor, training: bool | None = False) -> Tensor:
        """Check a batch of images, and turn it into what the backbone takes."""
        images = self.checked(images)
        return (
            images if self.preprocess is None else self.preprocess(images, training=bool(training))
        )

    def checked(self, images: Tensor) -> Tensor:
        """Return a batch of images as float32, after checking its shape."""
        self.check_image_shape(images.shape)
        # If Keras has traced for several shapes, the shape can only be checked as the graph runs.
        return tf.ensure_shape(ops.cast(images, "float32"), (None, *self.image_shape))

    def check_image_shape(self, shape: Shape) -> None:
        expected = self.image_shape
        if len(shape) != 4 or any(
            None not in (got, wanted) and got != wanted
            for got, wanted in zip(shape[1:], expected, strict=True)
        ):
            sides = ", ".join(str(side or "any") for side in expected)
            raise ValueError(
                f"Expected images of shape (batch, {sides}), but got {tuple(shape)}. "
                + ("Resize them, with the channels last." if len(shape) == 4 else _BATCH_THEM)
            )

    def check_masks(self, x: dict[str, Array]) -> bool:
        """Check a batch that is a dict. Return whether its masks tell some object from the rest."""
        raise ValueError("`x` must be images. Masks are for `teach_compositionality`.")

    def predict(self, x: Any, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        """As in Keras. `x` may also be an `ImageFolder`, or photos from `read_boxes`.

        For photos, a CompositionalNet gives one row per box, in the photos' order. A taught model,
        which classifies whole photos, gives one row per photo.
        """
        with self.checked_images(x, batch_size) as images:
            return super().predict(images, batch_size, *args, **kwargs)

    def evaluate(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """As in Keras. `x` may also be an `ImageFolder` or photos, as for `fit`."""
        if kwargs.get("_use_cached_eval_dataset"):  # `fit` validates on data that it has checked.
            return super().evaluate(x, y, batch_size, *args, **kwargs)
        names = self.class_names if isinstance(x, Photos) else class_names_for(self, x)
        data = read_labelled(self, names, x, y, kwargs.get("sample_weight"))
        if isinstance(x, Files):
            data.batch_size, data.shuffle = batch_size or BATCH_SIZE, False
            data = self.photo_data(data) if isinstance(x, Photos) else self.folder_data(data)
        gate = Gate(self, labelled=True)
        x = gate.admit(data.x, data.y, look_ahead=False)
        with gate.reporting():
            return super().evaluate(x, data.y, batch_size, *args, **kwargs)

    def train_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """As in Keras, after checking the images."""
        Gate(self, labelled=False).admit(stacked(x), look_ahead=True)
        return super().train_on_batch(x, *args, **kwargs)

    @contextlib.contextmanager
    def checked_images(self, x: Any, batch_size: int | None) -> Iterator[Any]:
        """Yield the images of any data as arrays or a stream, for a block that reads them."""
        if isinstance(x, Files):
            check_takes_files(self)
        if isinstance(x, Photos):
            x = self.photo_images(x, batch_size or BATCH_SIZE)
        elif isinstance(x, LabelledImages):
            x = self.folder_batches(LabelledData(x, batch_size=batch_size, shuffle=False))
        check_is_data(x)
        gate = Gate(self, labelled=False)
        images = gate.admit(stacked(x), look_ahead=False)
        with gate.reporting():
            yield images

    def folder_batches(self, data: LabelledData, masks: bool = False) -> tf.data.Dataset:
        """Read `LabelledImages` at the model's size and with its channels."""
        batches = data.x.dataset(
            self.file_size,
            data.batch_size or BATCH_SIZE,
            shuffle=data.shuffles,
            keep_aspect_ratio=self.keep_aspect_ratio,
            seed=self.seed,
            resizing=self.resizing,
            masks=masks,
        )
        return self.with_own_channels(batches)

    def with_own_channels(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        """Turn the RGB images of labelled batches grey, if the model takes one channel."""

        def grey(x: Any) -> Any:
            if isinstance(x, dict):
                return {**x, "images": grey(x["images"])}
            return tf.image.rgb_to_grayscale(x)

        return batches.map(lambda x, y: (grey(x), y)) if self.image_shape[2] == 1 else batches

    def folder_data(self, data: LabelledData) -> LabelledData:
        """Serve `LabelledImages` as the batches that the model is trained and evaluated on."""
        return data.served_as(self.folder_batches(data))

    def photo_data(self, data: LabelledData) -> LabelledData:
        """Serve labelled photos as the batches that the model is trained and evaluated on."""
        raise NotImplementedError

    def photo_images(self, photos: Photos, batch_size: int) -> tf.data.Dataset:
        """Serve the images of those batches alone, in order, whatever the photos' classes are."""
        raise NotImplementedError

    def record_training_files(self, paths: Iterable[PathLike]) -> None:
        """Remember that the model was trained on these files. Their pixels are saved as hashes."""
        self.training_files = fingerprint.with_files(self.training_files, paths)

    @contextlib.contextmanager
    def learning_from(self, x: Any, class_names: Sequence[str]) -> Iterator[None]:
        """Remember how the model is fed by the data `x`, unless the block that checks it fails."""
        before = self.class_names, self._resizing, self._own_range
        is_foreign = is_stream(x)
        stated = resizing_of(x) if is_foreign else None
        self._resizing = stated or self._resizing or (BILINEAR if is_foreign else ANTIALIASED)
        self.class_names = list(class_names)
        try:
            yield
        except BaseException:
            self.class_names, self._resizing, self._own_range = before
            raise
        self.numbers_are_names = True
        if isinstance(x, Files):
            self.record_training_files([p.path for p in x] if isinstance(x, Photos) else x.files())
        elif is_foreign:
            self.record_training_files(files_in(x))

    def record_range(self, pixels: PixelRange) -> None:
        """Remember the range of the model's images, unless it has one or they are all black."""
        if self.pixel_range is None and pixels.magnitude > 0:
            self._own_range = tuple(pixels)

    def count_training_files(self, paths: Iterable[PathLike]) -> int:
        """Count the files that the model is known to have been trained on."""
        return sum(map(fingerprint.TrainingImages(self.training_files).knows, paths))

    @property
    def label_columns(self) -> int:
        """The width of one-hot labels."""
        return self.num_classes

    @property
    def distribute_strategy(self) -> Any:
        return patched_strategy(super().distribute_strategy)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        with self.distribute_strategy.scope():
            super().compile(*args, **kwargs)

    def run_fit(self, call: FitCall) -> keras.callbacks.History:
        """Run Keras's `fit` on arguments that a subclass has read and prepared."""
        arguments, strategy = call.keras_arguments(), self.distribute_strategy
        guard, callbacks = DivergenceGuard(self.running_statistics), call.callbacks
        with contextlib.ExitStack() as stack:
            if distribution.has_workers(strategy):
                variables = [*self.trainable_variables, *self.non_trainable_variables]
                distribution.copy_from_chief(strategy, variables)
                callbacks = stack.enter_context(
                    distribution.callbacks_for_worker(strategy, callbacks)
                )
            stack.enter_context(call.reporting())
            return super().fit(**{**arguments, "callbacks": [guard, *callbacks]})

    @property
    def running_statistics(self) -> list[keras.Variable]:
        """The weights that `fit` may change without gradients."""
        return []

    def train_step(self, data: Any) -> dict[str, Tensor]:
        if isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
            # This optimizer works only in a replica's context, which the shortcut below leaves.
            return super().train_step(data)
        return distribution.without_all_reduce(super().train_step, data)

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """As in Keras. If saving fails, an earlier file stays whole.

        With several workers, all of them must call it, and only the chief writes the file.
        """
        if str(filepath).endswith((".h5", ".hdf5")):
            raise ValueError(f"Keras could not load {filepath} again. End the name in .keras.")
        self._write(super().save, filepath, args, kwargs)

    def save_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """As `save`, for the weights."""
        self._write(super().save_weights, filepath, args, kwargs)

    def export(
        self,
        filepath: Any,
        format: str | None = None,
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """As in Keras, for the probabilities alone. `comp_keras.export` gives all outputs."""
        self.check_ready()
        format = runtimes.format_for(filepath, format)
        sides = self.image_size or self.image_shape[:2]
        self(ops.zeros((1, *(side or PROBE_SIDE for side in sides), self.image_shape[2])))
        is_file = format in runtimes.SUFFIXES
        if input_signature is None:  # The converters need the size, if the model has a usual one.
            shape = (*sides, self.image_shape[2]) if is_file else self.image_shape
            input_signature = [keras.InputSpec("float32", (None, *shape))]
        if format == runtimes.LITERT:
            if not str(filepath).endswith(".tflite"):
                raise ValueError(f"A LiteRT file's name must end in .tflite, but got {filepath}.")
        elif format == runtimes.ONNX:
            onnx_converter()
            kwargs.setdefault("opset_version", ONNX_OPSET)
        if not is_file:
            super().export(filepath, format, verbose, input_signature, **kwargs)
            return
        with (
            atomic_write(filepath) as draft,
            runtimes.converting(format),
            runtimes.in_float32(self),
        ):
            super().export(str(draft), format, False, input_signature, **kwargs)
        if verbose is not False:
            print(f"Saved {filepath}.")

    def _write(self, save: Any, filepath: Any, args: Any, kwargs: Any) -> None:
        """Write a local file atomically. Folders, shards and remote paths are left to Keras."""
        options = inspect.signature(save).bind(filepath, *args, **kwargs).arguments
        is_local = isinstance(filepath, str | os.PathLike) and "://" not in str(filepath)
        is_one_file = options.get("zipped") is not False and not options.get("max_shard_size")
        may_replace = is_local and (options.get("overwrite", True) or not Path(filepath).exists())
        with distribution.path_for_worker(self.distribute_strategy, filepath) as path:
            writing = atomic_write if may_replace and is_one_file else contextlib.nullcontext
            with writing(path) as draft:
                save(draft, *args, **kwargs)

    def compiled_loss_mean(self, y: Any, y_pred: Tensor, sample_weight: Any) -> Tensor:
        """Return the compiled loss over this replica's rows, with the layers' own penalties."""
        loss = super().compute_loss(None, y, y_pred, sample_weight)
        return distribution.replica_count() * ops.sum(loss)  # An empty batch gives no scalar.

    def track_losses(self, terms: dict[str, Tensor], batch_size: Tensor) -> None:
        for tracker in self.loss_trackers:
            if tracker.name in terms:
                tracker.update_state(terms[tracker.name], sample_weight=batch_size)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "preprocess": keras.saving.serialize_keras_object(self.preprocess),
            **self.feeding,
        }

    @property
    def feeding(self) -> dict[str, Any]:
        """What the model has learned about its data besides its weights. Both files hold it."""
        return {
            "format_version": FORMAT_VERSION,
            "training_files": self.training_files,
            "class_names": list(self.class_names),
            "numbers_are_names": self.numbers_are_names,
            "resizing": self._resizing,
            "pixel_range": self._own_range and list(self._own_range),
            "image_size": self.image_size and list(self.image_size),
        }

    def take_feeding(self, feeding: dict[str, Any]) -> None:
        """Take over the `feeding` of a file. A model that has class names keeps its own."""
        self._resizing, self._own_range = feeding["resizing"], feeding["pixel_range"]
        self.training_files = feeding["training_files"]
        if are_numbers(self.class_names) and len(feeding["class_names"]) == self.num_classes:
            self.class_names = feeding["class_names"]
        self.numbers_are_names |= feeding["numbers_are_names"]

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        """As in Keras. A file with other class names is refused, unless you `skip_mismatch`."""
        feeding = read_feeding(filepath)
        _check_version(feeding.get("format_version", 0))
        theirs, own = feeding.get("class_names") or [], self.class_names
        both_have_names = not (are_numbers(own) or are_numbers(theirs))
        is_same = np.array_equal(match_classes(theirs, own), range(len(own)))
        if both_have_names and not (is_same or skip_mismatch):
            raise ValueError(
                f"{filepath} has the classes {theirs}, but this model has {own}. Make it with the "
                "file's `class_names`, or without any."
            )
        before, self.training_files = self.training_files, ""  # Earlier files bring no record.
        try:
            super().load_weights(filepath, skip_mismatch, **kwargs)
        except BaseException:
            self.training_files = before
            raise

    def save_own_variables(self, store: Any) -> None:
        store[FEEDING] = encoded(self.feeding)
        super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        entries = {key: store[key] for key in list(store.keys())}
        entries = migrations.upgraded_entries(entries, self.feeding)
        self.take_feeding(decoded(entries.pop(FEEDING)))
        super().load_own_variables(entries)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Wrapper":
        check_tensorflow(f"A {cls.__name__}")
        config = migrations.upgraded_config(config)
        _check_version(config.pop("format_version"))
        return cls(**keras.saving.deserialize_keras_object(config, custom_objects))

    def get_compile_config(self) -> dict[str, Any] | None:
        config = super().get_compile_config()
        return {**config, "optimizer_built": self.optimizer.built} if config else config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        arguments = keras.saving.deserialize_keras_object(config)
        has_state = arguments.pop("optimizer_built")
        self.compile(**arguments)
        if has_state:
            self.optimizer.build(self.trainable_variables)


def _check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The model has format version {version}, but this comp_keras reads up to version "
            f"{FORMAT_VERSION}. Upgrade comp_keras."
        )


def check_base(base: Any) -> None:
    """Refuse to wrap anything but a plain model that takes images."""
    check_tensorflow("Wrapping a model")
    if isinstance(base, Wrapper):
        raise ValueError(
            f"`base` is a {type(base).__name__} already. Pass a plain network, such as a taught "
            "model's `base_model`."
        )
    image_shape(base)


def policy_of(layers: Iterable[Any]) -> str:
    """Return the dtype policy for a model of these layers. It decides on loss scaling."""
    half = any(getattr(layer, "compute_dtype", None) == "float16" for layer in layers)
    return "mixed_float16" if half else "float32"


def load_model(path: Path, compile: bool = False) -> keras.Model:
    """Open a `.keras` file in safe mode."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file. Give the path of a .keras model.")
    with path.open("rb") as file:  # Given a path, `is_zipfile` would hide a refused permission.
        is_archive = zipfile.is_zipfile(file)
    if path.suffix != ".keras" or not is_archive:
        raise ValueError(
            f"{path} is not a whole .keras file. Save it with `model.save('name.keras')`."
        )
    try:
        return keras.saving.load_model(path, compile=compile)
    except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
        # Keras's message holds the model's whole configuration; its last line names the cause.
        cause = re.sub(r"(?s)Full object config.*", "", str(error)).strip().splitlines()[-1][:300]
        raise ValueError(
            f"Cannot open {path}: {cause} (It must be a Keras 3 model without Lambda or custom "
            f"layers, or a comp_keras model up to format version {FORMAT_VERSION}.)"
        ) from error
