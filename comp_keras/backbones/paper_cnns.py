"""The three networks of Stone et al. (2017), and smaller versions of them."""

import keras
from keras import layers

# Each network has the paper's image side, and for each block its (convolutions, filters).
_NETWORKS = {
    "mnist": (120, ((3, 32), (2, 64), (2, 128))),
    "objects": (128, ((3, 64), (3, 128), (3, 256), (3, 512))),
    "coco": (256, ((3, 64), (3, 128), (3, 256), (3, 512))),
}


def paper_cnn(
    name: str,
    num_classes: int,
    *,
    scale: float = 1.0,
    image_size: int | None = None,
    max_convolutions: int | None = None,
    dropout: float = 0.0,
    l2: float = 0.0,
) -> keras.Model:
    """Build an untrained network that maps RGB pixels from 0 to 255 to logits.

    Args:
        name: `"mnist"`, `"objects"` (the 3D objects) or `"coco"`.
        num_classes: Number of outputs.
        scale: Multiplies every layer's filter count.
        image_size: Side of the input. Defaults to the paper's 120, 128 or 256.
        max_convolutions: Limits the convolutions in each block.
        dropout: The dropout rate before the dense layer, for the paper's regularised baselines.
        l2: The L2 penalty on all kernels, for the same baselines.

    Returns:
        One of the three networks of Stone et al.

    Examples:
        >>> paper_cnn("mnist", 10, scale=0.25, image_size=48).output_shape
        (None, 10)
    """
    if name not in _NETWORKS:
        raise ValueError(f"`name` must be one of {list(_NETWORKS)}, but got {name!r}.")
    paper_side, blocks = _NETWORKS[name]
    side = image_size or paper_side
    if scale <= 0 or side < 2 ** len(blocks):
        raise ValueError(
            f"`scale` must be positive and `image_size` at least {2 ** len(blocks)}, "
            f"but got {scale} and {side}."
        )
    penalty = keras.regularizers.L2(l2) if l2 else None
    stack = [keras.Input((side, side, 3)), layers.Rescaling(1 / 255, name="scale")]
    for block, (depth, filters) in enumerate(blocks, start=1):
        for number in range(1, min(depth, max_convolutions or depth) + 1):
            convolution = layers.Conv2D(
                max(1, round(filters * scale)),
                3,
                padding="same",
                activation="relu",
                kernel_initializer="he_uniform",
                kernel_regularizer=penalty,
                name=f"block{block}_conv{number}",
            )
            stack.append(convolution)
        stack.append(layers.MaxPooling2D(name=f"block{block}_pool"))
    stack.append(layers.Flatten(name="flatten"))
    if dropout:
        stack.append(layers.Dropout(dropout, name="dropout"))
    stack.append(layers.Dense(num_classes, kernel_regularizer=penalty, name="logits"))
    return keras.Sequential(stack, name=f"{name}_cnn")
