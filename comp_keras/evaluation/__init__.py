"""The measures of both papers, for this package's models and plain Keras classifiers alike.

`occlusion.py` has the benchmark of the CompositionalNets paper. `context.py` has the measures of
the teaching paper that run a model, and `metrics.py` those that need only scores and labels.
`inputs.py` reads the data for them.
"""

from comp_keras.evaluation.context import (
    activation_shift,
    context_precision,
    guided_backpropagation,
    localization_mass,
)
from comp_keras.evaluation.metrics import (
    average_precision_by_size,
    average_precisions,
    top_k_accuracy,
)
from comp_keras.evaluation.occlusion import OcclusionReport, evaluate_occlusion
from comp_keras.evaluation.plots import plot_maps
from comp_keras.evaluation.reliance import background_reliance

__all__ = [
    "OcclusionReport",
    "activation_shift",
    "average_precision_by_size",
    "average_precisions",
    "background_reliance",
    "context_precision",
    "evaluate_occlusion",
    "guided_backpropagation",
    "localization_mass",
    "plot_maps",
    "top_k_accuracy",
]
