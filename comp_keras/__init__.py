"""Keras image classifiers that keep working when objects are partly hidden or out of context."""

from comp_keras import data, evaluation, layers
from comp_keras.backbones.features import feature_layers
from comp_keras.backbones.paper_cnns import paper_cnn
from comp_keras.backbones.pretrained import pretrained
from comp_keras.backbones.resnet import pretrained_resnet
from comp_keras.compnet.amodal.detections import paste_masks
from comp_keras.compnet.amodal.explain import add_masks, explain_photo
from comp_keras.compnet.model import CompositionalNet, compositional_net
from comp_keras.compnet.recipe import Recipe
from comp_keras.evaluation.explainer import Explainer
from comp_keras.evaluation.photo_plot import plot_photo
from comp_keras.evaluation.plots import plot_occlusion
from comp_keras.models.runtimes import warn_of_two_tensorflows
from comp_keras.serving.export import export
from comp_keras.teaching.model import TaughtModel, teach_compositionality

__version__ = "1.0.0"

warn_of_two_tensorflows()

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
    "paste_masks",
    "plot_occlusion",
    "plot_photo",
    "pretrained",
    "pretrained_resnet",
    "teach_compositionality",
]
