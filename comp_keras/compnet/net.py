"""`compositional_net`: from a user's model to a CompositionalNet."""

from collections.abc import Sequence
from typing import Any

import keras

from comp_keras.backbones.copying import copy_layer, copy_weights
from comp_keras.backbones.graph import image_shape
from comp_keras.backbones.preprocessing import preprocessing_layer
from comp_keras.backbones.tapping import tap
from comp_keras.compnet.model import CompositionalNet
from comp_keras.compnet.recipes.presets import make_recipe
from comp_keras.compnet.recipes.recipe import Recipe
from comp_keras.core.aliases import Shape, Size
from comp_keras.core.arguments import checked_size
from comp_keras.core.wrapper import check_base
from comp_keras.layers.base import check_count


def compositional_net(
    base: keras.Model,
    num_classes: int,
    *,
    layers: str | Sequence[str] | None = None,
    recipe: str | Recipe = "auto",
    preprocess: str | keras.Layer | None = None,
    image_size: int | Size | None = None,
    class_names: Sequence[str] | None = None,
    seed: int | None = None,
    token_grid: int | Size | None = None,
    **settings: Any,
) -> CompositionalNet:
    """Put a compositional head on a copy of a model's feature layers, and compile the result.

    Args:
        base: A CNN or a vision transformer, with or without its top. It is not changed.
        num_classes: Number of classes.
        layers: One name or several (CompNet-Multi); see `feature_layers`. Defaults to the last
            pooling or block outputs at strides 16 and 32, or to a transformer's last tokens.
        recipe: `"auto"`, `"quick"`, `"paper"`, `"reference"` for the authors' code, or a `Recipe`.
        preprocess: A `keras.applications` family, a layer or `"raw"`. With it the model takes RGB
            pixels from 0 to 255, and without it whatever `base` takes.
        image_size: Only for a base without a fixed size. Defaults to that of the first images.
        class_names: Saved and exported with the model.
        seed: Makes adapting repeatable.
        token_grid: A transformer's rows and columns of patches, if they cannot be told from the
            model. The patches are then its last tokens, in row order.
        **settings: Replace fields of the `Recipe`.

    >>> base = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Conv2D(8, 3, 4)])
    >>> model = compositional_net(base, 2, recipe="paper", num_kernels=4)
    >>> images = keras.random.uniform((6, 16, 16, 3))
    >>> model.adapt(images, [0, 1] * 3, verbose=0)
    >>> model.explain(images)["occlusion"].shape
    (6, 4, 4)
    """
    check_base(base)
    chosen = make_recipe(recipe, **settings)
    shape = image_shape(base)
    size = checked_size(image_size, shape)
    backbone, names = tap(base, layers, size, token_grid)
    backbone.trainable = chosen.backbone_learning_rate > 0
    model = CompositionalNet(
        backbone,
        check_count("num_classes", num_classes, least=2),
        layer_names=names,
        recipe=chosen,
        image_size=size,
        preprocess=_own_preprocessing(preprocess, shape),
        class_names=class_names,
        seed=seed,
    )
    model.compile()
    return model


def _own_preprocessing(preprocess: str | keras.Layer | None, shape: Shape) -> keras.Layer | None:
    original = preprocessing_layer(preprocess)
    if original is None:
        return None
    layer = copy_layer(original, original.name)
    layer(keras.Input(shape))
    if original.built:
        copy_weights(original, layer)
    layer.trainable = False
    return layer
