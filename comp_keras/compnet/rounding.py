"""Rounding the mixtures of a model with many classes, so that its files and exports are small."""

import math
from collections.abc import Sequence

from comp_keras.compnet.head import CompositionalHead
from comp_keras.compnet.packing import round_to_codes, used_mixtures

MOST_EXACT = 8_000_000  # Coefficients of all heads, which are 32 MB as they are.
# Either limit on the used coefficients leaves them 8 bits. Both come to 48 MB at 200 classes.
MOST_FINE, MOST_FINE_PER_CLASS = 48_000_000, 240_000


def round_mixtures(heads: Sequence[CompositionalHead]) -> None:
    weights = [head.mixture.mixtures for head in heads]
    if sum(math.prod(weight.shape) for weight in weights) <= MOST_EXACT:
        return
    arrays = [weight.numpy() for weight in weights]
    used = sum(used_mixtures(alpha).size for alpha in arrays)
    fine = used <= max(MOST_FINE, MOST_FINE_PER_CLASS * heads[0].mixture.num_classes)
    for weight, alpha in zip(weights, arrays, strict=True):
        round_to_codes(alpha, 8 if fine else 4)
        weight.assign(alpha)
