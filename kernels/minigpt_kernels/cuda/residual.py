"""Launch the kernel of residual.cu."""

from minigpt_kernels.cuda.device import Array, empty
from minigpt_kernels.cuda.launch import Kernel, check_same_shape, get_elementwise_grid

_add = Kernel("residual.cu", "add")


def add(x: Array, update: Array) -> Array:
    check_same_shape(x, update)
    out = empty(x.shape)
    _add(*get_elementwise_grid(x.size), out=out, x=x, update=update, size=x.size)
    return out
