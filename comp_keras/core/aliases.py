"""Type aliases shared by the whole package."""

import os
from typing import Any, TypeAlias

import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Tensor: TypeAlias = Any  # Eager, graph or symbolic; Keras has no common type for them.
Shape: TypeAlias = tuple[Any, ...]
Size: TypeAlias = tuple[int, int]  # Height, width.
PathLike: TypeAlias = str | os.PathLike[str]
