"""The requests that TF Serving replays before it takes traffic."""

from pathlib import Path

import tensorflow as tf

from comp_keras.core.aliases import Tensor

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
