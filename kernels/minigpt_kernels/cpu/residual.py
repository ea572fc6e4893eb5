"""Residual addition. Memory-bound: two loads and one store per addition."""

from minigpt.ops.arrays import Array
from minigpt_kernels.cpu.launch import ELEMENTS_PER_TASK, Kernel, ceil_div
from minigpt_kernels.cpu.memory import as_float32, broadcast_like, empty
from minigpt_kernels.cpu.pointers import Floats, min_int
from minigpt_kernels.cpu.target import LANES
from minigpt_kernels.cpu.vectors import load, store


@Kernel
def _add(task: int, scratch: Floats, out: Floats, x: Floats, update: Floats, size: int) -> None:
    for i in range(task * ELEMENTS_PER_TASK, min_int((task + 1) * ELEMENTS_PER_TASK, size), LANES):
        store(out + i, load(x + i, size - i) + load(update + i, size - i), size - i)


def add(x: Array, update: Array) -> Array:
    out = empty(*x.shape)
    _add(ceil_div(x.size, ELEMENTS_PER_TASK), out, as_float32(x), broadcast_like(x, update), x.size)
    return out
