"""The layer that takes the place of a custom layer which cannot be copied through its config.

Such a layer may lack `**kwargs` or `get_config`, or keep settings that its config leaves out. It
works all the same, so a model may be built on it. Only a `.keras` file needs the config.
"""

import contextlib
import inspect
from typing import Any

import keras

from comp_keras.core.aliases import Shape


class StandIn(keras.layers.Layer):
    """Runs the code of another layer on weights of its own, so that the other is never changed.

    Its weights match the other's in order and shape, but are left for the caller to fill.
    """

    def __init__(self, original: keras.Layer, name: str) -> None:
        super().__init__(name=name, dtype=original.dtype_policy, autocast=False)
        # As a plain attribute, the original would become a sublayer, and be frozen and trained.
        self._original = lambda: original
        self.supports_masking = original.supports_masking
        self.is_rebuilt = False  # Whether its backbone makes the original anew when it is loaded.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._original().built:  # A layer for preprocessing may not have been called yet.
            self._original()(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def build(self, input_shape: Shape | None = None) -> None:
        self._own_weights = [
            self.add_weight(
                weight.shape,
                "zeros",
                weight.dtype,
                trainable=weight.trainable,
                regularizer=weight.regularizer,
                constraint=weight.constraint,
                autocast=False,
                name=weight.name,
            )
            for weight in self._original().weights
        ]

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        original = self._original()
        pairs = list(zip(original.weights, self._own_weights, strict=True))
        with keras.StatelessScope(pairs):
            return original(*args, training=training, **kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        return self._original().compute_output_spec(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        """Describe the original as far as it can be, which is not enough to build it again."""
        config = {}
        with contextlib.suppress(NotImplementedError):
            config = self._original().get_config()
        return {**config, "name": self.name, "original": type(self._original()).__name__}

    def save_assets(self, folder: str) -> None:
        """Refuse to be saved. Keras calls this for a whole model, but not for its weights alone."""
        if self.is_rebuilt:
            return
        kind = type(self._original())
        takes_kwargs = inspect.getfullargspec(kind.__init__).varkw is not None
        raise ValueError(
            f"The model cannot be saved, because layer {self.name!r} could not be loaded again. "
            + ("" if takes_kwargs else f"Let `{kind.__name__}.__init__` pass `**kwargs` on. ")
            + f"Give `{kind.__name__}` a `get_config` with all its arguments, keep its state in "
            "weights, and wrap the model again. As it is, `save_weights` and `export` work."
        )
