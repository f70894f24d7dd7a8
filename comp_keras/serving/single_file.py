"""Writing a model as one file for LiteRT or ONNX Runtime, and checking it in that runtime."""

import json
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from comp_keras.core.aliases import Array, Tensor
from comp_keras.core.files import named_write_errors
from comp_keras.core.tensors import argmax, traced
from comp_keras.data.resizing import MARGIN
from comp_keras.models import runtimes
from comp_keras.models.image_runner import ImageRunner
from comp_keras.models.onnx_translations import ONNX_OPSET, onnx_converter
from comp_keras.models.runtimes import LITERT, import_extra
from comp_keras.serving.checking import EIGHT_BITS, check_images, sample_images
from comp_keras.serving.saved_model import save_signatures
from comp_keras.serving.small_mixtures import pack_initializers, small_mixtures

# Smaller kernels stay in float32, since they save little space and suffer most from rounding. The
# size was set by hand.
_MIN_QUANTIZED_BYTES = 250_000
# These operations get 8-bit kernels. Each must then state this version, the first that reads one
# scale per channel. An older runtime then refuses the file, which it would otherwise misread.
_QUANTIZED_VERSIONS = {"CONV_2D": 5, "FULLY_CONNECTED": 12}

# A loaded export maps (N, H, W, 3) pixels to its named outputs.
ExportedFunction = Callable[[Array], dict[str, Array]]


def write_file(runner: ImageRunner, path: Path, format: str, quantize: bool) -> None:
    """Convert a model, check the result in its runtime, and write it with its metadata.

    The file takes `images` of the model's size, and returns the runner's outputs and `class_id`.
    The metadata are the class names, the resizing, and the margin around a box, each as JSON.
    """
    spec = tf.TensorSpec((None, *runner.image_size, 3), name="images")

    @traced(input_signature=[spec])
    def serve(images: Tensor) -> dict[str, Tensor]:
        outputs = runner(images)
        return {**outputs, "class_id": argmax(outputs["probabilities"])}

    margin = MARGIN if getattr(runner.model, "knows_boxes", False) else 0
    facts = {"class_names": runner.class_names, "margin": margin, "resizing": runner.resizing}
    metadata = {key: json.dumps(value) for key, value in facts.items()}
    images = sample_images(runner.image_size).astype("float32")
    with runtimes.in_float32(runner.model, runner.preprocess):
        with small_mixtures(runner.model, format), runtimes.converting(format):
            content = _to_litert(serve) if format == LITERT else _to_onnx(serve, metadata)
            served = open_content(content, format)(images)
        check_images(served, runner, images, format)
        if quantize:
            content = _quantized(content)
            served = open_content(content, format)(images)
            check_images(served, runner, images, "8 bits", EIGHT_BITS)
    path.write_bytes(content)
    if format == LITERT:
        # LiteRT's convention for attached files is a zip archive at the end of the model.
        with zipfile.ZipFile(path, "a") as archive:
            for key, value in metadata.items():
                archive.writestr(zipfile.ZipInfo(f"{key}.json"), value)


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
    with named_write_errors(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
        save_signatures({"serving_default": serve.get_concrete_function()}, Path(folder))
        return tf.lite.TFLiteConverter.from_saved_model(folder).convert()


def _to_onnx(serve: Any, metadata: dict[str, str]) -> bytes:
    convert = onnx_converter().convert.from_function
    model, _ = convert(serve, serve.input_signature, opset=ONNX_OPSET)
    # The converter takes a tensor that a layer keeps, as `Normalization` does, for an input.
    kept = {name.name: values for values, name in serve.get_concrete_function().graph.captures}
    for entry in [entry for entry in model.graph.input if entry.name in kept]:
        from_array = import_extra("onnx", runtimes.ONNX).numpy_helper.from_array
        model.graph.initializer.append(from_array(np.asarray(kept[entry.name]), entry.name))
        model.graph.input.remove(entry)
    pack_initializers(model.graph)
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    return model.SerializeToString()


def _quantized(content: bytes) -> bytes:
    """Store the kernels of large convolutions and dense layers in 8 bits, scaled per channel.

    We cannot use the converter's own option, because it would also round the head's likelihoods,
    which span 13 orders of magnitude.
    """
    schema = import_extra("ai_edge_litert.schema_py_generated", LITERT)
    model = schema.ModelT.InitFromPackedBuf(content)
    kernels, graph = _large_kernels(model, schema), model.subgraphs[0]
    for index in kernels:
        tensor = graph.tensors[index]
        buffer = model.buffers[tensor.buffer]
        channels = buffer.data.view("float32").reshape(tensor.shape[0], -1)
        scales = np.maximum(np.abs(channels).max(axis=1), 1e-12) / 127
        buffer.data = np.rint(channels / scales[:, None]).astype("int8").ravel().view("uint8")
        tensor.type, tensor.quantization = schema.TensorType.INT8, schema.QuantizationParametersT()
        tensor.quantization.scale = scales
        tensor.quantization.zeroPoint = np.zeros(len(scales), "int64")
    for operator, code, version in _with_kernels(model, schema):
        if operator.inputs[1] in kernels:
            code.version = max(code.version, version)
    builder = import_extra("flatbuffers", LITERT).Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _large_kernels(model: Any, schema: Any) -> list[int]:
    """Return the indices of the large float kernels whose data nothing else reads."""
    graph, indices = model.subgraphs[0], []
    uses = Counter(tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors)
    reads = Counter(int(index) for operator in graph.operators for index in operator.inputs)
    reads_as_kernel = Counter(int(op.inputs[1]) for op, _, _ in _with_kernels(model, schema))
    for index, count in sorted(reads_as_kernel.items()):
        tensor = graph.tensors[index]
        is_unshared = uses[tensor.buffer] == 1 and reads[index] == count
        is_large = np.size(model.buffers[tensor.buffer].data) >= _MIN_QUANTIZED_BYTES
        if tensor.type == schema.TensorType.FLOAT32 and is_unshared and is_large:
            indices.append(index)
    return indices


def _with_kernels(model: Any, schema: Any) -> Iterator[tuple[Any, Any, int]]:
    """Yield each operator that can take an 8-bit kernel, its code, and the version for that."""
    versions = {getattr(schema.BuiltinOperator, n): v for n, v in _QUANTIZED_VERSIONS.items()}
    for operator in model.subgraphs[0].operators:
        code = model.operatorCodes[operator.opcodeIndex]
        if code.builtinCode in versions:
            yield operator, code, versions[code.builtinCode]
