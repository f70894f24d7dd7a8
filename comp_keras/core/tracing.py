"""Turning our own functions into graphs."""

import functools
from typing import Any

import tensorflow as tf


def traced(function: Any = None, **options: Any) -> Any:
    """As `tf.function`, without AutoGraph: no code of ours needs it, and it takes seconds."""
    if function is None:
        return functools.partial(traced, **options)
    # This also keeps `tf.map_fn` and the like from converting the functions that they are given.
    return tf.function(
        tf.autograph.experimental.do_not_convert(function), autograph=False, **options
    )
