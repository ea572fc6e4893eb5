"""Embedding lookup. Memory-bound. The backward pass splits columns across tasks, so repeated ids need no atomics."""

from minigpt.ops.arrays import Array
from minigpt_kernels.cpu.launch import Kernel, ceil_div, split_rows
from minigpt_kernels.cpu.memory import as_float32, as_int32, empty, validate_output
from minigpt_kernels.cpu.pointers import Floats, Ints, min_int
from minigpt_kernels.cpu.target import LANES
from minigpt_kernels.cpu.vectors import load, store

COLUMNS_PER_TASK = 64


@Kernel
def _gather_rows(
    task: int, scratch: Floats, out: Floats, ids: Ints, table: Floats, count: int, width: int, rows_per_task: int
) -> None:
    for n in range(task * rows_per_task, min_int(task * rows_per_task + rows_per_task, count)):
        for j in range(0, width, LANES):
            store(out + n * width + j, load(table + ids[n] * width + j, width - j), width - j)


@Kernel
def _scatter_add_rows(
    task: int, scratch: Floats, d_table: Floats, d_out: Floats, ids: Ints, count: int, width: int
) -> None:
    for n in range(count):
        for j in range(task * COLUMNS_PER_TASK, min_int(task * COLUMNS_PER_TASK + COLUMNS_PER_TASK, width), LANES):
            destination, remaining = d_table + ids[n] * width + j, width - j
            store(destination, load(destination, remaining) + load(d_out + n * width + j, remaining), remaining)


def embedding(ids: Array, table: Array) -> Array:
    width = table.shape[1]
    out, (task_count, rows_per_task) = empty(*ids.shape, width), split_rows(ids.size, width)
    _gather_rows(task_count, out, as_int32(ids), as_float32(table), ids.size, width, rows_per_task)
    return out


def embedding_backward(d_out: Array, ids: Array, d_table: Array) -> None:
    width = d_table.shape[1]
    _scatter_add_rows(
        ceil_div(width, COLUMNS_PER_TASK), validate_output(d_table), as_float32(d_out), as_int32(ids), ids.size, width
    )


def gather(x: Array, indices: Array) -> Array:
    """Return the rows of `x` at `indices`, using the embedding kernel."""
    return embedding(indices, x)


def gather_backward(d_out: Array, x: Array, indices: Array) -> Array:
    d_x = empty(*x.shape)
    d_x.fill(0)
    embedding_backward(d_out, indices, d_x)
    return d_x
