"""Launch the kernels of layer_norm.cu."""

from minigpt.ops.arrays import Norm
from minigpt_kernels.cuda.column_sum import ROWS_PER_BLOCK, accumulate_partial_sums
from minigpt_kernels.cuda.device import Array, empty
from minigpt_kernels.cuda.launch import BLOCK_SIZE, Kernel, ceil_div, check_same_shape, get_row_block_size

_layer_norm = Kernel("layer_norm.cu", "layer_norm")
_layer_norm_backward = Kernel("layer_norm.cu", "layer_norm_backward")
_sum_parameter_gradients = Kernel("layer_norm.cu", "sum_parameter_gradients")


def layer_norm(x: Array, norm: Norm, epsilon: float) -> Array:
    out, width = empty(x.shape), x.shape[-1]
    _layer_norm(
        x.size // width, get_row_block_size(width),
        out=out, x=x, gain=norm.gain, bias=norm.bias, width=width, epsilon=epsilon,
    )
    return out


def layer_norm_backward(d_out: Array, x: Array, norm: Norm, epsilon: float, grads: Norm) -> Array:
    check_same_shape(d_out, x)
    width, row_count = x.shape[-1], x.size // x.shape[-1]
    d_x = empty(x.shape)
    partial_d_gain, partial_d_bias = empty((2, ceil_div(row_count, ROWS_PER_BLOCK), width))
    common = {"d_out": d_out, "x": x, "saved_moments": empty((row_count, 2)), "width": width}
    _layer_norm_backward(row_count, get_row_block_size(width), d_x=d_x, gain=norm.gain, epsilon=epsilon, **common)
    _sum_parameter_gradients(
        (len(partial_d_gain), ceil_div(width, BLOCK_SIZE)), BLOCK_SIZE,
        partial_d_gain=partial_d_gain, partial_d_bias=partial_d_bias,
        row_count=row_count, rows_per_block=ROWS_PER_BLOCK, **common,
    )
    accumulate_partial_sums(grads.gain, partial_d_gain)
    accumulate_partial_sums(grads.bias, partial_d_bias)
    return d_x
