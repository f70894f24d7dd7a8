"""Tiny models spend their time on building graphs. These settings save a third of it."""

import gc

import keras
import tensorflow as tf
from tensorflow.python.framework import ops


def trace_quickly(optimize=False):
    """Call it once in each process. The notebooks and the other runtimes run optimised graphs."""
    # TensorFlow's import leaves a million objects, which Python's collector need not scan again.
    gc.freeze()
    gc.set_threshold(50_000)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not optimize})
    # Error messages would shorten their tracebacks, and say where each operation was made.
    tf.debugging.disable_traceback_filtering()
    keras.config.disable_traceback_filtering()
    create = ops._create_c_op
    ops._create_c_op = lambda *args, **kwargs: create(
        *args, **kwargs | {"extract_traceback": False}
    )
