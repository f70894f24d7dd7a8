"""Writing a model as one file for LiteRT or ONNX Runtime, and checking it in that runtime."""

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

_CLASS_NAMES_FILE = "class_names.json"
# An output that runs from 0 to 1 may differ from the Keras model's by this much. It was set by
# hand, far above the differences of 0.00001 or less that docs/performance.md reports.
_TOLERANCE = 0.02
# Quantization may move a probability by this much. It was set by hand, to catch only a broken file.
_QUANTIZED_TOLERANCE = 0.5
# Smaller kernels stay in float32, since they save little space and suffer most from rounding. The
# size was set by hand.
_MIN_QUANTIZED_BYTES = 250_000

# A loaded export maps (N, H, W, 3) pixels to its named outputs.
ExportedFunction = Callable[[Array], dict[str, Array]]


def write_file(runner: ImageRunner, path: Path, format: str, quantize: bool) -> None:
    """Convert a model, check the result in its runtime, and write it with the class names.

    The file takes `images` of the model's size, and returns the runner's outputs and `class_id`.
    """
    spec = tf.TensorSpec((None, *runner.image_size, 3), name="images")

    @traced(input_signature=[spec])
    def serve(images: Tensor) -> dict[str, Tensor]:
        outputs = runner(images)
        return {**outputs, "class_id": argmax(outputs["probabilities"])}

    names, images = json.dumps(runner.class_names), _sample_images(runner)
    expected = runner(images)
    with small_mixtures(runner.model, format), runtimes.converting(format):
        content = _to_litert(serve) if format == LITERT else _to_onnx(serve, names)
        served = open_content(content, format)(images)
    _check_outputs(served, expected, format)
    if quantize:
        content = _quantized(content)
        rounded = open_content(content, format)(images)["probabilities"]
        if not np.abs(rounded - served["probabilities"]).max() <= _QUANTIZED_TOLERANCE:
            raise ValueError(
                "Nothing was exported: 8 bits change the answers. Leave `quantize` out."
            )
    path.write_bytes(content)
    if format == LITERT:
        # LiteRT's convention for attached files is a zip archive at the end of the model.
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(zipfile.ZipInfo(_CLASS_NAMES_FILE), names)


def open_content(content: bytes, format: str, threads: int = 1) -> ExportedFunction:
    """Load the bytes of a LiteRT or ONNX file in its runtime, and return a function to run it."""
    runtime = import_extra(runtimes.RUNTIME_MODULES[format], format)
    if format == LITERT:
        interpreter = runtime.Interpreter(model_content=content, num_threads=threads)
        run = interpreter.get_signature_runner()
        return lambda images: run(images=images)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
    keys = [output.name for output in session.get_outputs()]
    return lambda images: dict(zip(keys, session.run(None, {"images": images}), strict=True))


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


def _sample_images(runner: ImageRunner) -> Array:
    """Return an image, and a copy behind slats so that the check covers the thin filter too."""
    image = tf.image.resize(clutter_image(np.random.default_rng(0)), runner.image_size)
    slats = np.indices(runner.image_size).sum(axis=0) % 16 < 5
    return np.stack([image, np.where(slats[..., None], np.float32(240), image)])


def _check_outputs(served: dict[str, Array], expected: dict[str, Tensor], format: str) -> None:
    """Compare the outputs that run from 0 to 1. A NaN counts as a difference."""
    for key in sorted(served.keys() - {"class_id", "occlusion"}):
        if not (gap := np.abs(served[key] - expected[key]).max()) <= _TOLERANCE:
            raise ValueError(
                f"Nothing was exported: in {format}, `{key}` is off by {gap:.2g}. Look for NaN "
                "weights, or a layer that is always random."
            )


def _quantized(content: bytes) -> bytes:
    """Store the kernels of large convolutions and dense layers in 8 bits, scaled per channel.

    We cannot use the converter's own option, because it would also round the head's likelihoods,
    which span 13 orders of magnitude.
    """
    schema = import_extra("ai_edge_litert.schema_py_generated", LITERT)
    model = schema.ModelT.InitFromPackedBuf(content)
    for index in _large_kernels(model, schema):
        tensor = model.subgraphs[0].tensors[index]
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
    """Return the indices of the large float kernels whose data no other tensor shares."""
    graph, kinds, indices = model.subgraphs[0], schema.BuiltinOperator, set()
    uses = Counter(tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors)
    for operator in graph.operators:
        kind = model.operatorCodes[operator.opcodeIndex].builtinCode
        if kind in (kinds.CONV_2D, kinds.FULLY_CONNECTED):
            tensor = graph.tensors[operator.inputs[1]]
            is_unshared = tensor.type == schema.TensorType.FLOAT32 and uses[tensor.buffer] == 1
            if is_unshared and np.size(model.buffers[tensor.buffer].data) >= _MIN_QUANTIZED_BYTES:
                indices.add(int(operator.inputs[1]))
    return sorted(indices)
