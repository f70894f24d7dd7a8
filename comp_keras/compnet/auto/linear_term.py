"""A linear classifier on the visible features, which has a say while little is hidden."""

from keras import ops

from comp_keras.compnet.base_layers import OptionalLayer
from comp_keras.core.aliases import Tensor
from comp_keras.core.tensors import never_zero

_FADING = 4  # With a quarter hidden, a third of the term is left.


class LinearTerm(OptionalLayer, saved_as="linear_term", since_format=2):
    """Blends the heads' logits with linear ones.

    Part models expect each part in its place, so they suffer where a box holds only a piece of its
    object. A linear classifier does not, but occluders mislead it.
    """

    def __init__(self, num_classes: int, depth: int) -> None:
        super().__init__()
        self.kernel = self.add_table("kernel", (depth, num_classes))
        self.bias = self.add_table("bias", (num_classes,))
        self.shares = self.add_table("shares", (3,))  # As for `blend`.
        self.built = True

    def call(self, logits: Tensor, pooled: Tensor, hidden: Tensor) -> Tensor:
        """Map (B, classes) logits, (B, D) features and the (B,) hidden share to new logits."""
        linear = ops.matmul(pooled, self.kernel) + self.bias
        return blend(logits, linear, ops.stop_gradient(hidden), never_zero(self.shares))


def blend(logits: Tensor, linear: Tensor, hidden: Tensor, shares: Tensor) -> Tensor:
    """Mix two sets of (B, classes) logits by the (B,) hidden share.

    With nothing hidden, `shares[0]` of the `logits` give way to `shares[1]` of `linear`. With much
    hidden, the heads' scores shrink though they still point the right way; `shares[2]` makes up
    for that.
    """
    say, boost = (1 - hidden[:, None]) ** _FADING, hidden[:, None] ** 2
    return (1 - say * shares[0] + boost * shares[2]) * logits + say * shares[1] * linear
