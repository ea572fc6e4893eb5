"""Softmax. Memory-bound: a row is read from memory once, and later passes hit the cache."""

import numpy as np

from minigpt.ops.arrays import Array
from minigpt_kernels.cpu.launch import Kernel, split_rows
from minigpt_kernels.cpu.memory import as_float32, empty
from minigpt_kernels.cpu.pointers import Floats, min_int
from minigpt_kernels.cpu.target import LANES
from minigpt_kernels.cpu.vectors import INFINITY, SUM_BLOCK_SIZE, exp, find_max, load, reduce_sum, splat, store


@Kernel
def _softmax(
    task: int, scratch: Floats, out: Floats, scores: Floats, row_count: int, width: int, rows_per_task: int
) -> None:
    for n in range(task * rows_per_task, min_int((task + 1) * rows_per_task, row_count)):
        row, out_stride = scores + n * width, out + n * width
        row_max, total = find_max(row, width), 0.0
        for start in range(0, width, SUM_BLOCK_SIZE):
            partial_sums = splat(0)
            for j in range(start, min_int(start + SUM_BLOCK_SIZE, width), LANES):
                weights = exp(load(row + j, width - j, -INFINITY) - row_max)
                store(out_stride + j, weights, width - j)
                partial_sums += weights
            total += reduce_sum(partial_sums)
        scale = np.float32(1 / total)
        for j in range(0, width, LANES):
            store(out_stride + j, load(out_stride + j, width - j) * scale, width - j)


def softmax(scores: Array) -> Array:
    width = scores.shape[-1]
    out, row_count = empty(*scores.shape), scores.size // width
    task_count, rows_per_task = split_rows(row_count, width)
    _softmax(task_count, out, as_float32(scores), row_count, width, rows_per_task)
    return out
