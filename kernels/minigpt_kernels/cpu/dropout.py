"""Dropout. Memory-bound. No mask is stored: the backward pass regenerates it from the same counters."""

import math

from minigpt.ops.arrays import Array
from minigpt_kernels.cpu.launch import ELEMENTS_PER_TASK, Kernel, ceil_div
from minigpt_kernels.cpu.memory import as_float32, empty
from minigpt_kernels.cpu.pointers import FloatBits, Floats, as_float64, min_int
from minigpt_kernels.cpu.randomness import generate_random_words, to_signed_int64
from minigpt_kernels.cpu.target import LANES
from minigpt_kernels.cpu.vectors import load, store, where


@Kernel
def _dropout(
    task: int, scratch: Floats, out: Floats, x: Floats, size: int,
    key: int, start: int, threshold: int, scale: FloatBits,
) -> None:
    for i in range(task * ELEMENTS_PER_TASK, min_int((task + 1) * ELEMENTS_PER_TASK, size), LANES):
        store(
            out + i,
            load(x + i, size - i) * where(generate_random_words(key, start + i) >= threshold, as_float64(scale), 0),
            size - i,
        )


def dropout(x: Array, rate: float, key: int, start: int) -> Array:
    out, threshold = empty(*x.shape), min(math.ceil(rate * 2**32 - 0.5), 2**32 - 1)
    _dropout(
        ceil_div(x.size, ELEMENTS_PER_TASK), out, as_float32(x),
        x.size, to_signed_int64(key), start, threshold, 1 / (1 - rate),
    )
    return out
