"""AdamW. Memory-bound: one fused pass over four arrays replaces the reference's dozen passes."""

import numpy as np

from minigpt.ops.adam import AdamStep
from minigpt.ops.arrays import Array
from minigpt_kernels.cpu.launch import Kernel, ceil_div
from minigpt_kernels.cpu.memory import as_float32, validate_output
from minigpt_kernels.cpu.pointers import Doubles, FloatBits, Floats, as_float64, min_int, prefetch
from minigpt_kernels.cpu.target import LANES
from minigpt_kernels.cpu.vectors import SUM_BLOCK_SIZE, fma, load, reduce_sum, splat, sqrt, store

ELEMENTS_PER_TASK = 65536


@Kernel
def _squared_norm(task: int, scratch: Floats, totals: Doubles, x: Floats, size: int) -> None:
    total = 0.0
    for start in range(task * ELEMENTS_PER_TASK, min_int((task + 1) * ELEMENTS_PER_TASK, size), SUM_BLOCK_SIZE):
        partial_sums = splat(0)
        for i in range(start, min_int(start + SUM_BLOCK_SIZE, size), LANES):
            prefetch(x + i + 2048)
            value = load(x + i, size - i)
            partial_sums = fma(value, value, partial_sums)
        total += reduce_sum(partial_sums)
    totals[task] = total


@Kernel
def _adamw(
    task: int, scratch: Floats, params: Floats, grads: Floats, mean: Floats, mean_square: Floats, size: int,
    grad_scale: FloatBits, one_minus_beta1: FloatBits, one_minus_beta2: FloatBits,
    bias_correction1: FloatBits, bias_correction2: FloatBits,
    epsilon: FloatBits, learning_rate: FloatBits, weight_decay: FloatBits,
) -> None:
    for i in range(task * ELEMENTS_PER_TASK, min_int((task + 1) * ELEMENTS_PER_TASK, size), LANES):
        remaining = size - i
        p, g = load(params + i, remaining), load(grads + i, remaining) * as_float64(grad_scale)
        m, v = load(mean + i, remaining), load(mean_square + i, remaining)
        m, v = fma(g - m, as_float64(one_minus_beta1), m), fma(g * g - v, as_float64(one_minus_beta2), v)
        direction = m * as_float64(bias_correction1) / (sqrt(v * as_float64(bias_correction2)) + as_float64(epsilon))
        store(params + i, fma(fma(p, as_float64(weight_decay), direction), -as_float64(learning_rate), p), remaining)
        store(mean + i, m, remaining)
        store(mean_square + i, v, remaining)
        store(grads + i, splat(0), remaining)


def squared_norm(grads: Array) -> float:
    totals = np.empty(ceil_div(grads.size, ELEMENTS_PER_TASK))
    _squared_norm(len(totals), totals, as_float32(grads), grads.size)
    total = float(totals.sum())
    if total == np.inf:  # a square overflowed float32, but the norm may be finite in float64
        return float(np.einsum("i,i->", grads, grads, dtype=np.float64))
    return total


def adamw(params: Array, grads: Array, mean: Array, mean_square: Array, step: AdamStep) -> None:
    _adamw(
        ceil_div(params.size, ELEMENTS_PER_TASK),
        *map(validate_output, (params, grads, mean, mean_square)), params.size, step.grad_scale,
        1 - step.beta1, 1 - step.beta2, 1 / (1 - step.beta1**step.number), 1 / (1 - step.beta2**step.number),
        step.epsilon, step.learning_rate, step.weight_decay,
    )
