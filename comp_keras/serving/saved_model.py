"""Writing a SavedModel with its warm-up requests, and checking it against the Keras model."""

import contextlib
import errno
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from comp_keras.core.aliases import Tensor
from comp_keras.core.distribution import on_one_device
from comp_keras.models.image_runner import ImageRunner
from comp_keras.models.runtimes import SAVED_MODEL
from comp_keras.serving.checking import check_boxes, check_images, sample_boxes, sample_images
from comp_keras.serving.signatures import build_signatures
from comp_keras.serving.small_mixtures import small_mixtures

# TF Serving replays the requests in this file before it accepts any others.
_WARMUP_FILE = Path("assets.extra", "tf_serving_warmup_requests")
# These operations call back into Python, which a server does not have.
_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


class ServingWarning(UserWarning):
    """The export is correct, but TF Serving cannot run it with its default settings."""


def write_saved_model(runner: ImageRunner, folder: Path) -> None:
    """Write a SavedModel, and raise an error if it answers the sample images wrongly."""
    with small_mixtures(runner.model, SAVED_MODEL):
        signatures = build_signatures(runner)
        save_signatures(signatures, folder)
    images, boxes = sample_images(runner.image_size), sample_boxes(runner.image_size)
    files = tf.stack([tf.io.encode_png(image) for image in images])
    requests = {
        "serving_default": {"image_bytes": files},
        "serve_pixels": {"images": tf.constant(images, "float32")},
    }
    if "serve_boxes" in signatures:
        requests["serve_boxes"] = {"image_bytes": files[:1], "boxes": tf.constant(boxes[None])}
    with _as_os_errors():
        _write_warmup(folder, requests)
    # A SavedModel that is loaded in a strategy's scope cannot be called.
    on_one_device(lambda: _check_reloaded(folder, requests, runner))
    _warn_of_unservable_ops(signatures["serve_pixels"].graph.as_graph_def())


def save_signatures(signatures: dict[str, Any], folder: Path) -> tf.Module:
    """Save traced functions as a SavedModel, and return the module that holds their variables."""
    # The module holds only the variables that the signatures read. Keras's `ExportArchive` would
    # store every weight twice.
    module = tf.Module()
    module.weights = list({id(v): v for f in signatures.values() for v in f.variables}.values())
    with _as_os_errors():
        tf.saved_model.save(module, str(folder), signatures)
    return module


def _check_reloaded(folder: Path, requests: dict[str, Any], runner: ImageRunner) -> None:
    """Load the export again, and compare the answer to each request with the Keras model's."""
    reloaded, images = tf.saved_model.load(str(folder)), requests["serve_pixels"]["images"].numpy()
    for name, inputs in requests.items():
        served, where = reloaded.signatures[name](**inputs), f"the signature {name}"
        if "boxes" in inputs:
            served = {key: photos[0] for key, photos in served.items()}
            check_boxes(served, runner, images[0], inputs["boxes"][0].numpy(), where)
        else:
            check_images(served, runner, images, where)


def _warn_of_unservable_ops(graph: Any) -> None:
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


def _write_warmup(folder: Path, requests: dict[str, dict[str, Tensor]]) -> None:
    """Write the first row of each signature's request, as a `PredictionLog` protocol buffer.

    We encode its few fields ourselves, because the package that defines them,
    `tensorflow-serving-api`, would pin TensorFlow's version.
    """
    (folder / _WARMUP_FILE).parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(folder / _WARMUP_FILE)) as writer:
        for signature, inputs in requests.items():
            model_spec = _proto_field(3, signature.encode())  # ModelSpec.signature_name
            request = _proto_field(1, model_spec)  # PredictRequest.model_spec
            for name, tensor in inputs.items():
                proto = tf.make_tensor_proto(tensor[:1]).SerializeToString()
                map_entry = _proto_field(1, name.encode()) + _proto_field(2, proto)
                request += _proto_field(2, map_entry)  # PredictRequest.inputs
            predict_log = _proto_field(1, request)  # PredictLog.request
            writer.write(_proto_field(6, predict_log))  # PredictionLog.predict_log


def _proto_field(number: int, payload: bytes) -> bytes:
    """Encode one length-delimited field of a protocol buffer: its tag, its length, its payload."""
    header, length = [number << 3 | 2], len(payload)
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + payload


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Turn an error that TensorFlow raises while writing into the `OSError` that caused it."""
    try:
        yield
    except tf.errors.OpError as error:
        # TensorFlow keeps only the operating system's words, which it puts after the file's name.
        cause = error.message.strip().split("; ")[-1].split("\n")[0]
        number = next((n for n in errno.errorcode if cause.startswith(os.strerror(n))), errno.EIO)
        raise OSError(number, cause) from error
