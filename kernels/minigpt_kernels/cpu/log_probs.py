"""Target log-probabilities. Memory-bound: a row of logits is read once, and its gradient overwrites it."""

import math

import numpy as np

from minigpt.ops.arrays import Array
from minigpt_kernels.cpu.launch import Kernel, split_rows
from minigpt_kernels.cpu.memory import as_float32, as_int32, empty
from minigpt_kernels.cpu.pointers import Floats, Ints, min_int, prefetch
from minigpt_kernels.cpu.target import LANES
from minigpt_kernels.cpu.vectors import INFINITY, SUM_BLOCK_SIZE, exp, find_max, load, reduce_sum, splat, store


@Kernel
def _log_probs(
    task: int, scratch: Floats, out: Floats, logsumexps: Floats, logits: Floats, targets: Ints,
    row_count: int, width: int, rows_per_task: int,
) -> None:
    for n in range(task * rows_per_task, min_int(task * rows_per_task + rows_per_task, row_count)):
        row = logits + n * width
        row_max, total = find_max(row, width), 0.0
        for start in range(0, width, SUM_BLOCK_SIZE):
            partial_sums = splat(0)
            for j in range(start, min_int(start + SUM_BLOCK_SIZE, width), LANES):
                prefetch(row + width + j)
                partial_sums += exp(load(row + j, width - j, -INFINITY) - row_max)
            total += reduce_sum(partial_sums)
        logsumexp = row_max + math.log(total)
        out[n], logsumexps[n] = row[targets[n]] - logsumexp, logsumexp


@Kernel
def _log_probs_backward(
    task: int, scratch: Floats, logits: Floats, d_out: Floats, targets: Ints, logsumexps: Floats,
    row_count: int, width: int, rows_per_task: int,
) -> None:
    for n in range(task * rows_per_task, min_int(task * rows_per_task + rows_per_task, row_count)):
        row, logsumexp, weight = logits + n * width, logsumexps[n], d_out[n]
        for j in range(0, width, LANES):
            prefetch(row + j + 1024)
            store(row + j, exp(load(row + j, width - j) - logsumexp) * -weight, width - j)
        row[targets[n]] += weight


def log_probs(logits: Array, targets: Array) -> tuple[Array, Array]:
    out, logsumexp, (task_count, rows_per_task) = empty(len(logits)), empty(len(logits)), split_rows(*logits.shape)
    _log_probs(task_count, out, logsumexp, as_float32(logits), as_int32(targets), *logits.shape, rows_per_task)
    return out, logsumexp


def log_probs_backward(d_out: Array, logits: Array, targets: Array, logsumexp: Array) -> Array:
    logits, (task_count, rows_per_task) = np.require(logits, np.float32, ["C", "W"]), split_rows(*logits.shape)
    _log_probs_backward(
        task_count, logits, as_float32(d_out), as_int32(targets), as_float32(logsumexp), *logits.shape, rows_per_task
    )
    return logits
