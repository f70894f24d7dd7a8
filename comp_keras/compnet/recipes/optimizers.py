"""The optimizers that a recipe can name."""

from typing import Any

import keras

OPTIMIZER_NAME = "recipe_optimizer"  # Tells a recipe's optimizer from one that the user compiled.
OPTIMIZERS: dict[str, tuple[Any, dict[str, float]]] = {
    "sgd": (keras.optimizers.SGD, {"momentum": 0.9}),
    "adagrad": (keras.optimizers.Adagrad, {"initial_accumulator_value": 0.0, "epsilon": 1e-20}),
    "adam": (keras.optimizers.Adam, {}),
}  # Keras adds Adagrad's epsilon under the square root, where 1e-20 is PyTorch's 1e-10.


def make_optimizer(name: str, learning_rate: float) -> keras.Optimizer:
    kind, extras = OPTIMIZERS[name]
    return kind(learning_rate, name=OPTIMIZER_NAME, **extras)
