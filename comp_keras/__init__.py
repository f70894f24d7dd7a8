"""Keras image classifiers that keep working when objects are partly hidden or out of context."""

import keras

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"comp_keras needs Keras's TensorFlow backend, but it is {keras.backend.backend()!r}. "
        "Set KERAS_BACKEND=tensorflow before importing Keras."
    )

from comp_keras import data, evaluation, layers
from comp_keras.backbones.features import feature_layers
from comp_keras.backbones.paper_cnns import paper_cnn
from comp_keras.backbones.pretrained import pretrained
from comp_keras.backbones.resnet import pretrained_resnet
from comp_keras.compnet.model import CompositionalNet
from comp_keras.compnet.net import compositional_net
from comp_keras.compnet.recipes.recipe import Recipe
from comp_keras.core.runtimes import warn_of_two_tensorflows
from comp_keras.explaining.explainer import Explainer
from comp_keras.explaining.photo_plot import plot_photo
from comp_keras.explaining.plots import plot_occlusion
from comp_keras.scenes.explain import explain_photo
from comp_keras.scenes.outlining import add_masks
from comp_keras.serving.export import export
from comp_keras.teaching.model import TaughtModel, teach_compositionality

warn_of_two_tensorflows()

# The two methods meet only here: teaching takes the masks of boxes from a CompositionalNet.
TaughtModel.mask_finder = staticmethod(add_masks)

__all__ = [
    "CompositionalNet",
    "Explainer",
    "Recipe",
    "TaughtModel",
    "add_masks",
    "compositional_net",
    "data",
    "evaluation",
    "explain_photo",
    "export",
    "feature_layers",
    "layers",
    "paper_cnn",
    "plot_occlusion",
    "plot_photo",
    "pretrained",
    "pretrained_resnet",
    "teach_compositionality",
]
