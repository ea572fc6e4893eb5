"""Layer normalisation. Memory-bound: a row is read from memory once, and later passes hit the L1 cache.

The variance uses the two-pass algorithm: GPT-2's activations reach the thousands, where mean(x²) - mean(x)² suffers
catastrophic cancellation. The backward pass recomputes both statistics, which is cheaper than storing them.
"""

import numpy as np

from minigpt.ops.arrays import Array, Norm
from minigpt_kernels.cpu.jit import jit_inline
from minigpt_kernels.cpu.launch import Kernel, split_rows
from minigpt_kernels.cpu.linear import add_column_sums
from minigpt_kernels.cpu.memory import as_float32, broadcast_like, empty
from minigpt_kernels.cpu.pointers import FloatBits, Floats, as_float64, min_int
from minigpt_kernels.cpu.target import LANES
from minigpt_kernels.cpu.vectors import Vector, fma, load, reduce_sum, splat, sqrt, store


@jit_inline
def _compute_statistics(x: Floats, width: int, epsilon: float) -> tuple[Vector, Vector]:
    """Return the mean of the row `x` and 1 / √(variance + `epsilon`), each broadcast to a vector."""
    even = odd = splat(0)  # two accumulators hide the latency of the addition
    for j in range(0, width, LANES):
        even, odd = odd + load(x + j, width - j), even
    mean = splat(reduce_sum(even + odd)) / width
    even = odd = splat(0)
    for j in range(0, width, LANES):
        centred = load(x + j, width - j, mean) - mean
        even, odd = fma(centred, centred, odd), even
    return mean, 1 / sqrt(splat(reduce_sum(even + odd)) / width + epsilon)


@Kernel
def _layer_norm(
    task: int, scratch: Floats, out: Floats, x: Floats, gain: Floats, bias: Floats,
    row_count: int, width: int, rows_per_task: int, epsilon: FloatBits,
) -> None:
    first_row = task * rows_per_task
    for offset in range(first_row * width, min_int(first_row + rows_per_task, row_count) * width, width):
        mean, inverse_std = _compute_statistics(x + offset, width, as_float64(epsilon))
        for j in range(0, width, LANES):
            remaining = width - j
            z = (load(x + offset + j, remaining) - mean) * inverse_std
            store(out + offset + j, fma(z, load(gain + j, remaining), load(bias + j, remaining)), remaining)


@Kernel
def _layer_norm_backward(
    task: int, scratch: Floats, d_x: Floats, d_gains: Floats, d_biases: Floats, d_out: Floats, x: Floats, gain: Floats,
    row_count: int, width: int, rows_per_task: int, epsilon: FloatBits,
) -> None:
    """Compute `d_x` for this task's rows, and their partial sums of the gain and bias gradients."""
    d_gain, d_bias = d_gains + task * width, d_biases + task * width
    for j in range(width):
        d_gain[j] = d_bias[j] = np.float32(0)
    first_row = task * rows_per_task
    for offset in range(first_row * width, min_int(first_row + rows_per_task, row_count) * width, width):
        mean, inverse_std = _compute_statistics(x + offset, width, as_float64(epsilon))
        d_z_mean = d_z_z_mean = splat(0)
        for j in range(0, width, LANES):
            remaining = width - j
            z, d_y = (load(x + offset + j, remaining) - mean) * inverse_std, load(d_out + offset + j, remaining)
            store(d_gain + j, fma(d_y, z, load(d_gain + j, remaining)), remaining)
            store(d_bias + j, d_y + load(d_bias + j, remaining), remaining)
            d_z = d_y * load(gain + j, remaining)
            d_z_mean, d_z_z_mean = d_z_mean + d_z, fma(d_z, z, d_z_z_mean)
        d_z_mean, d_z_z_mean = splat(reduce_sum(d_z_mean)) / width, splat(reduce_sum(d_z_z_mean)) / width
        for j in range(0, width, LANES):
            remaining = width - j
            z = (load(x + offset + j, remaining) - mean) * inverse_std
            d_z = load(d_out + offset + j, remaining) * load(gain + j, remaining)
            store(d_x + offset + j, (d_z - d_z_mean - z * d_z_z_mean) * inverse_std, remaining)


def layer_norm(x: Array, norm: Norm, epsilon: float) -> Array:
    out, width = empty(*x.shape), x.shape[-1]
    task_count, rows_per_task = split_rows(x.size // width, width)
    _layer_norm(
        task_count, out, as_float32(x), as_float32(norm.gain),
        as_float32(norm.bias), x.size // width, width, rows_per_task, epsilon,
    )
    return out


def layer_norm_backward(d_out: Array, x: Array, norm: Norm, epsilon: float, grads: Norm) -> Array:
    d_x, width = empty(*x.shape), x.shape[-1]
    task_count, rows_per_task = split_rows(x.size // width, width)
    d_gains, d_biases = empty(2, task_count, width)
    inputs = broadcast_like(x, d_out), as_float32(x), as_float32(norm.gain)
    _layer_norm_backward(task_count, d_x, d_gains, d_biases, *inputs, x.size // width, width, rows_per_task, epsilon)
    add_column_sums(grads.gain, d_gains)
    add_column_sums(grads.bias, d_biases)
    return d_x
