"""The linear layer: dispatch on the weight's type. Decode is memory-bound, and prefill and training are compute-bound.

The kernels are in gemv.py, gemm.py and precision.py.
"""

from minigpt.ops.arrays import Array, Linear, Matrix, flatten_tokens
from minigpt.ops.precision import MixedPrecisionWeight
from minigpt_kernels.cpu.gemm import gemm
from minigpt_kernels.cpu.launch import Kernel, ceil_div
from minigpt_kernels.cpu.memory import as_float32, validate_output
from minigpt_kernels.cpu.pointers import Floats, min_int
from minigpt_kernels.cpu.precision import multiply_packed_weight, multiply_rescored_weight
from minigpt_kernels.cpu.target import LANES
from minigpt_kernels.cpu.vectors import load, splat, store
from minigpt_kernels.cpu.weight_packing import PackedRescoredWeight, PackedWeight

COLUMNS_PER_TASK = 128


def _flatten_input(x: Array) -> Array:
    return flatten_tokens(as_float32(x))


def _unwrap_weight(weight: Matrix) -> tuple[Array, int]:
    return (weight.master, 16) if isinstance(weight, MixedPrecisionWeight) else (weight, 32)


def linear(x: Array, layer: Linear) -> Array:
    weight, bias = layer
    if isinstance(weight, PackedWeight):
        out = multiply_packed_weight(_flatten_input(x), weight, bias)
    elif isinstance(weight, PackedRescoredWeight):
        out = multiply_rescored_weight(_flatten_input(x), weight, bias)
    else:
        out = gemm(_flatten_input(x), *_unwrap_weight(weight), bias=bias)
    return out.reshape(*x.shape[:-1], -1)


def linear_backward(d_out: Array, x: Array, layer: Linear, grads: Linear) -> Array:
    (weight, bits), d_rows = _unwrap_weight(layer.weight), _flatten_input(d_out)
    if grads.bias is not None:
        add_column_sums(grads.bias, d_rows)
    if grads.weight is not None:
        gemm(_flatten_input(x).T, d_rows, bits, add_to=grads.weight)
    return gemm(d_rows, weight.T, bits).reshape(x.shape)


@Kernel
def _sum_columns(task: int, sums: Floats, total: Floats, x: Floats, row_count: int, column_count: int) -> None:
    first_column = task * COLUMNS_PER_TASK
    width = min_int(COLUMNS_PER_TASK, column_count - first_column)
    for j in range(0, width, LANES):
        store(sums + j, splat(0))
    for row in range(row_count):
        for j in range(0, width, LANES):
            store(sums + j, load(sums + j) + load(x + row * column_count + first_column + j, width - j))
    for j in range(0, width, LANES):
        store(total + first_column + j, load(total + first_column + j, width - j) + load(sums + j), width - j)


def add_column_sums(total: Array, x: Array) -> None:
    """Add x.sum(axis=0) to `total`. Tasks partition the columns, so the summation order is deterministic."""
    _sum_columns(
        ceil_div(x.shape[1], COLUMNS_PER_TASK), validate_output(total), x, *x.shape, scratch_size=COLUMNS_PER_TASK
    )
