"""Storing a LiteRT model's weights in 8 bits.

The converter's own option also rounds the likelihoods, which span 13 orders of magnitude.
"""

from collections import Counter
from typing import Any

import numpy as np

from comp_keras.core.runtimes import LITERT, import_extra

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
