"""The Keras layers of both methods."""

from comp_keras.compnet.head import (
    CompositionalHead,
    MixtureLikelihood,
    OcclusionCompetition,
    VMFActivation,
)
from comp_keras.teaching.streams import MaskReapply

__all__ = [
    "CompositionalHead",
    "MaskReapply",
    "MixtureLikelihood",
    "OcclusionCompetition",
    "VMFActivation",
]
