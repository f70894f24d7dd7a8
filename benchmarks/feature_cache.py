"""A backbone that sees each picture once, whichever system or run asks for its features."""

import contextlib
import functools
import hashlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from comp_keras.compnet import model as compnet_model
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.core.aliases import Array, Shape
from comp_keras.core.tensors import unit_length


class FeatureCache:
    """Maps (B, H, W, 3) images to one float32 batch of maps per output of a model.

    With `bfloat16`, the model computes in that type, which some processors do several times as
    fast. The two types' features are kept in separate files.
    """

    def __init__(
        self, model: keras.Model, path: Path, xla: bool = False, bfloat16: bool = False
    ) -> None:
        self._model = model
        if bfloat16:
            model, path = _in_bfloat16(model), path.with_stem(f"{path.stem}-bfloat16")
        signature = [tf.TensorSpec(model.input_shape)]
        self._run = tf.function(model, input_signature=signature, jit_compile=xla)
        self._table = sqlite3.connect(
            path, timeout=600, isolation_level=None, check_same_thread=False
        )
        self._table.execute("PRAGMA synchronous = OFF")
        self._table.execute("CREATE TABLE IF NOT EXISTS maps (image BLOB PRIMARY KEY, data BLOB)")

    def __call__(self, images: Any) -> list[Array]:
        images = np.asarray(images, "float32")
        keys = [hashlib.sha1(image.tobytes()).digest() for image in images]
        shapes = self._shapes(images.shape[1:])
        ends = np.cumsum([np.prod(shape) for shape in shapes])
        # A row of another length is from a model with other outputs.
        if missing := [row for row, key in enumerate(keys) if len(self._read(key)) != ends[-1]]:
            outputs = keras.tree.flatten(self._run(images[missing]))
            flat = np.hstack([np.asarray(x, "float32").reshape(len(missing), -1) for x in outputs])
            entries = zip((keys[row] for row in missing), flat.astype("float16"), strict=True)
            self._table.executemany("INSERT OR REPLACE INTO maps VALUES (?, ?)", entries)
        rows = np.stack([self._read(key) for key in keys])
        columns = np.split(rows.astype("float32"), ends[:-1], axis=1)
        return [x.reshape(-1, *shape) for x, shape in zip(columns, shapes, strict=True)]

    @contextlib.contextmanager
    def serving_adapt(self) -> Iterator[None]:
        """Let `adapt` and `fit` take their features from here. The first outputs are theirs."""

        def make_store(_: Any, count: int, *__: Any) -> FeatureStore:
            return FeatureStore(lambda x: [unit_length(m).numpy() for m in self(x)[:count]], count)

        with mock.patch.object(compnet_model, "unit_feature_store", make_store):
            yield

    def serving(self, model: Any) -> Any:
        """Make a CompositionalNet on this backbone take its features from here, in graphs too."""

        def features(images: Any) -> list[Any]:
            shapes = self._shapes(self._model.input_shape[1:])
            maps = tf.numpy_function(self, [images], ["float32"] * len(shapes))
            return [tf.ensure_shape(x, (None, *s)) for x, s in zip(maps, shapes, strict=True)]

        model.backbone_features = features
        return model

    @functools.cache  # noqa: B019
    def _shapes(self, image_shape: Shape) -> list[Shape]:
        outputs = self._model(keras.Input(image_shape))
        return [output.shape[1:] for output in keras.tree.flatten(outputs)]

    def _read(self, key: bytes) -> Array:
        found = self._table.execute("SELECT data FROM maps WHERE image = ?", [key]).fetchone()
        return np.frombuffer(found[0] if found else b"", "float16")


def _in_bfloat16(model: keras.Model) -> keras.Model:
    """Copy a model. The scaling of its pixels stays in float32."""

    def convert(layer: keras.Layer) -> keras.Layer:
        dtype = "float32" if isinstance(layer, keras.layers.Rescaling) else "mixed_bfloat16"
        return type(layer).from_config({**layer.get_config(), "dtype": dtype})

    copy = keras.models.clone_model(model, clone_function=convert)
    copy.set_weights(model.get_weights())
    return copy
