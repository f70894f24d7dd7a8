"""Reading a scene for people."""

from collections.abc import Mapping

import numpy as np

from comp_keras.core.aliases import Array

_LIKELY = 0.75


def hidden_by(scene: Mapping[str, Array], row: int) -> list[int]:
    """List the objects that are likely in front of one, likeliest first."""
    ahead = scene["in_front"][:, row]
    return [int(other) for other in np.argsort(-ahead, kind="stable") if ahead[other] > _LIKELY]
