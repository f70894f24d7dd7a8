"""Making a classifier of what the user wraps."""

import keras

from comp_keras.backbones.graph import Graph
from comp_keras.backbones.tokens import refuse_transformer


def with_head(
    base: keras.Model, num_classes: int | None, multi_label: bool, seed: int | None
) -> keras.Model:
    """Return `base` as a Sequential or Functional classifier that shares its layers."""
    graph = Graph(base)
    refuse_transformer(graph)
    if len(graph.outputs) != 1:
        raise ValueError(
            f"Model {base.name!r} has {len(graph.outputs)} outputs. Wrap the classifier alone: "
            "`keras.Model(base.input, base.outputs[i])` shares its weights."
        )
    output = graph.outputs[0]
    steps = graph.steps_for([output])
    pooled = isinstance(
        steps[-1].operation, keras.layers.GlobalAveragePooling2D | keras.layers.GlobalMaxPooling2D
    )
    width = output.shape[-1]
    if len(output.shape) == 2:
        if num_classes in (None, width) or (width, num_classes, multi_label) == (1, 2, False):
            return base
        if not pooled:
            raise ValueError(
                f"`num_classes` is {num_classes}, but the model's head has {width} outputs. Leave "
                "`num_classes` out, or pass the model without its top (`include_top=False`)."
            )
    if num_classes is None:
        raise ValueError(
            f"Model {base.name!r} ends in a feature map. Pass `num_classes` to give it a head."
        )
    images = keras.Input(graph.input_shape)
    x = keras.tree.flatten(base(images))[0]
    if len(output.shape) == 4:
        x = keras.layers.GlobalAveragePooling2D(name="head_pool")(x)
    head = keras.layers.Dense(
        num_classes,
        activation="sigmoid" if multi_label else "softmax",
        kernel_initializer=keras.initializers.GlorotUniform(seed),
        dtype="float32",
        name="head",
    )
    return keras.Model(images, head(x), name=f"{base.name}_classifier")
