"""The residual connection: a layer's output is added to its input."""

import numpy as np

from minigpt.ops.arrays import Array


def add(x: Array, update: Array) -> Array:
    """y = x + update.  (..., C), (..., C) -> (..., C)

    It needs no backward: both inputs receive the output's gradient unchanged, which keeps deep networks trainable.
    """
    return np.add(x, update)
