"""The base class of our two models, and the saved format that they share."""

import contextlib
import inspect
import os
import re
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from comp_keras.backbones.graph import PROBE_SIDE, image_shape
from comp_keras.backbones.hub import scales_its_input
from comp_keras.backbones.preprocessing import RAW
from comp_keras.core import distribution
from comp_keras.core.aliases import PathLike, Shape, Size, Tensor
from comp_keras.core.class_names import checked_class_names
from comp_keras.core.distribution import patched_strategy
from comp_keras.core.files import atomic_write
from comp_keras.core.tensors import BATCH_SIZE
from comp_keras.data.photos import Photos
from comp_keras.models import fingerprint, runtimes
from comp_keras.models.fit_data import (
    FitCall,
    LabelledData,
    check_takes_photos,
    read_labelled,
    stacked,
)

FORMAT_VERSION = 5  # `docs/architecture.md` says what each version has added.
_BATCH_THEM = (
    "Give a single image a batch axis with `image[None]`, and a dataset with `.batch(32)`."
)


class Wrapper(keras.Model):
    """The base of the models that `compositional_net` and `teach_compositionality` return.

    It checks and preprocesses images, holds the class names, logs the terms of the loss, and makes
    training and saving work on several devices.
    """

    multi_label = False
    keep_aspect_ratio = False
    image_shape: Shape  # Height, width and channels; None marks a free side.
    image_size: Size | None = None  # What image files are resized to.

    def __init__(
        self,
        num_classes: int,
        *,
        preprocess: keras.Layer | None,
        class_names: Sequence[str] | None,
        loss_names: Iterable[str],
        format_version: int = FORMAT_VERSION,
        training_files: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_classes = num_classes
        self.preprocess = preprocess
        self.training_files = training_files  # See `fingerprint.py`.
        self.class_names = checked_class_names(class_names, num_classes)
        self.loss_trackers = [keras.metrics.Mean(name=name) for name in loss_names]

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
        return images if self.preprocess is None else self.preprocess(images, training=training)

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

    def check_scale(self, images: Any) -> None:
        """Warn of an array of pixels from 0 to 1, if the model takes them from 0 to 255."""
        if (
            self.preprocess is not None
            and isinstance(images, np.ndarray)
            and images.size
            and 0 < images.max() <= 1
        ):
            warnings.warn(
                "No pixel is above 1, but a model with `preprocess` takes RGB from 0 to 255. "
                "Multiply the images by 255.",
                stacklevel=4,
            )

    def check_images(self, images: Any) -> None:
        """Check the shape and scale of an array of images. Streams are checked as they run."""
        if isinstance(images, np.ndarray):
            self.check_image_shape(images.shape)
            self.check_scale(images)

    def predict(self, x: Any, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        """As in Keras. `x` may also be photos from `read_boxes`, whose labels are not used.

        A CompositionalNet then gives one row per box, in the photos' order. A taught model, which
        classifies whole photos, gives one row per photo.
        """
        if isinstance(x, Photos):
            check_takes_photos(self)
            x = self.photo_images(x, batch_size or BATCH_SIZE)
        x = stacked(x)
        self.check_images(x)
        return super().predict(x, batch_size, *args, **kwargs)

    def evaluate(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """As in Keras. `x` may also be photos from `read_boxes`, as for `fit`."""
        data = read_labelled(self, self.class_names, x, y, kwargs.get("sample_weight"))
        if isinstance(x, Photos):
            data.batch_size, data.shuffle = batch_size or BATCH_SIZE, False
            data = self.photo_data(data)
        return super().evaluate(data.x, data.y, batch_size, *args, **kwargs)

    def photo_data(self, data: LabelledData) -> LabelledData:
        """Serve labelled photos as the batches that the model is trained and evaluated on."""
        raise NotImplementedError

    def photo_images(self, photos: Photos, batch_size: int) -> tf.data.Dataset:
        """Serve the images of those batches alone, in order, whatever the photos' classes are."""
        raise NotImplementedError

    def record_training_files(self, paths: Iterable[PathLike]) -> None:
        """Remember that the model was trained on these files. They are saved as hashes."""
        self.training_files = fingerprint.with_files(self.training_files, paths)

    def record_training_photos(self, x: Any) -> None:
        """As `record_training_files`, if some training data is photos."""
        if isinstance(x, Photos):
            self.record_training_files(photo.path for photo in x)

    def count_training_files(self, paths: Iterable[PathLike]) -> int:
        """Count the files that the model is known to have been trained on."""
        return fingerprint.count_known(self.training_files, paths)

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
        if not distribution.has_workers(strategy):
            return super().fit(**arguments)
        distribution.copy_from_chief(
            strategy, [*self.trainable_variables, *self.non_trainable_variables]
        )
        with distribution.callbacks_for_worker(strategy, call.callbacks) as callbacks:
            return super().fit(**{**arguments, "callbacks": callbacks})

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
        format: str = runtimes.SAVED_MODEL,
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """As in Keras, for the probabilities alone. `comp_keras.export` gives all outputs."""
        self.check_ready()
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
            runtimes.onnx_converter()
            kwargs.setdefault("opset_version", runtimes.ONNX_OPSET)
        if not is_file:
            super().export(filepath, format, verbose, input_signature, **kwargs)
            return
        with atomic_write(filepath) as draft, runtimes.converting(format):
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
            tracker.update_state(terms[tracker.name], sample_weight=batch_size)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "format_version": FORMAT_VERSION,
            "preprocess": keras.saving.serialize_keras_object(self.preprocess),
            "class_names": list(self.class_names),
            "training_files": self.training_files,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Wrapper":
        if config["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"The model has format version {config['format_version']}, but this comp_keras "
                f"reads up to version {FORMAT_VERSION}. Upgrade comp_keras."
            )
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


def check_base(base: Any, preprocess: Any) -> None:
    """Refuse to wrap anything but a plain model that takes images. Warn of scaling them twice."""
    if isinstance(base, Wrapper):
        raise ValueError(
            f"`base` is a {type(base).__name__} already. Pass a plain network, such as a taught "
            "model's `base_model`."
        )
    image_shape(base)
    if isinstance(preprocess, str) and preprocess.lower() != RAW and scales_its_input(base):
        warnings.warn(
            f"`base` scales its pixels itself, as the networks of `pretrained` do, so "
            f'`preprocess="{preprocess}"` would spoil them. Pass `preprocess="raw"`.',
            stacklevel=3,
        )


def policy_of(layers: Iterable[Any]) -> str:
    """Return the dtype policy for a model of these layers. It decides on loss scaling."""
    half = any(getattr(layer, "compute_dtype", None) == "float16" for layer in layers)
    return "mixed_float16" if half else "float32"


def load_model(path: Path) -> keras.Model:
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
        return keras.saving.load_model(path, compile=False)
    except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
        # Keras's message holds the model's whole configuration; its last line names the cause.
        cause = re.sub(r"(?s)Full object config.*", "", str(error)).strip().splitlines()[-1][:300]
        raise ValueError(
            f"Cannot open {path}: {cause} (It must be a Keras 3 model without Lambda or custom "
            f"layers, or a comp_keras model up to format version {FORMAT_VERSION}.)"
        ) from error
