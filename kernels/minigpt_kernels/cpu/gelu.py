"""GELU. Compute-bound, at about twenty instructions per vector. It evaluates (1 + tanh u) / 2 as sigmoid(2u)."""

import math

from minigpt.ops.arrays import Array
from minigpt_kernels.cpu.jit import jit_inline
from minigpt_kernels.cpu.launch import Kernel, ceil_div
from minigpt_kernels.cpu.memory import as_float32, broadcast_like, empty
from minigpt_kernels.cpu.pointers import Floats, min_int
from minigpt_kernels.cpu.target import LANES
from minigpt_kernels.cpu.vectors import Vector, exp, fma, load, store, where

SLOPE, CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
MAX_SQUARE = 400  # the gate is exactly 0 or 1 before x² reaches this
ELEMENTS_PER_TASK = 8192


@jit_inline
def _compute_gate(x: Vector) -> Vector:
    exponent = x * fma(x * x, -SLOPE * CUBIC, -SLOPE)
    return where(exponent > 60, 0, 1 / (1 + exp(exponent)))


@Kernel
def _gelu(task: int, scratch: Floats, out: Floats, inputs: Floats, size: int) -> None:
    for i in range(task * ELEMENTS_PER_TASK, min_int((task + 1) * ELEMENTS_PER_TASK, size), LANES):
        x = load(inputs + i, size - i)
        store(out + i, x * _compute_gate(x), size - i)


@Kernel
def _gelu_backward(task: int, scratch: Floats, d_x: Floats, d_out: Floats, inputs: Floats, size: int) -> None:
    for i in range(task * ELEMENTS_PER_TASK, min_int((task + 1) * ELEMENTS_PER_TASK, size), LANES):
        x = load(inputs + i, size - i)
        g = _compute_gate(x)
        square = where(x * x > MAX_SQUARE, MAX_SQUARE, x * x)  # an overflow would give 0 · ∞ = NaN
        derivative = fma(x * g * (1 - g), fma(square, 3 * SLOPE * CUBIC, SLOPE), g)
        store(d_x + i, load(d_out + i, size - i) * derivative, size - i)


def gelu(x: Array) -> Array:
    out = empty(*x.shape)
    _gelu(ceil_div(x.size, ELEMENTS_PER_TASK), out, as_float32(x), x.size)
    return out


def gelu_backward(d_out: Array, x: Array) -> Array:
    d_x = empty(*x.shape)
    _gelu_backward(ceil_div(x.size, ELEMENTS_PER_TASK), d_x, broadcast_like(x, d_out), as_float32(x), x.size)
    return d_x
