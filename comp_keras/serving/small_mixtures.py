"""Keeping the export of a CompositionalNet small.

With many classes, the heads' mixture coefficients (alpha in the paper) are most of a model's size.
An export therefore leaves out the mixtures that no class uses. If `adapt` has rounded the
coefficients, the export stores them as the 8-bit or 4-bit codes of `compnet/packing.py`.
"""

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

# ONNX tensors with fewer values are not worth the extra nodes that unpack them. It was set by hand.
_MIN_PACKED_VALUES = 10_000


@contextlib.contextmanager
def small_mixtures(model: keras.Model, format: str) -> Iterator[None]:
    """Make every function that is traced in this block read a smaller copy of the coefficients.

    A SavedModel unpacks the codes once, and LiteRT at every call. ONNX is traced with floats, which
    `pack_initializers` replaces afterwards. Distributed weights are exported as they are.
    """
    heads = model.heads if isinstance(model, CompositionalNet) and not is_distributed(model) else ()
    try:
        for head in heads:
            head.mixture.stand_in = _stand_in(head.mixture.mixtures.numpy(), format)
        yield
    finally:
        for head in heads:
            head.mixture.stand_in = None


def _stand_in(alpha: Array, format: str) -> Callable[[], Tensor]:
    """Return the function that a head calls for its coefficients while an export is traced."""
    if format == ONNX or (packed := pack(alpha)) is None:
        return tf.Variable(used_mixtures(alpha), trainable=False).value
    codes = tf.Variable(packed.codes, trainable=False)
    if format == LITERT:
        return lambda: packed.tensor(codes)
    # A SavedModel unpacks the codes at its first call, and keeps the result in a variable.
    unpacked = tf.Variable(np.zeros(0, "float32"), trainable=False, shape=tf.TensorShape(None))
    # The flag is needed because TensorFlow's optimizer would fold a test of that variable's size.
    is_unpacked = tf.Variable(False, trainable=False)

    def unpack() -> Tensor:
        """Requests may run this at the same time. That is safe, as they write the same values."""
        values = packed.tensor(codes)
        with tf.control_dependencies([unpacked.assign(values, read_value=False)]):
            is_unpacked.assign(True)
        return values

    return lambda: tf.cond(is_unpacked, lambda: tf.reshape(unpacked, packed.shape), unpack)


def pack_initializers(graph: Any) -> None:
    """Replace the rounded coefficients in an ONNX graph by codes, and add nodes that unpack them.

    The runtime runs those nodes once, as it loads the file. We add them after the conversion,
    because the converter would fold them back into floats.
    """
    onnx = import_extra("onnx", ONNX)
    for tensor in [t for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT]:
        values, name = onnx.numpy_helper.to_array(tensor), tensor.name
        if values.size < _MIN_PACKED_VALUES or not (packed := pack(values.reshape(1, 1, 1, 1, -1))):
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
    """Tell whether a model's weights were made under a `tf.distribute` strategy."""
    return isinstance(model.weights[0].value, tf.distribute.DistributedValues)
