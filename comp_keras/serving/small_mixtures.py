"""Tracing a CompositionalNet with only the mixtures that it uses, as codes if they are rounded."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from comp_keras.compnet.model import CompositionalNet
from comp_keras.compnet.packing import pack, used_mixtures
from comp_keras.core.aliases import Array, Tensor
from comp_keras.models.runtimes import LITERT, ONNX, import_extra

_FEWEST_PACKED = 10_000


@contextlib.contextmanager
def small_mixtures(model: keras.Model, format: str) -> Iterator[None]:
    """Make what is traced in this block read stand-ins for the heads' alpha.

    A SavedModel unpacks its codes at the first call, and LiteRT at each. For ONNX they are left to
    `pack_initializers`. Distributed weights stay as they are.
    """
    heads = model.heads if isinstance(model, CompositionalNet) and not is_distributed(model) else ()
    try:
        for head in heads:
            head.mixture.stand_in = _stand_in(head.mixture.mixtures.numpy(), format)
        yield
    finally:
        for head in heads:
            head.mixture.stand_in = None


def pack_initializers(graph: Any) -> None:
    """Store an ONNX graph's rounded mixtures as codes, which the runtime unpacks as it loads.

    The converter would fold those steps, if they were traced.
    """
    onnx = import_extra("onnx", ONNX)
    for tensor in [t for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT]:
        values, name = onnx.numpy_helper.to_array(tensor), tensor.name
        if values.size < _FEWEST_PACKED or not (packed := pack(values.reshape(1, 1, 1, 1, -1))):
            continue
        arrays = {"codes": packed.codes, "table": packed.table, "shape": values.shape}
        arrays |= {"flat": [-1], "start": [0], "end": [values.size]}
        steps = [
            ("Cast", ["codes"], {"to": onnx.TensorProto.INT32}),
            ("Gather", ["table", "Cast"], {"axis": 1}),
            ("Reshape", ["Gather", "flat"], {}),
            ("Slice", ["Reshape", "start", "end"], {}),
            ("Reshape", ["Slice", "shape"], {}),
        ]
        tensor.CopyFrom(onnx.numpy_helper.from_array(arrays.pop("codes"), f"{name}/codes"))
        for key, array in arrays.items():
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(array), f"{name}/{key}"))
        for number, (kind, inputs, options) in enumerate(steps):
            output = name if number == len(steps) - 1 else f"{name}/{kind}"
            node = onnx.helper.make_node(kind, [f"{name}/{x}" for x in inputs], [output], **options)
            graph.node.insert(number, node)


def is_distributed(model: keras.Model) -> bool:
    return isinstance(model.weights[0].value, tf.distribute.DistributedValues)


def _stand_in(alpha: Array, format: str) -> Callable[[], Tensor]:
    if format == ONNX or (packed := pack(alpha)) is None:
        return tf.Variable(used_mixtures(alpha), trainable=False).value
    codes = tf.Variable(packed.codes, trainable=False)
    if format == LITERT:
        return lambda: packed.tensor(codes)
    kept = tf.Variable(np.zeros(0, "float32"), trainable=False, shape=tf.TensorShape(None))
    ready = tf.Variable(False, trainable=False)  # Grappler would fold a test of the size.

    def unpack() -> Tensor:  # Calls that race here write the same values.
        values = packed.tensor(codes)
        with tf.control_dependencies([kept.assign(values, read_value=False)]):
            ready.assign(True)
        return values

    return lambda: tf.cond(ready, lambda: tf.reshape(kept, packed.shape), unpack)
