"""Launch the kernel of dropout.cu."""

import math

from minigpt_kernels.cuda.device import Array, empty
from minigpt_kernels.cuda.launch import Kernel, get_elementwise_grid

_dropout = Kernel("dropout.cu", "dropout")


def dropout(x: Array, rate: float, key: int, start: int) -> Array:
    out = empty(x.shape)
    _dropout(
        *get_elementwise_grid(x.size),
        out=out, x=x, size=x.size, scale=1 / (1 - rate),
        key=key, start=start, keep_threshold=math.ceil(rate * 2**32 - 0.5),
    )
    return out
