"""Writing a model as one file for LiteRT or ONNX Runtime, and checking it in that runtime.

Storing a LiteRT model's weights in 8 bits.

The converter's own option also rounds the likelihoods, which span 13 orders of magnitude.
"""

import json
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.tensors import argmax, traced
from comp_keras.data.clutter import clutter_image
from comp_keras.models import runtimes
from comp_keras.models.image_runner import ImageRunner
from comp_keras.models.runtimes import LITERT, import_extra
from comp_keras.serving.saved_model import save_signatures
from comp_keras.serving.small_mixtures import pack_initializers, small_mixtures

CLASS_NAMES = "class_names.json"
_TOLERANCE, _ROUGH_TOLERANCE = 0.02, 0.5  # On any output from 0 to 1; the second is for 8 bits.

Runner = Callable[[Array], dict[str, Array]]  # From (N, H, W, 3) pixels to the named outputs.


def write_file(classifier: ImageRunner, path: Path, format: str, quantize: bool) -> None:
    """Convert a function from `images` of the model's size to its outputs and `class_id`."""
    spec = tf.TensorSpec((None, *classifier.image_size, 3), name="images")

    @traced(input_signature=[spec])
    def serve(images: Tensor) -> dict[str, Tensor]:
        outputs = classifier(images)
        return {**outputs, "class_id": argmax(outputs["probabilities"])}

    names, images = json.dumps(classifier.class_names), _samples(classifier)
    expected = classifier(images)
    with small_mixtures(classifier.model, format), runtimes.converting(format):
        content = _to_litert(serve) if format == runtimes.LITERT else _to_onnx(serve, names)
        served = open_content(content, format)(images)
    for key in sorted(served.keys() - {"class_id", "occlusion"}):
        if not (gap := np.abs(served[key] - expected[key]).max()) <= _TOLERANCE:
            raise ValueError(
                f"Nothing was exported: in {format}, `{key}` is off by {gap:.2g}. Look for NaN "
                "weights, or a layer that is always random."
            )
    if quantize:
        content = with_eight_bits(content)
        rounded = open_content(content, format)(images)["probabilities"]
        if not np.abs(rounded - served["probabilities"]).max() <= _ROUGH_TOLERANCE:
            raise ValueError(
                "Nothing was exported: 8 bits change the answers. Leave `quantize` out."
            )
    path.write_bytes(content)
    if format == runtimes.LITERT:
        with zipfile.ZipFile(path, "a") as archive:  # LiteRT's own way to attach files.
            archive.writestr(zipfile.ZipInfo(CLASS_NAMES), names)


def open_content(content: bytes, format: str, threads: int = 1) -> Runner:
    """Load an export in its own runtime."""
    runtime = runtimes.import_extra(runtimes.RUNTIMES[format], format)
    if format == runtimes.LITERT:
        interpreter = runtime.Interpreter(model_content=content, num_threads=threads)
        run = interpreter.get_signature_runner()
        return lambda images: run(images=images)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
    keys = [output.name for output in session.get_outputs()]
    return lambda images: dict(zip(keys, session.run(None, {"images": images}), strict=True))


def _samples(classifier: ImageRunner) -> Array:
    """Return a picture, and the same behind slats, which sets the thin filter to work."""
    picture = tf.image.resize(clutter_image(np.random.default_rng(0)), classifier.image_size)
    slats = np.indices(classifier.image_size).sum(axis=0) % 16 < 5
    return np.stack([picture, np.where(slats[..., None], np.float32(240), picture)])


def _to_litert(serve: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        save_signatures({"serving_default": serve.get_concrete_function()}, Path(folder))
        return tf.lite.TFLiteConverter.from_saved_model(folder).convert()


def _to_onnx(serve: Any, names: str) -> bytes:
    convert = runtimes.onnx_converter().convert.from_function
    model, _ = convert(serve, serve.input_signature, opset=runtimes.ONNX_OPSET)
    pack_initializers(model.graph)
    model.metadata_props.add(key="class_names", value=names)
    return model.SerializeToString()


_FEWEST_BYTES = 250_000  # Small layers save little, and suffer most.


def with_eight_bits(content: bytes) -> bytes:
    """Round each channel of the large convolutions and dense layers."""
    schema = import_extra("ai_edge_litert.schema_py_generated", LITERT)
    model = schema.ModelT.InitFromPackedBuf(content)
    for number in _large_kernels(model, schema):
        tensor = model.subgraphs[0].tensors[number]
        buffer = model.buffers[tensor.buffer]
        channels = buffer.data.view("float32").reshape(tensor.shape[0], -1)
        scales = np.maximum(np.abs(channels).max(axis=1), 1e-12) / 127
        buffer.data = np.rint(channels / scales[:, None]).astype("int8").ravel().view("uint8")
        tensor.type, tensor.quantization = schema.TensorType.INT8, schema.QuantizationParametersT()
        tensor.quantization.scale = scales
        tensor.quantization.zeroPoint = np.zeros(len(scales), "int64")
    builder = import_extra("flatbuffers", LITERT).Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _large_kernels(model: Any, schema: Any) -> list[int]:
    """Number the main graph's constant kernels that share their data with no other tensor."""
    graph, kinds, numbers = model.subgraphs[0], schema.BuiltinOperator, set()
    uses = Counter(tensor.buffer for part in model.subgraphs for tensor in part.tensors)
    for operator in graph.operators:
        kind = model.operatorCodes[operator.opcodeIndex].builtinCode
        if kind in (kinds.CONV_2D, kinds.FULLY_CONNECTED):
            tensor = graph.tensors[operator.inputs[1]]
            is_own = tensor.type == schema.TensorType.FLOAT32 and uses[tensor.buffer] == 1
            if is_own and np.size(model.buffers[tensor.buffer].data) >= _FEWEST_BYTES:
                numbers.add(int(operator.inputs[1]))
    return sorted(numbers)
