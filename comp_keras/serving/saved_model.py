"""Writing a SavedModel, and checking it.

The requests that TF Serving replays before it takes traffic.
"""

import contextlib
import errno
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from comp_keras.core.aliases import Array, Tensor
from comp_keras.data.clutter import clutter_image
from comp_keras.models.image_runner import ImageRunner
from comp_keras.models.runtimes import SAVED_MODEL
from comp_keras.serving.signatures import build_signatures
from comp_keras.serving.small_mixtures import small_mixtures

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_TOLERANCE = 0.02  # On probabilities; leaves room for 16-bit arithmetic in fused kernels.


class ServingWarning(UserWarning):
    """The export is sound, but a default TF Serving cannot run it."""


def save_signatures(signatures: dict[str, Any], folder: Path) -> tf.Module:
    """Save traced functions, and return what holds their variables."""
    module = tf.Module()  # Holds only what the signatures read: no optimizer, no second copy.
    module.weights = list({id(v): v for f in signatures.values() for v in f.variables}.values())
    with _system_errors():
        tf.saved_model.save(module, str(folder), signatures)
    return module


def write_saved_model(classifier: ImageRunner, folder: Path) -> None:
    with small_mixtures(classifier.model, SAVED_MODEL):
        signatures = build_signatures(classifier)
        _stand_ins = save_signatures(signatures, folder)  # A function does not keep them alive.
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


WARMUP_FILE = Path("assets.extra", "tf_serving_warmup_requests")


def write_warmup(folder: Path, requests: dict[str, dict[str, Tensor]]) -> None:
    """Write one `PredictionLog` record per signature, from its named inputs.

    The few fields are encoded here, since `tensorflow-serving-api` would pin TensorFlow's version.
    """
    (folder / WARMUP_FILE).parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(folder / WARMUP_FILE)) as writer:
        for signature, inputs in requests.items():
            request = _field(1, _field(3, signature.encode()))  # model_spec.signature_name
            for name, tensor in inputs.items():
                proto = tf.make_tensor_proto(tensor).SerializeToString()
                request += _field(2, _field(1, name.encode()) + _field(2, proto))  # inputs[name]
            writer.write(_field(6, _field(1, request)))  # predict_log.request


def _field(number: int, payload: bytes) -> bytes:
    """Encode a length-delimited protocol buffer field."""
    header, length = [number << 3 | 2], len(payload)
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + payload
