"""Launch the kernels of gelu.cu."""

from minigpt_kernels.cuda.device import Array, empty
from minigpt_kernels.cuda.launch import Kernel, check_same_shape, get_elementwise_grid

_gelu = Kernel("gelu.cu", "gelu")
_gelu_backward = Kernel("gelu.cu", "gelu_backward")


def gelu(x: Array) -> Array:
    out = empty(x.shape)
    _gelu(*get_elementwise_grid(x.size), out=out, x=x, size=x.size)
    return out


def gelu_backward(d_out: Array, x: Array) -> Array:
    check_same_shape(d_out, x)
    d_x = empty(x.shape)
    _gelu_backward(*get_elementwise_grid(x.size), d_x=d_x, d_out=d_out, x=x, size=x.size)
    return d_x
