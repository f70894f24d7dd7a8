"""Writing a model as the next version of a SavedModel."""

import contextlib
import errno
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from comp_keras.core.aliases import Array, PathLike, Size
from comp_keras.core.atomic import named_write_errors
from comp_keras.core.classifier import PixelClassifier
from comp_keras.layers.base import check_count
from comp_keras.pixels.clutter import clutter_image
from comp_keras.serving.signatures import build_signatures
from comp_keras.serving.warmup import write_warmup

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_TOLERANCE = 0.02  # On probabilities; leaves room for 16-bit arithmetic in fused kernels.


class ServingWarning(UserWarning):
    """The export is sound, but a default TF Serving cannot run it."""


def export(
    model: keras.Model,
    path: PathLike,
    *,
    version: int | None = None,
    preprocess: str | keras.Layer | None = None,
    class_names: Sequence[str] | None = None,
    image_size: int | Size | None = None,
) -> Path:
    """Write a SavedModel for TF Serving to `path/<version>`, and return that folder.

    The folder appears whole, and only after it was reloaded and compared with the Keras model.
    Signature `serving_default` takes `image_bytes`, and `serve_pixels` takes `images`. Both return
    `probabilities`, `class_id` and `class_name`, and for a CompositionalNet `occlusion`. One that
    is calibrated adds `hidden_share` and `familiarity`. For a CompositionalNet, `serve_boxes` takes
    `image_bytes` and `boxes`, and returns what `explain_photo` does.

    Args:
        model: Either wrapper, or a plain Keras classifier.
        path: The model's base folder.
        version: Defaults to one more than the highest there. An existing one is never replaced.
        preprocess: A `keras.applications` family, a layer or `"raw"`. Needed unless the model was
            wrapped with it.
        class_names: Replace those of the model.
        image_size: What images are resized to, where the model has no fixed size.
    """
    classifier = PixelClassifier(
        model, preprocess=preprocess, class_names=class_names, image_size=image_size
    )
    base = Path(path)
    if version is not None:
        _refuse_existing(base, check_count("version", version, least=0))
    try:
        base.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(prefix=".exporting-", dir=base)
    except OSError as error:
        raise OSError(
            f"Cannot write to {base} ({error.strerror}). Choose another folder."
        ) from error
    with staging:
        draft = Path(staging.name, "draft")
        with named_write_errors(base):
            _write(classifier, draft)
        number = max(_versions(base), default=0) + 1 if version is None else version
        _refuse_existing(base, number)
        return draft.rename(base / str(number))  # Fails, rather than replaces, in a race.


def _versions(base: Path) -> list[int]:
    return [int(path.name) for path in base.glob("*") if path.name.isdecimal()]


def _refuse_existing(base: Path, version: int) -> None:
    if version in _versions(base):
        raise FileExistsError(
            f"Version {version} exists in {base}. Leave `version` out to write the next one."
        )


def _write(classifier: PixelClassifier, folder: Path) -> None:
    signatures = build_signatures(classifier)
    module = tf.Module()  # Holds only what the signatures read: no optimizer, no second copy.
    module.weights = list({id(v): v for f in signatures.values() for v in f.variables}.values())
    with _system_errors():
        tf.saved_model.save(module, str(folder), signatures)

    sample = clutter_image(np.random.default_rng(0))
    requests = {
        "serving_default": {"image_bytes": tf.io.encode_png(sample)[None]},
        "serve_pixels": {"images": tf.constant(sample[None], "float32")},
    }
    expected = dict.fromkeys(requests, classifier.classify([sample])["probabilities"])
    if "serve_boxes" in signatures:
        boxes = tf.constant([[[0, 0, 0.7, 0.8], [0.4, 0.3, 1, 1]]]) * min(sample.shape[:2])
        request = requests["serve_boxes"] = {**requests["serving_default"], "boxes": boxes}
        expected["serve_boxes"] = signatures["serve_boxes"](**request)["probabilities"]
    with _system_errors():
        write_warmup(folder, requests)
    _compare(folder, requests, expected)
    _report_unservable_ops(signatures["serve_pixels"].graph.as_graph_def())


@contextlib.contextmanager
def _system_errors() -> Iterator[None]:
    """Turn TensorFlow's errors of writing into Python's."""
    try:
        yield
    except tf.errors.OpError as error:
        raise OSError(errno.EIO, error.message.strip().split("; ")[-1].split("\n")[0]) from error


def _compare(folder: Path, requests: dict[str, Any], expected: dict[str, Array]) -> None:
    reloaded = tf.saved_model.load(str(folder))
    for name, inputs in requests.items():
        served = reloaded.signatures[name](**inputs)["probabilities"].numpy()
        if not np.allclose(served, expected[name], rtol=0, atol=_TOLERANCE):
            raise ValueError(
                f"Nothing was exported: signature {name} gives {served[0]}, but the Keras model "
                f"gives {expected[name][0]}. Look for NaN weights, or a layer that is always "
                "random."
            )


def _report_unservable_ops(graph: Any) -> None:
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    if any("_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b for node in nodes):
        warnings.warn(
            "The model has operations that need XLA, such as grouped convolutions. Start "
            "TF Serving with --xla_cpu_compilation_enabled=true.",
            ServingWarning,
            stacklevel=4,
        )
    if python_ops := sorted({node.op for node in nodes} & _PYTHON_OPS):
        warnings.warn(
            f"The model calls Python ({', '.join(python_ops)}), which TF Serving cannot run with "
            "any flag. Write those layers with `keras.ops`.",
            ServingWarning,
            stacklevel=4,
        )
